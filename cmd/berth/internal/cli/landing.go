package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

// landingFlags are those of merge, apply and push.
func landingFlags(cmd *cobra.Command, params *protocol.Landing) {
	cmd.Flags().BoolVar(&params.DryRun, "dry-run", false, "only show the result; the exit status is 1 if there would be conflicts")
	revisionFlag(cmd, &params.IfRevision)
	cmd.Flags().BoolVar(&params.AcceptAlerts, "accept-alerts", false, "go ahead without asking, though risky files would land")
	cmd.Flags().BoolVar(&params.NoCheck, "no-check", false, "go ahead without the checks, which apply never runs")
}

func revisionFlag(cmd *cobra.Command, revision *string) {
	cmd.Flags().Func("if-revision", "fail unless the work is still this `REVISION`, as berth status gave it", func(value string) error {
		// A script whose variable is empty must not go ahead unchecked.
		if value == "" {
			return usageError("it is empty")
		}
		*revision = value
		return nil
	})
}

func uncommittedFlags(cmd *cobra.Command, commit, leave *bool, message *string) {
	cmd.Flags().BoolVar(commit, "commit", false, "first commit what is uncommitted inside")
	cmd.Flags().BoolVar(leave, "leave-uncommitted", false, "go ahead even though files inside are uncommitted")
	cmd.Flags().StringVarP(message, "message", "m", "", "the `MESSAGE` of the commits that this makes")
}

// land makes a request. If risky files stop it, it asks the user, and then sends the request that accepts exactly those.
func land[P, R any](ctx context.Context, host *client.Client, method protocol.Request[P, R], params P) (R, error) {
	result, err := client.Call(ctx, host, method, params)
	if !protocol.IsKind(err, protocol.KindRisky) || len(protocol.AsError(err).Actions) == 0 || !canAsk() {
		return result, err
	}
	risky := protocol.AsError(err)
	printWarning(risky.Message)
	if yes, askErr := confirm(ctx, printable(risky.Actions[0].Title)+"?"); askErr != nil {
		return result, askErr
	} else if !yes {
		return result, exitError{exitFailure, errors.New("nothing was changed")}
	}
	if err := json.Unmarshal(risky.Actions[0].Params, &params); err != nil {
		return result, err
	}
	return client.Call(ctx, host, method, params)
}

// reportLanding prints a result. outcome is the line or the lines that say what has happened, or would.
func reportLanding[R any](c *cli, result R, landed protocol.Landed, err error, outcome func()) error {
	if err := report(c, result, err, func(R) {
		printWork(landed.Commits, landed.Changes)
		for _, check := range landed.Checks {
			printNote("check %s", describeCheck(check))
		}
		for _, path := range landed.Conflicts {
			fmt.Println("conflict", printable(path))
		}
		if len(landed.Conflicts) == 0 {
			outcome()
		}
		printAlerts(landed.Alerts...)
		if landed.DryRun {
			printNote("this was a dry run of revision %s, and nothing was changed", landed.Revision)
		}
	}); err != nil {
		return err
	}
	return failIf(len(landed.Conflicts) > 0)
}

// mergeWords say what has happened, and what would in a dry run.
var mergeWords = map[protocol.MergeOutcome]struct{ done, dryRun string }{
	protocol.UpToDate:    {"has it all already, at", "has it all already, at"},
	protocol.FastForward: {"is fast-forwarded to", "would be fast-forwarded from"},
	protocol.Merged:      {"has the merge", "would get a merge commit after"},
	protocol.Squashed:    {"has it as one commit,", "would get it as one commit after"},
}

