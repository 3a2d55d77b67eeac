package main

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) startCommand() *cobra.Command {
	return c.describing(&cobra.Command{
		Use: "start NAME", Short: "Start a sandbox (using one starts it too)", Example: "  berth start fix",
	}, protocol.SandboxStart, printName)
}

func (c *cli) stopCommand() *cobra.Command {
	return c.describing(&cobra.Command{
		Use: "stop NAME", Short: "End a sandbox's processes and keep its files", Example: "  berth stop fix",
	}, protocol.SandboxStop, printName)
}

func (c *cli) recreateCommand() *cobra.Command {
	var params protocol.RecreateParams
	cmd := &cobra.Command{
		Use:   "recreate NAME",
		Short: "Rebuild a sandbox around its workspace and home",
		Long: "Rebuild a sandbox from the flags it was created with and your present config, image and tools, and run setup again.\n" +
			"The workspace, the home and logins are kept. Running processes, /tmp and what root installed are not.",
		Example: "  berth recreate fix --dry-run\n  berth recreate fix",
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			params.Sandbox = args[0]
			result, err := client.Call(ctx, host, protocol.SandboxRecreate, params)
			return report(c, result, err, func(result protocol.RecreateResult) {
				if !params.DryRun {
					printName(result.Sandbox)
					return
				}
				printFields(slices.Concat(labelled("changed", result.Changed), labelled("would lose", append(result.Lost, "/tmp"))))
			})
		}),
	}
	cmd.Flags().BoolVarP(&params.DryRun, "dry-run", "n", false, "only say what has changed and what would be lost")
	noHooksFlag(cmd.Flags(), &params.SkipHooks)
	return c.reporting(c.onSandbox(cmd))
}

func (c *cli) rmCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:     "rm NAME...",
		Aliases: []string{"remove"},
		Short:   "Remove sandboxes, keeping their files for restore",
		Example: "  berth rm fix\n  berth rm --force fix review",
		Args:    wantArgs(1, -1, "the name of a sandbox"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, names []string) error {
			var failure error
			for _, name := range names {
				if failure != nil && ctx.Err() != nil {
					break
				}
				result, err := client.Call(ctx, host, protocol.SandboxRemove, protocol.RemoveParams{Sandbox: name, Force: force})
				// One failure does not hold up the others. The last is printed on the way out.
				if err := report(c, result, err, func(r protocol.RemoveResult) { printRemoval(name, r) }); err != nil {
					if failure != nil {
						printError(failure)
					}
					failure = err
				}
			}
			return failure
		}),
		ValidArgsFunction: c.names(protocol.ListParams{}, true),
	}
	cmd.Flags().BoolVarP(&force, "force", "f", false, "delete the files for good, also of a sandbox that was removed before")
	return c.reporting(c.findingName(cmd, 0, protocol.ListParams{}))
}

func printRemoval(name string, result protocol.RemoveResult) {
	if result.Sandbox == nil {
		printNote("there is no sandbox %q to remove", name)
		return
	}
	printName(*result.Sandbox)
	printLeftBehind(name, result)
}

func printLeftBehind(name string, result protocol.RemoveResult) {
	if result.KeptBranch != "" {
		printNote("the branch %s has commits that are not merged, and is kept", result.KeptBranch)
	}
	for _, work := range result.Lacks {
		if result.Purged {
			printNote("deleted with it: %s", work)
		} else {
			printNote("the host lacks %s", work)
		}
	}
	if !result.Purged {
		printNote("its files are kept: `berth restore %s` brings it back, `berth rm --force %[1]s` deletes them", name)
	}
}

func (c *cli) restoreCommand() *cobra.Command {
	var params protocol.RestoreParams
	cmd := &cobra.Command{
		Use:     "restore NAME",
		Short:   "Bring a removed sandbox back",
		Long:    "Bring a removed sandbox back and start it. Of several with one name, the last removed is taken; an id picks another.",
		Example: "  berth restore fix\n  berth restore fix --as old-fix",
		Args:    wantArgs(1, 1, "the name of a removed sandbox"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			params.Sandbox = args[0]
			sandbox, err := client.Call(ctx, host, protocol.SandboxRestore, params)
			return report(c, sandbox, err, printName)
		}),
		ValidArgsFunction: c.names(protocol.ListParams{Removed: true}, false),
	}
	cmd.Flags().StringVar(&params.Name, "as", "", "restore it under another `NAME`")
	return c.reporting(c.findingName(cmd, 0, protocol.ListParams{Removed: true}))
}
