package agentconfig

import (
	"io"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/hostguard"
)

// followPath copies the file or the directory that a setting names, and returns its path inside.
// What is no file of the user's stays as it is, since it may be a package, a pattern or a path in the project.
func (c *cleaner) followPath(setting string) string {
	name, isURL := strings.CutPrefix(setting, "file://")
	source := c.resolve(name, path.Dir(c.at.host))
	found := []string{source}
	if strings.Contains(source, "*") {
		found, _ = filepath.Glob(source) // a pattern that is wrong matches nothing
	}
	if len(slices.DeleteFunc(found, func(file string) bool { return !c.addReferred(file) })) == 0 {
		return c.translate(setting)
	}
	if isURL {
		return "file://" + c.inside(source)
	}
	return c.inside(source)
}

// followFileSettings leaves a setting out if its file cannot be had, since opencode would refuse to start.
func (c *cleaner) followFileSettings(text string) (_ string, keep bool) {
	keep = true
	return fileSetting().ReplaceAllStringFunc(text, func(setting string) string {
		source := c.resolve(fileSetting().FindStringSubmatch(setting)[1], path.Dir(c.at.host))
		keep = keep && c.addReferred(source)
		return "{file:" + c.inside(source) + "}"
	}), keep
}

// followScripts copies the scripts that a command names. Another file may be one that holds its key, or a program for this machine.
func (c *cleaner) followScripts(command string) string {
	for _, found := range pathWord().FindAllStringSubmatch(command, -1) {
		word := found[1]
		source := c.resolve(word, "/")
		isOwn := backends.Within(source, c.home) || c.inOwnDir(source) != "" || c.projectOf(source) != nil
		if !isOwn || strings.Contains(source, "/node_modules/") || !c.isScript(source) || !c.addReferred(source) {
			continue
		}
		// A project's path may need quotes, and its variable is right already.
		if c.projectOf(source) == nil {
			command = strings.ReplaceAll(command, word, c.inside(source))
		}
	}
	return command
}

// addReferred adds what a setting names, and reports whether the sandbox will have that.
func (g *gatherer) addReferred(name string) bool {
	// A directory that holds the agent's own has its conversations, and its settings with their secrets.
	holdsOwn := slices.ContainsFunc(g.ownDirs(), func(pair [2]string) bool { return backends.Within(pair[0], name) })
	if holdsOwn || !fileset.Exists(name) {
		return false
	}
	return g.isTracked(name) || g.addWhole(location{host: name, inside: g.inside(name)}, agent.Written)
}

var scriptExtensions = strings.Fields(".sh .bash .zsh .py .js .mjs .cjs .ts .rb .pl")

func (g *gatherer) isScript(name string) bool {
	if slices.Contains(scriptExtensions, filepath.Ext(name)) {
		return true
	}
	// A program of a package, such as npx, needs all that lies around it.
	if strings.Contains(hostguard.RealPath(name), "/node_modules/") || g.inOwnDir(name) == "" && g.isOnPath(name) {
		return false
	}
	opened, err := g.Guard.OpenFile(name)
	if err != nil {
		return false
	}
	defer opened.Close()
	start, _ := io.ReadAll(io.LimitReader(opened, 2)) // what cannot be read is no script
	return string(start) == "#!"
}

func (g *gatherer) isOnPath(name string) bool {
	return slices.Contains(filepath.SplitList(g.Caller.Env.Get("PATH")), filepath.Dir(name))
}
