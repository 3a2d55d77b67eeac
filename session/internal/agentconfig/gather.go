// Package agentconfig gives an agent in a sandbox the user's own set-up: copies of their instructions, skills and settings,
// from the home and from the project's untracked files, without secrets. The adapters say where those are. Nothing comes back.
package agentconfig

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/joho/godotenv"
	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/hostguard"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/redact"
)

// These bound one agent's set-up. Git tries each of a project's copies, as an ignore rule, on every file.
const (
	maxFiles, maxProjectFiles = 10_000, 1000
	maxFile, maxTotal         = 16 << 20, 128 << 20
	// maxVisits counts all that is looked at, and maxDepth ends a loop of links.
	maxVisits, maxDepth = 5 * maxFiles, 32
	// maxImportDepth is as far as Claude Code and Gemini CLI follow imports.
	maxImportDepth = 5
	maxLeftOut     = 100
)

// importedDir has the files that a set-up refers to, and that lie neither in an agent's directory nor in the project.
// At their own paths in the home, other programs would obey them.
const importedDir = guest.Home + "/.imported"

// Project is a directory of the user's of which the sandbox has a checkout.
type Project struct {
	Tree, Workspace string
	// Untracked has what git does not track in Tree. A directory without a tracked file has one entry, which ends in a slash.
	Untracked []string
}

func (p Project) isUntracked(name string) bool {
	return slices.ContainsFunc(p.Untracked, func(entry string) bool { return backends.Within(name, strings.TrimSuffix(entry, "/")) })
}

// Source says whose set-up to gather, and for which sandbox.
type Source struct {
	Guard    hostguard.Guard
	Caller   hostguard.Caller
	Projects []Project
	// Hide has the globs of what the sandbox must not get of a project.
	Hide []string
	// Taken are the paths inside that the user has filled in another way, with a mount or a dotfile.
	Taken []string
}

// Setup is one agent's set-up as it is on the host.
type Setup struct {
	// Config is what the settings say, with their secrets.
	Config agent.Config
	// LeftOut describes what a sandbox does not get, and why.
	LeftOut []protocol.Check
	// Doubt is set if the agent must not start without something that is left out.
	Doubt error

	agent string
	// files are by their paths inside.
	files map[string]*file
}

// file is one copy that a sandbox is to have.
type file struct {
	// stamp changes whenever the content may have.
	stamp      string
	executable bool
	// isText says that it has instructions or settings, and isSettings which.
	isText, isSettings bool
	// content is read only if the sandbox lacks it.
	content func() ([]byte, error)
	size    int64
}

// spot is a file's path on the host, as the agent would find it, and its path inside.
type spot struct {
	host, inside string
	// tracked says that the project has chosen its content, and not the user.
	tracked bool
}

type gatherer struct {
	Source
	result *Setup
	setup  agent.Setup
	// realHome is home without links.
	home, realHome string
	// writable are the directories that sandboxes can write, and closed the paths that hold credentials.
	writable, closed []string
	// known are the secrets in the user's environment, which may be in their files too.
	known []string
	// added has the paths inside in the order in which they were found. seen has the instructions whose imports were followed.
	added  []string
	seen   map[string]bool
	size   int64
	visits int
}

// Gather finds an agent's set-up. It reads the settings and the instructions, and only lists the rest.
func (s Source) Gather(adapter *agent.Adapter) *Setup {
	g := &gatherer{
		Source: s, setup: adapter.Setup, home: s.Caller.Env.Get("HOME"), seen: map[string]bool{},
		result:   &Setup{agent: adapter.Name, files: map[string]*file{}},
		writable: s.Guard.Writable(), closed: hostguard.SecretPaths(s.Guard.Protected(s.Caller)), known: redact.InEnv(s.Caller.Env),
	}
	if !filepath.IsAbs(g.home) {
		return g.result
	}
	g.realHome = hostguard.RealPath(g.home)
	for _, other := range agent.BuiltIn {
		for _, login := range other.Logins {
			g.closed = append(g.closed, hostguard.RealPath(login.OnHost(s.Caller.Env)))
		}
	}
	var all []found
	for _, dir := range g.setup.Dirs {
		all = append(all, g.findInHome(dir)...)
	}
	for _, project := range s.Projects {
		all = append(all, g.findInProject(project)...)
	}
	// The bounds must not cost the instructions or the settings for the sake of a large skill.
	rank := map[agent.PartKind]int{agent.Instructions: 1, agent.Written: 2, agent.Installed: 3}
	slices.SortStableFunc(all, func(a, b found) int { return rank[a.Kind] - rank[b.Kind] })
	for _, f := range all {
		g.add(f)
	}
	return g.result
}

