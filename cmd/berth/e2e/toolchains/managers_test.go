//go:build linux

package toolchains_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// user is a world with the helpers that these scenarios share.
type user struct{ *e2e.World }

func newUser(t *testing.T) user {
	rig.Slow(t)
	return user{e2e.ParallelWorld(t, "native")}
}

func (u user) home(name string) string { return filepath.Join(u.Home, name) }

func (u user) write(name, text string) { rig.WriteFile(u, u.home(name), text) }

func (u user) link(name, target string) {
	rig.Must(u, os.MkdirAll(filepath.Dir(u.home(name)), 0o755))
	rig.Must(u, os.Symlink(target, u.home(name)))
}

func (u user) prependPath(dirs ...string) {
	u.AddEnv("PATH=" + strings.Join(dirs, ":") + ":" + u.Env.Get("PATH"))
}

// install puts programs of a directory in .tools on the PATH, and no others of it.
func (u user) install(tools string, programs ...string) {
	for _, program := range programs {
		u.link("bin/"+program, rig.Installed(u, tools)+"/bin/"+program)
	}
	u.prependPath(u.home("bin"))
}

// onHost runs a script in the user's tree.
func (u user) onHost(script string) string {
	u.Helper()
	return u.Must(u.Program("sh", "-ec", script))
}

// wantSame runs a script in the user's tree and in a sandbox, and returns what both print.
func (u user) wantSame(sandbox, script string) string {
	u.Helper()
	want := u.Finish(u.Program("sh", "-ec", script))
	if want.Code != 0 {
		u.Fatalf("on the host, %s: %+v", script, want)
	}
	e2e.Equal(u, script, u.Run("exec", sandbox, "--", "sh", "-ec", script), want)
	return strings.TrimSpace(want.Stdout)
}

// installNode22 lays a version out as the managers do, and returns its number.
func (u user) installNode22(pattern string) string {
	node := rig.Installed(u, "node") + "/bin/node"
	version := strings.TrimPrefix(u.Must(u.Program(node, "--version")), "v")
	u.link(strings.ReplaceAll(pattern, "VERSION", version)+"/bin/node", node)
	return version
}

func TestMiseSelectsTheSameNodeWhereverItsChoiceIs(t *testing.T) {
	for name, file := range map[string][2]string{
		"in the user's config": {".config/mise/config.toml", "[tools]\nnode = '22'\n[env]\nDEPLOY = 'top secret'\n"},
		"in the home":          {".tool-versions", "nodejs 22\n"},
		"in an ignored file":   {"my project/mise.local.toml", "[tools]\nnode = '22'\n[env]\nDEPLOY = 'top secret'\n"},
		"in the project":       {"my project/mise.toml", "[tools]\nnode = '22'\n"},
	} {
		t.Run(name, func(t *testing.T) {
			u := newUser(t)
			u.install("managers", "mise")
			version := u.installNode22(".local/share/mise/installs/node/VERSION")
			u.write(file[0], file[1])
			u.Commit(".gitignore", "mise.local.toml\n")
			u.onHost("git add .; git commit -qm tools --allow-empty; mise trust -q --all; MISE_OFFLINE=1 mise reshim")
			u.prependPath(u.home(".local/share/mise/shims"))
			u.Create("a", "worktree")
			e2e.Equal(t, "node", u.wantSame("a", "MISE_OFFLINE=1 node --version"), "v"+version)
			e2e.Equal(t, "secrets", u.Sh("a", "grep -rls 'top secret' ~ /*.toml '"+u.Home+"'; true"), "")
		})
	}
}

func TestAManagerInstallsVersionsOfItsOwnInside(t *testing.T) {
	u := newUser(t)
	u.install("managers", "mise")
	installs := u.home(".local/share/mise/installs")
	u.write(".local/share/mise/installs/tool/1.0/bin/tool", "#!/bin/sh\necho 1")
	u.write(".local/share/mise/installs/tool/1.1/bin/tool", "#!/bin/sh\necho 1.1")
	u.Create("a", "worktree")
	u.Sh("a", "cd '"+installs+"/tool' && mkdir -p 2.0/bin && echo mine > 2.0/bin/tool; rm -rf 1.0; echo broken > 1.1/bin/tool; true")
	e2e.Equal(t, "the user's", u.onHost("cd '"+installs+"/tool'; ls; 1.0/bin/tool; 1.1/bin/tool"), "1.0\n1.1\n1\n1.1")

	u.OK("stop", "a")
	rig.Must(t, os.RemoveAll(installs+"/tool/1.0"))
	u.write(".local/share/mise/installs/tool/1.2/bin/tool", "#!/bin/sh\necho 1.2")
	e2e.Equal(t, "after a start", u.Sh("a", "ls '"+installs+"/tool'"), "1.1\n1.2\n2.0")
	u.OK("recreate", "a")
	e2e.Equal(t, "after a recreate", u.Sh("a", "cat '"+installs+"/tool/2.0/bin/tool'"), "mine")
	u.Create("b", "worktree")
	e2e.Equal(t, "in another sandbox", u.Sh("b", "ls '"+installs+"/tool'"), "1.1\n1.2")
}

