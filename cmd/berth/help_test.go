//go:build linux

package main

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func TestEveryVerbHasAnExampleAndIsInTheManual(t *testing.T) {
	manual := rig.ReadFile(t, "../../docs/cli.md") + rig.ReadFile(t, "../../docs/configuration.md")
	var check func(*cobra.Command)
	check = func(cmd *cobra.Command) {
		if cmd.Hidden {
			return
		}
		wantIn(t, cmd.Example, "berth ")
		names := []string{cmd.CommandPath()}
		cmd.Flags().VisitAll(func(flag *pflag.Flag) { names = append(names, "--"+flag.Name) })
		for _, name := range names {
			equal(t, name+" is in the manual", strings.Contains(manual, name), true)
		}
		for _, child := range cmd.Commands() {
			check(child)
		}
	}
	check(newRoot())
}

func TestEveryOptionHasAFlag(t *testing.T) {
	var options protocol.Options
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	optionFlags(flags, &options)
	flags.VisitAll(func(flag *pflag.Flag) { rig.Must(t, flag.Value.Set("1")) })
	for _, field := range reflect.VisibleFields(reflect.TypeOf(options)) {
		equal(t, "a flag sets "+field.Name, reflect.ValueOf(options).FieldByIndex(field.Index).IsZero(), false)
	}
}

func TestUsageCompletionAndDoctor(t *testing.T) {
	w := parallelWorld(t, "native")
	w.fails(2, argv("creat"), "unknown command", "create")
	w.fails(2, argv("host"), "status or stop")
	wantIn(t, w.ok("version"), "berth ", "linux/")
	w.create("fix", "shared")
	wantIn(t, w.ok("__complete", "exec", ""), "fix\trunning")
	equal(t, "the path", w.ok("path", "fix"), w.project)
	wantIn(t, w.ok("ls"), "NAME", "fix", "running", "native", "shared")
	wantIn(t, w.ok("inspect", "fix"), "fix.my-project.berth")
	wantIn(t, w.ok("doctor"), "ok       native", "warning  docker", "start it")
}

func TestSwitchesArePlainAndChoicesAreCompleted(t *testing.T) {
	w := parallelWorld(t, "native")
	if help := w.ok("exec", "--help"); !strings.Contains(help, "--detach  ") || strings.Contains(help, "true|false") {
		t.Error(help)
	}
	can := decode[protocol.InitializeResult](t, w.spawn().call("initialize", obj{"rootUri": w.rootURI()})).Capabilities
	equal(t, "the backends", choices["backend"], strings.Join(can.Backends, " "))
	equal(t, "the checkouts", fmt.Sprint(slices.Sorted(strings.FieldsSeq(choices["checkout"]))), fmt.Sprint(slices.Sorted(slices.Values(can.Checkouts))))
	wantIn(t, w.ok("__complete", "run", "--network", ""), "proxy\nnone\ndirect")
}
