//go:build linux

package toolchains_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// All of these registries are trees of files. Their clients are the real ones.
const password = "top-secret-password"

// serveRegistry serves a directory over TLS, to whoever has the password. The user trusts its certificate.
func (u user) serveRegistry() (host, dir string) {
	dir = rig.TempDir(u)
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if name, given, _ := r.BasicAuth(); (name != "dev" || given != password) && r.Header.Get("Authorization") != password {
			w.Header().Set("WWW-Authenticate", `Basic realm="packages"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		http.FileServer(http.Dir(dir)).ServeHTTP(w, r)
	}))
	u.Cleanup(server.Close)
	u.write("ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	u.AddEnv("SSL_CERT_FILE=" + u.home("ca.pem"))
	return server.Listener.Addr().String(), dir
}

// wantDownload runs a script that must fail for want of the password, and succeed once that is lent.
func (u user) wantDownload(host, script, want string) {
	u.Helper()
	u.Create("lent", "worktree", "--registry-credential", host)
	got := u.Run("exec", "lent", "--", "sh", "-ec", script)
	if got.Code != 0 || !strings.Contains(got.Stdout, want) {
		u.Errorf("%s: %+v\nwant %q", script, got, want)
	}
	u.wantNoSecret("lent", password)
	e2e.WantIn(u, u.Run("create", "other").Stderr, "your credential for "+host+" stays on the host")
	u.wantNoSecret("other", password)
}

func TestPythonsManagersDownloadWithTheLentPassword(t *testing.T) {
	for name, c := range map[string]struct{ file, settings, script string }{
		"pip": {
			".config/pip/pip.conf", "[global]\nindex-url = https://dev:PASSWORD@HOST/pypi/simple\ncache-dir = /var/cache/mine\n",
			"python3 -m pip install -q --target lib dep; ls lib",
		},
		"uv": {
			".config/uv/uv.toml", "[[index]]\nname = 'corp'\nurl = 'https://HOST/pypi/simple'\ndefault = true\n",
			"uv add -q dep; cat uv.lock; ls .venv/lib/*/site-packages",
		},
		"poetry": {
			".config/pypoetry/auth.toml", "[http-basic.corp]\nusername = 'dev'\npassword = 'PASSWORD'\n",
			"poetry source add -q corp https://HOST/pypi/simple; poetry add -q dep; ls $(poetry env info -p)/lib/*/site-packages",
		},
	} {
		t.Run(name, func(t *testing.T) {
			u := newUser(t)
			host, dir := u.serveRegistry()
			fill := strings.NewReplacer("HOST", host, "PASSWORD", password)
			rig.WriteFile(t, dir+"/pypi/files/dep-1-py3-none-any.whl", wheelOf(t, "dep", "1"))
			rig.WriteFile(t, dir+"/pypi/simple/dep/index.html", `<a href="../../files/dep-1-py3-none-any.whl">dep-1-py3-none-any.whl</a>`)
			u.prependPath(rig.Installed(t, "managers") + "/bin")
			u.write(c.file, fill.Replace(c.settings))
			switch name {
			case "uv":
				u.write(".netrc", "machine example.com login me password other\nmachine 127.0.0.1 login dev password "+password+"\n")
			case "poetry":
				u.write(".config/pypoetry/config.toml", fill.Replace("[keyring]\nenabled = false\n[repositories.corp]\nurl = 'https://HOST/pypi'\n"))
			}
			u.Commit("pyproject.toml", "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.9'\n[tool.poetry]\npackage-mode = false\n")
			u.wantDownload(host, fill.Replace(c.script), "dep.py")
		})
	}
}

func TestGoKeepsItsProxyAndItsPrivateModules(t *testing.T) {
	u := newUser(t)
	host, dir := u.serveRegistry()
	const module = "corp.example/lib"
	rig.WriteFile(t, dir+"/"+module+"/@v/v1.0.0.info", `{"Version": "v1.0.0"}`)
	rig.WriteFile(t, dir+"/"+module+"/@v/v1.0.0.mod", "module "+module+"\n")
	rig.WriteFile(t, dir+"/"+module+"/@v/v1.0.0.zip", zipOf(t, map[string]string{module + "@v1.0.0/lib.go": "package lib\n"}))
	u.prependPath(runtime.GOROOT() + "/bin") //nolint:staticcheck // the tests run where they were built
	u.onHost("go telemetry off; go env -w GOPROXY=https://" + host + " GONOSUMDB=corp.example GOPRIVATE=git.corp.example GOMODCACHE=$HOME/mod")
	u.write(".netrc", "machine "+host+"\n  login dev\n  password "+password+"\n")
	u.Commit("go.mod", "module app\n")
	u.wantDownload(host, "go mod download -json "+module+"@v1.0.0", `"Sum"`)
	u.wantSame("other", "go env GOPROXY GOPRIVATE GONOSUMDB")
}

func TestCargoDownloadsWithTheLentToken(t *testing.T) {
	u := newUser(t)
	host, dir := u.serveRegistry()
	u.installRust()
	var crate bytes.Buffer
	zipped := gzip.NewWriter(&crate)
	files, source := tar.NewWriter(zipped), rig.TempDir(t)
	rig.WriteFile(t, source+"/corp-1.0.0/Cargo.toml", "[package]\nname = 'corp'\nversion = '1.0.0'\n")
	rig.WriteFile(t, source+"/corp-1.0.0/src/lib.rs", "")
	rig.Must(t, files.AddFS(os.DirFS(source)))
	rig.Must(t, files.Close())
	rig.Must(t, zipped.Close())
	rig.WriteFile(t, dir+"/crates/corp/1.0.0/download", crate.String())
	rig.WriteFile(t, dir+"/index/config.json", `{"dl": "https://`+host+`/crates", "auth-required": true}`)
	rig.WriteFile(t, dir+"/index/co/rp/corp",
		fmt.Sprintf(`{"name": "corp", "vers": "1.0.0", "deps": [], "cksum": "%x", "features": {}}`, sha256.Sum256(crate.Bytes())))
	u.write(".cargo/config.toml", "[registry]\nglobal-credential-providers = ['cargo:token']\n"+
		"[registries.corp]\nindex = 'sparse+https://"+host+"/index/'\n")
	u.write(".cargo/credentials.toml", "[registries.corp]\ntoken = '"+password+"'\n")
	u.Commit("src/lib.rs", "")
	u.Commit("Cargo.toml", "[package]\nname = 'app'\nversion = '1.0.0'\n[dependencies]\ncorp = {version = '1', registry = 'corp'}\n")
	u.wantDownload(host, "cargo fetch; cat Cargo.lock", "sparse+https://"+host+"/index/")
}

func TestBundlerDownloadsWithTheLentPassword(t *testing.T) {
	u := newUser(t)
	host, dir := u.serveRegistry()
	u.prependPath(rig.Installed(t, "managers") + "/bin")
	rig.WriteFile(t, dir+"/gems/corp.gemspec", `Gem::Specification.new("corp", "1.0") { |s| s.summary = "a"; s.authors = ["a"] }`)
	u.Must(u.In(dir+"/gems").Program("sh", "-c", "gem build --force -q corp.gemspec"))
	sum := sha256.Sum256([]byte(rig.ReadFile(t, dir+"/gems/corp-1.0.gem")))
	rig.WriteFile(t, dir+"/info/corp", fmt.Sprintf("---\n1.0 |checksum:%x\n", sum))
	rig.WriteFile(t, dir+"/versions", "created_at: 2020-01-01T00:00:00Z\n---\ncorp 1.0 0\n")
	u.onHost("bundle config set --global https://" + host + "/ dev:" + password + "; bundle config set --global mirror.all https://" + host)
	u.Commit("Gemfile", "source 'https://"+host+"'\ngem 'corp'\n")
	u.wantDownload(host, "bundle install; bundle list", "corp (1.0)")
}

// publishPOM puts a project that others can inherit from, or import, in a Maven repository.
func publishPOM(t testing.TB, dir string) {
	const pom = "<project><modelVersion>4.0.0</modelVersion><groupId>corp</groupId><artifactId>base</artifactId><version>1</version>" +
		"<packaging>pom</packaging></project>"
	rig.WriteFile(t, dir+"/maven/corp/base/1/base-1.pom", pom)
	rig.WriteFile(t, dir+"/maven/corp/base/1/base-1.pom.sha1", fmt.Sprintf("%x", sha1.Sum([]byte(pom))))
}

const childPOM = `<project><modelVersion>4.0.0</modelVersion><artifactId>app</artifactId>
<parent><groupId>corp</groupId><artifactId>base</artifactId><version>1</version><relativePath/></parent></project>`

// onEachMaven runs a test with Maven 3.8 and with 3.9, which differ in how they hear of a proxy.
func onEachMaven(t *testing.T, test func(user)) {
	t.Parallel()
	for _, version := range []string{"3.8", "3.9"} {
		t.Run(version, func(t *testing.T) {
			u := newUser(t)
			if version == "3.9" {
				u.prependPath(rig.Installed(t, "java") + "/bin")
			} else {
				rig.Tool(t, "mvn")
			}
			u.Commit("pom.xml", childPOM)
			test(u)
		})
	}
}

func TestMavenDownloadsWithTheLentPassword(t *testing.T) {
	onEachMaven(t, func(u user) {
		host, dir := u.serveRegistry()
		publishPOM(u, dir)
		u.AddEnv("CORP_PASSWORD=" + password)
		u.write(".m2/settings.xml", `<?xml version="1.0" encoding="ISO-8859-1"?><settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">
			<localRepository>/var/mine</localRepository>
			<mirrors><mirror><id>corp</id><mirrorOf>*</mirrorOf><url>https://`+host+`/maven</url></mirror></mirrors>
			<servers><server><id>corp</id><username>dev</username><password>${env.CORP_PASSWORD}</password></server></servers>
			<profiles><profile><id>sign</id><properties><gpg.pin>`+password+`</gpg.pin></properties></profile></profiles></settings>`)
		u.wantDownload(host, "mvn --batch-mode validate", "BUILD SUCCESS")
	})
}

const gradleBuild = `repositories { maven { url = uri(corpUrl); name = 'corp'; %s } }
configurations { base }
dependencies { base 'corp:base:1@pom' }
tasks.register('show') { def files = configurations.base; doLast { println files.singleFile.name } }
`

// gradle runs in one small JVM, to be quick.
const gradle = "GRADLE_OPTS=\"$GRADLE_OPTS -Xmx256m -XX:TieredStopAtLevel=1\" gradle -q --no-daemon show"

func TestGradleDownloadsWithTheLentPassword(t *testing.T) {
	u := newUser(t)
	host, dir := u.serveRegistry()
	publishPOM(t, dir)
	u.prependPath(rig.Installed(t, "java") + "/bin")
	u.write(".gradle/gradle.properties", "corpUrl=https://"+host+"/maven\ncorpUsername=dev\ncorpPassword="+password+"\npin="+password+"\n")
	u.Commit("build.gradle", fmt.Sprintf(gradleBuild, "credentials(PasswordCredentials)"))
	u.wantDownload(host, gradle, "base-1.pom")
}

func TestManagersThatIgnoreTheUsualVariablesFindTheProxy(t *testing.T) {
	wantAsked := func(u user, script, host string) {
		u.Create("a", "worktree", "--allow", "nothing.example", "--env", "MAVEN_OPTS=-Xmx256m")
		got := u.Run("exec", "a", "--", "sh", "-c", script)
		e2e.Equal(u, "noise", strings.Contains(got.Stderr, "Picked up"), false)
		e2e.WantIn(u, u.OK("net", "log", "a"), host+":443")
	}
	t.Run("Maven", func(t *testing.T) {
		onEachMaven(t, func(u user) { wantAsked(u, "mvn --batch-mode validate", "repo.maven.apache.org") })
	})
	t.Run("Gradle", func(t *testing.T) {
		u := newUser(t)
		u.prependPath(rig.Installed(t, "java") + "/bin")
		u.Commit("gradle.properties", "corpUrl=https://maven.example\n")
		u.Commit("build.gradle", fmt.Sprintf(gradleBuild, ""))
		wantAsked(u, gradle, "maven.example")
	})
	t.Run("Yarn", func(t *testing.T) {
		u := newUser(t)
		u.prependPath(rig.Installed(t, "yarn")+"/bin", rig.Installed(t, "node")+"/bin")
		u.Commit("package.json", `{"dependencies": {"a": "1"}}`)
		wantAsked(u, "YARN_HTTP_RETRY=0 YARN_ENABLE_TELEMETRY=0 yarn install", "registry.yarnpkg.com")
	})
}

func TestAnImageGetsTheAddressesAndTheLentToken(t *testing.T) {
	rig.Slow(t)
	u := user{e2e.ParallelWorld(t, "docker")}
	host, dir := u.serveRegistry()
	rig.WriteFile(t, dir+"/simple/file", "a package")
	u.write(".config/pip/pip.conf", "[global]\nindex-url = https://dev:"+password+"@"+host+"/simple\n")
	u.AddEnv("GOPRIVATE=corp.example", "GOROOT=/usr/lib/go")
	u.Create("a", "clone", "--registry-credential", host)
	e2e.Equal(t, "settings", e2e.OneLine(u.Sh("a", `cat ~/.config/pip/pip.conf; echo "$GOPRIVATE,$GOROOT"`)),
		"[global] index-url=https://"+host+"/simple corp.example,")
	e2e.Equal(t, "the download", u.Sh("a", "curl -sS https://"+host+"/simple/file"), "a package")
}

// installRust links a toolchain of this machine's rustup into the user's, where it is the default.
func (u user) installRust() {
	home, _ := os.UserHomeDir() // without one there is no rustup
	toolchains, _ := filepath.Glob(home + "/.rustup/toolchains/*")
	if len(toolchains) == 0 || !rig.Exists(home+"/.cargo/bin/rustup") {
		rig.Missing(u, "rustup")
	}
	u.link(".rustup/toolchains/mine", toolchains[len(toolchains)-1])
	u.write(".rustup/settings.toml", "version = '12'\ndefault_toolchain = 'mine'\n")
	u.onHost("mkdir -p ~/.cargo/bin; cd ~/.cargo/bin; cp " + home + "/.cargo/bin/rustup .; ln -s rustup cargo; ln -s rustup rustc")
	u.prependPath(u.home(".cargo/bin"))
}

func TestASharedSandboxCannotHaveAnotherVariableSentToALentRegistry(t *testing.T) {
	rig.Tool(t, "curl")
	u := newUser(t)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, map[string]string{"": "nothing", "Bearer " + password: "its own", "Bearer dummy-other": "another"}[r.Header.Get("Authorization")])
	}))
	t.Cleanup(server.Close)
	host := server.Listener.Addr().String()
	u.AddEnv("GITHUB_TOKEN="+password, "NPM_TOKEN=dummy-other")
	u.Commit(".npmrc", "//"+host+"/a/:_authToken=${GITHUB_TOKEN}\n")
	u.Create("box", "shared", "--registry-credential", host)
	u.Sh("box", "echo '//"+host+"/b/:_authToken=${NPM_TOKEN}' >> .npmrc")
	e2e.WantIn(t, u.Run("recreate", "box").Stderr, "$NPM_TOKEN", "a sandbox can write that file")
	e2e.Equal(t, "for the project's path", u.Sh("box", "curl -sS "+server.URL+"/a/x"), "its own")
	e2e.Equal(t, "for the sandbox's path", u.Sh("box", "curl -sS "+server.URL+"/b/x"), "nothing")
}
