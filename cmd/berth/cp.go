package main

import (
	"context"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) cpCommand() *cobra.Command {
	var params protocol.CopyParams
	return c.reporting(&cobra.Command{
		Use:   "cp SOURCE DESTINATION",
		Short: "Copy a file or a directory into or out of a sandbox",
		Long: "Copy as `cp -R` does. One side is NAME:PATH, where a relative path starts at the workspace and ~ is the home.\n" +
			"Links are copied, not followed. SOURCE/. copies a directory's contents. Write ./a:b for a host file with a colon.",
		Example: "  berth cp notes.md fix:docs/\n  berth cp fix:dist .",
		Args: cobra.MatchAll(wantArgs(2, 2, "a source and a destination"), func(_ *cobra.Command, args []string) error {
			from, fromInside := splitRemote(args[0])
			to, toInside := splitRemote(args[1])
			switch {
			case fromInside == toInside:
				return usageError("exactly one side of cp must be NAME:PATH")
			case fromInside:
				params = protocol.CopyParams{PathParams: from, HostPath: args[1], Direction: protocol.CopyOut}
			default:
				params = protocol.CopyParams{PathParams: to, HostPath: args[0], Direction: protocol.CopyIn}
			}
			return nil
		}),
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			params.Umask = new(uint32(syscall.Umask(0o077))) // this program makes no file itself
			result, err := client.Call(ctx, host, protocol.FSCopy, params)
			return report(c, result, err, func(protocol.CopyResult) {})
		}),
	})
}

func splitRemote(arg string) (protocol.PathParams, bool) {
	name, path, found := strings.Cut(arg, ":")
	return protocol.PathParams{Sandbox: name, Path: path}, found && name != "" && !strings.Contains(name, "/")
}
