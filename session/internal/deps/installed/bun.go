package installed

import (
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/tailscale/hujson"
)

const bunLockName = "bun.lock"

type bunLock struct {
	Workspaces map[string]struct {
		needs
		Name string
	}
	// A key of Packages is a chain of names, as in "debug/ms" for the ms that debug has for itself.
	Packages            map[string]bunPackage
	PatchedDependencies map[string]string
}

type bunPackage struct {
	needs
	PeerDependencies map[string]string
	Bundled          bool
	id               string
}

// UnmarshalJSON reads an array of "name@version" and, at a place that depends on the source, an object.
func (b *bunPackage) UnmarshalJSON(data []byte) error {
	var items []json.RawMessage
	if err := json.Unmarshal(data, &items); err != nil || len(items) == 0 {
		return err
	}
	type fields bunPackage
	if i := slices.IndexFunc(items, func(item json.RawMessage) bool { return item[0] == '{' }); i >= 0 {
		if err := json.Unmarshal(items[i], (*fields)(b)); err != nil {
			return err
		}
	}
	return json.Unmarshal(items[0], &b.id)
}

func unmarshalWithCommas(data []byte, value any) error {
	data, err := hujson.Standardize(data)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, value)
}

// findBun follows the dependencies on disk as Node would, in either of Bun's layouts, since Bun keeps no record of an install.
func findBun(p *project) error {
	// The older lock file is binary.
	if !p.has(bunLockName) {
		return ErrNone
	}
	if err := p.startNode("Bun", ""); err != nil {
		return err
	}
	walk := bunWalk{project: p, seen: map[[2]string]bool{}, ids: map[string]bool{}}
	if err := p.decode(bunLockName, unmarshalWithCommas, &walk.lock); err != nil {
		return err
	}
	p.Basis = []string{bunLockName}
	for _, id := range sorted(walk.lock.PatchedDependencies) {
		p.Basis = append(p.Basis, path.Clean(walk.lock.PatchedDependencies[id]))
	}
	for _, entry := range walk.lock.Packages {
		walk.ids[entry.id] = true
	}
	var members []string
	for _, dir := range sorted(walk.lock.Workspaces) {
		members = append(members, path.Clean(dir))
	}
	if err := p.addMembers(members); err != nil {
		return err
	}
	for _, dir := range sorted(walk.lock.Workspaces) {
		member := walk.lock.Workspaces[dir]
		var chain []string
		if dir != "" {
			chain = []string{member.Name}
		}
		if err := walk.dependenciesOf(bunPackage{needs: member.needs}, chain, path.Clean(dir)); err != nil {
			return err
		}
	}
	return nil
}

type bunWalk struct {
	*project
	lock bunLock
	// ids has the lock file's packages, and seen the pairs of a key and a place that have been checked.
	ids  map[string]bool
	seen map[[2]string]bool
}

// dependenciesOf checks those of a package that is at chain in the lock file, and at dir on disk.
func (w bunWalk) dependenciesOf(owner bunPackage, chain []string, dir string) error {
	required := owner.required()
	for _, name := range slices.Concat(sorted(required), sorted(owner.OptionalDependencies), sorted(owner.PeerDependencies)) {
		_, isRequired := required[name]
		entry, key := w.lookUp(chain, name)
		realName, wanted := splitName(entry.id)
		if key == nil || entry.Bundled || strings.HasPrefix(wanted, "workspace:") {
			continue
		}
		place := w.resolve(dir, name)
		if target, err := w.root.Readlink(place); err == nil {
			place = path.Join(path.Dir(place), target)
		}
		visit := [2]string{strings.Join(key, "/"), place}
		switch {
		case place == "" && isRequired:
			return errLacks(nodeModules, name, bunLockName)
		case place == "" || w.seen[visit]:
			continue
		case numbers(wanted) == nil:
			return fmt.Errorf("%s has %s, which is from no registry, and Bun does not record which copy it installed", nodeModules, name)
		}
		version, err := w.versionAt(place)
		if err != nil {
			return err
		}
		// A peer is the version that the package's user has chosen. A registry drops "+build" and "v" from a version.
		version, _, _ = strings.Cut(strings.TrimPrefix(version, "v"), "+")
		if version != wanted && owner.PeerDependencies[name] != "" && w.ids[realName+"@"+version] {
			continue
		}
		if version != wanted {
			return errVersion(nodeModules, name, version, bunLockName, wanted)
		}
		w.seen[visit] = true
		w.noteDownload(realName)
		if err := w.dependenciesOf(entry, key, place); err != nil {
			return err
		}
	}
	return nil
}

// lookUp returns the entry that is nearest to a chain for a name, with its own chain, which is nil if there is none.
func (w bunWalk) lookUp(chain []string, name string) (bunPackage, []string) {
	for n := len(chain); n >= 0; n-- {
		key := append(chain[:n:n], name)
		if entry, ok := w.lock.Packages[strings.Join(key, "/")]; ok {
			return entry, key
		}
	}
	return bunPackage{}, nil
}
