package cli

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) fetchCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "fetch NAME",
		Short:   "Bring a sandbox's branches to your repository, as berth-NAME/BRANCH",
		Example: "  berth fetch fix\n  git log berth-fix/berth/fix",
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			result, err := client.Call(ctx, host, protocol.ChangesFetch, protocol.SandboxParams{Sandbox: args[0]})
			return report(c, result, err, func(result protocol.FetchResult) {
				var rows [][]string
				for _, ref := range result.Refs {
					rows = append(rows, []string{ref.SHA[:12], strings.TrimPrefix(ref.Ref, "refs/remotes/"), ref.Repository})
				}
				printTable(rows)
				if len(rows) == 0 {
					printNote("there is nothing to fetch")
				}
			})
		}),
	}))
}

var mergeWords = map[protocol.MergeOutcome]string{
	protocol.UpToDate: "has it all already, at", protocol.FastForward: "is fast-forwarded to",
	protocol.Merged: "has the merge", protocol.Squashed: "has it as one commit,",
}

func (c *cli) mergeCommand() *cobra.Command {
	var params protocol.MergeParams
	cmd := &cobra.Command{
		Use:   "merge NAME",
		Short: "Merge a sandbox's commits into the branch that it was made from",
		Long: "Merge a sandbox's HEAD into a branch of yours. On a conflict, or if your own uncommitted work is in the way, " +
			"nothing changes.",
		Example: "  berth merge fix\n  berth merge fix --commit --squash -m 'Fix the login' --rm",
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			params.Sandbox = args[0]
			result, err := client.Call(ctx, host, protocol.ChangesMerge, params)
			return report(c, result, err, func(result protocol.MergeResult) {
				fmt.Printf("%s %s %.12s\n", printable(result.Into), mergeWords[result.Outcome], result.SHA)
				printAlerts(result.Alerts...)
				if result.Removal != nil {
					printNote("%s is removed", args[0])
					printLeftBehind(args[0], *result.Removal)
				}
			})
		}),
	}
	cmd.Flags().StringVar(&params.Into, "into", "", "merge into this `BRANCH` instead")
	cmd.Flags().BoolVar(&params.Squash, "squash", false, "make it one commit")
	cmd.Flags().BoolVar(&params.Commit, "commit", false, "first commit what is uncommitted inside")
	cmd.Flags().BoolVar(&params.LeaveUncommitted, "leave-uncommitted", false, "merge even though files inside are uncommitted")
	cmd.Flags().StringVarP(&params.Message, "message", "m", "", "the `MESSAGE` of the commits that this makes")
	cmd.Flags().BoolVar(&params.Remove, "rm", false, "remove the sandbox afterwards")
	return c.withJSON(c.onSandbox(cmd))
}

func (c *cli) applyCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "apply NAME [PATH...]",
		Short:   "Put a sandbox's work in your tree, uncommitted",
		Long:    "Merge the changes since the base into your files. On a conflict nothing changes. Paths are as `berth status` shows them.",
		Example: "  berth apply fix\n  berth apply fix src/login.go",
		Args:    wantArgs(1, -1, "the name of a sandbox"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			result, err := client.Call(ctx, host, protocol.ChangesApply, protocol.PathsParams{Sandbox: args[0], Paths: args[1:]})
			return report(c, result, err, func(result protocol.ApplyResult) {
				for _, path := range result.Paths {
					fmt.Println(printable(path))
				}
				printAlerts(result.Alerts...)
				if len(result.Paths) == 0 {
					printNote("your tree has it all already")
				}
			})
		}),
	}))
}

func (c *cli) updateCommand() *cobra.Command {
	var params protocol.UpdateParams
	cmd := &cobra.Command{
		Use:     "update NAME",
		Short:   "Bring the target branch's new commits into a sandbox",
		Long:    "Merge the target branch inside the sandbox. Conflicts are left there, to be solved; the exit status is then 1.",
		Example: "  berth update fix --rebase",
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			params.Sandbox = args[0]
			result, err := client.Call(ctx, host, protocol.ChangesUpdate, params)
			err = report(c, result, err, func(result protocol.UpdateResult) {
				for _, path := range result.Conflicts {
					fmt.Println("conflict", printable(path))
				}
				if len(result.Conflicts) == 0 {
					fmt.Printf("%s has %s up to %.12s\n", args[0], printable(result.From), result.SHA)
				}
			})
			if err == nil && len(result.Conflicts) > 0 {
				return fmt.Errorf("the conflicts with %s are left in %s, to be solved there", result.From, args[0])
			}
			return err
		}),
	}
	cmd.Flags().BoolVar(&params.Rebase, "rebase", false, "rebase instead of merging")
	return c.withJSON(c.onSandbox(cmd))
}

// UploadPackVerb is written into users' git configs, so it cannot change.
const UploadPackVerb = "__upload-pack"

// uploadPackCommand is the far end of `git fetch berth-NAME`. Git appends the remote's path, which is ignored.
func (c *cli) uploadPackCommand() *cobra.Command {
	return &cobra.Command{
		Use:                UploadPackVerb + " STATE_DIR ID PATH",
		Hidden:             true,
		DisableFlagParsing: true,
		Args:               wantArgs(3, 3, "a state directory, an id and a path"),
		RunE: func(cmd *cobra.Command, args []string) error {
			options := c.options()
			options.StateDir, options.Dir = args[0], "/"
			process, err := client.Exec(cmd.Context(), options, protocol.StartParams{Command: protocol.Command{
				Sandbox: args[1], Command: []string{"git", "upload-pack", "."},
				Env: protocol.Env{"GIT_PROTOCOL=" + os.Getenv("GIT_PROTOCOL")},
			}})
			if err != nil {
				return err
			}
			return relay(process)
		},
	}
}
