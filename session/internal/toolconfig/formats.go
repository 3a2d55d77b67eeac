package toolconfig

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"go.yaml.in/yaml/v3"
	"golang.org/x/net/html/charset"

	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
)

// table is a file of settings, or a part of one. Its values are tables, lists and scalars. Comments are left
// out, since people keep old tokens in them.
type table = map[string]any

var formatNames = map[toolchain.Format]string{
	toolchain.TOML: "TOML", toolchain.YAML: "YAML", toolchain.JSON: "JSON", toolchain.XML: "XML",
	toolchain.Properties: "as Java properties",
}

// parse does not repeat a parser's complaint, which may quote a secret.
func parse(format toolchain.Format, data []byte) (t table, err error) {
	size := len(data)
	data = protocol.DecodeText(data)
	switch format {
	case toolchain.TOML:
		err = toml.Unmarshal(data, &t)
	case toolchain.YAML:
		err = yaml.Unmarshal(data, &t)
	case toolchain.JSON:
		err = json.Unmarshal(data, &t)
	case toolchain.XML:
		t, err = parseXML(data, len(data) != size)
	case toolchain.Properties:
		t, err = parseProperties(data)
	case toolchain.PipINI:
		t = parsePipINI(string(data))
	case toolchain.NpmINI:
		t = parseNpmINI(string(data))
	default:
		t = parseLines(string(data), format == toolchain.Words)
	}
	if err != nil {
		return nil, fmt.Errorf("it is not valid %s", formatNames[format])
	}
	return t, nil
}

func render(format toolchain.Format, t table) (string, error) {
	var data []byte
	var err error
	switch format {
	case toolchain.TOML:
		data, err = toml.Marshal(t)
	case toolchain.YAML:
		data, err = yaml.Marshal(t)
	case toolchain.JSON:
		data, err = json.Marshal(t)
	case toolchain.XML:
		data, err = xml.MarshalIndent(elementsOf(t), "", "  ")
	case toolchain.Properties:
		data, err = renderProperties(t)
	default:
		data = []byte(renderLines(t, format == toolchain.Words))
	}
	return string(data), err
}

type element struct {
	XMLName  xml.Name
	Text     string    `xml:",chardata"`
	Children []element `xml:",any"`
}

// parseXML heeds the encoding that the text declares, unless a byte order mark has shown it.
func parseXML(data []byte, isDecoded bool) (table, error) {
	var top element
	decoder := xml.NewDecoder(bytes.NewReader(data))
	decoder.Entity = xml.HTMLEntity // as in Maven
	decoder.CharsetReader = func(label string, text io.Reader) (io.Reader, error) {
		if isDecoded {
			return text, nil
		}
		return charset.NewReaderLabel(label, text)
	}
	if err := decoder.Decode(&top); err != nil {
		return nil, errors.New("no XML")
	}
	return table{top.XMLName.Local: top.value()}, nil
}

// value makes a list of the children that are named like their parent, as the mirror elements of mirrors are.
func (e element) value() any {
	if len(e.Children) == 0 {
		if text := strings.TrimSpace(e.Text); text != "" {
			return text
		}
		return table{}
	}
	t := table{}
	for _, child := range e.Children {
		name := child.XMLName.Local
		switch list, isList := t[name].([]any); {
		case isList:
			t[name] = append(list, child.value())
		case t[name] != nil:
			t[name] = []any{t[name], child.value()}
		case strings.HasPrefix(e.XMLName.Local, strings.TrimSuffix(name, "y")):
			t[name] = []any{child.value()}
		default:
			t[name] = child.value()
		}
	}
	return t
}

func elementsOf(t table) (elements []element) {
	for _, name := range slices.Sorted(maps.Keys(t)) {
		items, isList := t[name].([]any)
		if !isList {
			items = []any{t[name]}
		}
		for _, item := range items {
			e := element{XMLName: xml.Name{Local: name}}
			if below, isTable := item.(table); isTable {
				e.Children = elementsOf(below)
			} else {
				e.Text = fmt.Sprint(item)
			}
			elements = append(elements, e)
		}
	}
	return elements
}

// merge lays one value over another, and changes neither. Lists add up, with the stronger items first.
func merge(weak, strong any) any {
	switch strong := strong.(type) {
	case table:
		below, _ := weak.(table)
		merged := table{}
		maps.Copy(merged, below)
		for key, value := range strong {
			merged[key] = merge(below[key], value)
		}
		return merged
	case []any:
		below, _ := weak.([]any)
		return append(slices.Clone(strong), slices.DeleteFunc(slices.Clone(below), func(item any) bool {
			return slices.ContainsFunc(strong, func(other any) bool { return reflect.DeepEqual(item, other) })
		})...)
	}
	return strong
}

// setting is one scalar or empty list of a file, or a variable.
type setting struct {
	// keys lead to it from the top. id is that of the nearest item of a list around it, as Maven's servers and uv's indexes have one.
	keys []string
	id   string
	// siblings is the table that it is in.
	siblings table
	value    any
}

func (s setting) key() string { return s.keys[len(s.keys)-1] }

func (s setting) path() string { return strings.Join(s.keys, ".") }

// filter returns a value with each scalar replaced by what change returns, and without those for which that is nil.
// It returns nil if nothing is left.
func filter(at setting, change func(setting) any) any {
	switch value := at.value.(type) {
	case table:
		kept := table{}
		for _, key := range slices.Sorted(maps.Keys(value)) {
			below := setting{keys: append(slices.Clone(at.keys), key), id: at.id, siblings: value, value: value[key]}
			if changed := filter(below, change); changed != nil {
				kept[key] = changed
			}
		}
		if len(kept) == 0 {
			return nil
		}
		return kept
	case []any:
		// An empty list turns a default off, as conda's default_channels does.
		if len(value) == 0 {
			return change(at)
		}
		var kept []any
		for _, item := range value {
			below := setting{keys: at.keys, id: at.id, siblings: at.siblings, value: item}
			if t, isTable := item.(table); isTable {
				if id, has := t["id"].(string); has {
					below.id = id
				} else if name, has := t["name"].(string); has && at.id == "" {
					below.id = name
				}
			}
			if changed := filter(below, change); changed != nil {
				kept = append(kept, changed)
			}
		}
		if kept == nil {
			return nil
		}
		return kept
	case nil, map[any]any:
		return nil
	}
	return change(at)
}
