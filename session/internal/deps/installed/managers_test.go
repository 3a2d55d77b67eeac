package installed

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha512"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain/relocate"
)

// published is so long ago that no manager holds a release back.
var published = time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)

// user runs the real managers, with a home of their own and no server but the test's.
type user struct {
	*testing.T
	home, path, server string
}

func newUser(t *testing.T, server string, tools ...string) user {
	u := user{T: t, home: t.TempDir(), server: server}
	for _, tool := range tools {
		u.path += rig.Installed(t, tool) + "/bin:"
	}
	return u
}

func (u user) run(dir, script string) string {
	u.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	cmd.Env = []string{
		"HOME=" + u.home, "TMPDIR=" + u.home, "PATH=" + u.path + "/usr/bin:/bin", "LANG=C.UTF-8", "SERVER=" + u.server,
		"HTTPS_PROXY=" + u.server, "NO_PROXY=127.0.0.1", "npm_config_update_notifier=false", "pnpm_config_update_notifier=false",
		"YARN_CACHE_FOLDER=" + u.home + "/yarn", // root's would be outside the home
		"YARN_ENABLE_TELEMETRY=0", "UV_PYTHON_DOWNLOADS=never", "UV_DEFAULT_INDEX=" + u.server + "/simple",
		"PIP_INDEX_URL=" + u.server + "/simple", "PIP_DISABLE_PIP_VERSION_CHECK=1", "POETRY_KEYRING_ENABLED=false",
	}
	output, err := cmd.CombinedOutput()
	if err != nil {
		u.Fatalf("%s: %v\n%s", script, err, output)
	}
	return string(output)
}

// moveAway makes of the tree what a sandbox would have, at another path and with another home, and returns that path.
func (u *user) moveAway(tree string, found Found) string {
	u.home = u.TempDir()
	to := filepath.Join(u.home, "work's 50% $X")
	rig.Must(u, os.Rename(tree, to))
	moves := []relocate.Move{{From: tree, To: to}}
	for _, move := range found.Moves {
		moves = append(moves, relocate.Move{From: move.From, To: strings.Replace(move.To, guest.Home, u.home, 1)})
	}
	for _, dir := range found.Dirs {
		rig.Must(u, fs.WalkDir(os.DirFS(to), dir, func(name string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() {
				return err
			}
			text, err := os.ReadFile(filepath.Join(to, name))
			if err != nil {
				return err
			}
			if slices.ContainsFunc(found.Omit, func(glob string) bool { return doublestar.MatchUnvalidated(glob, name) }) {
				return os.Remove(filepath.Join(to, name))
			}
			if moved := relocate.File(name, text, moves); !bytes.Equal(moved, text) {
				return os.WriteFile(filepath.Join(to, name), moved, 0)
			}
			return nil
		}))
	}
	for _, file := range found.Files {
		write(u.T, to, files{file.Name: string(relocate.File(file.Name, []byte(file.Text), moves))})
	}
	return to
}

func serve(t *testing.T, fill func(address string, pages map[string][]byte)) string {
	pages := map[string][]byte{}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if page, ok := pages[r.URL.Path]; ok {
			http.ServeContent(w, r, "", published, bytes.NewReader(page))
		} else {
			http.NotFound(w, r)
		}
	}))
	fill("http://"+server.Listener.Addr().String(), pages)
	server.Start()
	t.Cleanup(server.Close)
	return server.URL
}