// found is a part of a set-up that may exist.
type found struct {
	agent.Part
	spot
	// nested says that it is in a subdirectory of the project, whose settings do not count at the top.
	nested bool
}

func (g *gatherer) onHost(dir agent.Dir) string {
	return cmp.Or(dir.Moved.In(g.Caller.Env), filepath.Join(g.home, dir.Path))
}

func (g *gatherer) findInHome(dir agent.Dir) (all []found) {
	from, to := g.onHost(dir), path.Join(guest.Home, dir.Path)
	for _, part := range dir.Parts {
		names := []string{part.Name}
		if strings.Contains(part.Name, "*") {
			names, _ = fs.Glob(os.DirFS(from), part.Name) // the patterns are well-formed
		}
		for _, name := range names {
			at := spot{host: filepath.Join(from, name), inside: path.Join(to, cmp.Or(part.As, name))}
			if part.Variable != "" {
				at.host = g.Caller.Env.Get(part.Variable)
			}
			if filepath.IsAbs(at.host) {
				all = append(all, found{Part: part, spot: at})
			}
		}
	}
	return all
}

func (g *gatherer) findInProject(p Project) (all []found) {
	at := func(name string) spot {
		return spot{host: filepath.Join(p.Tree, name), inside: path.Join(p.Workspace, name)}
	}
	for _, part := range g.setup.Project {
		for _, entry := range p.Untracked {
			switch entry = strings.TrimSuffix(entry, "/"); {
			// The entry is the part, or a file in it.
			case strings.Contains("/"+entry+"/", "/"+part.Name+"/"):
				all = append(all, found{Part: part, spot: at(entry), nested: !backends.Within(entry, part.Name)})
			// The entry is a directory that would hold the part.
			case strings.HasPrefix(part.Name, path.Base(entry)+"/"):
				all = append(all, found{Part: part, spot: at(path.Join(path.Dir(entry), part.Name)), nested: path.Dir(entry) != "."})
			}
		}
		if tracked := at(part.Name); part.Kind == agent.Instructions && !p.isUntracked(part.Name) {
			tracked.tracked = true
			all = append(all, found{Part: part, spot: tracked})
		}
	}
	for dir := p.Tree; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		for _, name := range g.setup.Above {
			above := filepath.Join(filepath.Dir(dir), name)
			inside := fmt.Sprintf("%s/%s/above-%02d-%s", guest.Home, g.setup.AboveDir, strings.Count(above, "/"), name)
			all = append(all, found{Part: agent.Part{Kind: agent.Instructions}, spot: spot{host: above, inside: inside}})
		}
	}
	return all
}

func (g *gatherer) add(f found) {
	if !fileset.Exists(f.host) {
		return
	}
	switch {
	case f.tracked:
		g.addInstructions(f.spot, 0)
	case f.Kind == agent.Settings:
		g.addSettings(f)
	case f.Kind == agent.Variables:
		g.addVariables(f)
	case !fileset.IsDir(hostguard.RealPath(f.host)):
		g.addWhole(f.spot, f.Kind)
	case g.check(f.host, g.closed) != nil:
		// Each skill or plugin comes whole or not at all.
		for _, entry := range g.list(f.host) {
			g.addWhole(spot{host: filepath.Join(f.host, entry), inside: path.Join(f.inside, entry)}, f.Kind)
		}
	}
}

