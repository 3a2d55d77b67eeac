package installed

import (
	"bytes"
	"cmp"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

const yarnLockName, yarnClassicState, yarnState = "yarn.lock", "node_modules/.yarn-integrity", "node_modules/.yarn-state.yml"

func findYarn(p *project) error {
	if !p.has(nodeModules) || !p.has(yarnLockName) {
		return ErrNone
	}
	p.Basis = []string{yarnLockName}
	lock, err := p.read(yarnLockName)
	if err != nil {
		return err
	}
	if bytes.Contains(lock, []byte("\n__metadata:")) {
		return findModernYarn(p, lock)
	}
	return findClassicYarn(p, lock)
}

func findClassicYarn(p *project, lockText []byte) error {
	if err := p.startNode("Yarn", yarnClassicState); err != nil {
		return err
	}
	var state struct{ LockfileEntries map[string]string }
	if err := p.decodeJSON(yarnClassicState, &state); err != nil {
		return err
	}
	lock := parseClassicLock(string(lockText))
	for _, pattern := range sorted(lock) {
		switch address, isInstalled := state.LockfileEntries[pattern]; {
		case !isInstalled:
			return errLacks(nodeModules, pattern, yarnLockName)
		case address != lock[pattern]:
			return errOtherCopy(nodeModules, pattern, yarnLockName)
		}
		name, _ := splitName(pattern)
		p.noteDownload(name)
	}
	for _, pattern := range sorted(state.LockfileEntries) {
		if _, isLocked := lock[pattern]; !isLocked {
			return errExtra(nodeModules, pattern, yarnLockName)
		}
	}
	members, err := p.workspaces()
	if err != nil {
		return err
	}
	return p.addMembers(members)
}

// parseClassicLock returns the address that each "name@range" resolves to. The format only looks like YAML.
func parseClassicLock(text string) map[string]string {
	addresses := map[string]string{}
	var patterns []string
	for line := range strings.SplitSeq(text, "\n") {
		address, isResolved := strings.CutPrefix(line, "  resolved ")
		if header, ok := strings.CutSuffix(line, ":"); ok && line[0] != ' ' && line[0] != '#' {
			patterns, address = strings.Split(header, ", "), ""
		} else if !isResolved {
			continue
		}
		for _, pattern := range patterns {
			addresses[strings.Trim(pattern, `"`)] = strings.Trim(address, `"`)
		}
	}
	return addresses
}

type yarnPackage struct {
	Version, Resolution, Conditions string
	Dependencies                    map[string]string
	DependenciesMeta                map[string]struct{ Optional bool } `yaml:"dependenciesMeta"`
}

// release is the same for a package and for its patched copy, which is installed in its place.
func (y yarnPackage) release() string {
	name, _ := splitName(y.Resolution)
	return name + "@" + y.Version
}

// virtualPart sets apart the instances of a package that have different peers.
var virtualPart = regexp.MustCompile(`@virtual:[0-9a-f]+#`)

func findModernYarn(p *project, lockText []byte) error {
	// Yarn's pnpm linker keeps no record of what it has installed.
	if !p.has(yarnState) && p.has("node_modules/.store") {
		return ErrNone
	}
	if err := p.startNode("Yarn", yarnState); err != nil {
		return err
	}
	var lock map[string]yarnPackage
	if err := yaml.Unmarshal(lockText, &lock); err != nil {
		return unreadable(yarnLockName, err)
	}
	var state map[string]struct{}
	if err := p.decode(yarnState, yaml.Unmarshal, &state); err != nil {
		return err
	}
	delete(lock, "__metadata")
	delete(state, "__metadata")
	byDescriptor, byLocator := map[string]*yarnPackage{}, map[string]*yarnPackage{}
	for descriptors, entry := range lock {
		byLocator[entry.Resolution] = &entry
		for descriptor := range strings.SplitSeq(descriptors, ", ") {
			byDescriptor[descriptor] = &entry
		}
	}
	locators, releases := map[string]bool{}, map[string]bool{}
	for _, locator := range sorted(state) {
		locator = virtualPart.ReplaceAllString(locator, "@")
		if byLocator[locator] == nil {
			return errExtra(nodeModules, locator, yarnLockName)
		}
		locators[locator], releases[byLocator[locator].release()] = true, true
	}
	var members []string
	for _, locator := range sorted(byLocator) {
		entry := byLocator[locator]
		name, reference := splitName(locator)
		member, isMember := strings.CutPrefix(reference, "workspace:")
		switch {
		case isMember:
			members = append(members, member)
		case !locators[locator] && strings.HasPrefix(reference, "patch:") && releases[entry.release()]:
			return errOtherCopy(nodeModules, name, yarnLockName)
		// The lock file also has what only other platforms need. A package that this one needs is named by an installed one.
		case !locators[locator]:
			continue
		}
		p.noteDownload(name)
		for _, dependency := range sorted(entry.Dependencies) {
			versions := entry.Dependencies[dependency]
			// Yarn 3 leaves out the protocol here. A dependency that `resolutions` replaces has no entry under this range.
			needed := cmp.Or(byDescriptor[dependency+"@"+versions], byDescriptor[dependency+"@npm:"+versions])
			if needed != nil && needed.Conditions == "" && !entry.DependenciesMeta[dependency].Optional && !releases[needed.release()] &&
				!strings.Contains(needed.Resolution, "@workspace:") {
				return errLacks(nodeModules, needed.release(), yarnLockName)
			}
		}
	}
	return p.addMembers(members)
}
