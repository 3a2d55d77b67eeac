package installed

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
)

const requirementsName = "requirements.txt"

func findPip(p *project) error {
	v, err := p.openVenv()
	if err != nil {
		return err
	}
	if p.has(requirementsName) {
		return v.checkRequirements(requirementsName, true)
	}
	settings, err := p.readPyproject(pyprojectName)
	if err != nil {
		return err
	}
	// Only a build could tell what such a project needs.
	if settings.Project.Name == "" || slices.Contains(settings.Project.Dynamic, "dependencies") {
		return ErrNone
	}
	return v.checkProject(".")
}

// checkProject checks a directory of the tree that is installed as a package.
func (v venv) checkProject(dir string) error {
	for _, name := range []string{pyprojectName, "setup.py", "setup.cfg"} {
		if name = path.Join(dir, name); v.has(name) && !slices.Contains(v.Basis, name) {
			v.Basis = append(v.Basis, name)
		}
	}
	name := path.Join(dir, pyprojectName)
	settings, err := v.readPyproject(name)
	if err != nil {
		return err
	}
	for _, line := range settings.Project.Dependencies {
		if err := v.checkRequirement(line, name, true); err != nil {
			return err
		}
	}
	return v.checkOwnPackage(settings.Project.Name)
}

var (
	comment = regexp.MustCompile(`(^|\s)#.*`)
	option  = regexp.MustCompile(`^(--[a-z-]+|-[a-z])[\s=]*(.*)`)
	// requirement has a name, then extras, and then either a URL or versions. Options such as --hash come last.
	requirement = regexp.MustCompile(`^(\w[\w.-]*)\s*(?:\[[^\]]*\])?\s*(?:@.*|\(?([<>=!~][^)]*?)\)?)?(?:\s+--.*)?$`)
	eggName     = regexp.MustCompile(`#egg=([\w.-]+)`)
)

// checkRequirements checks a file of pip's. Its packages need not be installed if it has constraints.
func (v venv) checkRequirements(name string, areRequired bool) error {
	if slices.Contains(v.Basis, name) {
		return nil
	}
	v.Basis = append(v.Basis, name)
	text, err := v.read(name)
	if err != nil {
		return err
	}
	for line := range strings.Lines(strings.ReplaceAll(string(text), "\\\n", " ")) {
		line = strings.TrimSpace(comment.ReplaceAllString(line, ""))
		var flag string
		if parts := option.FindStringSubmatch(line); parts != nil {
			flag, line = parts[1], parts[2]
		}
		switch flag {
		case "-r", "--requirement", "-c", "--constraint":
			if strings.Contains(line, "://") {
				return fmt.Errorf("%s includes a file from a server, so %s cannot be checked against it", name, venvDir)
			}
			err = v.checkRequirements(path.Join(path.Dir(name), line), areRequired && strings.Contains(flag, "-r"))
		case "", "-e", "--editable":
			err = v.checkRequirement(line, name, areRequired)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (v venv) checkRequirement(line, file string, isRequired bool) error {
	// What has a marker may be for another platform.
	if line == "" || strings.Contains(line, ";") {
		return nil
	}
	if egg := eggName.FindStringSubmatch(line); egg != nil {
		line = egg[1]
	}
	if dir, _, _ := strings.Cut(strings.TrimPrefix(line, "file:"), "["); strings.ContainsAny(dir, "./") && len(v.list(dir)) > 0 {
		return v.checkProject(dir)
	}
	if strings.HasSuffix(line, ".whl") && !strings.Contains(line, "@") {
		parts := strings.Split(path.Base(line)+"-", "-")
		line = parts[0] + "==" + parts[1]
	}
	parts := requirement.FindStringSubmatch(strings.TrimSpace(line))
	if parts == nil {
		// The line is not shown, since a URL may have a password in it.
		return fmt.Errorf("%s has a URL or a path without the name of its package, so %s cannot be checked against it", file, venvDir)
	}
	name, versions := normalName(parts[1]), parts[2]
	if has := v.packages[name].version; !satisfies(has, versions) {
		return errVersion(venvDir, name, has, file, strings.TrimPrefix(versions, "=="))
	}
	if !isRequired {
		return nil
	}
	return v.require(name, file)
}
