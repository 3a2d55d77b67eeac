package cli

import (
	"context"
	"encoding"
	"fmt"
	"reflect"
	"slices"
	"strconv"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) createCommand() *cobra.Command {
	var params protocol.CreateParams
	cmd := &cobra.Command{
		Use:   "create [NAME]",
		Short: "Create a sandbox and start it",
		Long:  "Create a sandbox for this project, start it and print its name. An option left out takes the config's value.",
		Example: "  berth create fix\n  berth create fix --branch feat/login --copy .env.test --private '**/node_modules'\n" +
			"  berth create --checkout mountless --backend docker --image node:22 --memory 4g",
		Args:              wantArgs(0, 1, ""),
		RunE:              request(c, protocol.SandboxCreate, flagsAndArg(&params, &params.Name), printName),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	cmd.Flags().StringVar(&params.Agent, "agent", "", "give it the login of this `AGENT`, once it is set up")
	_ = cmd.RegisterFlagCompletionFunc("agent", c.agentNames) // fails only for a flag that is not there
	optionFlags(cmd.Flags(), &params.Options)
	sourceFlags(cmd.Flags(), &params.Source)
	return c.withJSON(cmd)
}

func printName(s protocol.Sandbox) { fmt.Println(s.Name) }

func sourceFlags(flags *pflag.FlagSet, source *protocol.Source) {
	flags.StringVar(&source.Branch, "branch", "", "work on this new or existing `BRANCH` (default berth/NAME)")
	flags.StringVar(&source.Base, "base", "", "start the new branch from `REF` (default HEAD)")
	switchFlag(flags, &source.IncludeDirty, "include-dirty", "bring your uncommitted changes along")
	flags.StringArrayVar(&source.Repos, "repo", nil, "clone this `URL` or path into a mountless sandbox")
	noHooksFlag(flags, &source.SkipHooks)
}

func noHooksFlag(flags *pflag.FlagSet, skip *bool) {
	flags.BoolVar(skip, "no-hooks", false, "leave out setup and the other hooks, this once")
}

func optionFlags(flags *pflag.FlagSet, o *protocol.Options) {
	for _, spec := range protocol.OptionSpecs {
		// A named type such as protocol.Env is set through a pointer to the type that it is made of.
		field := spec.In(o).Addr()
		for _, plain := range []reflect.Type{reflect.TypeFor[*string](), reflect.TypeFor[*[]string]()} {
			if field.CanConvert(plain) {
				field = field.Convert(plain)
			}
		}
		switch value := field.Interface().(type) {
		case *string:
			flags.StringVarP(value, spec.Flag, spec.Shorthand, "", spec.Usage)
		case *[]string:
			flags.StringArrayVarP(value, spec.Flag, spec.Shorthand, nil, spec.Usage)
		case **bool:
			switchFlag(flags, value, spec.Flag, spec.Usage)
		case *float64:
			flags.Float64Var(value, spec.Flag, 0, spec.Usage)
		case *int64:
			flags.Int64Var(value, spec.Flag, 0, spec.Usage)
		default:
			flags.Func(spec.Flag, spec.Usage, func(text string) error { return value.(encoding.TextUnmarshaler).UnmarshalText([]byte(text)) })
		}
	}
}

// switchFlag leaves its value nil unless it is given, so that the config can decide.
func switchFlag(flags *pflag.FlagSet, value **bool, name, usage string) {
	flags.BoolFunc(name, usage, func(text string) error {
		on, err := strconv.ParseBool(text)
		*value = &on
		return err
	})
}

func (c *cli) startCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use: "start NAME", Short: "Start a sandbox (using one starts it too)", Example: "  berth start fix",
		RunE: request(c, protocol.SandboxStart, sandboxArg, printName),
	}))
}

