package cli

import (
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// between returns the part of a page from start to end, or "" if it lacks start.
func between(page, start, end string) string {
	_, rest, _ := strings.Cut(page, start)
	part, _, _ := strings.Cut(rest, end)
	return part
}

// manualOf returns what the manual says of one verb: its row, its table of flags, and the options that it takes.
func manualOf(t *testing.T, cmd *cobra.Command) string {
	commands, options := rig.ReadFile(t, rig.Source("docs/cli.md")), rig.ReadFile(t, rig.Source("docs/configuration.md"))
	rows := regexp.MustCompile("(?m)^\\|.*`"+cmd.CommandPath()+"[ `].*").FindAllString(commands, -1)
	rows = slices.DeleteFunc(rows, func(row string) bool { return !strings.Contains(between(row, "| ", " | "), cmd.CommandPath()) })
	if len(rows) == 0 {
		t.Errorf("%s has no row in the manual", cmd.CommandPath())
	}
	verb := strings.TrimPrefix(cmd.CommandPath(), "berth ")
	if verb == "shell" {
		verb = "exec" // they have one table
	}
	rows = append(rows, regexp.MustCompile("(?m)^\\| Flag of [^|]*`"+verb+"`.*\n(\\|.*\n)*").FindAllString(commands, -1)...)
	if slices.Contains([]string{"create", "run", "agent"}, verb) {
		rows = append(rows, between(options, "## Sandboxes\n", "\n## "))
	}
	if verb == "run" {
		rows = append(rows, between(options, "## Runs\n", "\n## "))
	}
	return strings.Join(rows, "\n")
}

func TestEveryVerbHasAnExampleAndItsFlagsAreInItsPartOfTheManual(t *testing.T) {
	var check func(*cobra.Command)
	check = func(cmd *cobra.Command) {
		if cmd.Hidden {
			return
		}
		if !strings.Contains(cmd.Example, "berth ") {
			t.Errorf("%s has no example", cmd.CommandPath())
		}
		// The introduction has the flags that are common to all verbs.
		manual := between(rig.ReadFile(t, rig.Source("docs/cli.md")), "# Commands", "\n## ")
		if cmd.HasParent() {
			manual += manualOf(t, cmd)
		}
		cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			if !regexp.MustCompile("--" + flag.Name + "[^a-z-]").MatchString(manual) {
				t.Errorf("the manual of %s lacks --%s", cmd.CommandPath(), flag.Name)
			}
		})
		for _, child := range cmd.Commands() {
			check(child)
		}
	}
	check(newRoot(Program{Backends: []string{"native", "docker"}}))
}

func TestEveryOptionHasAFlag(t *testing.T) {
	var options protocol.Options
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	optionFlags(flags, &options)
	flags.VisitAll(func(flag *pflag.Flag) { rig.Must(t, flag.Value.Set("1")) })
	for _, field := range reflect.VisibleFields(reflect.TypeOf(options)) {
		if reflect.ValueOf(options).FieldByIndex(field.Index).IsZero() {
			t.Errorf("no flag sets %s", field.Name)
		}
	}
}
