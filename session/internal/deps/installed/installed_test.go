package installed

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/toolchain"
)

type files map[string]string

func write(t *testing.T, tree string, sets ...files) {
	t.Helper()
	for _, set := range sets {
		for name, text := range set {
			rig.Must(t, os.MkdirAll(filepath.Dir(filepath.Join(tree, name)), 0o777))
			rig.Must(t, os.WriteFile(filepath.Join(tree, name), []byte(text), 0o666))
		}
	}
}

func contentOf(t *testing.T, tree, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(tree, name))
	rig.Must(t, err)
	return string(text)
}

func find(tree string) (Found, error) { return Find(tree, toolchain.KindsIn(tree)[0], nil) }

func fits(t *testing.T, tree string) Found {
	t.Helper()
	found, err := find(tree)
	rig.Must(t, err)
	return found
}

func isRefused(t *testing.T, tree string, words ...string) {
	t.Helper()
	_, err := find(tree)
	if err == nil || slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(err.Error(), word) }) {
		t.Errorf("got %v, want an error with %q", err, words)
	}
}

func npmProject(locked, installed string) files {
	return files{
		packageJSON: "{}", "node_modules/a/package.json": `{"version": "1.0.0"}`,
		"package-lock.json": `{"packages": {` + locked + `}}`, npmState: `{"packages": {` + installed + `}}`,
	}
}

func withVenv(more files, records ...string) files {
	more[".venv/pyvenv.cfg"], more[".venv/bin/python"] = "", ""
	for _, record := range records {
		more[".venv/lib/python3.12/site-packages/"+record+".dist-info/RECORD"] = ""
	}
	return more
}

func TestFindNamesTheCause(t *testing.T) {
	const (
		a         = `"node_modules/a": {"version": "1.0.0", "integrity": "sha512-a"}`
		directURL = ".venv/lib/python3.12/site-packages/a-1.dist-info/direct_url.json"
		uvRoot    = "[[package]]\nname = 'app'\nsource = {virtual = '.'}\n"
		oldPoetry = "[[package]]\nname = 'A'\nversion = '1'\ndependencies = {b = '*', c = {markers = 'x'}}\n" +
			"[[package]]\nname = 'b'\nversion = '1'\n[[package]]\nname = 'c'\nversion = '1'\n"
		none = "no installed dependencies to copy"
	)
	for _, c := range []struct {
		want  string
		files files
	}{
		{none, files{"go.mod": ""}},
		{none, files{packageJSON: "{}", "package-lock.json": "{}"}},
		{none, files{packageJSON: "{}", pnpmLockName: "", "node_modules/.cache/a": ""}},
		{none, withVenv(files{"setup.py": ""})},
		{"node_modules was not installed by pnpm", files{pnpmLockName: "", "node_modules/a/a": ""}},
		{"pnpm keeps in ../../links", files{pnpmLockName: "", pnpmModules: "virtualStoreDir: ../../links"}},
		{"", npmProject(a+`, "node_modules/b": {"optional": true}`, a)},
		{"node_modules has a, which is not in package-lock.json", npmProject("", a)},
		{"node_modules has another copy of a", npmProject(a, strings.Replace(a, "512-a", "512-b", 1))},
		{"../lib, which is outside the project", npmProject(`"../lib": {}`, `"../lib": {}`)},
		{"package-lock.json cannot be read", npmProject("<<<<<<< HEAD", a)},
		{"", files{packageJSON: `{"dependencies": {"a": "^1.0.0"}}`, "node_modules/a/package.json": `{"version": "1.2.0"}`}},
		{"has a 1.2.0, but package.json asks for ^2", files{packageJSON: `{"dependencies": {"a": "^2"}}`, "node_modules/a/package.json": `{"version": "1.2.0"}`}},
		{"", withVenv(files{requirementsName: "# c\n-i http://x\nA[x] == 1.0 \\\n --hash=sha256:0\nw; os_name=='nt'\n-c c.txt", "c.txt": "z==1"}, "a-1")},
		{"", withVenv(files{requirementsName: "a @ https://x/a.zip\n-e git+https://x/b#egg=b\nw/c-1-py3-none-any.whl"}, "a-1", "b-1", "c-1")},
		{"lacks b, which r/b.txt asks for", withVenv(files{requirementsName: "-r r/b.txt", "r/b.txt": "-r ../requirements.txt\nb"})},
		{"lacks b, which pyproject.toml", withVenv(files{requirementsName: "-e .[x]", pyprojectName: "project.dependencies = ['b>1']"})},
		{"cannot be checked", withVenv(files{requirementsName: "https://x/a.zip"})},
		{
			"takes a from /old, which is outside",
			withVenv(files{requirementsName: "a", directURL: `{"url": "file:///old", "dir_info": {"editable": true}}`}),
		},
		{"another copy of a", withVenv(files{uvLockName: "[[package]]\nname = 'a'\nsource = {git = 'x#1'}", directURL: `{"vcs_info": {"commit_id": "2"}}`})},
		{"", withVenv(files{uvLockName: uvRoot + "dev-dependencies.docs = [{name = 'a'}]\n[[package]]\nname = 'a'"})},
		{"lacks a", withVenv(files{uvLockName: uvRoot + "dev-dependencies.dev = [{name = 'a'}]\n[[package]]\nname = 'a'"})},
		{"", withVenv(files{poetryLockName: oldPoetry, pyprojectName: "tool.poetry.dependencies.a = '*'"}, "a-1", "b-1")},
		{"lacks b", withVenv(files{poetryLockName: oldPoetry, pyprojectName: "tool.poetry.dependencies.a = '*'"}, "a-1")},
	} {
		tree := t.TempDir()
		write(t, tree, c.files)
		_, err := find(tree)
		if (err == nil) != (c.want == "") || errors.Is(err, ErrNone) != (c.want == none) || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q, for %q", err, c.want, c.files)
		}
	}
}

