package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) watchCommand() *cobra.Command {
	return c.reporting(c.onSandbox(&cobra.Command{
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
					_ = report(c, alert, nil, func(a protocol.Alert) { printWarning(a.Path + ": " + a.Reason) }) // the next edit fails the same way
				}
			})
			client.On(host, protocol.SandboxDidChange, func(change protocol.SandboxChange) {
				if change.Sandbox.ID == sandbox.ID && change.Sandbox.State == protocol.StateRemoved {
					printNote("%s was removed", sandbox.Name)
					end(nil)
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

func printEdits(event protocol.WatchEvent) {
	clock := time.Now().Format(time.TimeOnly)
	if event.Resync {
		fmt.Println(clock, "resync  (some edits were missed)")
	}
	for _, change := range event.Changes {
		if change.IsDir {
			change.Path += "/"
		}
		fmt.Println(clock, change.Kind, printable(change.Path))
	}
}