func TestFnm(t *testing.T) {
	u := newUser(t)
	u.install("managers", "fnm")
	version := u.installNode22(".local/share/fnm/node-versions/vVERSION/installation")
	u.write(".local/share/fnm/node-versions/v"+version+"/installation/etc/npmrc", "_authToken=top secret")
	u.write(".local/share/fnm/node-versions/v20.0.0/installation/bin/node", "#!/bin/sh\necho the other version")
	u.Commit(".node-version", "22\n")
	u.AddEnv(strings.Split(u.onHost(`eval "$(fnm env --shell bash)"; fnm use >/dev/null; env | grep -E '^(FNM_|PATH=)'`), "\n")...)
	u.Create("a", "worktree")
	e2e.Equal(t, "node", u.wantSame("a", "node --version"), "v"+version)
	u.wantSame("a", "fnm exec node --version; fnm list")
	shell := u.OpenTerminal("shell", "a")
	shell.Send("fnm use 20 && node\r")
	shell.Await("the other version")
	e2e.Equal(t, "secrets", u.Sh("a", "grep -rls 'top secret' '"+u.Home+"'; true"), "")
}

func TestRbenvAndItsGems(t *testing.T) {
	u := newUser(t)
	rig.Tool(t, "rbenv")
	u.link(".rbenv/versions/conda", rig.Installed(t, "managers"))
	u.write(".rbenv/version", "conda\n")
	u.Commit("hello.gemspec", `Gem::Specification.new("hello", "1.0") { |s| s.summary = "a"; s.authors = ["a"]; s.files = ["hello"]
		s.bindir = "."; s.executables = ["hello"] }`)
	u.Commit("hello", "#!/usr/bin/env ruby\nputs RUBY_VERSION\n")
	u.write(".rbenv/shims/.keep", "")
	u.onHost("rbenv rehash")
	u.prependPath(u.home(".rbenv/shims"))
	u.Create("a", "worktree")
	version := u.wantSame("a", "ruby -e 'puts RUBY_VERSION'")
	u.Sh("a", "touch /run/mark")
	u.onHost(`eval "$(rbenv init - sh)"; rbenv rehash`)
	e2e.Equal(t, "what a restart for the user's new shell would delete", u.Sh("a", "ls /run/mark"), "/run/mark")
	e2e.Equal(t, "a gem installed inside", u.Sh("a", "gem build -q >/dev/null && gem install --silent --local hello-1.0.gem && rbenv rehash && hello"), version)
}

func TestCondaKeepsItsChannelsAndNotTheirTokens(t *testing.T) {
	u := newUser(t)
	prefix := rig.Installed(t, "managers")
	u.prependPath(prefix + "/bin")
	u.AddEnv("CONDA_PREFIX=" + prefix)
	u.write(".condarc", "channels:\n  - https://conda.example.com/t/top-secret-token/acme\nchannel_priority: strict\n")
	u.Create("a", "worktree")
	u.wantSame("a", "python -c 'import ssl, sys; print(sys.version, sys.prefix)'; conda config --show channel_priority; echo $CONDA_PREFIX")
	e2e.WantIn(t, u.Sh("a", "conda config --show channels"), "https://conda.example.com/t/")
	e2e.Equal(t, "secrets", u.Sh("a", "grep -rls top-secret ~; true"), "")
}

func TestRustupKeepsItsToolchainAndCargoItsToken(t *testing.T) {
	u := newUser(t)
	u.installRust()
	u.write(".rustup/settings.toml", "version = '12'\n")
	u.write(".cargo/credentials.toml", "[registry]\ntoken = 'top secret'\n")
	u.write(".cargo/config.toml", "[alias]\nwhich = 'version'\n")
	u.onHost("rustup override set mine 2>&1")
	u.Create("a", "worktree")
	u.wantSame("a", "rustc --version; cargo which")
	e2e.Equal(t, "secrets", u.Sh("a", "grep -rls 'top secret' ~ '"+u.Home+"/.cargo'; true"), "")
}

