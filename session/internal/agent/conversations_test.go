package agent

import (
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

func TestOnlyPathsInTheOldWorkspaceMove(t *testing.T) {
	m := mover{from: `/it's "5%" é/old`, to: `/a\b/new`}
	for text, want := range map[string]string{
		`{"/it's \"5%\" é/old": 1.0, "cwd":"\/it's \"5%\" \u00e9/old/sub"}`:    `{"/a\\b/new": 1.0, "cwd":"/a\\b/new/sub"}`,
		`["/it's \"5%\" é/older", "/it's \"5%\" é", "see /it's \"5%\" é/old"]`: "",
		`["\\", "\"/it's \"5%\" é/old\"", "unfinished`:                         "",
	} {
		if want == "" {
			want = text
		}
		if got := string(m.movedJSON([]byte(text))); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestDirectoriesAreNamedAsTheAgentsNameThem(t *testing.T) {
	for _, c := range [][2]string{
		{claudeName("/My_app/é 😀.2"), "-My-app------2"},
		{claudeName("/" + strings.Repeat("x", 199)), "-" + strings.Repeat("x", 199)},
		// claude itself gave this hash.
		{claudeName("/home/é😀/" + strings.Repeat("x", 200)), "-home-----" + strings.Repeat("x", 190) + "-g7pw1w"},
		{piName(`/My_app/é 5%:a\b`), "--My_app-é 5%-a-b--"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %s, want %s", c[0], c[1])
		}
	}
}

func TestACodexHeaderKeepsItsLength(t *testing.T) {
	const header = `{"payload":{"cwd":"/work/old/sub","runtime_workspace_roots":["/work/old/sub"],"id":"1"}}` + "\n"
	for to, want := range map[string]string{
		"/w": "/w/sub", "/work/new": "/work/new/sub", "/work/a-longer-one": "/work/a-longer-one/sub",
		"/" + strings.Repeat("x", 100): "/work/old/sub",
	} {
		got := string((&mover{from: "/work/old", to: to}).movedCodexHeader([]byte(header)))
		if len(got) != len(header) || !strings.HasSuffix(got, "\n") || !gjson.Valid(got) || gjson.Get(got, "payload.cwd").Str != want {
			t.Errorf("%s: got %q", to, got)
		}
	}
}

func TestPathsAreQuotedForOpencodesDatabase(t *testing.T) {
	want := `UPDATE session SET directory = '/o''c' || substr(directory, length('/it''s 5%') + 1) ` +
		`WHERE instr(directory || '/', '/it''s 5%' || '/') = 1`
	if got := opencodeUpdate("/it's 5%", "/o'c"); got != want {
		t.Errorf("got %s", got)
	}
}

func TestEveryAgentNamesItsStateAndNoLoginIsACache(t *testing.T) {
	within := func(dirs []string, name string) bool {
		return slices.ContainsFunc(dirs, func(dir string) bool { return strings.HasPrefix(name+"/", dir+"/") })
	}
	for _, a := range BuiltIn {
		for _, file := range a.Logins {
			if a.move == nil || !within(a.state, file.Path) || within(CachePaths(), file.Path) {
				t.Errorf("%s has the state %q and the caches %q", a.Name, a.state, a.caches)
			}
		}
	}
	for _, name := range StatePaths() {
		plain := name
		if strings.HasPrefix(name, "/tmp/") {
			plain = strings.TrimSuffix(name[1:], "*")
		}
		if path.IsAbs(plain) || path.Clean(plain) != plain || strings.Contains(plain, "*") {
			t.Errorf("%q is neither a path in the home nor a pattern in /tmp", name)
		}
	}
}
