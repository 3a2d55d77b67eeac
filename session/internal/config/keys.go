package config

import (
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/agnivade/levenshtein"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

var (
	durationType = reflect.TypeFor[Duration]()
	hookType     = reflect.TypeFor[Hook]()
)

func isTable(t reflect.Type) bool { return t.Kind() == reflect.Struct && t != durationType }

func isWhole(field reflect.StructField) bool {
	_, whole := field.Tag.Lookup("whole")
	return whole
}

// foundFields spares a listing the search for each setting of each sandbox.
var foundFields sync.Map

// fields lists a table's fields, with those of the structs that it embeds.
func fields(table reflect.Type) []reflect.StructField {
	if found, ok := foundFields.Load(table); ok {
		return found.([]reflect.StructField)
	}
	found := slices.DeleteFunc(reflect.VisibleFields(table), func(field reflect.StructField) bool { return field.Anonymous })
	foundFields.Store(table, found)
	return found
}

// optionOf is zero for a key that is not one of protocol.Options.
func optionOf(key string) protocol.OptionSpec {
	if i := slices.IndexFunc(protocol.OptionSpecs, func(spec protocol.OptionSpec) bool { return spec.Key == key }); i >= 0 {
		return protocol.OptionSpecs[i]
	}
	return protocol.OptionSpec{}
}

// BackendField returns the field of a key in a backend's own table, if it is such a key.
func BackendField(key string) (reflect.StructField, bool) {
	table, name, _ := strings.Cut(key, ".")
	for _, field := range fields(reflect.TypeFor[backends.Tables]()) {
		if field.Tag.Get("toml") == table && name != "" {
			return fieldNamed(field.Type, name), true
		}
	}
	return reflect.StructField{}, false
}

// fieldNamed finds a table's field by its key, or one that has none by its own name.
func fieldNamed(table reflect.Type, key string) reflect.StructField {
	for _, field := range fields(table) {
		if field.Name == key || field.Tag.Get("toml") == key {
			return field
		}
	}
	panic("the config has no key " + key)
}

var ownName = lazy.Regexp(`^(agents|services)\.[^.]+\.`)

func anyName(key string) string { return ownName().ReplaceAllString(key, "$1.NAME.") }

// Keys describes the type of every key, by its dotted name.
func Keys() map[string]string {
	keys := map[string]string{}
	var walk func(prefix string, table reflect.Type)
	walk = func(prefix string, table reflect.Type) {
		for _, field := range fields(table) {
			key := prefix + field.Tag.Get("toml")
			if key == prefix+"-" {
				continue
			}
			keys[key] = typeNames[field.Type.Kind()]
			switch {
			case field.Type == durationType || field.Type == reflect.PointerTo(durationType):
				keys[key] = `a duration such as "10m"`
			case field.Type == reflect.SliceOf(hookType):
				keys[key] = `a list of commands, such as ["npm ci", { run = "make", timeout = "5m" }]`
			case field.Type.Kind() == reflect.Struct:
				walk(key+".", field.Type)
			case field.Type.Kind() == reflect.Map:
				walk(key+".NAME.", field.Type.Elem())
			}
		}
	}
	walk("", reflect.TypeFor[File]())
	return keys
}

var typeNames = map[reflect.Kind]string{
	reflect.String: "text in quotes", reflect.Slice: `a list such as ["a", "b"]`, reflect.Pointer: "true or false",
	reflect.Float64: "a number", reflect.Int64: "a whole number", reflect.Int: "a whole number",
	reflect.Struct: "a [table]", reflect.Map: "a [table]",
}

// nearest also finds a key that was put in the wrong table.
func nearest(unknown string) string {
	leaf := func(key string) string { return key[strings.LastIndex(key, ".")+1:] }
	best, least := "", 0
	for key := range Keys() {
		distance := levenshtein.ComputeDistance(unknown, key) + 4*levenshtein.ComputeDistance(leaf(unknown), leaf(key))
		if leaf(unknown) != leaf(key) {
			distance += 8
		}
		if best == "" || distance < least || distance == least && key < best {
			best, least = key, distance
		}
	}
	return best
}
