package toolconfig

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/magiconair/properties"

	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/session/internal/lazy"
)

var (
	lineEnd     = lazy.Regexp(`\r\n|\r|\n`)
	lineComment = lazy.Regexp(`^\s*[#;].*|\s#.*`)
	sectionLine = lazy.Regexp(`^\[([^\]]*)\]`)
)

// parseLines reads "key=value" or "key value". It leaves quotes in place.
func parseLines(text string, words bool) table {
	t := table{}
	for _, line := range lineEnd().Split(text, -1) {
		line = lineComment().ReplaceAllString(line, "")
		key, value, isSetting := strings.Cut(line, "=")
		if words {
			key, value, _ = strings.Cut(strings.Join(strings.Fields(line), " "), " ")
			isSetting = key != ""
		}
		if isSetting {
			t[strings.TrimSpace(key)] = strings.TrimSpace(value)
		}
	}
	return t
}

// sectionOf returns a section of top, which it adds if need be.
func sectionOf(top table, name string) table {
	section, has := top[name].(table)
	if !has {
		section = table{}
		top[name] = section
	}
	return section
}

var (
	// npmValue matches a value up to its comment. A password in an address stays whole, so that all of it is taken out.
	npmValue = lazy.Regexp(`^(?:"(?:[^"\\]|\\.)*"|'[^']*'|(?:://[^\s/]*@|\\.|[^;#])*)`)
	// npmSwitch matches the settings that people write without a value. Any other word on its own may be a pasted password.
	npmSwitch = lazy.Regexp(`^(auto|dry|engine|foreground|ignore|install|legacy|package|prefer|save|shamefully|strict)(-[a-z]+)+$`)
)

// parseNpmINI leaves a value's quotes and escapes in place. A key that ends in [] has a list.
func parseNpmINI(text string) table {
	top := table{}
	section := top
	for _, line := range lineEnd().Split(text, -1) {
		line = strings.TrimSpace(line)
		key, value, isSetting := strings.Cut(line, "=")
		key = literal(toolchain.NpmINI, strings.TrimSpace(key))
		value = strings.TrimSpace(npmValue().FindString(strings.TrimSpace(value)))
		switch header := sectionLine().FindStringSubmatch(line); {
		case strings.ContainsAny(key, "#;"):
		case header != nil:
			section = sectionOf(top, header[1])
		case isSetting && strings.HasSuffix(key, "[]"):
			list, _ := section[key].([]any)
			section[key] = append(list, value)
		case isSetting:
			section[key] = value
		case npmSwitch().MatchString(key):
			section[key] = "true"
		}
	}
	return top
}