func TestWhatIsNoPlainFileIsRefused(t *testing.T) {
	tree := t.TempDir()
	write(t, tree, npmProject("", ""))
	rig.Must(t, os.Truncate(filepath.Join(tree, npmState), maxRead+1))
	isRefused(t, tree, npmState+" is too large")
	rig.Must(t, os.Remove(filepath.Join(tree, npmState)))
	rig.Must(t, syscall.Mkfifo(filepath.Join(tree, npmState), 0o666))
	isRefused(t, tree, npmState+" is not a file")
	rig.Must(t, os.Rename(tree+"/node_modules", tree+"/other"))
	rig.Must(t, os.Symlink("other", tree+"/node_modules"))
	isRefused(t, tree, "node_modules is a link")
}

func TestOnlyScriptsThatDoMoreThanInstallHooksMakeACopyPartial(t *testing.T) {
	for script, isPartial := range map[string]bool{
		"husky": false, "is-ci || husky install": false, "npx simple-git-hooks": false, "lefthook install || true": false,
		"husky && tsc": true, "patch-package": true, "husky $(make)": true,
	} {
		tree := t.TempDir()
		write(t, tree, npmProject("", ""), files{packageJSON: `{"scripts": {"prepare": "` + script + `"}}`})
		if partial := fits(t, tree).Partial; (partial != "") != isPartial {
			t.Errorf("%s: %q", script, partial)
		}
	}
}

func TestPnpmsPluginsAreLeftToAnInstall(t *testing.T) {
	const own = "importers:\n  .: {}\nsnapshots:\n  a@1.0.0: {}\n"
	tree := t.TempDir()
	write(t, tree, files{
		pnpmLockName: "---\nsnapshots:\n  plugin@1.0.0: {}\n\n---\n" + own, pnpmState: own,
		pnpmModules: "virtualStoreDir: .pnpm", "node_modules/.pnpm-config/plugin": "",
	})
	if found := fits(t, tree); found.Partial == "" || !slices.Contains(found.Omit, "node_modules/.pnpm-config") {
		t.Errorf("found %+v", found)
	}
}

func TestSatisfies(t *testing.T) {
	for want, cases := range map[bool]string{
		true: "1.2.3 ^1.0.0;0.2.5 ^0.2.1;1.2.9 ~1.2.3;1.5.0 1.x;1.2.3 1.2;3.0.0 ^1 || ^3;1.0.0 latest;1.0.0 ;1.5.0 1 - 2;" +
			"1.0.0 ==1;1.4 ~=1.2;1.2.3 ==1.2.*;2.1 >= 2, <3;1.0rc1 ==1.0-rc1;2.1.0+cpu ==2.1.0",
		false: "2.0.0 ^1.0.0;0.3.0 ^0.2.1;1.3.0 ~1.2.3;1.0.1 1.0.0;1.2.3 ==1.2;2.0 ~=1.2;3 >=2,<3;1.1 !=1.1;1.0rc1 ==1.0rc2",
	} {
		for c := range strings.SplitSeq(cases, ";") {
			if version, versions, _ := strings.Cut(c, " "); satisfies(version, versions) != want {
				t.Errorf("satisfies(%q, %q) is not %v", version, versions, want)
			}
		}
	}
}
