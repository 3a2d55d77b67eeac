package protocol_test

import (
	"reflect"
	"slices"
	"testing"

	"github.com/berth/berth/rpc/protocol"
)

func TestEveryOptionIsDescribedOnce(t *testing.T) {
	described := 0
	for _, field := range reflect.VisibleFields(reflect.TypeFor[protocol.Options]()) {
		if field.Anonymous {
			continue
		}
		described++
		i := slices.IndexFunc(protocol.OptionSpecs, func(spec protocol.OptionSpec) bool { return spec.Field == field.Name })
		if i < 0 {
			t.Errorf("%s has no entry in OptionSpecs", field.Name)
			continue
		}
		spec, tag := protocol.OptionSpecs[i], field.Tag.Get("toml")
		if tag != "-" && tag != spec.Key || spec.Flag == "" || spec.Usage == "" || spec.Doc == "" {
			t.Errorf("%s has the toml tag %q, and the entry %+v", field.Name, tag, spec)
		}
	}
	if described != len(protocol.OptionSpecs) {
		t.Errorf("there are %d options and %d entries", described, len(protocol.OptionSpecs))
	}
}
