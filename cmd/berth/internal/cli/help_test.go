package cli

import (
	"reflect"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func TestEveryVerbHasAnExampleAndIsInTheManual(t *testing.T) {
	manual := rig.ReadFile(t, "../../../../docs/cli.md") + rig.ReadFile(t, "../../../../docs/configuration.md")
	var check func(*cobra.Command)
	check = func(cmd *cobra.Command) {
		if cmd.Hidden {
			return
		}
		if !strings.Contains(cmd.Example, "berth ") {
			t.Errorf("%s has no example", cmd.CommandPath())
		}
		names := []string{cmd.CommandPath()}
		cmd.Flags().VisitAll(func(flag *pflag.Flag) { names = append(names, "--"+flag.Name) })
		for _, name := range names {
			if !strings.Contains(manual, name) {
				t.Errorf("%s is not in the manual", name)
			}
		}
		for _, child := range cmd.Commands() {
			check(child)
		}
	}
	check(newRoot(Program{}))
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
