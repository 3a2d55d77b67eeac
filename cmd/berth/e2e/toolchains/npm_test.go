//go:build linux

package toolchains_test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// startVerdaccio starts a real registry that demands a token for @acme, and publishes @acme/lib and open-lib there.
func (u user) startVerdaccio() (host, token string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Must(u, err)
	host, dir := listener.Addr().String(), rig.TempDir(u)
	rig.Must(u, listener.Close())
	rig.WriteFile(u, dir+"/config.yaml", `{storage: ./storage, auth: {htpasswd: {file: ./htpasswd}}, web: {enable: false}, log: {level: error},
  packages: {"@acme/*": {access: $authenticated, publish: $authenticated}, "**": {access: $all, publish: $all}}}`)
	u.prependPath(rig.Installed(u, "node") + "/bin")
	server := u.Program(rig.Installed(u, "verdaccio")+"/bin/verdaccio", "--config", dir+"/config.yaml", "--listen", host)
	rig.Must(u, server.Start())
	u.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	})
	var login struct{ Token string }
	rig.Eventually(u, "the registry answers", func() bool {
		body := strings.NewReader(`{"name": "dev", "password": "a password"}`)
		request, err := http.NewRequestWithContext(u.Context(), http.MethodPut, "http://"+host+"/-/user/org.couchdb.user:dev", body)
		rig.Must(u, err)
		request.Header.Set("Content-Type", "application/json")
		reply, err := http.DefaultClient.Do(request)
		if err != nil {
			return false
		}
		defer reply.Body.Close()
		return json.NewDecoder(reply.Body).Decode(&login) == nil
	})
	u.write(".npmrc", fmt.Sprintf("# an old one: %[2]s\nregistry=http://%[1]s/\n@acme:registry=http://%[1]s/\n//%[1]s/:_authToken=%[2]s\n"+
		"update-notifier=false\naudit=false\n", host, login.Token))
	for _, name := range []string{"@acme/lib", "open-lib"} {
		rig.WriteFile(u, dir+"/package/package.json", `{"name": "`+name+`", "version": "1.0.0"}`)
		rig.WriteFile(u, dir+"/package/index.js", "console.log('"+name+"')")
		u.Must(u.In(dir+"/package").Program("sh", "-c", "npm publish"))
	}
	return host, login.Token
}

// wantNoSecret searches all that a sandbox can read of its own, and berth's state.
func (u user) wantNoSecret(sandbox, secret string) {
	u.Helper()
	const script = `env | grep -F -- "$1"; grep -rlsF -- "$1" ~ . /tmp /etc/berth /etc/npmrc "$2"/.[a-z]*; true`
	e2e.Equal(u, "places with the secret", u.OK("exec", sandbox, "--", "sh", "-c", script, "sh", secret, u.Home), "")
}

func TestAPrivateNpmRegistry(t *testing.T) {
	u := newUser(t)
	host, token := u.startVerdaccio()
	u.Commit(".gitignore", "node_modules\n")
	u.Commit("package.json", `{"name": "app", "version": "1.0.0", "dependencies": {"@acme/lib": "1.0.0"}}`)

	created := u.Run("create", "a")
	line := fmt.Sprintf(`registry_credentials = ["%s"]`, host)
	e2e.Equal(t, "lines from create", strings.Count(created.Stderr, "differs"), 1)
	e2e.WantIn(t, created.Stderr, line)
	e2e.WantIn(t, u.OK("doctor", "a"), line)
	u.wantSame("a", "npm config get registry; npm config get @acme:registry; npm view open-lib version")
	e2e.WantIn(t, u.Run("exec", "a", "--", "npm", "install").Stderr, "E401")
	u.wantNoSecret("a", token)

	// The project's line needs trust, and then the sandbox follows it.
	u.ConfigureProject(line)
	u.Fails(1, e2e.Argv("create b"), "trust")
	u.OK("trust", "--yes")
	e2e.Equal(t, "the package", u.Sh("a", "npm install --silent && node -e 'require(\"@acme/lib\")'"), "@acme/lib")
	e2e.WantIn(t, u.Sh("a", "cat package-lock.json"), `"http://`+host+`/@acme/lib/-/lib-1.0.0.tgz"`)
	e2e.WantIn(t, u.OK("doctor", "a"), host+" with your credential")
	for _, command := range []string{
		"npm publish --//" + host + "/:_authToken=any",
		"curl -sS --fail-with-body -X DELETE http://" + host + "/@acme%2flib/-rev/1",
		"curl -sS --fail-with-body http://" + host + "/-/npm/v1/tokens",
		"curl -sS --fail-with-body -H 'X-HTTP-Method-Override: DELETE' http://" + host + "/@acme%2flib",
	} {
		got := u.Run("exec", "a", "--", "sh", "-c", command)
		e2e.WantIn(t, got.Stdout+got.Stderr, "403")
	}
	u.wantNoSecret("a", token)
	e2e.Equal(t, "copies in berth's state", u.Finish(u.Program("grep", "-rlF", "--", token, u.BerthHome)).Stdout, "")

	// The host reads the token when it is needed.
	u.write(".npmrc", strings.ReplaceAll(rig.ReadFile(t, u.home(".npmrc")), token, "expired"))
	rig.Eventually(t, "the new token is used", func() bool {
		return u.Sh("a", "curl -s -o /dev/null -w '%{http_code}' http://"+host+"/@acme%2flib") == "401"
	})
}