func (c *cli) stopCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "stop (NAME... | --all)",
		Short:   "End the processes of sandboxes and keep their files",
		Example: "  berth stop fix\n  berth stop --all",
	}
	// One that waits in the queue is stopped already, but its run is still to be cancelled.
	isActive := func(s protocol.Sandbox) bool {
		return s.State != protocol.StateStopped || s.Activity == protocol.ActivityWorking
	}
	return c.onSeveral(cmd, "stop all of this project's", isActive, func(ctx context.Context, host *client.Client, name string) error {
		stopped, err := client.Call(ctx, host, protocol.SandboxStop, protocol.SandboxParams{Sandbox: name})
		return report(c, stopped, err, printName)
	})
}

func (c *cli) recreateCommand() *cobra.Command {
	var params protocol.RecreateParams
	cmd := &cobra.Command{
		Use:   "recreate NAME",
		Short: "Rebuild a sandbox around its workspace and home",
		Long: "Rebuild a sandbox from the flags it was created with and your present config, image and tools, and run setup again.\n" +
			"The workspace, the home, /tmp and logins are kept, after a checkpoint. Running processes and what root installed are not.",
		Example: "  berth recreate fix --dry-run\n  berth recreate fix",
		RunE: request(c, protocol.SandboxRecreate, flagsAndArg(&params, &params.Sandbox), func(result protocol.RecreateResult) {
			if !params.DryRun {
				printName(result.Sandbox)
				return
			}
			printFields(slices.Concat(labelled("changed", result.Changed), labelled("would lose", result.Lost)))
		}),
	}
	cmd.Flags().BoolVarP(&params.DryRun, "dry-run", "n", false, "only say what has changed and what would be lost")
	cmd.Flags().BoolVarP(&params.Force, "force", "f", false, "go ahead even if no checkpoint can hold /tmp")
	noHooksFlag(cmd.Flags(), &params.SkipHooks)
	return c.withJSON(c.onSandbox(cmd))
}

func (c *cli) rmCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:     "rm (NAME... | --all)",
		Aliases: []string{"remove"},
		Short:   "Remove sandboxes, keeping their files for restore",
		Example: "  berth rm fix\n  berth rm --force fix review\n  berth rm --all",
	}
	cmd.Flags().BoolVarP(&force, "force", "f", false, "delete the files and checkpoints for good, also of a sandbox that was removed before")
	isUnpinned := func(s protocol.Sandbox) bool {
		if s.Pinned {
			printNote("%s is kept: it is pinned", s.Name)
		}
		return !s.Pinned
	}
	remove := func(ctx context.Context, host *client.Client, name string) error {
		result, err := client.Call(ctx, host, protocol.SandboxRemove, protocol.RemoveParams{Sandbox: name, Force: force})
		return report(c, result, err, func(r protocol.RemoveResult) { printRemoval(name, r) })
	}
	return c.onSeveral(cmd, "remove all of this project's that are not pinned", isUnpinned, remove)
}

func printRemoval(name string, result protocol.RemoveResult) {
	if result.Sandbox == nil {
		printNote("there is no sandbox %q to remove", name)
		return
	}
	if result.Task != "" {
		printNote("the worktree for %s is deleted, and the rest of %s stays", result.Task, result.Sandbox.Name)
	} else {
		printName(*result.Sandbox)
	}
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
			printNote("not landed: %s", work)
		}
	}
	if !result.Purged {
		printNote("its files are kept: `berth restore %s` brings it back, `berth rm --force %[1]s` deletes them", name)
	}
}

func (c *cli) restoreCommand() *cobra.Command {
	var params protocol.RestoreParams
	cmd := &cobra.Command{
		Use:               "restore NAME",
		Short:             "Bring a removed sandbox back",
		Long:              "Bring a removed sandbox back and start it. Of several with one name, the last removed is taken; an id picks another.",
		Example:           "  berth restore fix\n  berth restore fix --as old-fix",
		Args:              wantArgs(1, 1, "the name of a removed sandbox"),
		RunE:              request(c, protocol.SandboxRestore, flagsAndArg(&params, &params.Sandbox), printName),
		ValidArgsFunction: c.names(protocol.ListParams{Removed: true}, false),
	}
	cmd.Flags().StringVar(&params.Name, "as", "", "restore it under another `NAME`")
	return c.withJSON(c.withOptionalName(cmd, 0, protocol.ListParams{Removed: true}))
}

