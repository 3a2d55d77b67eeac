package native

import (
	"fmt"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/jail"
)

const prompt = `PS1='\u@\h:\w\$ '` + "\n"

func jailConfig(spec backends.Spec, host *view, scratch string) jail.Config {
	shell := "/bin/sh"
	if _, _, err := backends.Trace("/bin/bash"); err == nil {
		shell = "/bin/bash"
	}
	config := jail.Config{
		Scratch:  scratch,
		Hostname: spec.Hostname,
		Files: map[string]string{
			"/etc/passwd": fmt.Sprintf("root:x:0:0:root:/root:/bin/sh\n%s:x:%d:%[2]d::%s:%s\nnobody:x:65534:65534::/:/bin/false\n",
				guest.UserName, jail.ID, guest.Home, shell),
			"/etc/group":          fmt.Sprintf("root:x:0:\n%s:x:%d:\nnogroup:x:65534:\n", guest.UserName, jail.ID),
			"/etc/hostname":       spec.Hostname + "\n",
			"/etc/hosts":          "127.0.0.1 localhost " + spec.Hostname + "\n::1 localhost\n",
			"/etc/nsswitch.conf":  "passwd: files\ngroup: files\nhosts: files\n",
			"/etc/resolv.conf":    "",
			"/etc/ssh/ssh_config": guest.SSHConfig,
			// The host's own would reset PATH, and may export secrets.
			"/etc/profile":     `[ -z "$BASH_VERSION" ] || [ -z "$PS1" ] || ` + prompt,
			"/etc/bash.bashrc": `[ -z "$PS1" ] || ` + prompt,
		},
		Links: append(slices.Clone(host.Links), backends.Link{Path: "/etc/mtab", Target: "/proc/self/mounts"}),
		Masks: host.Masks,
		Args:  []string{guest.Path, guest.Verb, guest.RoleInit},
		Env:   append(slices.Clone(host.Env), "HOME="+guest.Home),
	}
	for _, path := range host.Paths {
		config.Binds = append(config.Binds, jail.Bind{Mount: backends.Mount{Source: path, Target: path, ReadOnly: true}, Optional: true})
	}
	for _, mount := range append(spec.Mounts, backends.Mount{Source: spec.Guest, Target: guest.Path, ReadOnly: true}) {
		config.Binds = append(config.Binds, jail.Bind{Mount: mount})
	}
	return config
}
