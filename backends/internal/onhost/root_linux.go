package onhost

import (
	"fmt"
	"os"
	"runtime"
	"slices"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/internal/jail"
)

const prompt = `PS1='\u@\h:\w\$ '` + "\n"

// Root has the host's system as it is now, with the tools and an /etc of its own.
func (t Tools) Root(hostname string) jail.Config {
	host := systemView(t.Secret)
	host.add(t.view)
	shell := "/bin/sh"
	if _, _, err := backends.Trace("/bin/bash"); err == nil {
		shell = "/bin/bash"
	}
	config := jail.Config{
		Hostname: hostname,
		Files: map[string]string{
			"/etc/passwd": fmt.Sprintf("root:x:0:0:root:/root:/bin/sh\n%s:x:%d:%[2]d::%s:%s\nnobody:x:65534:65534::/:/bin/false\n",
				guest.UserName, jail.ID, guest.Home, shell),
			"/etc/group":          fmt.Sprintf("root:x:0:\n%s:x:%d:\nnogroup:x:65534:\n", guest.UserName, jail.ID),
			"/etc/hostname":       hostname + "\n",
			"/etc/hosts":          guest.Hosts(hostname),
			"/etc/nsswitch.conf":  "passwd: files\ngroup: files\nhosts: files\n",
			"/etc/resolv.conf":    "",
			"/etc/ssh/ssh_config": guest.SSHConfig,
			// The host's own would reset PATH, and may export secrets.
			"/etc/profile":     `[ -z "$BASH_VERSION" ] || [ -z "$PS1" ] || ` + prompt,
			"/etc/bash.bashrc": `[ -z "$PS1" ] || ` + prompt,
		},
		Links: append(slices.Clone(host.Links), backends.Link{Path: "/etc/mtab", Target: "/proc/self/mounts"}),
		Masks: append(host.Masks, t.strays()...),
		Env:   append(slices.Clone(host.Env), "HOME="+guest.Home),
	}
	for _, path := range host.Paths {
		config.Binds = append(config.Binds, jail.Bind{Mount: backends.Mount{Source: path, Target: path, ReadOnly: true}, Optional: true})
	}
	return config
}

func running(berth string, config jail.Config, scratch string, args []string) jail.Config {
	config.Scratch, config.Args = scratch, append([]string{guest.Path}, args...)
	config.Bind(backends.Mount{Source: berth, Target: guest.Path, ReadOnly: true})
	return config
}

// Probe runs a guest in a jail over dir, which it makes if need be.
func Probe(dir string, guests *guest.Binaries) error {
	program, err := guests.Install(runtime.GOARCH)
	if err != nil {
		return err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	config := running(program, Tools{}.Root("probe"), dir, []string{guest.Verb, guest.RoleOnce})
	process, err := jail.Start(config, jail.Launch{Berth: program, Log: null, File: null, Record: func(int) error { return nil }})
	if err != nil {
		return err
	}
	state, err := process.Wait()
	if err == nil && !state.Success() {
		err = fmt.Errorf("the guest does not run in a jail: %s", state)
	}
	return err
}
