package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) secretCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:     "secret",
		Short:   "Keep the keys of services on the host, where sandboxes use them unseen",
		Example: "  berth secret set anthropic < key.txt",
	}, c.secretSetCommand(), c.reporting(&cobra.Command{
		Use:     "ls",
		Aliases: []string{"list"},
		Short:   "List the stored keys, without their values",
		Example: "  berth secret ls",
		Args:    noArgs,
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			list, err := client.Call(ctx, host, protocol.SecretList, protocol.Empty{})
			return report(c, list, err, printSecrets)
		}),
	}), c.reporting(&cobra.Command{
		Use:     "rm SERVICE",
		Short:   "Forget a key, also for the sandboxes that are running",
		Example: "  berth secret rm anthropic",
		Args:    wantArgs(1, 1, "the name of a service"),
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			list, err := client.Call(ctx, host, protocol.SecretRemove, protocol.SecretParams{Name: args[0]})
			return report(c, list, err, func(protocol.Secrets) {})
		}),
	}))
}

func (c *cli) secretSetCommand() *cobra.Command {
	return c.reporting(&cobra.Command{
		Use:     "set SERVICE [-- COMMAND...]",
		Short:   "Store a key from stdin, or a command that prints it",
		Long:    "Store the key of anthropic, openai, gemini or a service in your config: from stdin, or as a command that prints it when it is needed.",
		Example: "  berth secret set anthropic < key.txt\n  berth secret set openai -- pass show openai",
		Args: func(cmd *cobra.Command, args []string) error {
			// The argument is left out of the message, since it is likely the key.
			if len(beforeDash(cmd, args)) > 1 {
				return usageError("set reads the key from stdin, or takes a command after --")
			}
			return wantArgs(1, 1, "the name of a service")(cmd, beforeDash(cmd, args))
		},
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			params := protocol.SetSecretParams{Name: args[0], Command: args[1:]}
			if len(params.Command) == 0 {
				if params.Value, err = readKey(); err != nil {
					return fmt.Errorf("read the key: %w", err)
				}
			}
			return c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
				list, err := client.Call(ctx, host, protocol.SecretSet, params)
				return report(c, list, err, func(protocol.Secrets) {})
			})(cmd, args)
		},
	})
}

func readKey() (string, error) {
	if !isTerminal(os.Stdin) {
		key, err := io.ReadAll(io.LimitReader(os.Stdin, 1<<20))
		return string(key), err
	}
	fmt.Fprint(os.Stderr, "Key: ")
	defer fmt.Fprintln(os.Stderr)
	key, err := term.ReadPassword(int(os.Stdin.Fd()))
	return string(key), err
}

func printSecrets(list protocol.Secrets) {
	rows := [][]string{{"SERVICE", "FROM", "UPDATED"}}
	for _, secret := range list.Secrets {
		rows = append(rows, []string{secret.Name, cmp.Or(secret.Program, "a stored value"), ago(secret.UpdatedAt)})
	}
	printTable(rows)
}
