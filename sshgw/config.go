package sshgw

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/atomicwriter"
	gossh "golang.org/x/crypto/ssh"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// hostKeyAlias is the one name under which the gateway's key is pinned for every sandbox.
const hostKeyAlias = "berth"

// clientConfig serves every sandbox, present and future. A host name with a
// quote in it is left out, because it goes through a shell.
const clientConfig = `# Written by berth, which overwrites any change.
Host *.berth "!*'*"
  User %s
  ProxyCommand %s '%%h'
  IdentityFile %s
  IdentitiesOnly yes
  IdentityAgent none
  PreferredAuthentications publickey
  HostKeyAlias %s
  UserKnownHostsFile %s
  StrictHostKeyChecking yes
  CheckHostIP no
  UpdateHostKeys no
  ForwardAgent no
  ForwardX11 no
`

// ClientConfig writes the OpenSSH client config that reaches every sandbox, with the files that it names.
func (g *Gateway) ClientConfig() (protocol.SSHConfigResult, error) {
	keys, err := g.loadKeys()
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
	file := func(name string) string { return filepath.Join(g.config.Dir, name) }
	result := protocol.SSHConfigResult{
		ConfigFile: file("config"),
		Text: fmt.Sprintf(clientConfig, guest.UserName, strings.Join(proxy, " "),
			quotePath(file(clientKeyFile)), hostKeyAlias, quotePath(file("known_hosts"))),
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return result, errors.Join(
		update(file("known_hosts"), hostKeyAlias+" "+string(gossh.MarshalAuthorizedKey(keys.host.PublicKey()))),
		update(result.ConfigFile, result.Text),
	)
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
