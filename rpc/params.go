package rpc

import (
	"encoding/json"
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session"
)

const progressToken, passiveFlag = "workDoneToken", "passive"

// passiveMethods are those with which an editor keeps a view current.
var passiveMethods = []string{
	protocol.ChangesList.Method, protocol.ChangesDiff.Method, protocol.WatchSubscribe.Method,
	protocol.FSStat.Method, protocol.FSList.Method, protocol.FSRead.Method,
}

// decode reads the call's params into a pointer to a struct. An unknown member
// is an error, or a client could believe in a limit that this host ignores.
func (c *call) decode(params any) error {
	invalid := func(format string, args ...any) *protocol.Error {
		return protocol.Errorf(protocol.KindInvalidParams, format, args...)
	}
	// Lua cannot tell an empty list from an empty object.
	raw := json.RawMessage("{}")
	if p := c.req.Params; p != nil && string(*p) != "null" && string(*p) != "[]" {
		raw = *p
	}
	var members map[string]json.RawMessage
	if json.Unmarshal(raw, &members) != nil {
		return invalid("the params of %s must be an object", c.req.Method)
	}
	if token := members[progressToken]; string(token) != "null" {
		c.news.token = token
	}
	delete(members, progressToken)
	if flag := members[passiveFlag]; flag != nil && slices.Contains(passiveMethods, c.req.Method) && json.Unmarshal(flag, &c.passive) == nil {
		delete(members, passiveFlag)
		c.ctx = session.Passively(c.ctx, c.passive)
	}

	known := fieldsOf(reflect.TypeOf(params).Elem())
	names := slices.Sorted(maps.Keys(known))
	for _, name := range slices.Sorted(maps.Keys(members)) {
		if _, ok := known[name]; !ok && c.req.Method != protocol.Initialize.Method {
			return invalid("%s has no parameter %q", c.req.Method, name).WithHint("it takes: %s", strings.Join(names, ", "))
		}
	}
	for _, name := range names {
		if value := members[name]; known[name] && (value == nil || string(value) == "null") {
			return invalid("%s needs the parameter %q", c.req.Method, name)
		}
	}
	var mistyped *json.UnmarshalTypeError
	switch err := json.Unmarshal(raw, params); {
	case errors.As(err, &mistyped):
		field := mistyped.Field[strings.LastIndex(mistyped.Field, ".")+1:]
		return invalid("the parameter %q of %s cannot be a JSON %s", field, c.req.Method, mistyped.Value)
	case err != nil:
		return invalid("the params of %s: %v", c.req.Method, err)
	}
	return nil
}

// fieldsOf says of each JSON member of a struct whether it is required.
func fieldsOf(t reflect.Type) map[string]bool {
	required := map[string]bool{}
	for field := range t.Fields() {
		if name, options, _ := strings.Cut(field.Tag.Get("json"), ","); field.Anonymous {
			maps.Copy(required, fieldsOf(field.Type))
		} else {
			required[name] = options == ""
		}
	}
	return required
}
