package usergit

import (
	"bytes"
	"context"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/agent"

	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/signing"
)

const agentTimeout = 3 * time.Second

// signingSwitches are the settings with which git fails if it has no key.
var signingSwitches = []string{"commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated", "push.gpgsign"}

// signing returns the settings with which git inside signs through the lent agent, or else those with which it does not try.
func (in scope) signing(ctx context.Context) (settings git.Config) {
	config := in.settings.Config()
	key, why, hint := in.lentKey(ctx, config)
	if key != "" {
		settings = git.Config{{"gpg.format", "ssh"}, {"gpg.ssh.program", "ssh-keygen"}, {"user.signingkey", "key::" + key}}
	} else if config.Bool("commit.gpgsign") && (in.repo != nil || len(in.Repos) == 0) {
		in.leaveOut("git signing", "commits inside are not signed, since "+why+"; berth merge and berth push sign them", hint)
	}
	if setting, isSet := in.settings.Last("gpg.ssh.allowedsignersfile"); isSet {
		settings = append(settings, in.carrySigners(ctx, setting)...)
	}
	for _, name := range signingSwitches {
		// The user may come to sign in a repository that the sandbox shares.
		if _, isSet := in.settings.Last(name); isSet || in.Shared && in.repo != nil {
			settings = append(settings, [2]string{name, strconv.FormatBool(key != "" && config.Bool(name))})
		}
	}
	return settings
}

func (in scope) carrySigners(ctx context.Context, setting git.Setting) git.Config {
	// The usual place is ~/.ssh, of which nothing is copied but what is certain to be public.
	var public []string
	if name := in.hostPath(setting.Value); in.Caller.Trusts(name) && in.isOwn(setting) {
		file, _ := in.read(name)
		for line := range strings.Lines(string(file.Content)) {
			_, rest, _ := strings.Cut(line, " ")
			if _, _, _, _, err := ssh.ParseAuthorizedKey([]byte(rest)); err == nil {
				public = append(public, line)
			}
		}
	}
	if len(public) > 0 {
		in.files[in.dir+"/allowed_signers"] = textFile(strings.Join(public, ""))
		return git.Config{{setting.Key, in.dir + "/allowed_signers"}}
	}
	if inside, ok := in.carryFile(ctx, setting); ok {
		return git.Config{{setting.Key, inside}}
	}
	return nil
}

// lentKey returns the public half of the user's signing key if the sandbox can sign with it, and else says why not.
func (in scope) lentKey(ctx context.Context, config git.Config) (key, why, hint string) {
	recreate := "`berth recreate " + in.Name + "`"
	if config.Get("gpg.format") != "ssh" {
		return "", "only an SSH key can be lent", "to sign inside too, use an SSH key, with gpg.format = ssh and `ssh_agent = true`"
	}
	if in.SSHAgent == "" && in.Caller.Env.Get("SSH_AUTH_SOCK") == "" {
		return "", "your SSH agent is not lent, as none is running",
			"start one with the key, have `ssh_agent = true` in your config, and run " + recreate
	}
	if in.SSHAgent == "" {
		return "", "your SSH agent is not lent", "put `ssh_agent = true` in your config, and run " + recreate
	}
	held := agentKeys(ctx, in.SSHAgent)
	named := config.Get("user.signingkey")
	public := signing.PublicKey(named, in.hostPath(named))
	if named == "" && strings.HasPrefix(config.Get("gpg.ssh.defaultkeycommand"), "ssh-add -L") && len(held) > 0 {
		public = held[0]
	}
	switch {
	case public == nil || !slices.ContainsFunc(held, func(other *agent.Key) bool { return bytes.Equal(other.Blob, public.Marshal()) }):
		return "", "your SSH agent lacks the signing key", "add it with ssh-add, and run " + recreate
	case !in.has(ctx, "ssh-keygen"):
		return "", "the sandbox has no ssh-keygen", in.installHint("ssh-keygen")
	}
	return strings.TrimSpace(string(ssh.MarshalAuthorizedKey(public))), "", ""
}

// agentKeys is empty if the agent does not answer.
func agentKeys(ctx context.Context, socket string) []*agent.Key {
	conn, err := (&net.Dialer{Timeout: agentTimeout}).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(agentTimeout)) // a Unix socket takes one
	keys, _ := agent.NewClient(conn).List()
	return keys
}