// literal returns the text that a value stands for. Other formats have had their quotes taken off, or know none.
func literal(format toolchain.Format, value string) string {
	var text string
	switch {
	case format != toolchain.NpmINI && format != toolchain.Words:
		return value
	case strings.HasPrefix(value, `"`) && json.Unmarshal([]byte(value), &text) == nil:
		return text
	case matches(`^'.*'$|^".*"$`, value):
		return value[1 : len(value)-1]
	}
	return strings.NewReplacer(`\;`, ";", `\#`, "#", `\\`, `\`).Replace(value)
}

// pipSetting leaves out a line that has only an address, which has lost its key or its indent.
var pipSetting = lazy.Regexp(`^([\w.-]+)[\s\pZ]*(?:=|:(?:$|[\s\pZ]|\b))[\s\pZ]*(.*)`)

// parsePipINI reads as Python's configparser does: a line that is indented further than the last key continues its value.
func parsePipINI(text string) table {
	top := table{}
	section, last, lastIndent := top, "", 0
	for _, raw := range lineEnd().Split(text, -1) {
		line := strings.TrimSpace(lineComment().ReplaceAllString(raw, ""))
		indent := len(raw) - len(strings.TrimLeftFunc(raw, unicode.IsSpace))
		header, found := sectionLine().FindStringSubmatch(line), pipSetting().FindStringSubmatch(line)
		switch {
		case line == "":
		case last != "" && indent > lastIndent:
			section[last] = fmt.Sprint(section[last], "\n    ", line)
		case header != nil:
			section, last = sectionOf(top, header[1]), ""
		case found != nil:
			// One spelling lets the stronger of two files win.
			last, lastIndent = strings.ReplaceAll(strings.ToLower(found[1]), "_", "-"), indent
			section[last] = found[2]
		default:
			last = ""
		}
	}
	return top
}

func renderLines(t table, words bool) string {
	var top, sections strings.Builder
	for _, key := range slices.Sorted(maps.Keys(t)) {
		switch value := t[key].(type) {
		case table:
			fmt.Fprintf(&sections, "[%s]\n%s", key, renderLines(value, words))
		case []any:
			for _, item := range value {
				top.WriteString(renderLines(table{key: item}, words))
			}
		default:
			if words {
				fmt.Fprintln(&top, strings.TrimSpace(fmt.Sprint(key, " ", value)))
			} else {
				fmt.Fprintf(&top, "%s=%v\n", key, value)
			}
		}
	}
	return top.String() + sections.String()
}

func parseProperties(data []byte) (table, error) {
	// The library would end a continued line between the two characters of a CRLF.
	data = append(lineEnd().ReplaceAll(data, []byte("\n")), '\n')
	file, err := (&properties.Loader{Encoding: properties.ISO_8859_1, DisableExpansion: true}).LoadBytes(data)
	if err != nil {
		return nil, err
	}
	t := table{}
	for key, value := range file.Map() {
		t[key] = value
	}
	return t, nil
}

func renderProperties(t table) ([]byte, error) {
	file := properties.NewProperties()
	file.DisableExpansion, file.WriteSeparator = true, "="
	for _, key := range slices.Sorted(maps.Keys(t)) {
		if err := file.SetValue(key, t[key]); err != nil {
			return nil, err
		}
	}
	var text bytes.Buffer
	_, err := file.Write(&text, properties.ISO_8859_1)
	// The library writes the upper half of Latin-1 in UTF-8, which Java would misread.
	return notASCII().ReplaceAllFunc(text.Bytes(), func(letter []byte) []byte {
		return fmt.Appendf(nil, `\u%04x`, bytes.Runes(letter)[0])
	}), err
}

var notASCII = lazy.Regexp(`[^[:ascii:]]`)

type netrcEntry struct{ machine, login, password string }

var (
	// A macro ends at an empty line.
	netrcMacro = lazy.Regexp(`(?ms)^\s*macdef\s.*?(\n\s*\n|\z)`)
	// netrcPair matches a comment, the word "default", or a keyword with its value, which may be any word or stand in quotes.
	netrcPair   = lazy.Regexp(`#.*|\bdefault\b|(\S+)\s+(?:"((?:[^"\\]|\\.)*)"|(\S+))`)
	netrcEscape = lazy.Regexp(`\\(.)`)
)

// parseNetrc leaves out the default entry, which is for no registry in particular.
func parseNetrc(text string) (entries []netrcEntry) {
	text = netrcMacro().ReplaceAllString(lineEnd().ReplaceAllString(text, "\n"), "\n")
	for _, found := range netrcPair().FindAllStringSubmatch(text, -1) {
		value := netrcEscape().ReplaceAllString(found[2], "$1") + found[3]
		switch keyword := found[1]; {
		case keyword == "machine" || found[0] == "default":
			entries = append(entries, netrcEntry{machine: value})
		case len(entries) == 0:
		case keyword == "login" || keyword == "user":
			entries[len(entries)-1].login = value
		case keyword == "password":
			entries[len(entries)-1].password = value
		}
	}
	return slices.DeleteFunc(entries, func(e netrcEntry) bool { return e.machine == "" || e.login+e.password == "" })
}
