//go:build linux

package toolchains_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// No registry that the tests use has these managers, so scripts stand in their places and find a version as they do.
func TestManagersByTheirLayout(t *testing.T) {
	const tool, secret = "#!/bin/sh\necho chosen", "hunter2"
	asdf := func(versionFile string) map[string]string {
		return map[string]string{
			// It never reads /.tool-versions.
			"bin/asdf": `#!/bin/sh
				dir=$PWD; while [ -n "$dir" ] && [ ! -e "$dir/.tool-versions" ]; do dir=${dir%/*}; done
				exec "${ASDF_DATA_DIR:-$HOME/.asdf}/installs/$(tr ' ' / <"${dir:-$HOME}/.tool-versions")/bin/$2"`,
			".asdf/shims/tool": "#!/bin/sh\nexec asdf exec tool",
			versionFile:        "tool 2\n", ".asdf/installs/tool/2/bin/tool": tool, ".asdf/token": secret,
		}
	}
	for name, c := range map[string]struct {
		path         string
		files, links map[string]string
	}{
		"asdf, by the home's choice": {path: ".asdf/shims:bin", files: asdf(".tool-versions")},
		"asdf, by an untracked file": {path: ".asdf/shims:bin", files: asdf("my project/.tool-versions")},
		"Volta": {path: ".volta/bin", files: map[string]string{
			".volta/bin/volta": "#!/bin/sh", ".volta/tools/image/node/22/bin/tool": tool, ".volta/tools/user/platform.json": "22",
			".volta/bin/volta-shim": "#!/bin/sh\ncd ${VOLTA_HOME:-~/.volta}/tools; exec image/node/$(cat user/platform.json)/bin/tool",
			".volta/hooks.json":     secret,
		}, links: map[string]string{".volta/bin/tool": "volta-shim"}},
		"SDKMAN": {
			path:  ".sdkman/candidates/tool/current/bin",
			files: map[string]string{".sdkman/candidates/tool/2/bin/tool": tool, ".sdkman/tmp/download.headers": secret},
			links: map[string]string{".sdkman/candidates/tool/current": "2"},
		},
		"Homebrew": {path: "brew/bin", files: map[string]string{
			"brew/Cellar/tool/2/bin/tool":       "#!/bin/sh\nexec \"${0%/*}/../opt/library/libexec/run\"",
			"brew/Cellar/library/1/libexec/run": tool, "brew/etc/my.cnf": secret, "brew/var/database": secret,
		}, links: map[string]string{"brew/bin/tool": "../Cellar/tool/2/bin/tool", "brew/opt/library": "../Cellar/library/1"}},
	} {
		t.Run(name, func(t *testing.T) {
			u := newUser(t)
			for name, text := range c.files {
				u.write(name, text)
			}
			for name, target := range c.links {
				u.link(name, target)
			}
			for dir := range strings.SplitSeq(c.path, ":") {
				u.prependPath(u.home(dir))
			}
			u.Create("a", "worktree")
			e2e.Equal(t, "the version", u.wantSame("a", "tool"), "chosen")
			u.wantNoSecret("a", secret)
		})
	}
}

func TestANixProfile(t *testing.T) {
	u := newUser(t)
	rig.NeedRoot(t)
	rig.Tool(t, "nix-env")
	u.write("tool.nix", `let make = name: text: derivation {
		inherit name text; system = builtins.currentSystem; builder = "/bin/sh"; PATH = "/usr/bin:/bin";
		args = ["-c" "mkdir -p $out/bin; echo \"$text\" >$out/bin/$name; chmod +x $out/bin/$name"];
	}; in make "tool" "#!/bin/sh\n${make "library" "#!/bin/sh\necho from the store"}/bin/library"`)
	// The host and all that it starts get a root with a /nix of their own.
	const script = `mount -t tmpfs none "$1"; cd "$1"
		for top in /*; do
			if [ -L "$top" ]; then cp -P "$top" .; elif [ -d "$top" ] && [ "$top" != /nix ]; then mkdir ".$top"; mount --rbind "$top" ".$top"; fi
		done
		mkdir nix old; PATH=$PATH:/usr/sbin:/sbin pivot_root . old; umount -l /old; cd "$OLDPWD"
		export NIX_CONFIG="$(printf 'sandbox = false\nbuild-users-group =\nsubstitute = false')"
		nix-env --install --file ~/tool.nix 2>~/log || { cat ~/log >&2; exit 1; }
		PATH=~/.nix-profile/bin:$PATH
		trap '"$2" rm --force a >/dev/null; "$2" host stop' EXIT
		"$2" create a >/dev/null; "$2" exec a -- sh -c 'tool; ! touch /nix/store/new 2>/dev/null; ! test -e /nix/var/nix/db'`
	e2e.Equal(t, "the tool", u.Must(u.Program("unshare", "--mount", "sh", "-ec", script, "sh", rig.TempDir(t), u.Berth)), "from the store")
}
