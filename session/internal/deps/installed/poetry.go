package installed

import (
	"cmp"
	"slices"

	"github.com/pelletier/go-toml/v2"
)

const poetryLockName = "poetry.lock"

type poetrySettings struct {
	Name         string
	PackageMode  *bool `toml:"package-mode"`
	Dependencies map[string]any
	Group        map[string]struct {
		Optional     bool
		Dependencies map[string]any
	}
}

type poetryPackage struct {
	Name, Version string
	Optional      bool
	// Groups and Markers are there since Poetry 2.
	Groups       []string
	Markers      any
	Dependencies map[string]any
	Source       struct {
		Commit string `toml:"resolved_reference"`
	}
}

func findPoetry(p *project) error {
	v, err := p.openVenv()
	if err != nil {
		return err
	}
	p.Basis = []string{poetryLockName}
	var lock struct{ Package []poetryPackage }
	if err := p.decode(poetryLockName, toml.Unmarshal, &lock); err != nil {
		return err
	}
	settings, err := p.readPyproject(pyprojectName)
	if err != nil {
		return err
	}
	poetry := settings.Tool.Poetry
	pins, byName := map[string][]pin{}, map[string]poetryPackage{}
	var needed []string
	for _, locked := range lock.Package {
		name := normalName(locked.Name)
		pins[name], byName[name] = append(pins[name], pin{locked.Version, locked.Source.Commit}), locked
		isDefault := slices.ContainsFunc(locked.Groups, func(group string) bool { return !poetry.Group[group].Optional })
		if isDefault && !locked.Optional && locked.Markers == nil {
			needed = append(needed, name)
		}
	}
	if err := v.checkPins(pins, poetryLockName); err != nil {
		return err
	}
	if len(lock.Package) > 0 && lock.Package[0].Groups == nil {
		needed = poetry.reachable(byName)
	}
	for _, name := range needed {
		if err := v.require(name, poetryLockName); err != nil {
			return err
		}
	}
	if poetry.PackageMode != nil && !*poetry.PackageMode {
		return nil
	}
	return v.checkOwnPackage(cmp.Or(settings.Project.Name, poetry.Name))
}

// reachable returns what every platform needs of one of Poetry 1's lock files, which do not say that themselves.
func (s poetrySettings) reachable(byName map[string]poetryPackage) []string {
	seen := map[string]bool{}
	var visit func(dependencies map[string]any)
	visit = func(dependencies map[string]any) {
		for name, constraint := range dependencies {
			name = normalName(name)
			table, _ := constraint.(map[string]any)
			_, hasAlternatives := constraint.([]any)
			isConditional := table["optional"] == true || table["markers"] != nil || table["python"] != nil || table["platform"] != nil
			if locked, ok := byName[name]; ok && !seen[name] && !hasAlternatives && !isConditional {
				seen[name] = true
				visit(locked.Dependencies)
			}
		}
	}
	visit(s.Dependencies)
	for _, group := range s.Group {
		if !group.Optional {
			visit(group.Dependencies)
		}
	}
	return sorted(seen)
}
