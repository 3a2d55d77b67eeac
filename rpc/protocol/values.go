package protocol

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
)

// Size is a number of bytes. It is read from a number, or from text such as
// 512m, 4g or 4GiB, in powers of 1024.
type Size int64

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Size) UnmarshalText(text []byte) error {
	n, err := units.RAMInBytes(strings.TrimSpace(string(text)))
	if err != nil || n < 0 {
		return fmt.Errorf("%q is not a size such as 512m or 4g", text)
	}
	*s = Size(n)
	return nil
}

// UnmarshalJSON implements json.Unmarshaler.
func (s *Size) UnmarshalJSON(data []byte) error {
	if string(data) == "null" {
		return nil
	}
	return s.UnmarshalText([]byte(strings.Trim(string(data), `"`)))
}

var daysOrWeeks = regexp.MustCompile(`[\d.]+[dw]`)

// ParseDuration reads a length of time that is written as in 90s, 10m, 2h30m, 7d or 2w.
func ParseDuration(text string) (time.Duration, error) {
	inHours := daysOrWeeks.ReplaceAllStringFunc(strings.ToLower(strings.ReplaceAll(text, " ", "")), func(part string) string {
		count, err := strconv.ParseFloat(part[:len(part)-1], 64)
		if err != nil {
			return part
		}
		return strconv.FormatFloat(count*map[byte]float64{'d': 24, 'w': 7 * 24}[part[len(part)-1]], 'f', -1, 64) + "h"
	})
	length, err := time.ParseDuration(inHours)
	// 1M could mean a month.
	if err != nil || length < 0 || strings.Contains(text, "M") {
		return 0, fmt.Errorf("%q is not a duration such as 90s, 10m or 7d", text)
	}
	return length, nil
}

// On reports whether a switch that may be left out is there and true.
func On(value *bool) bool { return value != nil && *value }

// Ports lists ports, each perhaps with more before a colon. In JSON a bare one may also be a number.
type Ports []string

// UnmarshalJSON implements json.Unmarshaler.
func (p *Ports) UnmarshalJSON(data []byte) error {
	var items []json.RawMessage
	if json.Unmarshal(data, &items) != nil {
		return errors.New("ports must be a list")
	}
	*p = make(Ports, len(items))
	for i, item := range items {
		if json.Unmarshal(item, &(*p)[i]) != nil {
			(*p)[i] = string(item)
		}
	}
	return nil
}

// Env lists variables as NAME=VALUE; a bare NAME stands for the caller's value.
// In JSON it may also be an object of strings.
type Env []string

// UnmarshalJSON implements json.Unmarshaler.
func (e *Env) UnmarshalJSON(data []byte) error {
	if json.Unmarshal(data, (*[]string)(e)) == nil {
		return nil
	}
	var object map[string]string
	if json.Unmarshal(data, &object) != nil {
		return errors.New(`env must be a list of "NAME=VALUE" or an object of strings`)
	}
	*e = nil
	for _, name := range slices.Sorted(maps.Keys(object)) {
		*e = append(*e, name+"="+object[name])
	}
	return nil
}

// Lookup returns the last value that e gives to name.
func (e Env) Lookup(name string) (value string, ok bool) {
	for _, entry := range slices.Backward(e) {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value, true
		}
	}
	return "", false
}

// Get is Lookup without the flag.
func (e Env) Get(name string) string {
	value, _ := e.Lookup(name)
	return value
}

// With returns e overridden by more, with one entry for each name.
func (e Env) With(more ...string) Env {
	merged := make(Env, 0, len(e)+len(more))
	index := make(map[string]int, cap(merged))
	for _, entry := range slices.Concat(e, more) {
		name, _, _ := strings.Cut(entry, "=")
		if i, seen := index[name]; seen {
			merged[i] = entry
			continue
		}
		index[name] = len(merged)
		merged = append(merged, entry)
	}
	return merged
}
