package cli

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) inboxCommand() *cobra.Command {
	var params protocol.InboxParams
	var follow bool
	cmd := &cobra.Command{
		Use:     "inbox",
		Short:   "List the sandboxes that need you, oldest first",
		Long:    "List the questions, the failures and the work to review, each with the command that deals with it.",
		Example: "  berth inbox\n  berth inbox --all --follow",
		Args:    noArgs,
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			view := inboxView{cli: c, params: params}
			if !follow {
				return view.refresh(ctx, host)
			}
			err := c.acrossHosts(ctx, host, func(host *client.Client) error { return view.follow(ctx, host) })
			if ctx.Err() != nil {
				return nil //nolint:nilerr // an interrupt is how following ends
			}
			return err
		}),
	}
	cmd.Flags().BoolVarP(&params.All, "all", "a", false, "list that of every project")
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on, and print each new item")
	return c.withJSON(cmd)
}

// inboxView prints the inbox, and afterwards what is new in it. As JSON it prints the whole inbox at each change.
type inboxView struct {
	*cli
	params protocol.InboxParams
	// shown is nil until the first listing.
	shown []protocol.InboxItem
}

// otherProjectsPoll stands in for notifications, which a client gets only for its own project.
const otherProjectsPoll = time.Second

func (v *inboxView) follow(ctx context.Context, host *client.Client) error {
	changed := make(chan struct{}, 1)
	wake := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	client.On(host, protocol.SandboxDidChange, func(protocol.SandboxChange) { wake() })
	client.On(host, protocol.RunDidChange, func(protocol.RunChange) { wake() })
	for {
		if err := v.refresh(ctx, host); err != nil {
			return err
		}
		var poll <-chan time.Time
		if v.params.All {
			poll = time.After(otherProjectsPoll)
		}
		select {
		case <-changed:
		case <-poll:
		case <-host.Done():
			return client.ErrHostGone
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (v *inboxView) refresh(ctx context.Context, host *client.Client) error {
	inbox, err := client.Call(ctx, host, protocol.InboxList, v.params)
	if err != nil {
		return err
	}
	last := v.shown
	v.shown = inbox.Items
	if last != nil && slices.EqualFunc(last, inbox.Items, isSameItem) {
		return nil
	}
	return report(v.cli, inbox, nil, func(protocol.Inbox) {
		if last == nil && len(inbox.Items) == 0 {
			printNote("nothing needs you")
		}
		for _, item := range inbox.Items {
			if !slices.ContainsFunc(last, func(old protocol.InboxItem) bool { return isSameItem(old, item) }) {
				v.print(item)
			}
		}
	})
}

func isSameItem(a, b protocol.InboxItem) bool {
	return a.SandboxID == b.SandboxID && a.Run == b.Run && a.Activity == b.Activity && a.Since.Equal(b.Since)
}

func (v *inboxView) print(item protocol.InboxItem) {
	where, next := item.Sandbox, "berth "+strings.Join(item.Next, " ")
	if v.params.All {
		// A name holds only in its project, and an id in all.
		where += " in " + item.Project
		if item.Next[1] == item.Sandbox {
			next = strings.Replace(next, " "+item.Next[0]+" "+item.Sandbox, " "+item.Next[0]+" "+item.SandboxID, 1)
		}
	}
	fmt.Printf("%-12s %s  %s\n", inWords(item.Activity), printable(where), dim(os.Stdout, ago(item.Since)))
	for _, line := range []string{item.Title, shortened(item.Message, maxSaid), next} {
		if line != "" {
			fmt.Printf("%12s %s\n", "", printable(line))
		}
	}
}
