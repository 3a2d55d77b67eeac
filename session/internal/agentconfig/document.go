package agentconfig

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"path"
	"reflect"
	"slices"

	"github.com/pelletier/go-toml/v2"
	"github.com/tailscale/hujson"

	"github.com/berth/berth/rpc/protocol"
)

// object is a table of settings that keeps their order, on which opencode's permissions depend.
// A value is an *object, a []any, or what the parser gave for a plain one.
type object struct {
	names  []string
	values map[string]any
}

func newObject() *object { return &object{values: map[string]any{}} }

func (o *object) set(name string, value any) {
	if _, known := o.values[name]; !known {
		o.names = append(o.names, name)
	}
	o.values[name] = value
}

// remove takes out the setting that keys lead to, and reports whether it was there.
func (o *object) remove(keys []string) bool {
	value, found := o.values[keys[0]]
	if len(keys) > 1 {
		below, isTable := value.(*object)
		return isTable && below.remove(keys[1:])
	}
	delete(o.values, keys[0])
	o.names = slices.DeleteFunc(o.names, func(name string) bool { return name == keys[0] })
	return found
}

// maxNesting bounds the depth of a JSON file, which may be a sandbox's.
const maxNesting = 64

var (
	errNoSettings     = errors.New("it is not valid JSON or TOML")
	errNoPropertyList = errors.New("it is not a valid property list")
)

// parse reads TOML, or JSON that may have comments, by the file's name. Its error quotes nothing, since that might be a secret.
func parse(name string, text []byte) (*object, error) {
	text = protocol.DecodeText(text)
	if len(bytes.TrimSpace(text)) == 0 {
		return newObject(), nil
	}
	var value any
	var err error
	if path.Ext(name) == ".toml" {
		var table map[string]any
		err = toml.Unmarshal(text, &table)
		value = fromTOML(table)
	} else if text, err = hujson.Standardize(bytes.Clone(text)); err == nil {
		decoder := json.NewDecoder(bytes.NewReader(text))
		decoder.UseNumber()
		value, err = decodeJSON(decoder, maxNesting)
	}
	if top, ok := value.(*object); ok && err == nil {
		return top, nil
	}
	return nil, errNoSettings
}

// hasComments may also be true for a TOML file that has none.
func hasComments(name string, text []byte) bool {
	if path.Ext(name) == ".toml" {
		return bytes.HasPrefix(text, []byte("#")) || bytes.Contains(text, []byte("\n#")) || bytes.Contains(text, []byte(" #"))
	}
	return !json.Valid(text)
}

func decodeJSON(decoder *json.Decoder, depth int) (any, error) {
	token, err := decoder.Token()
	if _, opens := token.(json.Delim); err != nil || !opens {
		return token, err
	}
	if depth == 0 {
		return nil, errNoSettings
	}
	members, items := newObject(), []any{}
	for decoder.More() {
		var name json.Token
		if token == json.Delim('{') {
			if name, err = decoder.Token(); err != nil {
				return nil, err
			}
		}
		value, err := decodeJSON(decoder, depth-1)
		if err != nil {
			return nil, err
		}
		if name, isMember := name.(string); isMember {
			members.set(name, value)
		} else {
			items = append(items, value)
		}
	}
	if _, err = decoder.Token(); token == json.Delim('{') {
		return members, err
	}
	return items, err
}

func fromTOML(value any) any {
	switch value := value.(type) {
	case map[string]any:
		table := newObject()
		for _, name := range slices.Sorted(maps.Keys(value)) {
			table.set(name, fromTOML(value[name]))
		}
		return table
	case []any:
		return mapItems(value, fromTOML)
	}
	return value
}

// unordered turns objects into maps.
func unordered(value any) any {
	switch value := value.(type) {
	case *object:
		table := map[string]any{}
		for name, member := range value.values {
			table[name] = unordered(member)
		}
		return table
	case []any:
		return mapItems(value, unordered)
	}
	return value
}

func mapItems(items []any, change func(any) any) []any {
	changed := make([]any, len(items))
	for i, item := range items {
		changed[i] = change(item)
	}
	return changed
}

func equal(a, b any) bool { return reflect.DeepEqual(unordered(a), unordered(b)) }

// MarshalJSON implements json.Marshaler.
func (o *object) MarshalJSON() ([]byte, error) {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	out.WriteByte('{')
	for i, name := range o.names {
		if i > 0 {
			out.WriteByte(',')
		}
		_ = encoder.Encode(name) // a string cannot fail
		out.WriteByte(':')
		if err := encoder.Encode(o.values[name]); err != nil {
			return nil, err
		}
	}
	return append(out.Bytes(), '}'), nil
}

// format is the reverse of parse.
func (o *object) format(name string) ([]byte, error) {
	if path.Ext(name) == ".toml" {
		return toml.Marshal(unordered(o))
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(o)
	return out.Bytes(), err
}
