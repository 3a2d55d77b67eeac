package protocol_test

import (
	"encoding/json"
	"flag"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/berth/berth/rpc/protocol"
)

var update = flag.Bool("update", false, "rewrite docs/protocol.schema.json")

const schemaFile = "../../docs/protocol.schema.json"

type obj = map[string]any

// source is what only the package's text tells: comments, and each type's constants.
type source struct {
	comments map[string]string // by Type or Type.Field
	values   map[string][]string
}

func readSource(t *testing.T) source {
	s := source{map[string]string{}, map[string][]string{}}
	names, _ := filepath.Glob("*.go")
	for _, name := range names {
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.ParseComments)
		if err != nil {
			t.Fatal(err)
		}
		for _, decl := range file.Decls {
			if group, ok := decl.(*ast.GenDecl); ok && file.Name.Name == "protocol" {
				s.read(group)
			}
		}
	}
	return s
}

func (s source) read(group *ast.GenDecl) {
	text := func(doc *ast.CommentGroup) string { return strings.Join(strings.Fields(doc.Text()), " ") }
	for _, spec := range group.Specs {
		switch spec := spec.(type) {
		case *ast.TypeSpec:
			s.comments[spec.Name.Name] = text(group.Doc)
			if fields, ok := spec.Type.(*ast.StructType); ok {
				for _, field := range fields.Fields.List {
					for _, name := range field.Names {
						s.comments[spec.Name.Name+"."+name.Name] = text(field.Doc)
					}
				}
			}
		case *ast.ValueSpec:
			if typeName, ok := spec.Type.(*ast.Ident); ok && group.Tok == token.CONST {
				if value, err := strconv.Unquote(spec.Values[0].(*ast.BasicLit).Value); err == nil {
					s.values[typeName.Name] = append(s.values[typeName.Name], value)
				}
			}
		}
	}
}

var special = map[reflect.Type]obj{
	reflect.TypeFor[time.Time]():       {"type": "string", "format": "date-time"},
	reflect.TypeFor[[]byte]():          {"type": "string", "contentEncoding": "base64"},
	reflect.TypeFor[json.RawMessage](): {},
	reflect.TypeFor[*protocol.Empty](): {"type": "null"},
	reflect.TypeFor[protocol.Size]():   {"type": []string{"integer", "string"}},
	reflect.TypeFor[protocol.Ports]():  {"type": "array", "items": obj{"type": []string{"integer", "string"}}},
	reflect.TypeFor[protocol.Env](): {
		"type": []string{"array", "object"}, "items": obj{"type": "string"}, "additionalProperties": obj{"type": "string"},
	},
}

func (s source) schema(t reflect.Type, defs obj) obj {
	out := obj{}
	switch kind := t.Kind(); {
	case special[t] != nil:
		for key, value := range special[t] {
			out[key] = value
		}
	case kind == reflect.Pointer:
		return s.schema(t.Elem(), defs)
	case kind == reflect.Slice:
		out = obj{"type": "array", "items": s.schema(t.Elem(), defs)}
	case kind == reflect.Struct:
		def := obj{"type": "object", "description": s.comments[t.Name()], "properties": obj{}, "required": []string{}}
		s.addFields(t, def, defs)
		defs[t.Name()], out["$ref"] = def, "#/$defs/"+t.Name()
	case kind == reflect.String && s.values[t.Name()] != nil:
		out["enum"] = s.values[t.Name()]
	case kind == reflect.String:
		out["type"] = "string"
	case kind == reflect.Bool:
		out["type"] = "boolean"
	case kind == reflect.Float64:
		out["type"] = "number"
	default:
		out["type"] = "integer"
	}
	return out
}

func (s source) addFields(t reflect.Type, def, defs obj) {
	for field := range t.Fields() {
		if field.Anonymous {
			s.addFields(field.Type, def, defs)
			continue
		}
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		property := s.schema(field.Type, defs)
		if comment := s.comments[t.Name()+"."+field.Name]; comment != "" {
			property["description"] = comment
		}
		if def["properties"].(obj)[name] = property; options == "" {
			def["required"] = append(def["required"].([]string), name)
		}
	}
}

func TestTheSchemaIsTrueToTheTypes(t *testing.T) {
	s, defs, methods := readSource(t), obj{}, obj{}
	for _, signature := range protocol.Catalog() {
		parts := obj{"params": s.schema(signature.Params, defs)}
		if signature.Result != nil {
			parts["result"] = s.schema(signature.Result, defs)
		}
		methods[signature.Method] = obj{"type": "object", "properties": parts}
	}
	s.schema(reflect.TypeFor[protocol.ErrorData](), defs)
	want, err := json.MarshalIndent(obj{
		"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "The berth protocol",
		"description": "Each property is a method, with its params and, unless it is a notification, its result.",
		"type":        "object", "properties": methods, "$defs": defs,
	}, "", "  ")
	if want = append(want, '\n'); err == nil && *update {
		err = os.WriteFile(schemaFile, want, 0o644)
	}
	if got, _ := os.ReadFile(schemaFile); err != nil || string(got) != string(want) {
		t.Fatalf("the schema is out of date (%v); run: go test ./rpc/protocol -update", err)
	}

	var parsed jsonschema.Schema
	if err := json.Unmarshal(want, &parsed); err != nil {
		t.Fatal(err)
	}
	resolved, err := parsed.Resolve(nil)
	if err != nil {
		t.Fatal(err)
	}
	run := func(params obj) error { return resolved.Validate(obj{"exec/run": obj{"params": params}}) }
	if good, bad := run(obj{"sandbox": "a", "command": []any{"ls"}}), run(obj{"sandbox": "a"}); good != nil || bad == nil {
		t.Errorf("a validator says %v of good params and %v of bad ones", good, bad)
	}
}

func TestEveryMethodAndErrorKindIsInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../docs/protocol.md")
	names := readSource(t).values["Kind"]
	for _, signature := range protocol.Catalog() {
		names = append(names, signature.Method)
	}
	for _, name := range names {
		if !strings.Contains(string(manual), "`"+name+"`") {
			t.Errorf("%s is not in the manual (%v)", name, err)
		}
	}
}
