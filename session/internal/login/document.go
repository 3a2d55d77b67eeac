package login

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// document is a JSON object whose members are left as text: decoded, a file of small values takes many times its size.
type document map[string]json.RawMessage

// maxDocument bounds the members of a document.
const maxDocument = 10_000

var (
	errNoObject       = errors.New("it is not a JSON object")
	errTooManyMembers = fmt.Errorf("an object in it has more than %d members", maxDocument)
)

// open returns an empty document with any error.
func open(data []byte) (document, error) {
	members, decoder := document{}, json.NewDecoder(bytes.NewReader(data))
	if first, _ := decoder.Token(); first != json.Delim('{') {
		return document{}, errNoObject
	}
	for count := 0; decoder.More(); count++ {
		if count == maxDocument {
			return document{}, errTooManyMembers
		}
		token, err := decoder.Token()
		name, named := token.(string)
		var value json.RawMessage
		if err != nil || !named || decoder.Decode(&value) != nil {
			return document{}, errNoObject
		}
		members[name] = value
	}
	if last, _ := decoder.Token(); last != json.Delim('}') {
		return document{}, errNoObject
	}
	return members, nil
}

// set takes a value that JSON can hold.
func (d document) set(name string, value any) { d[name], _ = json.MarshalIndent(value, "  ", "  ") }

// text leaves the members as they are written, since indenting squares the size of a deep one.
func (d document) text() []byte {
	out := []byte("{")
	for i, name := range slices.Sorted(maps.Keys(d)) {
		if i > 0 {
			out = append(out, ',')
		}
		quoted, _ := json.Marshal(name)
		out = append(fmt.Appendf(out, "\n  %s: ", quoted), d[name]...)
	}
	return append(out, "\n}"...)
}

// merge sets fields, within the objects that are there, and reports whether that changed anything.
func (d document) merge(fields object) (changed bool, err error) {
	for name, value := range fields {
		before := d[name]
		if more, nested := value.(object); nested {
			inner, err := open(before)
			if errors.Is(err, errTooManyMembers) {
				return false, err
			}
			if grew, err := inner.merge(more); err != nil {
				return false, err
			} else if grew {
				d[name], changed = inner.text(), true
			}
			continue
		}
		d.set(name, value)
		changed = changed || !bytes.Equal(before, d[name])
	}
	return changed, nil
}
