package sshgw

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"

	"github.com/moby/sys/atomicwriter"
	gossh "golang.org/x/crypto/ssh"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

const (
	configFile = "config"
	// hostKeyAlias is the one name under which the gateway's key is pinned for every sandbox.
	hostKeyAlias = "berth"
)

// clientConfig serves every sandbox, present and future. A host name with a
// quote in it is left out, because it goes through a shell.
const clientConfig = `# Written by berth, which overwrites any change.
Host *.berth "!*'*"
  HostName %%h
  User %s
  ProxyCommand %s '%%h'
  ProxyUseFdpass no
  IdentityFile %s
  IdentitiesOnly yes
  AddKeysToAgent no
  PubkeyAuthentication yes
  PreferredAuthentications publickey
  PubkeyAcceptedKeyTypes ssh-ed25519
  HostKeyAlgorithms ssh-ed25519
  HostKeyAlias %s
  UserKnownHostsFile %s
  GlobalKnownHostsFile /dev/null
  StrictHostKeyChecking yes
  CheckHostIP no
  UpdateHostKeys no
  ForwardAgent no
  ForwardX11 no
`

// ClientConfig writes the OpenSSH client config that reaches every sandbox, with the files that it names.
func (g *Gateway) ClientConfig() (protocol.SSHConfigResult, error) {
	hostKey, err := g.hostKey()
	if err != nil {
		return protocol.SSHConfigResult{}, err
	}
	var proxy []string
	for _, word := range g.config.Proxy {
		proxy = append(proxy, escapeTokens(backends.ShellQuote(word)))
	}
	// ssh_config has no way to write a line break, or to keep ${ from being expanded.
	if all := strings.Join(proxy, " ") + g.config.Dir; strings.ContainsAny(all, "\r\n") || strings.Contains(g.config.Dir, "${") {
		return protocol.SSHConfigResult{}, protocol.Errorf(protocol.KindUnsupported, "berth's paths cannot be written in an SSH config").
			WithHint("keep line breaks and ${ out of the paths of berth and its state")
	}
	result := protocol.SSHConfigResult{
		ConfigFile: g.file(configFile),
		Text: fmt.Sprintf(clientConfig, guest.UserName, strings.Join(proxy, " "),
			strings.TrimSuffix(quotePath(g.file(keysDir)), `"`)+`/%h"`, hostKeyAlias, quotePath(g.file("known_hosts"))),
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	// A client with its own reader of this file, such as open-remote-ssh, may not fill in the name of a key.
	named, _ := os.ReadDir(g.file(keysDir)) // there may be none yet
	text := result.Text
	for _, entry := range named {
		if strings.HasSuffix(entry.Name(), ".berth") {
			text += fmt.Sprintf("Host %s\n  IdentityFile %s\n", entry.Name(), quotePath(g.file(keysDir, entry.Name())))
		}
	}
	return result, errors.Join(
		update(g.file("known_hosts"), hostKeyAlias+" "+string(gossh.MarshalAuthorizedKey(hostKey.PublicKey()))),
		update(result.ConfigFile, text),
	)
}

// Refresh rewrites the client config if there is one. It names berth's program, which may have moved.
func (g *Gateway) Refresh() error {
	if _, err := os.Stat(g.file(configFile)); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	_, err := g.ClientConfig()
	return err
}

// Target writes all that a client needs to reach one sandbox. home is the user's.
func (g *Gateway) Target(host, home string) (protocol.SSHTargetResult, error) {
	sandbox, err := g.config.Locate(host)
	if err == nil {
		err = g.authorize(sandbox)
	}
	if err != nil {
		return protocol.SSHTargetResult{}, err
	}
	config, err := g.ClientConfig()
	return protocol.SSHTargetResult{
		Host: sandbox.SSHHost(), ConfigFile: config.ConfigFile, Workspace: sandbox.Path(""),
		IdentityFile: g.file(keysDir, sandbox.SSHHost()), Installed: g.isIncluded(home),
	}, err
}

func escapeTokens(text string) string { return strings.ReplaceAll(text, "%", "%%") }

func quotePath(path string) string {
	return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(escapeTokens(path)) + `"`
}

func update(path, text string) error {
	if old, err := os.ReadFile(path); err == nil && string(old) == text {
		return nil
	}
	return atomicwriter.WriteFile(path, []byte(text), 0o600)
}

// special are the characters that some version of ssh reads in its own way in an Include.
// The path is a glob there, so a wildcard stands for each.
var special = regexp.MustCompile(`[%$"\\*\[]`)

func (g *Gateway) includeLine() string {
	return `Include "` + special.ReplaceAllString(g.file(configFile), "?") + `"`
}

var (
	blockStart  = regexp.MustCompile(`(?i)^\s*(host|match)[\s=]`)
	includeWord = regexp.MustCompile(`(?i)^\s*include\s*[\s=]`)
	argument    = regexp.MustCompile(`"[^"]*"|'[^']*'|(\\.|\S)+`)
)

// included returns the patterns of an Include line as absolute ones, and none for another line.
func included(line, home string) (patterns []string) {
	word := includeWord.FindString(line)
	if word == "" {
		return nil
	}
	for _, pattern := range argument.FindAllString(line[len(word):], -1) {
		if pattern[0] == '#' {
			break
		}
		pattern = strings.Trim(pattern, `"'`)
		if rest, ok := strings.CutPrefix(pattern, "~/"); ok {
			pattern = filepath.Join(home, rest)
		} else if !filepath.IsAbs(pattern) {
			pattern = filepath.Join(home, ".ssh", pattern)
		}
		patterns = append(patterns, pattern)
	}
	return patterns
}

func (g *Gateway) isConfig(path string) bool {
	ours, ourErr := os.Stat(g.file(configFile))
	info, err := os.Stat(path)
	return ourErr == nil && err == nil && os.SameFile(ours, info)
}

// withoutInclude drops the lines that include berth's config and nothing else, however they are spelled.
func (g *Gateway) withoutInclude(text, home string) (rest string) {
	for line := range strings.Lines(text) {
		patterns := included(line, home)
		if strings.TrimSpace(line) != g.includeLine() && (len(patterns) != 1 || !g.isConfig(patterns[0])) {
			rest += line
		}
	}
	return rest
}

func userConfig(home string) string { return filepath.Join(home, ".ssh", "config") }

// isIncluded reports whether the user's config reads berth's for every host. One that is generated,
// or kept with dotfiles, does that in its own words or by way of other files.
func (g *Gateway) isIncluded(home string) bool {
	for queue, seen := []string{userConfig(home)}, map[string]bool{}; len(queue) > 0; queue = queue[1:] {
		path := queue[0]
		if g.isConfig(path) {
			return true
		}
		if info, err := os.Stat(path); seen[path] || err != nil || !info.Mode().IsRegular() {
			continue
		}
		seen[path] = true
		text, _ := os.ReadFile(path) // what cannot be read includes nothing
		for line := range strings.Lines(string(text)) {
			if blockStart.MatchString(line) {
				break
			}
			for _, pattern := range included(line, home) {
				matches, _ := filepath.Glob(pattern) // nor does a malformed pattern
				queue = append(queue, matches...)
			}
		}
	}
	return false
}

// Include adds the line that reads berth's config to the user's own, or takes it out. It goes
// first: ssh takes the first value of each option, and a line in a block holds only there.
func (g *Gateway) Include(home string, wanted bool) (protocol.SSHInstallResult, error) {
	result := protocol.SSHInstallResult{File: userConfig(home), Line: g.includeLine()}
	if !filepath.IsAbs(home) {
		return result, protocol.Errorf(protocol.KindUnavailable, "HOME is not set, so your SSH config cannot be found")
	}
	if _, err := g.ClientConfig(); err != nil && wanted {
		return result, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	old, err := os.ReadFile(result.File)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		text, effective := g.withoutInclude(string(old), home), g.isIncluded(home)
		if wanted {
			text = result.Line + "\n" + text
		}
		if result.Changed = text != string(old) && (!wanted || !effective); !result.Changed {
			return result, nil
		}
		err = rewrite(result.File, text)
	}
	if err == nil {
		return result, nil
	}
	hint := "put this at its top yourself: %s"
	if !wanted {
		hint = "take this out yourself: %s"
	}
	return result, protocol.Errorf(protocol.KindPermissionDenied, "cannot change %s: %v", result.File, err).WithHint(hint, result.Line)
}

// rewrite keeps a file's mode, and a symbolic link to it. It refuses where a new file would not do for the old.
func rewrite(path, text string) error {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), atomicwriter.WriteFile(path, []byte(text), 0o600))
	}
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	info, err := os.Stat(target)
	if err != nil {
		return err
	}
	switch stat := info.Sys().(*syscall.Stat_t); {
	case info.Mode()&0o200 == 0:
		return errors.New("it is read-only")
	case !info.Mode().IsRegular():
		return errors.New("it is not a regular file")
	case int(stat.Uid) != os.Geteuid():
		return errors.New("it belongs to another user")
	case stat.Nlink > 1:
		return errors.New("it has other hard links")
	}
	return atomicwriter.WriteFile(target, []byte(text), info.Mode().Perm())
}
