package installed

import (
	"bytes"
	"fmt"
	"path"
	"reflect"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/toolchain/relocate"
)

const (
	pnpmLockName = "pnpm-lock.yaml"
	pnpmModules  = "node_modules/.modules.yaml"
	// pnpmState is the part of the lock file that pnpm has installed.
	pnpmState = "node_modules/.pnpm/lock.yaml"
	// pnpmStore is pnpm's own in a sandbox. It refuses to add to packages that came from a store at another path.
	pnpmStore = guest.Home + "/.local/share/pnpm/store"
)

type pnpmLock struct {
	Importers map[string]pnpmImporter
	// Before pnpm 9, a project without workspaces has its dependencies at the top, and Packages has what Snapshots has now.
	Top                 pnpmImporter `yaml:",inline"`
	Packages, Snapshots map[string]map[string]any
}

type pnpmImporter struct {
	Dependencies    map[string]any
	DevDependencies map[string]any `yaml:"devDependencies"`
}

func findPnpm(p *project) error {
	if err := p.startNode("pnpm", pnpmModules); err != nil {
		return err
	}
	p.Basis = []string{pnpmLockName}
	if err := p.addPnpmStore(); err != nil {
		return err
	}
	// These are links into the user's store.
	if plugins := "node_modules/.pnpm-config"; p.has(plugins) {
		p.Omit, p.Partial = append(p.Omit, plugins), "pnpm keeps the project's configDependencies outside it"
	}
	locked, err := p.readPnpmLock(pnpmLockName)
	if err != nil {
		return err
	}
	has, err := p.readPnpmLock(pnpmState)
	if err != nil {
		return err
	}
	// Mostly the two are the same text, and then the long list of packages need not be parsed.
	isSame := bytes.Equal(locked, has)
	if isSame {
		locked, _, _ = bytes.Cut(locked, []byte("\npackages:\n"))
	}
	var lock, state pnpmLock
	if err := yaml.Unmarshal(locked, &lock); err != nil {
		return unreadable(pnpmLockName, err)
	}
	if err := p.addMembers(sorted(lock.Importers)); err != nil {
		return err
	}
	for _, dir := range p.list(path.Dir(pnpmState)) {
		name, _ := splitName(dir)
		p.noteDownload(strings.Replace(name, "+", "/", 1))
	}
	if isSame {
		return nil
	}
	if err := yaml.Unmarshal(has, &state); err != nil {
		return unreadable(pnpmState, err)
	}
	return lock.compare(state)
}

// readPnpmLock returns the project's own document. Since pnpm 11 another may come first, for pnpm itself and its plugins.
func (p *project) readPnpmLock(name string) ([]byte, error) {
	text, err := p.read(name)
	documents := bytes.Split(bytes.TrimPrefix(text, []byte("---\n")), []byte("\n---\n"))
	return bytes.TrimSpace(documents[len(documents)-1]), err
}

func (p *project) addPnpmStore() error {
	var modules struct {
		StoreDir        string `yaml:"storeDir"`
		VirtualStoreDir string `yaml:"virtualStoreDir"`
		NodeLinker      string `yaml:"nodeLinker"`
	}
	if err := p.decode(pnpmModules, yaml.Unmarshal, &modules); err != nil {
		return err
	}
	switch {
	case modules.NodeLinker == "pnp":
		return ErrNone
	case modules.VirtualStoreDir != ".pnpm" && modules.VirtualStoreDir != path.Join(p.tree, nodeModules, ".pnpm"):
		return fmt.Errorf("%s only links to packages that pnpm keeps in %s", nodeModules, modules.VirtualStoreDir)
	case path.IsAbs(modules.StoreDir) && !backends.Within(modules.StoreDir, p.tree):
		p.Moves = []relocate.Move{{From: modules.StoreDir, To: path.Join(pnpmStore, path.Base(modules.StoreDir))}}
	}
	return nil
}

func (lock pnpmLock) compare(state pnpmLock) error {
	wanted, has := lock.Snapshots, state.Snapshots
	if wanted == nil {
		wanted, has = lock.Packages, state.Packages
	}
	for _, id := range sorted(wanted) {
		switch installed, isInstalled := has[id]; {
		case !isInstalled && wanted[id]["optional"] != true:
			return errLacks(nodeModules, id, pnpmLockName)
		case isInstalled && !reflect.DeepEqual(installed["dependencies"], wanted[id]["dependencies"]):
			return errOtherCopy(nodeModules, id, pnpmLockName)
		}
	}
	for _, id := range sorted(state.Packages) {
		switch locked, isLocked := lock.Packages[id]; {
		case !isLocked:
			return errExtra(nodeModules, id, pnpmLockName)
		case !reflect.DeepEqual(locked["resolution"], state.Packages[id]["resolution"]):
			return errOtherCopy(nodeModules, id, pnpmLockName)
		}
	}
	for _, member := range sorted(lock.Importers) {
		if err := lock.Importers[member].compare(member, state.Importers[member]); err != nil {
			return err
		}
	}
	return lock.Top.compare(".", state.Top)
}

func (lock pnpmImporter) compare(member string, state pnpmImporter) error {
	wanted, has := lock.versions(), state.versions()
	for _, name := range sorted(wanted) {
		if has[name] == "" {
			return errLacks(path.Join(member, nodeModules), name, pnpmLockName)
		}
		if has[name] != wanted[name] {
			return errVersion(path.Join(member, nodeModules), name, has[name], pnpmLockName, wanted[name])
		}
	}
	return nil
}

func (lock pnpmImporter) versions() map[string]string {
	versions := map[string]string{}
	for _, dependencies := range []map[string]any{lock.Dependencies, lock.DevDependencies} {
		for name, version := range dependencies {
			if entry, ok := version.(map[string]any); ok {
				version = entry["version"]
			}
			versions[name] = fmt.Sprint(version)
		}
	}
	return versions
}