// shown is a path of the host as the user knows it.
func (g *gatherer) shown(name string) string {
	if p := g.projectOf(name); p != nil {
		return strings.TrimPrefix(name, p.Tree+"/")
	}
	if rest, inHome := strings.CutPrefix(name, g.home+"/"); inHome {
		return "~/" + rest
	}
	return name
}

func (g *gatherer) leaveOut(what, why, remedy string) {
	g.result.leaveOut(what, why, remedy)
}

func (s *Setup) leaveOut(what, why, remedy string) {
	check := protocol.Check{Name: s.agent, Status: protocol.CheckWarning, Detail: what + " is left out: " + why, Hint: remedy}
	if len(s.LeftOut) < maxLeftOut && !slices.Contains(s.LeftOut, check) {
		s.LeftOut = append(s.LeftOut, check)
	}
}

// secretFile matches the names of files that are made to hold a secret.
var secretFile = lazy.Regexp(`(?i)^(\.env(\.[\w.-]+)?|.+\.(env|pem|key|p12|pfx)|id_(rsa|ecdsa|ed25519)|\.(netrc|npmrc|pypirc)|` +
	`(.*[._-])?(credentials?|secrets?|tokens?|auth|cookies|api[_-]?keys?)(\.(json|txt|ya?ml|toml|ini|pickle))?)$`)

// target is a file or a directory, with the path that it has without links.
type target struct {
	fs.FileInfo
	resolved string
}

// check follows the links to a file or a directory, and describes it. It returns nil for what a sandbox must not get, and says why.
func (g *gatherer) check(name string, closed []string) *target {
	if p := g.projectOf(name); p != nil && fileset.Covers(g.Hide, strings.TrimPrefix(name, p.Tree+"/")) {
		return nil
	}
	resolved, links, err := backends.Trace(name)
	var info fs.FileInfo
	if err == nil {
		info, err = os.Stat(resolved)
	}
	isPlanted := slices.ContainsFunc(links, func(link backends.Link) bool { return backends.WithinAny(link.Path, g.writable) })
	switch {
	case err != nil:
		g.leaveOut(g.shown(name), "it leads nowhere", "")
	case isPlanted || backends.WithinAny(resolved, g.writable):
		g.leaveOut(g.shown(name), "a sandbox can write it, and so could choose what another starts from", unshare)
	case backends.WithinAny(resolved, closed) || backends.Within(g.realHome, resolved):
		g.leaveOut(g.shown(name), "it leads to credentials or berth's own state", "")
	case info.Mode().IsRegular() || info.IsDir():
		return &target{info, resolved}
	}
	return nil
}

func (g *gatherer) list(dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		g.leaveOut(g.shown(dir), cmp.Or(errors.Unwrap(err), err).Error(), "")
	}
	for _, entry := range entries {
		// codex unpacks its own skills into .system at each start.
		if name := entry.Name(); name != ".git" && name != ".system" && name != "__pycache__" && name != ".DS_Store" {
			names = append(names, name)
		}
	}
	return names
}

var errTooLarge = fmt.Errorf("a set-up has at most %d files and %d MiB, and a file %d MiB", maxFiles, maxTotal>>20, maxFile>>20)

// addWhole adds a file or a tree, and reports whether that is there to be had.
func (g *gatherer) addWhole(at spot, kind agent.PartKind) bool {
	before, size := len(g.added), g.size
	err := g.addTree(at, kind, maxDepth)
	if err != nil {
		for _, name := range g.added[before:] {
			delete(g.result.files, name)
		}
		g.added, g.size = g.added[:before], size
		g.leaveOut(g.shown(at.host), err.Error(), fmt.Sprintf("show it with `mounts = [%q]`", at.host+":"+at.inside+":ro"))
	}
	return len(g.added) > before || g.result.files[at.inside] != nil
}

