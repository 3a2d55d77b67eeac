package installed

import (
	"path"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

const uvLockName = "uv.lock"

type uvLock struct {
	Manifest struct {
		Members []string
		// DependencyGroups are those of a workspace whose root is no project.
		DependencyGroups map[string][]uvDependency `toml:"dependency-groups"`
	}
	Package []uvPackage
}

type uvPackage struct {
	Name, Version string
	Source        struct{ Editable, Virtual, Git string }
	Dependencies  []uvDependency
	Extras        map[string][]uvDependency `toml:"optional-dependencies"`
	Groups        map[string][]uvDependency `toml:"dev-dependencies"`
}

// uvDependency has a Version only if the lock file has several.
type uvDependency struct {
	Name, Version, Marker string
	Extra                 []string
}

func findUv(p *project) error {
	if other := p.env.Get("UV_PROJECT_ENVIRONMENT"); other != "" && path.Clean(other) != venvDir && other != path.Join(p.tree, venvDir) {
		return ErrNone
	}
	v, err := p.openVenv()
	if err != nil {
		return err
	}
	p.Basis = []string{uvLockName}
	var lock uvLock
	if err := p.decode(uvLockName, toml.Unmarshal, &lock); err != nil {
		return err
	}
	settings, err := p.readPyproject(pyprojectName)
	if err != nil {
		return err
	}
	pins, byName := map[string][]pin{}, map[string][]uvPackage{}
	for _, locked := range lock.Package {
		_, commit, _ := strings.Cut(locked.Source.Git, "#")
		pins[locked.Name] = append(pins[locked.Name], pin{locked.Version, commit})
		byName[locked.Name] = append(byName[locked.Name], locked)
	}
	if err := v.checkPins(pins, uvLockName); err != nil {
		return err
	}
	// seen has pairs of a name and an extra, which is "" for the package itself.
	seen := map[[2]string]bool{}
	for queue := lock.roots(settings.Tool.Uv.DefaultGroups); len(queue) > 0; queue = queue[1:] {
		needed := queue[0]
		i := slices.IndexFunc(byName[needed.Name], func(u uvPackage) bool { return needed.Version == "" || u.Version == needed.Version })
		if i < 0 || needed.Marker != "" {
			continue
		}
		locked := byName[needed.Name][i]
		for _, extra := range needed.Extra {
			if !seen[[2]string{needed.Name, extra}] {
				seen[[2]string{needed.Name, extra}], queue = true, append(queue, locked.Extras[extra]...)
			}
		}
		if seen[[2]string{needed.Name}] {
			continue
		}
		seen[[2]string{needed.Name}], queue = true, append(queue, locked.Dependencies...)
		if locked.Source.Virtual == "" {
			if err := v.require(needed.Name, uvLockName); err != nil {
				return err
			}
		}
	}
	return nil
}

// roots returns what `uv sync` starts from. defaultGroups is that setting: nothing, a list or "all".
func (lock uvLock) roots(defaultGroups any) (roots []uvDependency) {
	groups := lock.Manifest.DependencyGroups
	if i := slices.IndexFunc(lock.Package, func(u uvPackage) bool { return u.Source.Editable == "." || u.Source.Virtual == "." }); i >= 0 {
		roots, groups = []uvDependency{{Name: lock.Package[i].Name}}, lock.Package[i].Groups
	} else {
		for _, member := range lock.Manifest.Members {
			roots = append(roots, uvDependency{Name: member})
		}
	}
	listed, _ := defaultGroups.([]any)
	for _, group := range sorted(groups) {
		isListed := slices.ContainsFunc(listed, func(item any) bool {
			name, _ := item.(string)
			return normalName(name) == group
		})
		if isListed || defaultGroups == "all" || defaultGroups == nil && group == "dev" {
			roots = append(roots, groups[group]...)
		}
	}
	return roots
}
