package config

import (
	"reflect"
	"strings"
	"sync"

	"github.com/agnivade/levenshtein"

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

type tableKey struct {
	table reflect.Type
	key   string
}

// foundFields spares a listing the search for each setting of each sandbox.
var foundFields sync.Map

// fieldNamed finds a table's field by its key, or one that has none by its own name.
func fieldNamed(table reflect.Type, key string) reflect.StructField {
	if field, found := foundFields.Load(tableKey{table, key}); found {
		return field.(reflect.StructField)
	}
	for field := range table.Fields() {
		if field.Tag.Get("toml") == key || field.Name == key {
			foundFields.Store(tableKey{table, key}, field)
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
		for field := range table.Fields() {
			key := prefix + field.Tag.Get("toml")
			if key == "-" {
				continue
			}
			switch keys[key] = typeNames[field.Type.Kind()]; {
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
	reflect.Float64: "a number", reflect.Int64: "a whole number", reflect.Int: "a whole number", reflect.Struct: "a [table]", reflect.Map: "a [table]",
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