func (c changeVerbs) merge() *cobra.Command {
	var params protocol.MergeParams
	cmd := &cobra.Command{
		Use:   "merge NAME",
		Short: "Merge a sandbox's commits into the branch that it was made from",
		Long: "Merge a sandbox's HEAD into a branch of yours. On a conflict, or if your own uncommitted work is in the way, " +
			"nothing changes.",
		Example: "  berth merge fix --dry-run\n  berth merge fix --commit --squash -m 'Fix the login' --rm",
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			params.Sandbox = args[0]
			result, err := land(ctx, host, protocol.ChangesMerge, params)
			return reportLanding(c.cli, result, result.Landed, err, func() {
				words := mergeWords[result.Outcome].done
				if result.DryRun {
					words = mergeWords[result.Outcome].dryRun
				}
				fmt.Printf("%s %s %.12s\n", printable(result.Into), words, result.SHA)
				if result.Removal != nil {
					printNote("%s is removed", params.Sandbox)
					printLeftBehind(params.Sandbox, *result.Removal)
				}
			})
		}),
	}
	cmd.Flags().StringVar(&params.Into, "into", "", "merge into this `BRANCH` instead")
	cmd.Flags().BoolVar(&params.Squash, "squash", false, "make it one commit")
	cmd.Flags().BoolVar(&params.Remove, "rm", false, "remove the sandbox afterwards")
	uncommittedFlags(cmd, &params.Commit, &params.LeaveUncommitted, &params.Message)
	landingFlags(cmd, &params.Landing)
	return c.withJSON(c.onSandbox(cmd))
}

func (c changeVerbs) apply() *cobra.Command {
	var params protocol.ApplyParams
	cmd := &cobra.Command{
		Use:     "apply NAME [PATH...]",
		Short:   "Put a sandbox's work in your tree, uncommitted",
		Long:    "Merge what berth diff shows into your files. On a conflict nothing changes. " + pathsHelp,
		Example: "  berth apply fix\n  berth apply fix src/login.go",
		Args:    wantArgs(1, -1, "the name of a sandbox"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) (err error) {
			params.Sandbox = args[0]
			if params.Paths, err = c.pathsInside(ctx, host, args[0], args[1:]); err != nil {
				return err
			}
			result, err := land(ctx, host, protocol.ChangesApply, params)
			return reportLanding(c.cli, result, result.Landed, err, func() {
				for _, path := range result.Paths {
					if result.DryRun {
						fmt.Print("would write ")
					}
					fmt.Println(printable(path))
				}
				if len(result.Paths) == 0 {
					printNote("your tree has it all already")
				}
			})
		}),
	}
	landingFlags(cmd, &params.Landing)
	return c.withJSON(c.onSandbox(cmd))
}

func (c changeVerbs) push() *cobra.Command {
	var params protocol.PushParams
	cmd := &cobra.Command{
		Use:   "push NAME",
		Short: "Send a sandbox's commits to the project's remote, and open a pull request",
		Long: "Push from your machine, with your own credentials and your own pre-push hook. " +
			"It overwrites only what it has pushed before.",
		Example: "  berth push fix\n  berth push fix --commit --pr --draft",
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			params.Sandbox = args[0]
			result, err := land(ctx, host, protocol.ChangesPush, params)
			return reportLanding(c.cli, result, result.Landed, err, func() {
				branch := printable(result.Remote + "/" + result.Branch)
				switch {
				case result.DryRun:
					fmt.Println(branch, "would get the work")
				case result.URL != "":
					printNote("%s is at %.12s", branch, result.SHA)
					fmt.Println(printable(result.URL))
				default:
					fmt.Printf("%s is at %.12s\n", branch, result.SHA)
				}
			})
		}),
	}
	cmd.Flags().StringVar(&params.Remote, "remote", "", "push to this `REMOTE` (default: where the target goes)")
	cmd.Flags().StringVar(&params.Branch, "branch", "", "the `BRANCH` there (default: that of the last push, or the sandbox's)")
	cmd.Flags().BoolVar(&params.PullRequest, "pr", false, "open or update a pull request with your gh or glab, and print its URL")
	cmd.Flags().BoolVar(&params.Draft, "draft", false, "open that pull request as a draft")
	cmd.Flags().BoolVar(&params.AcceptConfig, "accept-config", false, "trust the changes to git's config that a sandbox could have made")
	uncommittedFlags(cmd, &params.Commit, &params.LeaveUncommitted, &params.Message)
	landingFlags(cmd, &params.Landing)
	return c.withJSON(c.onSandbox(cmd))
}

