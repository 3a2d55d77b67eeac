package config

import (
	"cmp"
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

// foundFields caches the result of fields, which listing sandboxes needs for every setting of each.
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

// nearest returns the known key that is most like an unknown one, even if that was put in the wrong table.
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

type object = map[string]any

// Schema is a JSON Schema of a config file, in draft 7, which editors' TOML plugins read.
func Schema(choices Choices) map[string]any {
	schema := schemaOf(reflect.TypeFor[File](), "", choices)
	schema["$schema"], schema["title"] = "http://json-schema.org/draft-07/schema#", "berth config"
	schema["properties"].(object)["agent"].(object)["examples"] = choices.Adapters
	return schema
}

func schemaOf(t reflect.Type, key string, choices Choices) object {
	switch t {
	case durationType:
		return object{"type": "string", "pattern": `^ *(0|([0-9.]+ *(ms|[smhdwSHDW]) *)+) *$`}
	case reflect.TypeFor[protocol.Size](), reflect.TypeFor[word]():
		return object{"type": []string{"string", "integer"}}
	}
	switch t.Kind() {
	case reflect.Pointer:
		return schemaOf(t.Elem(), key, choices)
	case reflect.Slice:
		return object{"type": "array", "items": schemaOf(t.Elem(), key, choices)}
	case reflect.Map:
		return object{"type": "object", "additionalProperties": schemaOf(t.Elem(), key+".NAME", choices)}
	case reflect.Struct:
		return tableSchema(t, key, choices)
	case reflect.Bool:
		return object{"type": "boolean"}
	case reflect.Float64:
		return object{"type": "number", "minimum": 0}
	case reflect.Int, reflect.Int64:
		return object{"type": "integer", "minimum": 0}
	}
	if values := choices.of(key); values != nil {
		return object{"type": "string", "enum": values}
	}
	return object{"type": "string"}
}

func tableSchema(t reflect.Type, prefix string, choices Choices) object {
	if prefix != "" {
		prefix += "."
	}
	properties := object{}
	for _, field := range fields(t) {
		if key := field.Tag.Get("toml"); key != "-" {
			property := schemaOf(field.Type, prefix+key, choices)
			property["description"], properties[key] = cmp.Or(field.Tag.Get("doc"), optionOf(prefix+key).Doc), property
		}
	}
	table := object{"type": "object", "properties": properties, "additionalProperties": false}
	if t == hookType {
		table["type"], table["required"] = []string{"string", "object"}, []string{"run"}
	}
	return table
}
