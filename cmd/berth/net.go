package main

import (
	"context"
	"fmt"
	"net"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) netCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:     "net",
		Short:   "See where a sandbox connects, and change where it may",
		Example: "  berth net log fix\n  berth net allow fix example.com",
	}, onRule(c, protocol.NetLog, printNetLog, &cobra.Command{
		Use:     "log NAME [RULE]",
		Short:   "List the destinations that a sandbox has tried, or those that a rule matches",
		Example: "  berth net log fix\n  berth net log fix '*.example.com'",
	}), onRule(c, protocol.NetAllow, printRules, &cobra.Command{
		Use:     "allow NAME [RULE]",
		Short:   "Open a host, a domain or an address range at once, and print the rules",
		Example: "  berth net allow fix example.com:443\n  berth net allow fix 10.1.0.0/16",
	}), onRule(c, protocol.NetDeny, printRules, &cobra.Command{
		Use:     "deny NAME [RULE]",
		Short:   "Close one at once, with its open connections, and print the rules",
		Example: "  berth net deny fix '*.example.com'",
	}))
}

func onRule[R any](c *cli, method protocol.Request[protocol.NetParams, R], plain func(R), cmd *cobra.Command) *cobra.Command {
	cmd.Args = wantArgs(1, 2, "the name of a sandbox")
	cmd.RunE = c.connected(func(ctx context.Context, host *client.Client, args []string) error {
		if len(args) == 2 && args[1] == "" {
			return usageError("the rule is empty")
		}
		result, err := client.Call(ctx, host, method, protocol.NetParams{Sandbox: args[0], Rule: strings.Join(args[1:], "")})
		return report(c, result, err, plain)
	})
	return c.reporting(c.onSandbox(cmd))
}

func printNetLog(log protocol.NetEntries) {
	rows := [][]string{{"LAST", "VERDICT", "DESTINATION", "COUNT", "REASON"}}
	for _, e := range log.Entries {
		rows = append(rows, []string{ago(e.LastAt), string(e.Verdict), net.JoinHostPort(e.Host, fmt.Sprint(e.Port)), fmt.Sprint(e.Count), e.Reason})
	}
	printTable(rows)
}

func printRules(rules protocol.NetRules) {
	var rows [][]string
	for _, rule := range rules.Deny {
		rows = append(rows, []string{"deny", rule})
	}
	for _, rule := range rules.Allow {
		rows = append(rows, []string{"allow", rule})
	}
	if !rules.Listed {
		rows = append(rows, []string{"allow", "every public host"})
	}
	printTable(append(rows, []string{"deny", "all else"}))
}
