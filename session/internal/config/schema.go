package config

import (
	"cmp"
	"reflect"

	"github.com/berth/berth/rpc/protocol"
)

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