func TestWhatAProgramDependsOnIsThereToo(t *testing.T) {
	u := newUser(t)
	u.write("interpreters/bin/interpreter", "#!/bin/sh\necho interpreted")
	u.write("bin/script", "#!"+u.home("interpreters/bin/interpreter")+"\n")
	u.write("apps/wrapped/run", "#!/bin/sh\ncat \"${0%/*}/lib/data\"")
	u.write("apps/wrapped/lib/data", "wrapped\n")
	u.write("apps/wrapped/notes.txt", "top secret")
	u.write("keys.sh", "#!/bin/sh\nKEY='top secret'")
	u.write("bin/wrapper", "#!/bin/sh\n[ ! -f "+u.home("keys.sh")+" ] || . "+u.home("keys.sh")+"\nexec "+u.home("apps/wrapped/run")+` "$@"`)
	u.write("versions/1/tool", "#!/bin/sh\necho 1")
	u.link("bin/tool", "../versions/1/tool")
	u.link("store/abc-profile/bin/hello", "../../def-hello/bin/hello")
	u.write("store/def-hello/bin/hello", "#!/bin/sh\ncat \"$(dirname \"$(readlink -f \"$0\")\")/../share/greeting\"")
	u.write("store/def-hello/share/greeting", "hello\n")
	u.link("profiles/profile-1-link", u.home("store/abc-profile"))
	u.link(".nix-profile", "profiles/profile-1-link")
	u.prependPath(u.home("bin"), u.home(".nix-profile/bin"))
	u.Create("a", "worktree")
	e2e.Equal(t, "output", u.wantSame("a", "script; wrapper; tool; hello"), "interpreted\nwrapped\n1\nhello")
	e2e.Equal(t, "secrets", u.Sh("a", "grep -rls 'top secret' '"+u.Home+"'; true"), "")

	// An upgrade moves the link.
	u.OK("stop", "a")
	u.write("versions/2/tool", "#!/bin/sh\necho 2")
	u.onHost("rm -r ~/versions/1; ln -sf ../versions/2/tool ~/bin/tool")
	e2e.Equal(t, "upgraded", u.Sh("a", "tool"), "2")
}

func TestAGlobalInstallGoesToTheSandboxAndComesFirst(t *testing.T) {
	u := newUser(t)
	u.prependPath(rig.Installed(t, "node") + "/bin")
	u.write("bin/hello", "#!/bin/sh\necho the host")
	u.prependPath(u.home("bin"))
	u.Commit("package.json", `{"name": "hello", "version": "1.0.0", "bin": "hello.js"}`)
	u.Commit("hello.js", "#!/usr/bin/env node\nconsole.log('inside')\n")
	u.Create("a", "worktree")
	e2e.Equal(t, "hello", u.Sh("a", "npm install --global --silent --offline --install-links . && hello"), "inside")
}

func TestPnpmHasTheUsersGlobalPackagesAndInstallsItsOwn(t *testing.T) {
	for tools, bin := range map[string]string{"managers": "pnpm", "pnpm": "pnpm/bin"} {
		t.Run(tools, func(t *testing.T) {
			u := newUser(t)
			u.install(tools, "pnpm")
			u.prependPath(u.home(".local/share/"+bin), rig.Installed(t, "node")+"/bin")
			u.AddEnv("PNPM_HOME=" + u.home(".local/share/pnpm"))
			const add = `add() { mkdir -p "$HOME/$1/package"; cd "$HOME/$1"
				echo '{"name": "'$1'", "version": "1.0.0", "bin": "run.js"}' >package/package.json
				printf '#!/usr/bin/env node\nconsole.log("%s")' $1 >package/run.js
				tar czf it.tgz package; pnpm add --global --offline "$PWD/it.tgz" >&2; }; `
			u.onHost(add + "add theirs")
			u.Create("a", "worktree")
			e2e.Equal(t, "the user's", u.wantSame("a", "theirs"), "theirs")
			e2e.Equal(t, "its own", u.Sh("a", add+"add own; own; theirs"), "own\ntheirs")
			u.onHost("! command -v own")
		})
	}
}

