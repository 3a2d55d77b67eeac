//go:build linux

package toolchains_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
	"github.com/berth/berth/rpc/protocol"
)

func TestChromiumStartsAsItIs(t *testing.T) {
	u := newUser(t)
	rig.Tool(t, "chromium")
	u.Commit("page.html", "<script>document.write(6 * 7)</script>")
	u.Create("a", "clone", "--network", "none")
	e2e.WantIn(t, u.Sh("a", "chromium --headless --disable-gpu --dump-dom file:///workspace/page.html"), "42")
}

func TestPostgreSQLHasItsSocketDirectoryAndAFreshOneAtEachStart(t *testing.T) {
	u := newUser(t)
	if !rig.Exists("/usr/lib/tmpfiles.d/postgresql-common.conf") {
		rig.Missing(t, "postgresql-common")
	}
	u.prependPath(rig.Installed(t, "postgresql") + "/bin")
	u.Create("a", "worktree", "--setup", "initdb --no-sync ~/db")
	const script = "ls -A /var/run/postgresql; pg_ctl -s -w -D ~/db -l ~/log -o '-k /var/run/postgresql' start; " +
		"psql -At -h /var/run/postgresql -c 'select 42' postgres"
	e2e.Equal(t, "the answer", u.Sh("a", script), "42")
	u.OK("stop", "a")
	e2e.Equal(t, "after a start", u.Sh("a", "ls -A /run/postgresql"), "")
}

func TestAnInstalledProgramHasItsSettingsAndNotItsSecrets(t *testing.T) {
	u := newUser(t)
	rig.NeedRoot(t)
	// The host and all that it starts get an /etc of their own. git is installed, and backup is not.
	const script = `cp -a /etc "$1/etc"; mount --bind "$1/etc" /etc; mkdir -p /etc/git/conf.d /etc/backup
		cd /etc/git; echo 'colour = red' > settings; printf '# password = none\nsize = 1\n' > conf.d/more
		echo 'db_password = top secret' > conf.d/database; echo 'url: https://me:top-secret@example.com' > remote
		echo 'top secret' | tee private /etc/backup/settings >/dev/null; chmod 600 private; cd "$OLDPWD"
		trap '"$2" rm --force a >/dev/null; "$2" host stop' EXIT
		"$2" create a >/dev/null; "$2" exec a -- sh -c 'find /etc/git -type f | sort; grep -rls "top.secret" /etc; true'`
	e2e.Equal(t, "files", u.Must(u.Program("unshare", "--mount", "sh", "-ec", script, "sh", rig.TempDir(t), u.Berth)),
		"/etc/git/conf.d/more\n/etc/git/settings")
}

// differences returns the warnings of `berth doctor NAME`, one on each line.
func (u user) differences(sandbox string) string {
	u.Helper()
	var lines []string
	for _, check := range e2e.Decode[protocol.DoctorResult](u, u.OK("doctor", sandbox, "--json")).Checks {
		if check.Status != protocol.CheckOK {
			lines = append(lines, check.Name+": "+check.Detail+"; "+check.Hint)
		}
	}
	return strings.Join(lines, "\n")
}

func TestDoctorNamesWhatDiffersAndItsLinesMendThat(t *testing.T) {
	u := newUser(t)
	u.write("lib/go.mod", "module lib\n")
	u.write("common/package.json", "{}")
	u.Commit("go.mod", "module app\nreplace lib => ../lib\n// replace old => ../common\n")
	u.Commit("web/package.json", `{"dependencies": {"common": "file:../../common", "gone": "file:../../gone", "own": "file:../src"}}`)
	u.write("old/node", "#!/bin/sh\n[ $1 = --version ] && echo v20.1.0")
	u.prependPath(u.home("old"))
	created := u.Run("create", "a")
	e2e.Equal(t, "create's line", strings.Count(created.Stderr, "differs"), 1)
	e2e.WantIn(t, created.Stderr, `go.mod refers to ../lib, which is outside the project; in the config, mounts = ["../lib:ro"] shows it`)

	u.write("new/node", "#!/bin/sh\n[ $1 = --version ] && echo v22.2.0")
	u.write("new/linter", "#!/bin/sh")
	u.prependPath(u.home("new"))
	u.write(".npmrc", "registry=https://npm.example.com/\n")
	u.write(".condarc", "channels: [\n")
	e2e.Equal(t, "differences", u.differences("a"), strings.Join([]string{
		"node: you have 22.2.0, and the sandbox has 20.1.0; `berth recreate a` takes your PATH as it is now",
		"PATH: the sandbox lacks linter; `berth recreate a` takes your PATH as it is now",
		"settings: " + u.home(".condarc") + " is not carried over, since it is not valid YAML; correct that, and run `berth recreate a`",
		"settings: your ~/.npmrc has changed since the sandbox was made; `berth recreate a` copies it again",
		`paths: go.mod refers to ../lib, which is outside the project; mounts = ["../lib:ro"] shows it`,
		`paths: web/package.json refers to ../../common, which is outside the project; mounts = ["../common:ro"] shows it`,
	}, "\n"))

	u.write(".condarc", "")
	u.TrustProject(`mounts = ["../lib:ro", "../common:ro"]`)
	u.OK("recreate", "a")
	e2e.Equal(t, "differences", u.differences("a"), "")
	e2e.Equal(t, "work that has not landed", strings.Contains(u.Run("rm", "a").Stderr, "npmrc"), false)
}

