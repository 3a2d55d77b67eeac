package usergit

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"net/url"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
)

const (
	maxSSHHosts = 32
	// sshTimeout leaves time for the look-ups that an SSH config can ask for.
	sshTimeout = 5 * time.Second
)

// sshHost is what the user's SSH config makes of a name.
type sshHost struct {
	alias, hostName, user, port, proxyJump string
	// proxyCommand says that a program of the user's makes the connection.
	proxyCommand bool
}

var (
	// A name goes to ssh, whose config may put it in a shell command, so it has to be plain.
	plainHost  = lazy.Regexp(`^\w[\w.-]*$`)
	plainValue = lazy.Regexp(`^[\w\[:][\w.@:,\[\]+-]*$`)
)

// sshHostOf returns the host of an address that git reaches by SSH, or "".
func sshHostOf(address string) (host string) {
	if scheme, _, isURL := strings.Cut(address, "://"); isURL {
		if parsed, err := url.Parse(address); err == nil && strings.Contains(scheme, "ssh") {
			host = parsed.Hostname()
		}
	} else if before, rest, found := strings.Cut(address, ":"); found && !strings.HasPrefix(rest, ":") {
		host = before[strings.LastIndex(before, "@")+1:]
	}
	if !plainHost().MatchString(host) {
		return ""
	}
	return host
}

// sshAliases lists the hosts that the user's remotes, submodules and rewriting rules name.
func (b *Sandbox) sshAliases() (aliases []string) {
	addresses, settings := slices.Clone(b.URLs), b.Personal
	for _, r := range b.Repos {
		settings = slices.Concat(r.Settings, settings)
	}
	for _, setting := range settings {
		switch section, subsection, name := git.SplitKey(setting.Key); {
		case section == "url":
			addresses = append(addresses, subsection)
		case (section == "remote" || section == "submodule") && (name == "url" || name == "pushurl"):
			addresses = append(addresses, setting.Value)
		}
	}
	for _, address := range addresses {
		if host := sshHostOf(address); host != "" && !slices.Contains(aliases, host) {
			aliases = append(aliases, host)
		}
	}
	return aliases
}

// sshOptions choose the config that the user's git has ssh read.
func (b *Sandbox) sshOptions() []string {
	settings, home := b.Personal, b.Caller.Env.Get("HOME")
	if len(b.Repos) > 0 {
		settings = b.Repos[0].Settings
	}
	command := words(cmp.Or(b.Caller.Env.Get("GIT_SSH_COMMAND"), settings.Config().Get("core.sshcommand")))
	if i := slices.Index(command, "-F"); i > 0 && i+1 < len(command) {
		// A config can run commands.
		if file := strings.Replace(command[i+1], "~/", home+"/", 1); filepath.IsAbs(file) && b.Caller.Trusts(file) {
			return []string{"-F", file}
		}
	}
	file := filepath.Join(home, ".ssh", "config")
	switch account, err := user.Current(); {
	case !fileset.Exists(file):
	case !b.Caller.Trusts(file):
		return []string{"-F", "none"}
	case err != nil || account.HomeDir != home:
		return []string{"-F", file} // ssh pays no heed to HOME
	}
	return nil
}

// resolveHosts asks the user's ssh about each of those hosts, and then about those that it jumps through.
func (b *Sandbox) resolveHosts(ctx context.Context) (hosts []sshHost) {
	aliases := b.sshAliases()
	if len(aliases) == 0 {
		return nil
	}
	program, err := b.Caller.LookPath("ssh")
	if err != nil {
		return nil // then the user's git cannot reach them either
	}
	ctx, cancel := context.WithTimeout(ctx, sshTimeout)
	defer cancel()
	options := b.sshOptions()
	for len(hosts) < min(len(aliases), maxSSHHosts) {
		round := make([]sshHost, min(len(aliases), maxSSHHosts)-len(hosts))
		var asking sync.WaitGroup
		for i := range round {
			alias := aliases[len(hosts)+i]
			asking.Go(func() { round[i] = b.resolveHost(ctx, program, options, alias) })
		}
		asking.Wait()
		hosts = append(hosts, round...)
		for _, host := range round {
			for hop := range strings.SplitSeq(host.proxyJump, ",") {
				if alias := sshHostOf(hop + ":"); alias != "" && !slices.Contains(aliases, alias) {
					aliases = append(aliases, alias)
				}
			}
		}
	}
	return slices.DeleteFunc(hosts, func(host sshHost) bool { return host.hostName == "" })
}

// resolveHost leaves hostName empty if ssh fails.
func (b *Sandbox) resolveHost(ctx context.Context, program string, options []string, alias string) sshHost {
	cmd := exec.CommandContext(ctx, program, slices.Concat([]string{"-G"}, options, []string{"--", alias})...)
	cmd.Dir, cmd.Env, cmd.WaitDelay = "/", b.Caller.Env.With("PATH="+b.Caller.SafePath()), time.Second
	out, _ := cmd.Output()
	host := sshHost{alias: alias}
	fields := map[string]*string{"hostname": &host.hostName, "user": &host.user, "port": &host.port, "proxyjump": &host.proxyJump}
	for line := range strings.Lines(string(out)) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		if field := fields[name]; field != nil && plainValue().MatchString(value) {
			*field = value
		}
		host.proxyCommand = host.proxyCommand || name == "proxycommand" && value != "none"
	}
	return host
}

// sshConfigOf says where the hosts are, and nothing of how the user logs in to them.
func sshConfigOf(hosts []sshHost) string {
	var text strings.Builder
	for _, host := range hosts {
		fmt.Fprintf(&text, "Host %s\n", host.alias)
		options := [][2]string{{"HostName", host.hostName}, {"User", host.user}, {"Port", host.port}, {"ProxyJump", host.proxyJump}}
		// The sandbox's own config knows its loopback only by name, and sends all else to the proxy.
		if address, _ := netip.ParseAddr(host.hostName); host.proxyJump == "" && (address.IsLoopback() || host.hostName == "localhost") {
			options = append(options, [2]string{"ProxyCommand", "none"})
		}
		for _, option := range options {
			if option[1] != "" {
				fmt.Fprintf(&text, "  %s %s\n", option[0], option[1])
			}
		}
	}
	return text.String()
}
