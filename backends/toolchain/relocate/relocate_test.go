package relocate

import (
	"encoding/json"
	"math/rand/v2"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	yamlv3 "go.yaml.in/yaml/v3"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
)

func TestFile(t *testing.T) {
	moves := []Move{{"/a/app", "/w/it's $1"}, {"/a/app/store", "/s"}, {"/b/é's 1%", "/n"}}
	for _, c := range [][3]string{
		{"a.pth", "/a/app\r\n/a/app/src\n/a/app copy\n", "/w/it's $1\r\n/w/it's $1/src\n/a/app copy\n"},
		{"a.pth", "/a/app2 /x/a/app ./a/app $HOME/a/app /a/app.old http://a/app", ""},
		{"a.pth", "/a/app/store/v1\n/a/app/stores", "/s/v1\n/w/it's $1/stores"},
		{"a.pth", "import sys; sys.path.append('/a/app')", `import sys; sys.path.append('/w/it\'s $1')`},
		{"a.node", "\x00 /a/app/x", ""},
		{"finder.py", `{'a': "/b/é's 1%/a", 'b': '/b/é\'s 1%'}`, `{'a': "/n/a", 'b': '/n'}`},
		{"direct_url.json", `["file:///b/%C3%A9's%201%25", "file:///b/%c3%a9%27s%201%25", "/b/\u00e9's 1%"]`, `["file:///n", "file:///n", "/n"]`},
		{"direct_url.json", `"file:///a/app"`, `"file:///w/it%27s%20%241"`},
		{"bin/activate", `A='/b/é'"'"'s 1%/.venv' B='/a/app'\''s'`, `A='/n/.venv' B='/a/app'\''s'`},
		{"bin/activate", "export A=/a/app B=1", `export A='/w/it'\''s $1' B=1`},
		{
			".bin/tsc", "#!/bin/sh\n# it's a shim\nP=\"/a/app/x:/a/app/y:$P\"\n# target=/a/app/x",
			"#!/bin/sh\n# it's a shim\nP=\"/w/it's \\$1/x:/w/it's \\$1/y:$P\"\n# target=/w/it's $1/x",
		},
		{".modules.yaml", "a: /a/app/x\nb: '/b/é''s 1%'\n", "a: \"/w/it's $1/x\"\nb: '/n'\n"},
		{"a.d", "/a/app/a: /b/é's\\ 1%/a.rs\n# env-dep:OUT=/a/app/o", "/w/it's\\ $1/a: /n/a.rs\n# env-dep:OUT=/w/it's $1/o"},
		{"bin/pip", "#!/b/é's 1%/.venv/bin/python3.12 -E\npass\n", "#!/n/.venv/bin/python3.12 -E\npass\n"},
	} {
		name, text, want := c[0], c[1], c[2]
		if mentions := Mentions([]byte(text), []string{moves[0].From, moves[2].From}); mentions != (want != "") {
			t.Errorf("Mentions(%q) = %v", text, mentions)
		}
		if want == "" {
			want = text
		}
		if got := string(File(name, []byte(text), moves)); got != want {
			t.Errorf("%s: got\n%s\nwant\n%s", name, got, want)
		}
	}
}

func TestLink(t *testing.T) {
	moves := []Move{{"/a", "/b"}, {"/a/x", "/c"}, {"/d", ""}, {}}
	for target, want := range map[string]string{"/a": "/b", "/a/y": "/b/y", "/a/x/y": "/c/y", "/ax": "/ax", "../a": "../a", "/d": "/d"} {
		if got := Link(target, moves); got != want {
			t.Errorf("Link(%q) = %q, want %q", target, got, want)
		}
	}
}

func randomDir(random *rand.Rand, top string) string {
	pieces := strings.Split(`a|b|/c| |'|"|\|%|%20|$|$HOME|é|😀|#| #|: |&|(|*|~|`+"`", "|")
	for range 1 + random.IntN(6) {
		top += pieces[random.IntN(len(pieces))]
	}
	return top + "z"
}

// Each syntax is written and read by an implementation other than the one under test.
func TestAnyPathSurvivesInEachSyntax(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var script, printed string
	for range 1000 {
		from, to := randomDir(random, "/from/"), randomDir(random, "/to/")
		move := func(name string, text []byte) []byte {
			if !Mentions(text, []string{from}) {
				t.Fatalf("%q is not found in %s", from, text)
			}
			return File(name, text, []Move{{from, to}})
		}
		for name, format := range map[string]struct {
			marshal   func(any) ([]byte, error)
			unmarshal func([]byte, any) error
		}{"a.json": {json.Marshal, json.Unmarshal}, "a.yaml": {yamlv3.Marshal, yamlv3.Unmarshal}} {
			text, err := format.marshal(map[string]string{"dir": from + "/x", "url": (&url.URL{Scheme: "file", Path: from}).String()})
			rig.Must(t, err)
			var got map[string]string
			rig.Must(t, format.unmarshal(move(name, text), &got))
			if link, err := url.Parse(got["url"]); err != nil || link.Path != to || got["dir"] != to+"/x" {
				t.Fatalf("%q to %q in %s: %q", from, to, text, got)
			}
		}
		line := `printf '%s\n' ` + backends.ShellQuote(from+"/x") + ` "` + inShellDouble.Replace(from) + "\"\n"
		script += string(move("activate", []byte(line)))
		printed += to + "/x\n" + to + "\n"
	}
	sh := exec.Command("sh")
	sh.Stdin = strings.NewReader(script)
	if got, err := sh.CombinedOutput(); err != nil || string(got) != printed {
		t.Errorf("sh: %v: %s", err, got)
	}
}

func TestScriptRunsTheMovedPython(t *testing.T) {
	python := rig.Installed(t, "managers") + "/bin/python3"
	for _, dir := range []string{"plain", `it's "50%" $HOME`, strings.Repeat("long", 60)} {
		to := filepath.Join(t.TempDir(), dir)
		rig.Must(t, os.MkdirAll(to+"/.venv/bin", 0o777))
		rig.Must(t, os.Symlink(python, to+"/.venv/bin/python"))
		for name, header := range map[string]string{
			".venv/bin/short":   "#!/a/app/.venv/bin/python\n",
			".venv/bin/wrapped": wrapperStart + `'/a/app/.venv/bin/python'` + wrapperEnd,
			".venv/elsewhere":   "#!/a/app/.venv/bin/python\n",
		} {
			text := File(name, []byte(header+"print('/a/app/x')\n"), []Move{{"/a/app", to}})
			rig.Must(t, os.WriteFile(filepath.Join(to, name), text, 0o777))
			if got, err := exec.Command(filepath.Join(to, name)).CombinedOutput(); err != nil || string(got) != to+"/x\n" {
				t.Errorf("%v: %s\n%s", err, got, text)
			}
		}
	}
}

func FuzzFileChangesOnlyWhatMentionsFinds(f *testing.F) {
	f.Add("a.yaml", "a: /a/b\xff\n", "/a", "/b c")
	f.Add("bin/a", "#!/a\xff/bin/python\n", "/a\xff", "/b c")
	f.Add("a.sh", `A='/a'\''s'`, "/a's", "/b")
	f.Fuzz(func(t *testing.T, name, text, from, to string) {
		moved := File(name, []byte(text), []Move{{"/" + from, "/" + to}, {from, to}})
		if string(moved) != text && filepath.IsAbs(from) && !Mentions([]byte(text), []string{"/" + from, from}) {
			t.Errorf("%q became %q", text, moved)
		}
	})
}
