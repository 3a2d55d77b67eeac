package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) configCommand() *cobra.Command {
	return group(&cobra.Command{Use: "config", Short: "Look at the config", Example: "  berth config show"}, c.reporting(&cobra.Command{
		Use:     "show",
		Short:   "Print each value in effect, and where it comes from",
		Example: "  berth config show",
		Args:    noArgs,
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			config, err := client.Call(ctx, host, protocol.ConfigShow, protocol.Empty{})
			return report(c, config, err, printConfig)
		}),
	}), &cobra.Command{
		Use:     "schema",
		Short:   "Print a JSON Schema of the config, for completion in editors",
		Example: "  berth config schema > berth.schema.json",
		Args:    noArgs,
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			schema, err := client.Call(ctx, host, protocol.ConfigSchema, protocol.Empty{})
			if err != nil {
				return err
			}
			out := json.NewEncoder(os.Stdout)
			out.SetIndent("", "  ")
			return out.Encode(schema)
		}),
	})
}

func printConfig(config protocol.Config) {
	rows, waiting := [][]string{{"KEY", "VALUE", "FROM"}}, false
	for _, s := range config.Settings {
		from := placeOf(s)
		switch waiting = waiting || s.Untrusted; {
		case s.Dropped:
			from += " (taken out, not trusted)"
		case s.Untrusted:
			from += " (not trusted)"
		}
		rows = append(rows, []string{s.Key, asTOML(s.Value), from})
	}
	printTable(rows)
	for _, note := range config.Notes {
		printNote("%s", note)
	}
	if waiting {
		printNote("no sandbox can be made until `berth trust` has accepted what is not trusted")
	}
}

func placeOf(s protocol.Setting) string {
	if s.Line == 0 {
		return nearby(s.Source)
	}
	return fmt.Sprintf("%s:%d", nearby(s.Source), s.Line)
}

// nearby shortens a path below the current directory.
func nearby(path string) string {
	dir, _ := os.Getwd() // without it, the path stays whole
	if short, err := filepath.Rel(dir, path); err == nil && filepath.IsLocal(short) && dir != "/" {
		return short
	}
	return path
}

func asTOML(value any) string {
	if table, ok := value.(map[string]any); ok {
		var pairs []string
		for _, key := range slices.Sorted(maps.Keys(table)) {
			pairs = append(pairs, key+" = "+asTOML(table[key]))
		}
		return "{ " + strings.Join(pairs, ", ") + " }"
	}
	var text bytes.Buffer
	out := json.NewEncoder(&text)
	out.SetEscapeHTML(false)
	_ = out.Encode(value) // it came as JSON
	return strings.TrimSpace(text.String())
}

func (c *cli) initCommand() *cobra.Command {
	var params protocol.InitParams
	cmd := &cobra.Command{
		Use:     "init",
		Short:   "Write .berth/ for this project: a config, a prompt and, for docker, a Dockerfile",
		Long:    "Write the files that .berth/ lacks, and change none that is there. The project's package manager decides setup and private.",
		Example: "  berth init\n  berth init --template loop --agent claude --backend docker --cache",
		Args:    noArgs,
		RunE: c.connected(func(ctx context.Context, host *client.Client, _ []string) error {
			result, err := client.Call(ctx, host, protocol.ProjectInit, params)
			return report(c, result, err, printInit)
		}),
	}
	cmd.Flags().StringVar(&params.Template, "template", "", "blank (the default), loop or implement-and-review")
	cmd.Flags().StringSliceVar(&params.Agents, "agent", nil, "the project's `AGENT`; a second one reviews, and all go in the Dockerfile")
	cmd.Flags().StringVar(&params.Backend, "backend", "", "the project's backend")
	cmd.Flags().BoolVar(&params.Cache, "cache", false, "give the project's sandboxes one package cache")
	_ = cmd.RegisterFlagCompletionFunc("agent", c.agentNames) // fails only for a flag that is not there
	return c.reporting(cmd)
}

func printInit(result protocol.InitResult) {
	next := `berth run --arg TASK="..."`
	for _, path := range result.Created {
		if fmt.Println(printable(nearby(path))); strings.HasSuffix(path, ".sh") {
			next = nearby(path) + ` NAME "TASK"`
		}
	}
	for _, path := range result.Kept {
		printNote("%s is there already, and is kept", nearby(path))
	}
	if len(result.Kept) > 0 {
		return
	}
	if len(result.Detected) > 0 {
		printNote("setup is filled in for %s", strings.Join(result.Detected, " and "))
	}
	printNote("commit these for your team, and start with: %s", next)
}