func TestYarnsPlugAndPlayWorksAfterInit(t *testing.T) {
	u := newUser(t)
	u.prependPath(rig.Installed(t, "yarn")+"/bin", rig.Installed(t, "node")+"/bin")
	u.AddEnv("YARN_ENABLE_TELEMETRY=0")
	u.Commit("package.json", `{"name": "app"}`)
	u.onHost("touch yarn.lock; yarn install; git add .; git commit -qm Install")
	u.OK("init")
	u.OK("create", "a")
	u.wantSame("a", "yarn install --json | grep -v Done; test ! -e node_modules")
}

func TestAnActiveCondaEnvironmentHasItsNameAndItsPaths(t *testing.T) {
	u := newUser(t)
	u.link("bin/micromamba", rig.Tool(t, "micromamba"))
	prefix := u.home("micromamba/envs/sci")
	u.write("micromamba/envs/sci/conda-meta/history", "")
	u.write("micromamba/envs/sci/share/maps/data", "a map")
	u.write("micromamba/envs/sci/bin/tool", "#!/bin/sh\ncat $MAPS/data")
	u.AddEnv("MAMBA_ROOT_PREFIX="+u.home("micromamba"), "CONDA_PREFIX="+prefix, "MAPS="+prefix+"/share/maps")
	u.prependPath(prefix+"/bin", u.home("bin"))
	u.Create("a", "worktree")
	e2e.Equal(t, "the tool", u.wantSame("a", "micromamba run -n sci tool"), "a map")
	e2e.Equal(t, "a new one", u.Sh("a", "micromamba create -qy --offline -n new >&2; micromamba run -n new echo found"), "found")
}

func TestTheVariablesOfAnActivationAreNamedAndNotCarried(t *testing.T) {
	u := newUser(t)
	u.Commit("mise.toml", "[env]\nSTAGE = 'test'\nINACTIVE = 'yes'\n")
	u.write("my project/.envrc", "export API_KEY=hunter2\n")
	u.AddEnv("STAGE=test", "API_KEY=hunter2")
	e2e.Equal(t, "a warning without an activation", strings.Contains(u.Run("create", "inactive").Stderr, "your shell"), false)
	u.AddEnv("MISE_SHELL=bash", "DIRENV_DIR=-"+u.home("my project"))
	e2e.WantIn(t, u.Run("create", "a").Stderr, `env = ["STAGE"] passes your values on`)
	e2e.WantIn(t, u.OK("doctor", "a"), "the sandbox lacks STAGE, API_KEY of your shell")
	e2e.Equal(t, "inside", u.Sh("a", "echo $API_KEY"), "")
	u.OK("create", "b", "--env", "STAGE", "--env", "API_KEY")
	e2e.Equal(t, "a warning with the remedy", strings.Contains(u.OK("doctor", "b"), "your shell"), false)
}

func TestNodeSaysNothingOfTheProxyAndStillUsesIt(t *testing.T) {
	u := newUser(t)
	u.prependPath(rig.Installed(t, "node") + "/bin")
	u.AddEnv("NODE_OPTIONS=--max-old-space-size=512")
	u.Create("a", "worktree", "--allow", "nothing.example")
	u.wantSame("a", `node -e 'console.log(require("v8").getHeapStatistics().heap_size_limit < 1e9)'`)
	u.wantSame("a", `node -e 'new (require("worker_threads").Worker)("console.error(1); setTimeout(() => console.error(2), 9)", {eval: true})'`)
	e2e.WantIn(t, u.Run("exec", "a", "--", "node", "-e", "process.emitWarning('mine')").Stderr, "Warning: mine")
	u.Sh("a", `node -e 'fetch("https://refused.example").catch(() => {})'`)
	e2e.WantIn(t, u.OK("net", "log", "a"), "refused.example")
}

func TestYarn1DoesNotSayThatASandboxIsOffline(t *testing.T) {
	u := newUser(t)
	u.prependPath(rig.Installed(t, "yarn-classic")+"/bin", rig.Installed(t, "node")+"/bin")
	u.Commit("package.json", `{"name": "app", "private": true, "scripts": {"outer": "yarn run inner", "inner": "echo ran"}}`)
	u.Create("a", "worktree")
	said := u.Run("exec", "a", "--", "yarn", "run", "outer")
	e2e.WantIn(t, said.Stdout, "\nran\n")
	e2e.Equal(t, "warnings", said.Stderr, "")
}