func npmRegistry(t *testing.T) string {
	return serve(t, func(address string, pages map[string][]byte) {
		for name, fields := range map[string]string{
			"tool": `"bin": {"tool": "index.js"}, "dependencies": {"@s/lib": "1.0.0"}, "optionalDependencies": {"mac": "1.0.0"}`,
			"mac":  `"os": ["darwin"]`, "@s/lib": `"main": "index.js"`, "more": `"main": "index.js"`,
		} {
			versions, times := map[string]any{}, map[string]any{}
			for _, version := range []string{"1.0.0", "2.0.0"} {
				text := fmt.Sprintf(`{"name": %q, "version": %q, %s}`, name, version, fields)
				var packed bytes.Buffer
				zipped := gzip.NewWriter(&packed)
				out := tar.NewWriter(zipped)
				for file, text := range (files{"package.json": text, "index.js": "#!/usr/bin/env node\nconsole.log('ran', __filename)"}) {
					rig.Must(t, out.WriteHeader(&tar.Header{Name: "package/" + file, Mode: 0o755, Size: int64(len(text))}))
					_, err := out.Write([]byte(text))
					rig.Must(t, err)
				}
				rig.Must(t, out.Close())
				rig.Must(t, zipped.Close())
				place, sum := "/"+name+"/-/"+filepath.Base(name)+"-"+version+".tgz", sha512.Sum512(packed.Bytes())
				var entry map[string]any
				rig.Must(t, json.Unmarshal([]byte(text), &entry))
				entry["dist"] = map[string]string{"tarball": address + place, "integrity": "sha512-" + base64.StdEncoding.EncodeToString(sum[:])}
				pages[place], versions[version], times[version] = packed.Bytes(), entry, published
			}
			page, err := json.Marshal(map[string]any{"name": name, "versions": versions, "time": times, "dist-tags": files{"latest": "2.0.0"}})
			rig.Must(t, err)
			pages["/"+name] = page
		}
	})
}

func TestJavaScriptsManagers(t *testing.T) {
	registry := npmRegistry(t)
	const pnpmWorkspace, modernYarn = "packages: [packages/*]", "nodeLinker: node-modules\nunsafeHttpWhitelist: [127.0.0.1]\n"
	for name, c := range map[string]struct {
		tools, lock, install, test, add string
		more                            files
	}{
		"npm":     {"node", "package-lock.json", "npm install --no-audit", "npm test", "", nil},
		"pnpm 10": {"managers", pnpmLockName, "pnpm install", "pnpm test", "pnpm add -w more", files{"pnpm-workspace.yaml": pnpmWorkspace}},
		"pnpm 11": {"pnpm node", pnpmLockName, "pnpm install", "pnpm test", "pnpm add -w more", files{"pnpm-workspace.yaml": pnpmWorkspace}},
		"Yarn 1": {
			"yarn-classic node", yarnLockName, "yarn", "yarn test", "",
			files{".yarnrc": "disable-self-update-check true\nregistry \"" + registry + "\"\n"},
		},
		"Yarn 4":       {"yarn node", yarnLockName, "yarn", "yarn test", "", files{".yarnrc.yml": modernYarn + "npmRegistryServer: " + registry}},
		"Bun hoisted":  {"bun node", bunLockName, "bun install --linker hoisted", "bun run test", "", nil},
		"Bun isolated": {"bun node", bunLockName, "bun install --linker isolated", "bun run test", "", nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			u, tree := newUser(t, registry, strings.Fields(c.tools)...), filepath.Join(t.TempDir(), "my app")
			member := func(version string) files {
				return files{"packages/a/package.json": `{"name": "a", "version": "1.0.0", "dependencies": {"tool": "` + version + `"}}`}
			}
			write(t, tree, c.more, member("1.0.0"), files{".npmrc": "registry=" + registry, "package.json": `{"name": "root", "private": true,
				"workspaces": ["packages/*"], "scripts": {"test": "tool"}, "devDependencies": {"tool": "1.0.0", "@s/lib": "2.0.0"}}`})
			u.run(tree, c.install)
			fits(t, tree)
			older := files{c.lock: contentOf(t, tree, c.lock)}

			write(t, tree, member("2.0.0"))
			u.run(tree, c.install)
			newer := files{c.lock: contentOf(t, tree, c.lock)}
			write(t, tree, older)
			isRefused(t, tree, "node_modules ", c.lock)

			write(t, tree, files{c.lock: "\ufeff" + strings.ReplaceAll(newer[c.lock], "\n", "\r\n")})
			found := fits(t, tree)
			if len(found.Dirs) != 2 || found.Dirs[1] != "packages/a/node_modules" || !slices.Equal(found.Basis, []string{c.lock}) || found.Partial != "" {
				t.Errorf("found %+v", found)
			}
			write(t, tree, newer)
			tree = u.moveAway(tree, found)
			if output := u.run(tree, c.test+"\n"+c.add); !strings.Contains(output, "ran "+tree) {
				t.Errorf("the copy printed %s", output)
			}
			fits(t, tree)
			rig.Must(t, os.RemoveAll(tree+"/node_modules/@s"))
			isRefused(t, tree, "node_modules lacks @s/lib")
		})
	}
}

