package watch_test

import (
	"maps"
	"os"
	"strings"
	"testing"
)

func TestIgnoreRulesMeanWhatTheyMeanToGit(t *testing.T) {
	w := prepare(t)
	w.git("init", "-q")
	w.write(".gitignore", "\ufeff*.log\r\n!keep.log\n/top\nbuild/\n!build/wanted\ndoc/**/*.pdf\nall/**\n"+
		"!all/but\n\\#hash\n# comment\n\\!bang\n"+
		"space\\ \ntrail  \n[a-c]?.o\n[!x]y\n{brace,s}\n**/deep/er\nn[[:digit:]]\nstar\\*\n[unclosed\nmid/*/file\na**b\n")
	w.write("sub/.gitignore", "!*.log\n/local\n")
	w.write(".git/info/exclude", "excluded\n!global-but\n")
	w.write("../config/git/ignore", "global*\n")
	w.begin()
	for _, name := range append(strings.Fields(`a.log keep.log x/b.log sub/c.log top x/top build/a build/wanted x/build
		doc/a.pdf doc/x/y/a.pdf x/doc/a.pdf
		all/a all/but all/x/but #hash comment !bang space trail a1.o d1.o ay xy brace {brace,s}
		deep/er x/y/deep/er n1 nn star* starry [unclosed
		mid/a/file mid/a/b/file axxb ax/xb sub/local sub/x/local local excluded global1 global-but`), "space ", "# comment") {
		w.write(name, "new")
	}
	m := mirror{".gitignore": w.describe(".gitignore"), "sub/.gitignore": w.describe("sub/.gitignore")}
	for _, c := range w.changes() {
		m.apply(c)
	}
	maps.DeleteFunc(m, func(_, description string) bool { return description == "true" })
	if wrong := m.differsFrom(w.gitListing()); wrong != nil {
		t.Errorf("wrong: %q", wrong)
	}
}

func TestATrackedFileIsReportedWhateverTheRulesAndTheIndexFormat(t *testing.T) {
	for name, steps := range map[string][2]string{
		"plain":     {"init -q", "status"},
		"version 4": {"init -q", "update-index --index-version 4"},
		"extended":  {"init -q", "add --intent-to-add a"},
		"split":     {"init -q", "update-index --split-index"},
		"SHA-256":   {"init -q --object-format=sha256", "status"},
	} {
		t.Run(name, func(t *testing.T) {
			long := "build/" + strings.Repeat("x", 200)
			w := prepare(t, "a", "build/sub/tracked", long, "build/z")
			w.write(".gitignore", "build")
			w.git(strings.Fields(steps[0])...)
			w.git("add", "--force", "build")
			w.git(strings.Fields(steps[1])...)
			w.begin()
			for _, name := range []string{"build/sub/tracked", "build/sub/other", "build/z", "build/new/file"} {
				w.write(name, "new")
			}
			w.want("changed build/sub/tracked", "changed build/z")
		})
	}
}

func TestAChangedRuleRevealsFilesOrAsksForAResync(t *testing.T) {
	w := prepare(t, "out/file", "log")
	w.git("init", "-q")
	w.write(".gitignore", "out")
	w.write("../config/git/ignore", "log")
	w.begin()
	must(t, os.Remove(w.at(".gitignore")))
	w.write("../config/git/ignore", "")
	w.want("deleted .gitignore", "created out", "created out/file", "created log")
	if w.resynced {
		t.Error("there was a resync")
	}
	w.write(".gitignore", "out")
	w.want("created .gitignore")
	if !w.resynced {
		t.Error("files became ignored in silence")
	}
}