func (c changeVerbs) discard() *cobra.Command {
	var params protocol.DiscardParams
	var byHunk bool
	cmd := &cobra.Command{
		Use:   "discard NAME (PATH... | --commit SHA | --patch [PATH...])",
		Short: "Reject a part of a sandbox's work",
		Long:  "Take files, hunks or a commit out of the sandbox. A checkpoint comes first, so berth rewind undoes it. " + pathsHelp,
		Example: "  berth discard fix package-lock.json\n  berth discard fix --patch\n" +
			"  berth discard fix --commit 1a2b3c4",
		Args: wantArgs(1, -1, "the name of a sandbox"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) (err error) {
			if (params.Commit != "") == (byHunk || len(args) > 1) {
				return usageError("discard needs paths, --patch or --commit, and --commit goes with neither of the others")
			}
			params.Sandbox = args[0]
			if params.Paths, err = c.pathsInside(ctx, host, args[0], args[1:]); err != nil {
				return err
			}
			if byHunk {
				if err := c.askForHunks(ctx, host, &params); err != nil {
					return err
				}
				if len(params.RawPatch) == 0 {
					printNote("nothing was discarded")
					return report(c.cli, protocol.DiscardResult{Paths: []string{}}, nil, func(protocol.DiscardResult) {})
				}
			}
			result, err := client.Call(ctx, host, protocol.ChangesDiscard, params)
			return report(c.cli, result, err, func(protocol.DiscardResult) {
				for _, path := range result.Paths {
					fmt.Println(printable(path))
				}
				printNote("`berth rewind %s %s` undoes this", params.Sandbox, result.Undo)
			})
		}),
	}
	cmd.Flags().StringVar(&params.Commit, "commit", "", "take the commit `SHA` out of the history")
	cmd.Flags().BoolVarP(&byHunk, "patch", "p", false, "ask about each hunk, as git add -p does")
	revisionFlag(cmd, &params.IfRevision)
	return c.withJSON(c.onSandbox(cmd))
}

// askForHunks turns the paths of params into the hunks there that the user rejects. As for git, the answers may be piped in.
func (c changeVerbs) askForHunks(ctx context.Context, host *client.Client, params *protocol.DiscardParams) error {
	diff := protocol.DiffParams{Sandbox: params.Sandbox, Paths: params.Paths}
	return withPatch(ctx, host, diff, func(from io.Reader, result protocol.DiffResult) error {
		patch, err := io.ReadAll(from)
		if err != nil {
			return err
		}
		out := os.Stdout
		if c.json {
			out = os.Stderr
		}
		chosen, err := chooseHunks(string(patch), out, showsColour(), func(question string) (string, error) { return readAnswer(ctx, question) })
		params.Paths, params.RawPatch, params.IfRevision = nil, []byte(chosen), cmp.Or(params.IfRevision, result.Revision)
		return err
	})
}

func (c changeVerbs) update() *cobra.Command {
	var params protocol.UpdateParams
	cmd := &cobra.Command{
		Use:   "update NAME",
		Short: "Bring the target branch's new commits into a sandbox",
		Long: "Merge the target branch inside the sandbox. Conflicts are left there, and the exit status is then 1. " +
			"Once they are solved, the next update finishes the merge or the rebase.",
		Example: "  berth update fix --rebase\n  berth update fix --abort",
		RunE: request(c.cli, protocol.ChangesUpdate, flagsAndArg(&params, &params.Sandbox), func(result protocol.UpdateResult) {
			for _, path := range result.Conflicts {
				fmt.Println("conflict", printable(path))
			}
			switch {
			case len(result.Conflicts) > 0:
			case result.Aborted != "":
				fmt.Printf("%s has left the unfinished work, and is back where that began\n", params.Sandbox)
				printNote("`berth rewind %s %s` brings back what was done meanwhile", params.Sandbox, result.Undo)
			default:
				fmt.Printf("%s has %s up to %.12s\n", params.Sandbox, printable(result.From), result.SHA)
			}
		}, func(result protocol.UpdateResult) error {
			if len(result.Conflicts) > 0 {
				return protocol.Errorf(protocol.KindConflict, "the conflicts with %s are left in %s", result.From, params.Sandbox).
					WithHint("solve them there and update again, or go back with `berth update %s --abort`", params.Sandbox)
			}
			return nil
		}),
	}
	cmd.Flags().BoolVar(&params.Rebase, "rebase", false, "rebase instead of merging")
	cmd.Flags().BoolVar(&params.Abort, "abort", false, "leave an unfinished merge, rebase or the like, and go back to before it")
	return c.withJSON(c.onSandbox(cmd))
}
