package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) watchCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "watch NAME",
		Short:   "Print a sandbox's edits as they happen",
		Example: "  berth watch fix\n  berth watch fix --json",
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			sandbox, err := client.Call(ctx, host, protocol.SandboxGet, protocol.SandboxParams{Sandbox: args[0]})
			if err != nil {
				return err
			}
			ctx, end := context.WithCancelCause(ctx)
			defer end(nil)
			client.On(host, protocol.WatchDidChange, func(event protocol.WatchEvent) {
				if err := report(c, event, nil, printEdits); err != nil {
					end(exitError{exitFailure, err})
				}
			})
			client.On(host, protocol.WatchDidAlert, func(alert protocol.Alert) {
				if alert.Sandbox == sandbox.Name {
					_ = report(c, alert, nil, func(a protocol.Alert) { printAlerts(a) }) // the next edit fails the same way
				}
			})
			client.On(host, protocol.WatchDidOverlap, func(overlap protocol.Overlap) {
				if slices.Contains(overlap.Sandboxes, sandbox.Name) {
					// This fails only if stdout is closed.
					_ = report(c, overlap, nil, func(o protocol.Overlap) { fmt.Println(clock(), "overlap", describeOverlap(o)) })
				}
			})
			head := sandbox.Branch + " " + sandbox.Head
			client.On(host, protocol.SandboxDidChange, func(change protocol.SandboxChange) {
				switch now := change.Sandbox; {
				case now.ID != sandbox.ID:
				case now.State == protocol.StateRemoved:
					printNote("%s was removed", sandbox.Name)
					end(nil)
				case now.Head != "" && now.Branch+" "+now.Head != head && !c.json:
					head = now.Branch + " " + now.Head
					fmt.Printf("%s head    %.12s %s\n", clock(), printable(now.Head), printable(now.Branch))
				}
			})
			if _, err := client.Call(ctx, host, protocol.WatchSubscribe, protocol.SubscribeParams{Sandbox: args[0]}); err != nil {
				return err
			}
			printNote("watching %s", sandbox.Name)
			select {
			case <-host.Done():
				return client.ErrHostGone
			case <-ctx.Done():
				if failure, failed := errors.AsType[exitError](context.Cause(ctx)); failed {
					return failure
				}
				return nil
			}
		}),
	}))
}

func clock() string { return time.Now().Format(time.TimeOnly) }

func printEdits(event protocol.WatchEvent) {
	if event.Resync {
		fmt.Println(clock(), "resync  (some edits were missed)")
	}
	for _, change := range event.Changes {
		if change.IsDir {
			change.Path += "/"
		}
		fmt.Println(clock(), change.Kind, printable(change.Path))
	}
}