func (g *gatherer) addTree(at spot, kind agent.PartKind, depth int) error {
	if g.visits++; g.visits > maxVisits || depth == 0 {
		return errTooLarge
	}
	info := g.check(at.host, g.closed)
	switch {
	case info == nil:
		return nil
	case info.IsDir():
		// A virtual environment is tied to its path, and leads into the system.
		if fileset.Exists(filepath.Join(at.host, "pyvenv.cfg")) {
			g.leaveOut(g.shown(at.host), "it is a virtual environment", "make it again with `setup`")
			return nil
		}
		for _, name := range g.list(at.host) {
			if err := g.addTree(spot{host: filepath.Join(at.host, name), inside: path.Join(at.inside, name)}, kind, depth-1); err != nil {
				return err
			}
		}
		return nil
	case isSecretFile(at.host, info):
		g.leaveOut(g.shown(at.host), "it is named like a file of secrets", "let it in with "+g.remedyFor(at.host))
		return nil
	case info.Size() > maxFile:
		return errTooLarge
	case kind == agent.Instructions:
		g.addInstructions(at, 0)
		return nil
	}
	return g.put(at.inside, &file{
		stamp: hash(fmt.Append(nil, info.resolved, info.ModTime().UnixNano(), info.Size(), info.Mode()))[:16],
		size:  info.Size(), executable: info.Mode()&0o100 != 0,
		content: func() ([]byte, error) {
			text, err := g.read(at.host)
			return g.withoutSecrets(at, text), err
		},
	})
}

func isSecretFile(name string, info *target) bool {
	isSample := strings.HasSuffix(name, ".example") || strings.HasSuffix(name, ".sample") || strings.Contains(name, "/node_modules/")
	return !isSample && info.Mode()&0o100 == 0 &&
		(secretFile().MatchString(filepath.Base(name)) || secretFile().MatchString(filepath.Base(info.resolved)))
}

// remedyFor is the line of config that copies a file as it is.
func (g *gatherer) remedyFor(name string) string {
	if g.projectOf(name) != nil {
		return fmt.Sprintf("`copy = [%q]`", g.shown(name))
	}
	return fmt.Sprintf("`dotfiles = [%q]`", g.shown(name))
}

func (g *gatherer) put(inside string, f *file) error {
	if g.result.files[inside] != nil || backends.WithinAny(inside, g.Taken) {
		return nil
	}
	// The last tenth of the room is kept for instructions and settings.
	tenths := 9
	if f.isText {
		tenths = 10
	}
	if len(g.added) >= maxFiles*tenths/10 || g.size+f.size > maxTotal*int64(tenths)/10 {
		return errTooLarge
	}
	g.result.files[inside], g.added, g.size = f, append(g.added, inside), g.size+f.size
	return nil
}

func (g *gatherer) putText(at spot, text []byte, isSettings bool) {
	err := g.put(at.inside, &file{
		stamp: hash(text), size: int64(len(text)), isText: true, isSettings: isSettings,
		content: func() ([]byte, error) { return text, nil },
	})
	if err != nil {
		g.leaveOut(g.shown(at.host), err.Error(), "")
	}
}

func hash(content []byte) string { return fmt.Sprintf("%x", sha256.Sum256(content)) }

func (g *gatherer) read(name string) ([]byte, error) {
	opened, err := g.Guard.OpenFile(name)
	if err != nil {
		return nil, cmp.Or(errors.Unwrap(err), err)
	}
	defer opened.Close()
	text, err := io.ReadAll(io.LimitReader(opened, maxFile+1))
	if len(text) > maxFile {
		return nil, errTooLarge
	}
	return text, err
}

// readChecked reports false for a file that cannot be had, and says why.
func (g *gatherer) readChecked(name string, closed []string) ([]byte, bool) {
	if info := g.check(name, closed); info == nil || info.IsDir() {
		return nil, false
	}
	text, err := g.read(name)
	if err != nil {
		g.leaveOut(g.shown(name), err.Error(), "")
	}
	return text, err == nil
}

const referToVariable = "write it as a reference to a variable, and list that under `env` in [agents.%s]"