func pythonIndex(t *testing.T) string {
	return serve(t, func(_ string, pages map[string][]byte) {
		for name, requires := range map[string]string{
			"tool": "Requires-Dist: my-lib\nRequires-Dist: win; sys_platform == 'win32'\n", "my_lib": "", "win": "", "more": "",
		} {
			page := "<!DOCTYPE html>"
			for _, version := range []string{"1.0", "2.0"} {
				var packed bytes.Buffer
				out, record := zip.NewWriter(&packed), name+"-"+version+".dist-info/"
				for file, text := range (files{
					name + ".py": "def main(): print('ran', __file__)", record + "RECORD": "",
					record + "METADATA":         "Metadata-Version: 2.1\nName: " + name + "\nVersion: " + version + "\n" + requires,
					record + "WHEEL":            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
					record + "entry_points.txt": "[console_scripts]\n" + name + " = " + name + ":main\n",
				}) {
					w, err := out.Create(file)
					rig.Must(t, err)
					_, err = w.Write([]byte(text))
					rig.Must(t, err)
				}
				rig.Must(t, out.Close())
				wheel := name + "-" + version + "-py3-none-any.whl"
				pages["/"+wheel], page = packed.Bytes(), page+fmt.Sprintf(`<a href="/%s">%[1]s</a>`, wheel)
			}
			pages["/simple/"+normalName(name)+"/"] = []byte(page)
		}
	})
}

func TestPythonsManagers(t *testing.T) {
	index := pythonIndex(t)
	const project = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.10'\ndependencies = ['tool==1.0']\n"
	for name, c := range map[string]struct {
		basis, install string
		files          files
	}{
		"uv": {uvLockName, "uv sync", files{pyprojectName: project + "[build-system]\nrequires = ['uv_build']\nbuild-backend = 'uv_build'"}},
		"Poetry": {
			poetryLockName, "python -m venv --without-pip .venv; poetry install",
			files{pyprojectName: project + "[[tool.poetry.source]]\nname = 'own'\nurl = '" + index + "/simple'"},
		},
		"pip": {
			requirementsName, "python -m venv --without-pip .venv; pip --python .venv install -r requirements.txt",
			files{requirementsName: "tool==1.0\nmy.lib>=1"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			u, tree := newUser(t, index, "managers"), filepath.Join(t.TempDir(), "app")
			write(t, tree, c.files, files{"src/app/__init__.py": "print('imported', __file__)"})
			u.run(tree, c.install+"; uv pip install more; echo export KEY=secret >> .venv/bin/activate; echo secret > .venv/pip.conf")
			found := fits(t, tree)
			if !slices.Equal(found.Dirs, []string{".venv"}) || !slices.Equal(found.Basis, []string{c.basis}) || found.Partial != "" {
				t.Errorf("found %+v", found)
			}
			tree = u.moveAway(tree, found)
			output := u.run(tree, ". .venv/bin/activate; tool; test ! -e .venv/pip.conf; echo $KEY; python -c 'import app' || true")
			if !strings.Contains(output, "ran "+tree) || strings.Contains(output, "secret") || name != "pip" && !strings.Contains(output, "imported "+tree) {
				t.Errorf("the copy printed %s", output)
			}
			fits(t, tree)
			u.run(tree, "uv pip uninstall my-lib")
			isRefused(t, tree, ".venv lacks my-lib, which "+c.basis+" asks for")
			u.run(tree, "uv pip install tool==2.0")
			isRefused(t, tree, ".venv has tool 2.0, but "+c.basis+" asks for 1.0")
		})
	}
}
