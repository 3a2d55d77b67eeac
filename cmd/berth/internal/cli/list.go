package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/berth/berth/rpc/client"
	"github.com/berth/berth/rpc/protocol"
)

func (c *cli) lsCommand() *cobra.Command {
	var params protocol.ListParams
	cmd := &cobra.Command{
		Use:     "ls",
		Aliases: []string{"list"},
		Short:   "List this project's sandboxes",
		Example: "  berth ls\n  berth ls --all --removed",
		Args:    noArgs,
		RunE: request(c, protocol.SandboxList, flagsOnly(&params), func(list protocol.ListResult) {
			printList(list.Sandboxes, params)
			printPrepared(list.Prepared, params)
		}),
	}
	cmd.Flags().BoolVarP(&params.All, "all", "a", false, "list those of every project")
	cmd.Flags().BoolVar(&params.Removed, "removed", false, "list those that can be restored")
	cmd.Flags().BoolVarP(&params.Size, "size", "s", false, "measure their files")
	return c.withJSON(cmd)
}

func printList(sandboxes []protocol.Sandbox, params protocol.ListParams) {
	rows := [][]string{{
		"NAME", "STATE", "ACTIVITY", "TARGET", "BACKEND", "CHECKOUT", "LAST USED",
		"ID", "BRANCH", "SIZE", "NOTE", "PORTS", "OVERLAP", "PROJECT", "TITLE",
	}}
	for _, s := range sandboxes {
		var id, project, size string
		var notes []string
		if params.Size {
			size = units.BytesSize(float64(s.Size))
		}
		if s.Drift {
			notes = append(notes, "drift")
		}
		if s.Pinned {
			notes = append(notes, "pinned")
		}
		if s.Expired {
			notes = append(notes, "expired")
		}
		if params.All {
			project = s.Project
		}
		// Among these, a name may stand for several.
		if params.All || params.Removed {
			id = s.ID
		}
		rows = append(rows, []string{
			s.Name, string(s.State), inWords(s.Activity), cmp.Or(s.Target, "-"), s.Backend, string(s.Checkout), ago(s.LastUsedAt),
			id, unusualBranch(s), size, strings.Join(notes, ", "), describePorts(s.Ports), overlapping(s), project, shortened(s.Title, maxTitle),
		})
	}
	// A column after LAST USED is left out if it is empty in every row.
	for column, last := len(rows[0])-1, slices.Index(rows[0], "LAST USED"); column > last; column-- {
		empty := !slices.ContainsFunc(rows[1:], func(row []string) bool { return row[column] != "" })
		for i, row := range rows {
			row[column] = cmp.Or(row[column], "-")
			if empty {
				rows[i] = slices.Delete(row, column, column+1)
			}
		}
	}
	printTable(rows)
}

// unusualBranch is "" for the one that the sandbox's name implies.
func unusualBranch(s protocol.Sandbox) string {
	if s.Branch == "berth/"+s.Name {
		return ""
	}
	return s.Branch
}

func printPrepared(prepared []protocol.Prepared, params protocol.ListParams) {
	if len(prepared) == 0 {
		return
	}
	rows := [][]string{{"PREPARED", "LAST USED", "SIZE", "SPARES", "TOTAL", "PROJECT"}}
	for _, p := range prepared {
		total := units.BytesSize(float64(p.Size) * float64(1+p.Spares))
		rows = append(rows, []string{p.What, ago(p.LastUsedAt), units.BytesSize(float64(p.Size)), fmt.Sprint(p.Spares), total, p.Project})
	}
	for i, row := range rows {
		if !params.All {
			rows[i] = row[:len(row)-1]
		}
	}
	fmt.Println()
	printTable(rows)
}

func overlapping(s protocol.Sandbox) string {
	switch len(s.Overlaps) {
	case 0:
		return ""
	case 1:
		return s.Overlaps[0].Path
	}
	return s.Overlaps[0].Path + " and more"
}

func ago(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return strings.ToLower(units.HumanDuration(time.Since(t))) + " ago"
}

func (c *cli) inspectCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use: "inspect NAME", Short: "Describe a sandbox", Example: "  berth inspect fix --json",
		RunE: request(c, protocol.SandboxGet, sandboxArg, printDetails),
	}))
}

func (c *cli) pathCommand() *cobra.Command {
	return c.withJSON(c.onSandbox(&cobra.Command{
		Use:     "path NAME",
		Short:   "Print where a sandbox's files are on the host",
		Example: `  cd "$(berth path fix)"`,
		RunE: c.connected(func(ctx context.Context, host *client.Client, args []string) error {
			s, err := client.Call(ctx, host, protocol.SandboxGet, protocol.SandboxParams{Sandbox: args[0]})
			if err == nil && s.HostPath == "" {
				err = protocol.Errorf(protocol.KindUnsupported, "%s has no files on the host", s.Name).
					WithHint("reach them with `berth cp` or `berth ssh`")
			}
			return report(c, s, err, func(s protocol.Sandbox) { fmt.Println(s.HostPath) })
		}),
	}))
}

func printDetails(s protocol.Sandbox) {
	var limits, detached []string
	forkedFrom := ""
	if s.ForkedFrom != nil {
		forkedFrom = s.ForkedFrom.Sandbox + " at " + s.ForkedFrom.Checkpoint
	}
	for _, command := range s.Detached {
		detached = append(detached, command.Exec+" ("+command.Program+")")
	}
	if s.Limits.CPUs > 0 {
		limits = append(limits, strconv.FormatFloat(s.Limits.CPUs, 'f', -1, 64)+" cpus")
	}
	if s.Limits.Memory > 0 {
		limits = append(limits, units.BytesSize(float64(s.Limits.Memory)))
	}
	if s.Limits.Pids > 0 {
		limits = append(limits, fmt.Sprint(s.Limits.Pids, " pids"))
	}
	printFields(append([][]string{
		{"name", s.Name}, {"id", s.ID}, {"state", string(s.State)}, {"problem", s.Problem},
		{"activity", inWords(s.Activity)}, {"title", s.Title}, {"project", s.Project},
		{"backend", s.Backend}, {"image", s.Image}, {"runtime", s.Runtime}, {"checkout", string(s.Checkout)}, {"branch", s.Branch},
		{"target", s.Target}, {"remote", s.Remote}, {"forked from", forkedFrom},
		{"workspace", s.Workspace}, {"host path", s.HostPath}, {"network", string(s.Network)},
		{"profile", s.Profile}, {"limits", cmp.Or(strings.Join(limits, ", "), "none")}, {"ssh host", s.SSHHost},
		{"ports", describePorts(s.Ports)}, {"detached", strings.Join(detached, ", ")}, {"created", ago(s.CreatedAt)},
		{"last used", ago(s.LastUsedAt)}, {"removed", ago(s.RemovedAt)}, {"pinned", map[bool]string{true: "yes"}[s.Pinned]},
		{"expired", map[bool]string{true: "yes"}[s.Expired]},
	}, labelled("drift", s.Changed)...))
}

// labelled makes a field of each value.
func labelled(name string, values []string) (fields [][]string) {
	for _, value := range values {
		fields = append(fields, []string{name, value})
	}
	return fields
}

// printFields prints the pairs of name and value that have a value.
func printFields(fields [][]string) {
	printTable(slices.DeleteFunc(fields, func(field []string) bool { return field[1] == "" }))
}
