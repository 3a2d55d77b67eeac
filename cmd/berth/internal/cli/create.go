package cli

import (
	"context"
	"fmt"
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
		Args: wantArgs(0, 1, ""),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			if len(args) == 1 {
				params.Name = args[0]
			}
			sandbox, err := client.Call(ctx, host, protocol.SandboxCreate, params)
			return report(c, sandbox, err, printName)
		}),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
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
	flags.StringVar(&o.Backend, "backend", "", "how to isolate: native (the default on Linux), docker, microvm or sbx")
	flags.StringVar((*string)(&o.Checkout), "checkout", "", "where the code lives: worktree (the default), shared, clone or mountless")
	flags.StringVar(&o.Image, "image", "", "the Linux image, or a template for sbx (default the project's, or the backend's own)")
	flags.StringVar(&o.Dockerfile, "dockerfile", "", "build the image from this `FILE`")
	flags.StringVar(&o.Runtime, "runtime", "", "the engine's OCI `RUNTIME`, such as runsc for gVisor")
	flags.StringArrayVar(&o.Setup, "setup", nil, "run this shell `COMMAND` inside after creation")
	switchFlag(flags, &o.Cache, "cache", "share one package cache with the project's other sandboxes")
	flags.StringArrayVarP((*[]string)(&o.Env), "env", "e", nil, "set `NAME[=VALUE]` for every command; a bare name passes yours")
	flags.StringVar((*string)(&o.Network), "network", "", "proxy (the default: public addresses, through the host), none or direct")
	flags.StringArrayVar(&o.Mounts, "mount", nil, "show a host path inside: `PATH[:TARGET][:ro]`")
	flags.StringArrayVar(&o.Copy, "copy", nil, "copy untracked files that match `GLOB` into the checkout")
	flags.StringArrayVar(&o.Hide, "hide", nil, "keep untracked files that match `GLOB` from the sandbox")
	flags.StringArrayVar(&o.Private, "private", nil, "give the sandbox its own directories at `GLOB`, such as **/node_modules")
	switchFlag(flags, &o.GitGuard, "git-guard", "keep the hooks and config of writable repositories read-only; =false turns that off")
	flags.StringArrayVar(&o.Allow, "allow", nil, "close all hosts but the agent's own and those of such a `RULE`, as in *.example.com:443")
	flags.StringArrayVar(&o.Deny, "deny", nil, "close the hosts of this `RULE`")
	flags.StringArrayVar(&o.GitCredentials, "git-credential", nil, "lend git and gh your credential for `HOST`")
	flags.StringArrayVar((*[]string)(&o.HostPorts), "host-port", nil, "relay `[HOST:]PORT` from the same port on the sandbox's loopback")
	flags.StringArrayVar((*[]string)(&o.Ports), "port", nil, "publish `[HOSTPORT:]PORT` on your loopback")
	switchFlag(flags, &o.SSHAgent, "ssh-agent", "let the sandbox sign with the keys in your SSH agent")
	flags.StringVar(&o.Profile, "profile", "", "share the agents' logins of this `PROFILE`, or none (default \"default\")")
	switchFlag(flags, &o.ShareConfig, "share-config", "copy in your instructions and skills for agents")
	flags.StringArrayVar(&o.Dotfiles, "dotfile", nil, "copy in this `PATH` of your home")
	flags.Float64Var(&o.CPUs, "cpus", 0, "use at most `N` cpus")
	flags.Func("memory", "use at most `SIZE` of memory, such as 4g", func(text string) error {
		return o.Memory.UnmarshalText([]byte(text))
	})
	flags.Int64Var(&o.Pids, "pids", 0, "run at most `N` processes and threads")
}

// switchFlag leaves its value nil unless it is given, so that the config can decide.
func switchFlag(flags *pflag.FlagSet, value **bool, name, usage string) {
	flags.BoolFunc(name, usage, func(text string) error {
		on, err := strconv.ParseBool(text)
		*value = &on
		return err
	})
}
