package installed

import (
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest/archive"
	"github.com/berth/berth/backends/toolchain"
)

// This file has what Python's managers share.

const venvDir, pyprojectName = ".venv", "pyproject.toml"

type pyproject struct {
	Project struct {
		Name                  string
		Dependencies, Dynamic []string
	}
	Tool struct {
		Uv struct {
			DefaultGroups any `toml:"default-groups"`
		}
		Poetry poetrySettings
	}
}

// distribution is an installed package. Its version is "" if the name of its record has none.
type distribution struct{ version, record string }

// venv is the project's virtual environment, with its packages by their normal names.
type venv struct {
	*project
	packages map[string]distribution
}

var separators = regexp.MustCompile(`[-_.+!]+`)

func normalName(name string) string { return separators.ReplaceAllString(strings.ToLower(name), "-") }

func (p *project) openVenv() (venv, error) {
	v := venv{p, map[string]distribution{}}
	if err := p.addDir(venvDir); err != nil {
		return v, err
	}
	if !p.has(venvDir + "/pyvenv.cfg") {
		return v, ErrNone
	}
	dir := path.Join(p.tree, venvDir)
	if _, err := os.Stat(dir + "/bin/python"); err != nil {
		return v, fmt.Errorf("the Python that %s was made with is gone", venvDir)
	}
	for _, lib := range p.list(venvDir + "/lib") {
		site := path.Join(venvDir, "lib", lib, "site-packages")
		for _, record := range p.list(site) {
			if extension := path.Ext(record); extension == ".dist-info" || extension == ".egg-info" {
				parts := strings.Split(strings.TrimSuffix(record, extension)+"-", "-")
				v.packages[normalName(parts[0])] = distribution{parts[1], path.Join(site, record)}
			} else if extension == ".egg-link" {
				v.packages[normalName(strings.TrimSuffix(record, extension))] = distribution{}
			}
		}
	}
	for _, name := range append(toolchain.ActivationScripts(dir), strings.Fields(toolchain.Named("pip").Private)...) {
		p.Omit = append(p.Omit, path.Join(venvDir, name))
	}
	// Python would take the old bytecode of a rewritten finder, if that kept its size and time.
	p.Omit = append(p.Omit, venvDir+"/lib/*/site-packages/__pycache__/*editable*")
	p.Volatile = []string{"__pycache__"}
	p.Files = []archive.File{{Name: venvDir + "/bin/activate", Text: toolchain.CleanActivate(dir)}}
	return v, nil
}

// require checks that a package which file asks for is installed, and that a copy would have its code.
func (v venv) require(name, file string) error {
	if _, ok := v.packages[name]; !ok {
		return errLacks(venvDir, name, file)
	}
	origin, err := v.originOf(name)
	if err != nil || !origin.DirInfo.Editable {
		return err
	}
	source, err := url.Parse(origin.URL)
	if err != nil {
		return fmt.Errorf("%s does not say where %s is installed from", venvDir, name)
	}
	if !backends.Within(path.Clean(source.Path), v.tree) {
		return fmt.Errorf("%s takes %s from %s, which is outside the project", venvDir, name, source.Path)
	}
	for _, manifest := range []string{pyprojectName, "setup.py"} {
		manifest = path.Join(".", path.Clean(source.Path)[len(v.tree):], manifest)
		if text, _ := v.read(manifest); v.Partial == "" && buildsInPlace.Match(text) { // a project may have either file
			v.Partial = fmt.Sprintf("installing %s also writes files among its sources, as %s says", name, manifest)
		}
	}
	return nil
}

// buildsInPlace finds the settings by which an editable install compiles extensions, or generates a module with the version.
var buildsInPlace = regexp.MustCompile(
	`build-backend\s*=\s*["'](maturin|mesonpy|scikit_build)|\b(ext[-_]modules|rust_extensions|version[-_]file|write_to)\s*=`)

// origin is what an installer notes of a package that came from no index.
type origin struct {
	URL     string
	DirInfo struct{ Editable bool } `json:"dir_info"`
	VCSInfo struct {
		CommitID string `json:"commit_id"`
	} `json:"vcs_info"`
}

func (v venv) originOf(name string) (o origin, err error) {
	if record := v.packages[name].record; strings.HasSuffix(record, ".dist-info") {
		err = v.decodeJSON(record+"/direct_url.json", &o)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return o, nil
	}
	return o, err
}

// pin is one of the releases that a lock file has for a name. It has several if they differ by platform.
type pin struct{ version, commit string }

// checkPins checks those packages that are both locked and installed.
func (v venv) checkPins(pins map[string][]pin, lockName string) error {
	for _, name := range sorted(pins) {
		has := v.packages[name].version
		if has == "" {
			continue
		}
		i := slices.IndexFunc(pins[name], func(p pin) bool { return p.version == "" || sameVersion(p.version, has) })
		if i < 0 {
			return errVersion(venvDir, name, has, lockName, pins[name][0].version)
		}
		if commit := pins[name][i].commit; commit != "" {
			origin, err := v.originOf(name)
			if err != nil {
				return err
			}
			if origin.VCSInfo.CommitID != commit {
				return errOtherCopy(venvDir, name, lockName)
			}
		}
	}
	return nil
}

// checkOwnPackage is for an install that adds the project itself, which people often leave out.
func (v venv) checkOwnPackage(name string) error {
	name = normalName(name)
	if _, ok := v.packages[name]; ok {
		return v.require(name, pyprojectName)
	}
	if name != "" && v.Partial == "" {
		v.Partial = fmt.Sprintf("%s lacks the project's own package, %s", venvDir, name)
	}
	return nil
}

// readPyproject returns an empty one if there is none.
func (p *project) readPyproject(name string) (settings pyproject, err error) {
	if p.has(name) {
		err = p.decode(name, toml.Unmarshal, &settings)
	}
	return settings, err
}