func (c *cli) pruneCommand() *cobra.Command {
	var params protocol.PruneParams
	cmd := &cobra.Command{
		Use:   "prune",
		Short: "Remove old sandboxes, and delete what has expired or is left over",
		Long: "Remove sandboxes as rm does, by the rules of the flags or else of the config. None is taken that is in use or pinned.\n" +
			"A removed sandbox expires after 14 days, but keeps a checkpoint of work that has not landed. A run's log goes after 30.",
		Example: "  berth prune --idle 7d --dry-run\n  berth prune --merged",
		Args:    noArgs,
		RunE: request(c, protocol.SandboxPrune, flagsOnly(&params), func(result protocol.PruneResult) { printPruned(result, params) },
			func(result protocol.PruneResult) error { return failIf(len(result.Failed) > 0) }),
	}
	flags := cmd.Flags()
	millisecondFlag(flags, "idle", "remove those that have not been used for this `DURATION`, such as 7d", false,
		func(ms int64) { params.IdleMs = ms })
	millisecondFlag(flags, "max-age", "remove those that were created this `DURATION` ago", false, func(ms int64) { params.MaxAgeMs = ms })
	flags.BoolVar(&params.Merged, "merged", false, "remove those whose commits are all merged, and that have no other work")
	flags.BoolVarP(&params.All, "all", "a", false, "take in every project")
	flags.BoolVarP(&params.DryRun, "dry-run", "n", false, "only say what would go")
	flags.BoolVarP(&params.Force, "force", "f", false, "also delete files that have lost their sandbox's record")
	return c.withJSON(cmd)
}

func printPruned(result protocol.PruneResult, params protocol.PruneParams) {
	name := func(p protocol.Pruned) string {
		if params.All && p.Project != "" {
			return p.Name + " in " + p.Project
		}
		return p.Name
	}
	isSandbox := func(p protocol.Pruned) bool { return p.Kind == protocol.PrunedSandbox }
	var rows [][]string
	for _, p := range result.Pruned {
		verbs := map[bool][2]string{true: {"removed", "would remove"}, false: {"deleted", "would delete"}}[isSandbox(p)]
		if p.Kind == protocol.PrunedExpired && len(p.Lacks) > 0 {
			verbs, p.Reason = [2]string{"expired", "would expire"}, p.Reason+"; its last checkpoint is kept for `berth restore`"
		}
		if params.DryRun {
			verbs[0] = verbs[1]
		}
		rows = append(rows, []string{verbs[0], name(p), p.Reason})
	}
	printTable(rows)
	for _, p := range result.Pruned {
		if p.KeptBranch != "" {
			printNote("%s: the branch %s has commits that are not merged, and is kept", name(p), p.KeptBranch)
		}
		for _, work := range p.Lacks {
			printNote("%s: not landed: %s", name(p), work)
		}
	}
	for _, p := range result.Kept {
		printNote("%s is kept: %s", name(p), p.Reason)
	}
	for _, p := range result.Failed {
		printError(fmt.Errorf("%s: %s", name(p), p.Reason))
	}
	switch {
	case len(result.Pruned)+len(result.Kept)+len(result.Failed) == 0 && params.IdleMs+params.MaxAgeMs == 0 && !params.Merged:
		printNote("nothing is due; --idle, --max-age and --merged choose sandboxes, as does [prune] in the config")
	case len(result.Pruned)+len(result.Kept)+len(result.Failed) == 0:
		printNote("nothing is due")
	case slices.ContainsFunc(result.Pruned, isSandbox) && !params.DryRun:
		printNote("`berth restore NAME` brings a sandbox back")
	}
}

func (c *cli) pinCommand(use, short string, pinned bool) *cobra.Command {
	params := protocol.PinParams{Pinned: pinned}
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use: use + " NAME", Short: short, Example: "  berth " + use + " fix",
		RunE: request(c, protocol.SandboxPin, flagsAndArg(&params, &params.Sandbox), printName),
	}))
}
