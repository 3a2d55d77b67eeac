package session

import (
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

// publish lays out a registry of each kind, with one package named tiny.
const publish = `zip() { python3 -m zipfile -c "$@"; }
	mkdir -p npm package pip/tiny tiny-1.0.dist-info go/example.com/tiny/@v example.com/tiny@v1.0.0 tiny-1.0.0/src apt deb/DEBIAN deb/opt
	echo '{"name": "tiny", "version": "1.0.0"}' >package/package.json; tar czf npm/tiny.tgz package
	echo '{"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
		{"name": "tiny", "version": "1.0.0", "dist": {"tarball": "https://example.com/npm/tiny.tgz"}}}}' >npm/tiny

	printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n' >tiny-1.0.dist-info/METADATA
	printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tiny-1.0.dist-info/WHEEL; touch tiny-1.0.dist-info/RECORD
	zip pip/tiny/tiny-1.0-py3-none-any.whl tiny-1.0.dist-info

	at=go/example.com/tiny/@v/v1.0.0; echo 'module example.com/tiny' | tee $at.mod >example.com/tiny@v1.0.0/go.mod; echo '{"Version": "v1.0.0"}' >$at.info
	python3 -c 'import sys, zipfile; zipfile.ZipFile(sys.argv[1], "w").write(sys.argv[2])' $at.zip example.com/tiny@v1.0.0/go.mod

	printf '[package]\nname = "tiny"\nversion = "1.0.0"\n' >tiny-1.0.0/Cargo.toml; touch tiny-1.0.0/src/lib.rs; tar czf tiny.crate tiny-1.0.0
	git init -q index.git; mkdir -p index.git/ti/ny; echo '{"dl": "https://example.com/{crate}.crate"}' >index.git/config.json
	echo '{"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "'$(sha256sum <tiny.crate | cut -c-64)'"}' >index.git/ti/ny/tiny
	(cd index.git; commit)

	printf 'Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: Test\nDescription: a test\n' >deb/DEBIAN/control; echo installed >deb/opt/tiny
	dpkg-deb -Zgzip -b deb apt/tiny.deb
	{ cat deb/DEBIAN/control; echo "Filename: ./tiny.deb"; echo "Size: $(wc -c <apt/tiny.deb)"; echo "SHA256: $(sha256sum <apt/tiny.deb | cut -c-64)"; } >apt/Packages`

func registriesLab(t *testing.T, backend string) *lab {
	rig.Tool(t, "python3")
	rig.Tool(t, "dpkg-deb")
	dir := newRepos(t)
	prepare(t, dir, publish)
	repos, files := gitServer(t, dir), http.FileServer(http.Dir(dir))
	site := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, ".git/") {
			repos.ServeHTTP(w, r)
		} else {
			files.ServeHTTP(w, r)
		}
	})
	secure := serveTLS(t, site)
	l := newLab(t, backend, map[uint16]string{80: addressOf(serve(t, site)), 443: addressOf(secure)})
	l.trust(secure)
	return l
}

func TestDevelopersToolsWorkThroughTheProxyAsTheyAre(t *testing.T) {
	t.Parallel()
	l := registriesLab(t, "native")
	goRoot, err := exec.Command("go", "env", "GOROOT").Output()
	rig.Must(t, err)
	path := []string{rig.Installed(t, "node") + "/bin", strings.TrimSpace(string(goRoot)) + "/bin", "/usr/bin", "/bin"}
	for _, tool := range []string{"pip3", "cargo", "curl"} {
		path = append(path, filepath.Dir(rig.Tool(t, tool)))
	}
	l.env = l.env.With("PATH=" + strings.Join(path, ":"))
	s := l.create(protocol.Options{Allow: []string{"example.com"}})
	for _, c := range []struct{ script, want string }{
		{"curl -sS https://example.com/npm/tiny", "dist-tags"},
		{"git clone -q https://example.com/app.git; ls app", "file"},
		{"npm install --registry https://example.com/npm --no-audit tiny; cat node_modules/tiny/package.json", `"tiny"`},
		{`node -e 'fetch("https://example.com/npm/tiny").then(reply => reply.text()).then(console.log)'`, "dist-tags"},
		{"pip3 install --index-url https://example.com/pip --target site tiny; ls site", "tiny-1.0.dist-info"},
		{"GOPROXY=https://example.com/go GOSUMDB=off go mod download -json example.com/tiny@v1.0.0", "v1.0.0.zip"},
		{`mkdir -p crate/src; cd crate; touch src/lib.rs
			printf '[package]\nname = "a"\nversion = "1.0.0"\n[dependencies]\ntiny = { version = "1", registry = "own" }\n' >Cargo.toml
			CARGO_REGISTRIES_OWN_INDEX=https://example.com/index.git cargo fetch`, "Downloaded tiny"},
	} {
		wantIn(t, s.sh(c.script), c.want)
	}
}

func TestAptWorksThroughTheProxyAsItIs(t *testing.T) {
	t.Parallel()
	l := registriesLab(t, "docker")
	for _, scheme := range []string{"http", "https"} {
		script := fmt.Sprintf("echo 'deb [trusted=yes] %s://example.com/apt ./' >/etc/apt/sources.list; apt-get update; apt-get install -y tiny; cat /opt/tiny", scheme)
		wantIn(t, l.create(protocol.Options{}).run(script, true, true), "\ninstalled\n")
	}
}