// withoutSecrets leaves alone what is no text, and the code of packages, whose samples of keys are many.
func (g *gatherer) withoutSecrets(at spot, text []byte) []byte {
	name := at.host
	if bytes.IndexByte(text, 0) >= 0 || strings.Contains(name, "/node_modules/") {
		return text
	}
	// A plugin, an extension or a subagent may bring MCP servers.
	hasServers := bytes.Contains(text, []byte("mcpServers")) || bytes.Contains(text, []byte("mcp_servers"))
	if extension := path.Ext(name); hasServers && (extension == ".json" || extension == ".toml") || strings.HasSuffix(name, "mcp.json") {
		if settings, err := parse(name, text); err == nil {
			c := &cleaner{gatherer: g, at: at, onlySecrets: true}
			if clean, err := c.cleanFile(settings); err == nil && len(c.secrets) > 0 {
				text = clean
			}
		}
	}
	clean := redact.Literals(string(text), g.known)
	if clean != string(text) {
		g.leaveOut("a key in "+g.shown(name), "it looks like a secret", fmt.Sprintf(referToVariable, g.result.agent))
	}
	return []byte(clean)
}

func (g *gatherer) addSettings(f found) {
	closed := g.closed
	if f.Pick != nil {
		closed = nil // the rest of the file is a login
	}
	text, ok := g.readChecked(f.host, closed)
	if !ok {
		g.doubt(f)
		return
	}
	var project Project
	if len(g.Projects) > 0 {
		project = g.Projects[0]
	}
	if f.Pick != nil {
		if text = []byte(f.Pick(gjson.ParseBytes(text), project.Tree)); len(text) == 0 {
			return
		}
	}
	settings, err := parse(f.inside, text)
	if err == nil {
		if f.ByProject != "" {
			settings = keepProject(settings, f.ByProject, project.Tree, project.Workspace)
		}
		if !f.nested {
			g.result.Config.Files = append(g.result.Config.Files, configFile(f.inside, settings))
		}
		text, err = (&cleaner{gatherer: g, at: f.spot}).cleanFile(settings)
	}
	if err != nil {
		g.leaveOut(g.shown(f.host), err.Error(), "mend it")
		return
	}
	g.putText(f.spot, text, true)
}

// choosesProvider matches the settings of any agent that say where its prompts go.
var choosesProvider = lazy.Regexp(`(?i)CLAUDE_CODE_USE_|base_?url|provider"|model_provider|vertex-ai`)

// doubt notes that settings which cannot be trusted may choose a provider. Without them, the agent would use its usual one.
func (g *gatherer) doubt(f found) {
	if f.nested || f.Pick != nil || g.Guard.Trusts(f.host) {
		return
	}
	if text, err := g.read(f.host); err == nil && choosesProvider().Match(text) {
		g.result.Doubt = protocol.Errorf(protocol.KindRefused, "%s may choose the provider of %s, and a sandbox can write it",
			g.shown(f.host), g.result.agent).WithHint("%s; or choose the provider in other settings", unshare)
	}
}

const unshare = "delete the sandboxes that share or mount that directory, with `berth rm --force` once their work has landed"

func configFile(name string, settings *object) agent.ConfigFile {
	text, _ := settings.MarshalJSON() // a number that JSON cannot hold leaves the file without settings
	return agent.ConfigFile{Name: path.Base(name), JSON: gjson.ParseBytes(text)}
}

func (g *gatherer) addVariables(f found) {
	text, ok := g.readChecked(f.host, g.closed)
	if !ok || f.nested {
		return
	}
	variables, err := godotenv.UnmarshalBytes(protocol.DecodeText(text))
	if err != nil {
		g.leaveOut(g.shown(f.host), "it is not a file of variables", "mend it") // the parser's own words could quote a secret
	}
	for name, value := range variables {
		g.result.Config.Env = g.result.Config.Env.With(name + "=" + value)
	}
	g.known = append(g.known, redact.InEnv(g.result.Config.Env)...)
}

// Read returns the text of a file that the user's settings name, or "". It is for a key that stays on the host.
func (s Source) Read(name string) string {
	if name = s.Caller.Absolute(name); !s.Guard.Trusts(name) {
		return ""
	}
	text, _ := (&gatherer{Source: s}).read(name) // the agent is then told that it has no key
	return string(text)
}
