package sshgw

import (
	"errors"
	"fmt"
	"os"
	"strings"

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