func TestGitOverSSHWithTheLentAgent(t *testing.T) {
	onEachBackend(t, func(t *testing.T, backend string) {
		sshd := rig.StartSSHD(t)
		prepare(t, sshd.Home, fmt.Sprintf("git init -q app.git; cd app.git; touch file; commit; chown -R %d .", rig.OrdinaryID))
		socket := rig.TempDir(t) + "/agent"
		agent := exec.Command(rig.Tool(t, "ssh-agent"), "-D", "-a", socket)
		rig.Must(t, agent.Start())
		defer func() { _, _ = agent.Process.Kill(), agent.Wait() }()
		rig.Eventually(t, "the agent listens", func() bool { return rig.Exists(socket) })
		prepare(t, "/", "SSH_AUTH_SOCK="+socket+" ssh-add "+filepath.Dir(sshd.Home)+"/key")

		l := newLab(t, backend, map[uint16]string{22: "127.0.0.1:" + sshd.Port})
		l.env = l.env.With("SSH_AUTH_SOCK=" + socket)
		wantIn(t, l.create(protocol.Options{}).fails("git clone agent@example.com:app.git"), "Permission denied")
		s := l.create(protocol.Options{SSHAgent: new(true)}, "agent@example.com:app.git")
		wantIn(t, s.sh("cd app; git push origin HEAD:refs/heads/pushed; git ls-remote"), "refs/heads/pushed")

		rig.WriteFile(t, l.home+"/.ssh/config", "Host work\n  HostName example.com\n  User agent\n")
		prepare(t, l.home, "git config --file .gitconfig url.work:.insteadOf team:")
		wantIn(t, l.create(protocol.Options{SSHAgent: new(true)}, "team:app.git").sh("cd app; git ls-remote"), "refs/heads/pushed")
	})
}

const dummyToken = "dummy-token-of-the-forge"

// forgeLab has private repositories and an API that want dummyToken, which the user's git helper has for every host.
func forgeLab(t *testing.T, backend string) *lab {
	repos := gitServer(t, newRepos(t))
	forge := serveTLS(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch _, password, _ := r.BasicAuth(); {
		case r.Header.Get("Authorization") == "token "+dummyToken:
			fmt.Fprint(w, `{"login": "the-user"}`)
		case password == dummyToken:
			repos.ServeHTTP(w, r)
		default:
			w.Header().Set("WWW-Authenticate", `Basic realm="forge"`)
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	l := newLab(t, backend, map[uint16]string{443: addressOf(forge)})
	l.trust(forge)
	prepare(t, l.home, fmt.Sprintf("git config --global credential.helper store; printf 'https://me:%s@%%s\\n' example.com other.example.com >.git-credentials", dummyToken))
	return l
}

func TestAGitCredentialIsLentForOneHost(t *testing.T) {
	rig.Tool(t, "curl")
	onEachBackend(t, func(t *testing.T, backend string) {
		l := forgeLab(t, backend)
		if _, err := l.tryCreate(protocol.Options{}, "https://example.com/app.git"); !strings.Contains(protocol.AsError(err).Hint, "--git-credential") {
			t.Errorf("a private repository without the option: %+v", protocol.AsError(err))
		}

		s := l.create(protocol.Options{GitCredentials: []string{"example.com"}, Allow: []string{"other.example.com"}}, "https://example.com/app.git")
		wantIn(t, s.sh("git config --global credential.helper store; cd app; git push origin HEAD:refs/heads/pushed; git fetch; git branch -r"), "origin/pushed")
		wantIn(t, s.fails("GIT_TERMINAL_PROMPT=0 git ls-remote https://other.example.com/app.git"), "could not read Username")
		wantIn(t, s.sh("curl -sS 'http://127.0.0.1:13129/.credential?host=other.example.com'"), "not lent")
		s.lacks(dummyToken)

		s.sh(`printf 'protocol=https\nhost=example.com\n' | git credential reject`)
		wantIn(t, rig.ReadFile(t, l.home+"/.git-credentials"), dummyToken+"@example.com")
		log, err := s.Network.Log("example.com")
		rig.Must(t, err)
		wantIn(t, fmt.Sprint(log), "lent")
	})
}

func TestGHUsesTheLentCredential(t *testing.T) {
	t.Parallel()
	rig.Tool(t, "gh")
	l := forgeLab(t, "native")
	options := protocol.Options{GitCredentials: []string{"example.com"}, Allow: []string{}}
	s := l.create(options)
	wantIn(t, s.sh("gh api user"), "the-user")
	wantIn(t, s.sh("bash -lc 'gh api user'"), "the-user")
	wantIn(t, s.sh("env -u BERTH_TOOLS gh api user"), "the-user")
	wantIn(t, s.sh(`mkdir ~/bin; ln -s "$(command -v gh)" ~/bin; PATH=~/bin:$PATH gh api user`), "the-user")
	s.lacks(dummyToken)

	prepare(t, l.home, "rm .git-credentials")
	wantIn(t, s.fails("gh api user"), "neither git's helpers nor gh")
	rig.WriteFile(t, l.home+"/.config/gh/hosts.yml", "example.com:\n  user: me\n  oauth_token: "+dummyToken+"\n")
	wantIn(t, s.sh("git ls-remote https://example.com/app.git"), "HEAD")
}
