package installed

import (
	"path"
	"slices"
	"strings"
)

// npmState is the "hidden lock file", in which npm lists what it has installed.
const npmState = "node_modules/.package-lock.json"

type npmPackage struct {
	Version, Resolved, Integrity string
	Link, Optional, Extraneous   bool
}

type npmLock struct{ Packages map[string]npmPackage }

func findNpm(p *project) error {
	names := []string{"npm-shrinkwrap.json", "package-lock.json"}
	i := slices.IndexFunc(names, p.has)
	if i < 0 {
		return findUnlocked(p)
	}
	if err := p.startNode("npm", npmState); err != nil {
		return err
	}
	lockName := names[i]
	p.Basis = []string{lockName}
	var lock, state npmLock
	if err := p.decodeJSON(lockName, &lock); err != nil {
		return err
	}
	// The lock files of npm 6 describe packages in other terms than its successors' state.
	if lock.Packages == nil {
		return ErrNone
	}
	if err := p.decodeJSON(npmState, &state); err != nil {
		return err
	}
	var members []string
	for _, place := range sorted(lock.Packages) {
		locked := lock.Packages[place]
		has, isInstalled := state.Packages[place]
		name, isPackage := packageAt(place)
		switch {
		case place == "", !isInstalled && (locked.Optional || locked.Extraneous):
		case !isPackage:
			members = append(members, place)
		case !isInstalled || !p.has(place):
			return errLacks(nodeModules, name, lockName)
		case has.Version != locked.Version && has.Link == locked.Link:
			return errVersion(nodeModules, name, has.Version, lockName, locked.Version)
		case !has.isSameAs(locked):
			return errOtherCopy(nodeModules, name, lockName)
		default:
			p.noteDownload(name)
			if err := p.checkOnDisk(place, locked, lockName); err != nil {
				return err
			}
		}
	}
	for _, place := range sorted(state.Packages) {
		if _, isLocked := lock.Packages[place]; !isLocked {
			name, _ := packageAt(place)
			return errExtra(nodeModules, name, lockName)
		}
	}
	return p.addMembers(members)
}

// checkOnDisk is needed because `npm install --package-lock-only` writes the state too, and installs nothing.
func (p *project) checkOnDisk(place string, locked npmPackage, lockName string) error {
	if locked.Link || locked.Version == "" {
		return nil
	}
	version, err := p.versionAt(place)
	// npm tidies a version before it locks it.
	if tidy, _, _ := strings.Cut(strings.TrimLeft(version, "=v"), "+"); err == nil && tidy != locked.Version && version != locked.Version {
		name, _ := packageAt(place)
		return errVersion(nodeModules, name, version, lockName, locked.Version)
	}
	return err
}

// isSameAs ignores the address of a registry, which may be a mirror's.
func (a npmPackage) isSameAs(b npmPackage) bool {
	if a.Link || b.Link || strings.HasPrefix(a.Resolved, "git") || strings.HasPrefix(b.Resolved, "git") {
		return a.Resolved == b.Resolved
	}
	algorithm, _, _ := strings.Cut(b.Integrity, "-")
	return b.Integrity == "" || !strings.HasPrefix(a.Integrity, algorithm) || a.Integrity == b.Integrity
}

// packageAt returns the name under which a place is installed. A workspace's own directory is no such place.
func packageAt(place string) (name string, ok bool) {
	const separator = "/" + nodeModules + "/"
	if i := strings.LastIndex("/"+place, separator); i >= 0 {
		return place[i+len(separator)-1:], true
	}
	return place, false
}

// findUnlocked checks a project without a lock file against its manifests.
func findUnlocked(p *project) error {
	if err := p.startNode("npm", ""); err != nil {
		return err
	}
	members, err := p.workspaces()
	if err != nil {
		return err
	}
	if err := p.addMembers(members); err != nil {
		return err
	}
	for _, member := range append([]string{"."}, members...) {
		name := path.Join(member, packageJSON)
		if !p.has(name) || slices.Contains(p.Basis, name) {
			continue
		}
		p.Basis = append(p.Basis, name)
		var m manifest
		if err := p.decodeJSON(name, &m); err != nil {
			return err
		}
		required := m.required()
		for _, dependency := range sorted(required) {
			version, err := p.versionAt(p.resolve(member, dependency))
			if err != nil {
				return err
			}
			if !satisfies(version, required[dependency]) {
				return errVersion(nodeModules, dependency, version, name, required[dependency])
			}
		}
	}
	return nil
}
