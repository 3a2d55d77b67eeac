package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
)

// choices are the values that a shell offers for a flag of that name, on any verb.
var choices = map[string]string{
	"backend": "native docker microvm sbx", "checkout": "worktree shared clone mountless", "network": "proxy none direct", "template": "blank loop implement-and-review",
}

func offerChoices(root *cobra.Command) {
	for _, cmd := range root.Commands() {
		for name, values := range choices {
			if cmd.Flags().Lookup(name) != nil {
				_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(strings.Fields(values), cobra.ShellCompDirectiveNoFileComp)) // it has none yet
			}
		}
	}
}

// showSwitchesPlainly takes out what the library adds to each of them, and keeps the columns.
func showSwitchesPlainly(root *cobra.Command) {
	const added = "[=true|false]"
	usual := root.UsageFunc()
	root.SetUsageFunc(func(cmd *cobra.Command) error {
		var text strings.Builder
		out := cmd.OutOrStderr()
		cmd.SetOut(&text)
		err := usual(cmd)
		cmd.SetOut(out)
		fmt.Fprint(out, strings.ReplaceAll(text.String(), added, strings.Repeat(" ", len(added))))
		return err
	})
}