func TestEachJavaScriptManagerDownloadsWithTheLentToken(t *testing.T) {
	u := newUser(t)
	host, token := u.startVerdaccio()
	u.write(".yarnrc.yml", fmt.Sprintf("enableTelemetry: false\nunsafeHttpWhitelist: [127.0.0.1]\nnodeLinker: node-modules\n"+
		"npmScopes:\n  acme:\n    npmRegistryServer: http://%s\n    npmAlwaysAuth: true\n    npmMinimalAgeGate: 0\n    npmAuthToken: %q\n", host, token))
	u.install("managers", "pnpm")
	u.install("bun", "bun")
	u.link("bin/berry", rig.Installed(t, "yarn")+"/bin/yarn")
	u.link("bin/classic", rig.Installed(t, "yarn-classic")+"/bin/yarn")
	u.Commit(".gitignore", "node_modules\n")
	u.Commit("package.json", `{"name": "app", "version": "1.0.0", "dependencies": {"@acme/lib": "1.0.0"}}`)
	u.Create("a", "worktree", "--registry-credential", host)
	for _, install := range []string{"pnpm install", "bun install", "classic install", "berry install"} {
		u.Sh("a", "git clean -qfdx; "+install)
		e2e.Equal(t, install, u.Sh("a", `node -e 'require("@acme/lib")'`), "@acme/lib")
		e2e.Equal(t, "a store in the workspace", strings.Contains(u.Sh("a", "ls -A"), "store"), false)
	}
	u.wantNoSecret("a", token)
}

func TestAProjectsNpmrc(t *testing.T) {
	u := newUser(t)
	host, token := u.startVerdaccio()
	u.write(".npmrc", "update-notifier=false\naudit=false\n")
	u.Commit("package.json", `{"name": "app", "version": "1.0.0"}`)
	u.AddEnv("NPM_TOKEN="+token, "OTHER=top secret")
	settings := fmt.Sprintf("@acme:registry=http://%s/\n//%[1]s/:_authToken=${NPM_TOKEN}\ninit-license=${OTHER}\n", host)

	// A project cannot open the host's loopback by naming it.
	u.write("my project/.npmrc", settings)
	u.Create("untracked", "worktree")
	u.wantSame("untracked", "npm config get @acme:registry")
	e2e.Equal(t, "the registry is closed", u.Run("exec", "untracked", "--", "curl", "-s", "http://"+host+"/open-lib").Code, 7)
	u.wantNoSecret("untracked", "top secret")

	u.Commit(".npmrc", settings)
	u.Create("tracked", "clone", "--registry-credential", "http://"+host+"/")
	u.wantSame("tracked", "npm view @acme/lib version")
	u.wantNoSecret("tracked", token)
}

func TestCorepackRunsTheVersionThatTheUserHas(t *testing.T) {
	u := newUser(t)
	host, _ := u.startVerdaccio()
	u.onHost("cp -r " + rig.Installed(t, "yarn-classic") + "/lib/node_modules/yarn ~/yarn; cd ~/yarn; npm publish --silent --ignore-scripts")
	u.Commit("package.json", `{"name": "app", "packageManager": "yarn@1.22.22"}`)
	u.onHost("COREPACK_INTEGRITY_KEYS=0 COREPACK_NPM_REGISTRY=http://" + host + " corepack install")
	u.Create("a", "worktree", "--network", "none")
	e2e.Equal(t, "yarn", u.wantSame("a", "corepack yarn --version"), "1.22.22")
}

func TestYarnReachesARegistryInsideTheSandbox(t *testing.T) {
	u := newUser(t)
	u.prependPath(rig.Installed(t, "yarn")+"/bin", rig.Installed(t, "node")+"/bin")
	u.Commit("yarn.lock", "")
	u.Commit("package.json", "{}")
	u.Commit(".yarnrc.yml", "enableTelemetry: false\nunsafeHttpWhitelist: [localhost]\nnpmRegistryServer: http://localhost:4873\n")
	u.Commit("registry.js", `require("http").createServer((_, reply) => reply.end('{"username": "inside"}')).listen(4873, "127.0.0.1", () =>
		require("child_process").exec("YARN_NPM_AUTH_TOKEN=a yarn npm whoami", (_, said) => { console.log(said); process.exit() }))`)
	u.Create("a", "worktree")
	e2e.WantIn(t, u.Sh("a", "node registry.js"), "inside")
}
