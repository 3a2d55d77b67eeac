package installed

import (
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// This file has what JavaScript's managers share.

const nodeModules, packageJSON = "node_modules", "package.json"

// needs are the dependencies of a package, each with its range.
type needs struct{ Dependencies, DevDependencies, OptionalDependencies map[string]string }

// required returns those that every install has.
func (n needs) required() map[string]string {
	all := map[string]string{}
	maps.Copy(all, n.DevDependencies)
	maps.Copy(all, n.Dependencies)
	for name := range n.OptionalDependencies {
		delete(all, name)
	}
	return all
}

type manifest struct {
	needs
	Scripts    map[string]any
	Workspaces json.RawMessage
}

// startNode returns ErrNone unless there are packages. state is the file in which the manager describes them, or "".
func (p *project) startNode(manager, state string) error {
	if err := p.addDir(nodeModules); err != nil {
		return err
	}
	if state == "" || !p.has(state) {
		// Tools make the directory for their caches alone.
		if !slices.ContainsFunc(p.list(nodeModules), func(name string) bool { return name == ".bun" || name[0] != '.' }) {
			return ErrNone
		}
		if state != "" {
			return fmt.Errorf("%s was not installed by %s, or that install did not finish", nodeModules, manager)
		}
	}
	p.Omit = []string{
		"**/node_modules/{" + strings.Join(nodeCaches, ",") + "}", "node_modules/.pnpm-store",
		// node-gyp leaves the user's npm settings and a link to their Python, and makes both anew for each build.
		"**/build/config.gypi", "**/build/node_gyp_bins",
	}
	return nil
}

// addMembers adds the directories of the root package and the workspaces, and checks that each has its direct dependencies.
// That catches an install of only a part, which the managers' own records do not always show.
func (p *project) addMembers(members []string) error {
	slices.Sort(members)
	for _, member := range slices.Compact(append([]string{"."}, members...)) {
		if !filepath.IsLocal(member) {
			return fmt.Errorf("%s links to %s, which is outside the project", nodeModules, member)
		}
		name := path.Join(member, packageJSON)
		if !p.has(name) {
			continue
		}
		var m manifest
		if err := p.decodeJSON(name, &m); err != nil {
			return err
		}
		if member != "." {
			if err := p.addDir(path.Join(member, nodeModules)); err != nil {
				return err
			}
		}
		for _, dependency := range sorted(m.required()) {
			if p.resolve(member, dependency) == "" {
				return errLacks(nodeModules, dependency, name)
			}
			p.noteDownload(dependency)
		}
		for _, event := range []string{"preinstall", "install", "postinstall", "prepare"} {
			if script, _ := m.Scripts[event].(string); p.Partial == "" && !onlyInstallsHooks(script) {
				p.Partial = fmt.Sprintf("%s has a %s script", name, event)
			}
		}
	}
	return nil
}

// resolve returns where Node finds a package from a directory, or "".
func (p *project) resolve(dir, name string) string {
	for ; ; dir = path.Dir(dir) {
		if place := path.Join(dir, nodeModules, name); path.Base(dir) != nodeModules && p.has(place) {
			return place
		}
		if dir == path.Dir(dir) {
			return ""
		}
	}
}

func (p *project) versionAt(place string) (string, error) {
	var m struct{ Version string }
	err := p.decodeJSON(path.Join(place, packageJSON), &m)
	return m.Version, err
}

// noteDownload is called for the name of each installed package.
func (p *project) noteDownload(name string) {
	if p.Partial == "" && (name == "cypress" || name == "puppeteer" || strings.HasPrefix(name, "@playwright/browser-")) {
		p.Partial = name + " downloads a browser into the home directory when it is installed"
	}
}

var (
	commandEnd = regexp.MustCompile(`&&|\|\||[;\n]`)
	// harmless commands install git hooks, decide whether to, or check which manager runs them.
	harmless = regexp.MustCompile(`^(((npx|bunx|pnpm|yarn)( exec| dlx| -y| --yes)? )?(husky|lefthook|simple-git-hooks|only-allow|is-ci)` +
		`( [\w ./-]*)?|node \.husky/install\.m?js|git config( --local)? core\.hooksPath [\w./-]+|cd [\w./-]+|true|exit 0|)$`)
)

func onlyInstallsHooks(script string) bool {
	return script == "" ||
		!slices.ContainsFunc(commandEnd.Split(script, -1), func(command string) bool { return !harmless.MatchString(strings.TrimSpace(command)) })
}

// workspaces returns the directories that package.json lists, for a manager that keeps no record of them.
func (p *project) workspaces() (members []string, err error) {
	var m manifest
	if err := p.decodeJSON(packageJSON, &m); err != nil || m.Workspaces == nil {
		return nil, err
	}
	var globs struct{ Packages []string }
	if json.Unmarshal(m.Workspaces, &globs.Packages) != nil {
		if err := json.Unmarshal(m.Workspaces, &globs); err != nil {
			return nil, unreadable(packageJSON, err)
		}
	}
	for _, glob := range globs.Packages {
		glob, excludes := strings.CutPrefix(glob, "!")
		glob = path.Clean(glob)
		matches := func(dir string) bool { return doublestar.MatchUnvalidated(glob, dir) }
		if excludes {
			members = slices.DeleteFunc(members, matches)
			continue
		}
		base, _ := doublestar.SplitPattern(glob)
		depth := strings.Count(glob, "/") + 1
		if strings.Contains(glob, "**") {
			depth += 4
		}
		for _, dir := range p.dirsBelow(base, depth) {
			if matches(dir) {
				members = append(members, dir)
			}
		}
	}
	return members, nil
}

// dirsBelow lists the project's own directories below dir whose paths have at most depth parts.
func (p *project) dirsBelow(dir string, depth int) (dirs []string) {
	if dir != "." && strings.Count(dir, "/")+1 >= depth {
		return nil
	}
	for _, name := range p.list(dir) {
		below := path.Join(dir, name)
		if info, err := p.root.Lstat(below); err == nil && info.IsDir() && name != nodeModules && name != ".git" {
			dirs = append(append(dirs, below), p.dirsBelow(below, depth)...)
		}
	}
	return dirs
}

// splitName splits "name@rest", where the name may begin with the "@" of a scope.
func splitName(text string) (name, rest string) {
	if text == "" {
		return "", ""
	}
	name, rest, _ = strings.Cut(text[1:], "@")
	return text[:1] + name, rest
}