func TestAProjectBelowOptIsInItsSharedSandbox(t *testing.T) {
	u := newUser(t)
	rig.NeedRoot(t)
	// The host and all that it starts get an /opt of their own.
	opt := rig.TempDir(t)
	rig.WriteFile(t, opt+"/project/file", "here")
	const script = `mount --bind "$1" /opt; cd /opt/project; git init -q; trap '"$2" rm --force a >/dev/null; "$2" host stop' EXIT
		"$2" create a --checkout shared >/dev/null; "$2" exec a -- cat file`
	e2e.Equal(t, "the file", u.Must(u.Program("unshare", "--mount", "sh", "-ec", script, "sh", opt, u.Berth)), "here")
}

func TestARunningSandboxFollowsAnUpgradeOfTheUsersTools(t *testing.T) {
	u := newUser(t)
	upgrade := func(version string) {
		u.onHost("rm -rf ~/versions")
		u.write("versions/"+version+"/bin/tool", "#!/bin/sh\ncat \"$(dirname \"$(readlink -f \"$0\")\")/../share/version\"")
		u.write("versions/"+version+"/share/version", version)
		u.onHost("mkdir -p ~/bin; ln -sf ../versions/" + version + "/bin/tool ~/bin/tool")
	}
	upgrade("1")
	rig.WriteFile(u, u.File("scripts/first"), "#!/bin/sh\n")
	u.prependPath(u.home("bin"), u.File("scripts"))
	u.Create("a", "shared")
	u.Create("b", "worktree")
	u.Create("server", "worktree", "--setup", "sleep 781 >/dev/null 2>&1 &")

	// A start empties /run. Neither what a sandbox writes nor a manager's lock file is a new tool.
	u.Sh("b", "touch /run/mark")
	u.Sh("a", "touch /run/mark scripts/second")
	u.onHost("touch ~/bin/.lock ~/bin/passing; rm ~/bin/passing")
	for _, sandbox := range []string{"a", "b"} {
		e2e.Equal(t, sandbox+" before an upgrade", u.Sh(sandbox, "tool; ls /run/mark"), "1/run/mark")
	}

	upgrade("2")
	e2e.Equal(t, "after an upgrade", u.Sh("a", "tool"), "2")
	e2e.WantIn(t, u.Run("exec", "server", "--", "true").Stderr, "it is in use by running processes (sleep)")
	e2e.Equal(t, "what set-up left running", u.Sleepers("server", "781"), 1)

	u.Sh("a", "touch /run/mark")
	_, end := u.FirstLine("a", "echo started; until [ -e finish ]; do sleep 0.05; done")
	upgrade("3")
	busy := u.Run("exec", "a", "--", "ls", "/run/mark")
	e2e.Equal(t, "while it is in use", busy.Stdout, "/run/mark\n")
	e2e.WantIn(t, busy.Stderr, "your tools have changed since a started")
	e2e.Equal(t, "a second warning", u.Run("exec", "a", "--", "true").Stderr, "")
	rig.WriteFile(u, u.File("finish"), "")
	rig.Must(t, end())
	e2e.Equal(t, "once it is idle", u.Sh("a", "tool"), "3")
}

func TestASandboxKeepsTheNodeThatFnmHadChosenAtItsCreate(t *testing.T) {
	u := newUser(t)
	u.install("managers", "fnm")
	const versions = ".local/share/fnm/node-versions/"
	for _, version := range []string{"v18.0.0", "v24.0.0"} {
		u.write(versions+version+"/installation/bin/node", "#!/bin/sh\necho "+version)
	}
	u.AddEnv(strings.Split(u.onHost(`eval "$(fnm env --shell bash)"; fnm use 24 >/dev/null; env | grep -E '^(FNM_|PATH=)'`), "\n")...)
	u.Create("a", "worktree")
	for _, change := range []string{"fnm use 18", `rm "$FNM_MULTISHELL_PATH"`} {
		u.onHost(change)
		u.OK("stop", "a")
		e2e.Equal(t, "after "+change, u.Run("exec", "a", "--", "sh", "-c", "node; fnm current"), e2e.Outcome{Stdout: "v24.0.0\nv24.0.0\n"})
	}
	u.onHost("fnm uninstall 24")
	e2e.WantIn(t, u.Run("exec", "a", "--", "true").Stderr, u.home(versions+"v24.0.0/installation/bin")+", which you no longer have")
}
