package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

// onSeveral makes a command act on each of the sandboxes that it names or, with --all, on those of the project that chosen takes.
// One failure does not hold up the others.
func (c *cli) onSeveral(
	cmd *cobra.Command, allUsage string, chosen func(protocol.Sandbox) bool, act func(context.Context, *client.Client, string) error,
) *cobra.Command {
	var all bool
	cmd.Flags().BoolVarP(&all, "all", "a", false, allUsage)
	cmd.Args, cmd.ValidArgsFunction = wantArgs(1, -1, "the name of a sandbox, or --all"), c.names(protocol.ListParams{}, true)
	run := c.connected(func(ctx context.Context, host *client.Client, names []string) (failure error) {
		if all {
			list, err := client.Call(ctx, host, protocol.SandboxList, protocol.ListParams{})
			if err != nil {
				return err
			}
			for _, s := range list.Sandboxes {
				if chosen(s) {
					names = append(names, s.Name)
				}
			}
		}
		for _, name := range names {
			if failure != nil && ctx.Err() != nil {
				break
			}
			// The last failure is printed on the way out.
			if err := act(ctx, host, name); err != nil {
				if failure != nil {
					printError(failure)
				}
				failure = err
			}
		}
		return failure
	})
	cmd.RunE = run
	c.withOptionalName(cmd, 0, protocol.ListParams{})
	checkNames, runOnNames := cmd.Args, cmd.RunE
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if all && len(args) > 0 {
			return usageError("%s takes names or --all, not both", cmd.Name())
		}
		return checkNames(cmd, args)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if all {
			return run(cmd, nil)
		}
		return runOnNames(cmd, args)
	}
	return c.withJSON(cmd)
}
