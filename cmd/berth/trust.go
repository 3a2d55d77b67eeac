package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) trustCommand() *cobra.Command {
	var yes, revoke bool
	cmd := &cobra.Command{
		Use:     "trust",
		Short:   "Show what the project's config asks for, and accept it",
		Long:    "Show the settings of the project's config that reach beyond the sandbox, and ask whether to accept them.\nThe answer holds until the file changes.",
		Example: "  berth trust\n  berth trust --yes",
		Args:    noArgs,
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			if yes && revoke {
				return usageError("trust takes --yes or --revoke, not both")
			}
			if revoke {
				trust, err := client.Call(ctx, host, protocol.TrustRevoke, protocol.TrustParams{})
				return report(c, trust, err, func(protocol.Trust) {
					printNote("nothing in this project's config is trusted now; its sandboxes keep what they have")
				})
			}
			trust, err := client.Call(ctx, host, protocol.TrustGet, protocol.TrustParams{})
			if err != nil {
				return err
			}
			if !c.json {
				printAsks(os.Stdout, trust)
			} else if !yes && !trust.Trusted {
				printAsks(os.Stderr, trust)
			}
			if !trust.Trusted {
				trust, err = grant(ctx, host, trust, yes)
			}
			return report(c, trust, err, func(trust protocol.Trust) {
				if len(trust.Asks) == 0 {
					printNote("the project's config asks for nothing that needs trust")
				} else {
					printNote("this config is trusted until it changes")
				}
			})
		}),
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "accept it without asking")
	cmd.Flags().BoolVar(&revoke, "revoke", false, "take the trust back")
	return c.reporting(cmd)
}

func printAsks(out io.Writer, trust protocol.Trust) {
	for _, s := range trust.Asks {
		setting := s.Key + " = " + asTOML(s.Value)
		if s.Dropped {
			setting = "no longer " + setting
		}
		fmt.Fprintf(out, "%s%s\n    %s\n", clearLineOn(out), printable(placeOf(s)+": "+setting), printable(s.NeedsTrust))
		for _, file := range s.Files {
			fmt.Fprintf(out, "    %s:\n", printable(file.Path))
			for line := range strings.Lines(file.Text) {
				fmt.Fprintf(out, "    | %s\n", printableKeeping(strings.TrimSuffix(line, "\n"), "\t"))
			}
		}
	}
}

func clearLineOn(out io.Writer) string {
	if out == os.Stderr {
		return clearLine()
	}
	return ""
}

// grant asks first, unless the answer is known.
func grant(ctx context.Context, host *client.Client, trust protocol.Trust, yes bool) (protocol.Trust, error) {
	refusal := protocol.Errorf(protocol.KindUntrusted, "the config of %s is not trusted", trust.Directory)
	if !yes && !canAsk() {
		return trust, refusal.WithHint("there is no terminal to ask on; `berth trust --yes` accepts it")
	}
	if !yes {
		answer, err := askLine(ctx, "Trust this? [y/N] ")
		if err != nil {
			return trust, err
		}
		if answer = strings.ToLower(answer); answer != "y" && answer != "yes" {
			return trust, refusal
		}
	}
	return client.Call(ctx, host, protocol.TrustGrant, protocol.GrantTrustParams{TrustParams: protocol.TrustParams{Directory: trust.Directory}, Digest: trust.Digest})
}

// askingForTrust runs a verb again once the user has trusted the config that stopped it. Such a verb has done nothing yet.
func askingForTrust(ctx context.Context, host *client.Client, run func() error) error {
	err := run()
	if !protocol.IsKind(err, protocol.KindUntrusted) || len(protocol.AsError(err).Paths) == 0 || !canAsk() {
		return err
	}
	trust, err := client.Call(ctx, host, protocol.TrustGet, protocol.TrustParams{Directory: protocol.AsError(err).Paths[0]})
	if err != nil {
		return err
	}
	printNote("the project's config asks for more than a sandbox gets by default:")
	printAsks(os.Stderr, trust)
	if _, err := grant(ctx, host, trust, false); err != nil {
		return err
	}
	return run()
}