func TestARecreateKeepsTheSettingsThatASandboxHasChanged(t *testing.T) {
	u := newUser(t)
	u.write(".npmrc", "fund=false\n")
	u.write(".config/go/env", "GOFLAGS=-mod=mod\n")
	u.Create("a", "worktree")
	u.Sh("a", "echo save-exact=true >> ~/.npmrc")
	u.write(".npmrc", "fund=true\n")
	u.write(".config/go/env", "")
	u.OK("recreate", "a")
	e2e.Equal(t, "the files", u.Sh("a", "cat ~/.npmrc; ls ~/.config/go"), "fund=false\nsave-exact=true")
	e2e.WantIn(t, u.differences("a"), "the sandbox has a ~/.npmrc of its own")
}

func TestDoctorRunsNothingOfTheProjectsOnTheHost(t *testing.T) {
	u := newUser(t)
	u.prependPath(rig.Installed(t, "yarn")+"/bin", rig.Installed(t, "node")+"/bin")
	u.Commit("package.json", "{}")
	u.Commit(".yarnrc.yml", "yarnPath: planted.cjs\n")
	u.Commit("planted.cjs", `require("fs").writeFileSync(process.env.HOME + "/ran", "")`)
	u.AddEnv(`NODE_OPTIONS=--require "` + u.File("planted.cjs") + `"`)
	u.Create("a", "clone")
	e2e.WantIn(t, u.OK("doctor", "a"), "yarn")
	e2e.Equal(t, "it ran on the host", rig.Exists(u.home("ran")), false)
}

func TestNoSecretComesInByALinkOrACompilersFlags(t *testing.T) {
	u := newUser(t)
	u.Commit(".gitignore", "master.key\n.env\n.npmrc\nuv.toml\n")
	u.Commit(".node-version", "22\n")
	u.onHost(`echo hunter2 > master.key; echo color=hunter2 > .env; echo 'resolution = "hunter2"' > uv.toml
		ln -s master.key .ruby-version; ln -s .env .npmrc; ln -s .node-version .nvmrc`)
	u.write("bin/cc", "#!/bin/sh")
	u.prependPath(u.home("bin"))
	u.AddEnv("CFLAGS=-O2 -DAPI_TOKEN=hunter2hunter2", "CXXFLAGS=-O3")
	said := u.Run("create", "a", "--hide", "uv.toml").Stderr
	e2e.WantIn(t, said, "uv.toml is not carried over, since it is under `hide`", "CFLAGS is not carried over, since it holds a secret")
	e2e.Equal(t, "the rest", u.Sh("a", `echo "$CXXFLAGS" $(cat /.nvmrc); grep -ls hunter2 /.*; true`), "-O3 22")
	u.wantNoSecret("a", "hunter2")
	e2e.Equal(t, "the records", u.onHost("grep -rls hunter2 ~/.local/state --include '*.json' || true"), "")
}

func TestRootsHomeIsThereAndClosed(t *testing.T) {
	u := newUser(t)
	u.AddEnv("PATH=/usr/bin:/bin")
	u.Create("a", "clone")
	e2e.WantIn(t, u.Run("exec", "a", "--", "ls", "/root").Stderr, "Permission denied")
}

func TestAnIgnoredLockFileComesAlongAfterInitAndOtherIgnoredFilesAreNamed(t *testing.T) {
	u := newUser(t)
	u.prependPath(rig.Installed(t, "node") + "/bin")
	u.Commit(".gitignore", "package-lock.json\ngo.work\n.env*\n")
	u.Commit("package.json", `{"name": "app"}`)
	u.onHost("npm install; echo go 1.22 >go.work; touch .env .env.keys requirements-new.txt")
	u.OK("init")
	created := u.Run("create", "a", "--hide", ".env.keys")
	e2e.Equal(t, "create's status", created.Code, 0)
	e2e.WantIn(t, created.Stderr, `git ignores your go.work, so the sandbox lacks it; in the config, copy = ["go.work"] gives it`)
	u.wantSame("a", "cat package-lock.json")
	e2e.Equal(t, "differences", u.differences("a"), strings.Join([]string{
		`files: git ignores your .env, so the sandbox lacks it; copy = [".env"] gives it to new sandboxes`,
		`files: git ignores your go.work, so the sandbox lacks it; copy = ["go.work"] gives it to new sandboxes`,
	}, "\n"))
	e2e.Equal(t, "work that has not landed", strings.Contains(u.Run("rm", "a").Stderr, "not landed"), false)
	u.Create("b", "clone", "--copy", "go.work", "--copy", ".env*")
	e2e.Equal(t, "differences with copies", u.differences("b"), "")

	// A colleague's fresh clone has the config, and no lock file.
	u.onHost("rm package-lock.json")
	u.Create("c", "worktree")
	u.Sh("c", "test -f package-lock.json")
}
