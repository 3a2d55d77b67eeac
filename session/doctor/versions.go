package doctor

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/stream"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/session/internal/toolconfig"
)

// versionTimeout leaves a JVM time to start in a virtual machine.
const versionTimeout = 30 * time.Second

// noInstalls keeps a manager from downloading a version when it is only asked for the one that it has.
var noInstalls = protocol.Env{"COREPACK_ENABLE_NETWORK=0", "RUSTUP_AUTO_INSTALL=0", "MISE_AUTO_INSTALL=0", "MISE_NOT_FOUND_AUTO_INSTALL=0"}

// compareVersions asks each tool on both sides. On the host it does so in a directory that has only the project's choice of
// versions, since other files of a project, such as .yarnrc.yml, can name a program to run.
func (c comparison) compareVersions(ctx context.Context) ([]protocol.Check, error) {
	dir, err := os.MkdirTemp(c.guard.StateDir, ".doctor-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	if c.Tree != "" {
		for name, text := range toolconfig.VersionFiles(c.Host, c.Tree, c.Hide) {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
				return nil, err
			}
		}
	}
	checks := make([]protocol.Check, len(toolchain.Table))
	var asking errgroup.Group
	asking.SetLimit(4)
	for i, m := range toolchain.Table {
		// An image need not have what the project does not use.
		if m.Version != "" && (toolconfig.Uses(c.Tree, m.Name) || c.HostTools && !m.SelfPinning) {
			asking.Go(func() error {
				checks[i] = c.compareVersion(ctx, m, dir)
				return nil
			})
		}
	}
	err = asking.Wait()
	return slices.DeleteFunc(checks, func(check protocol.Check) bool { return check.Name == "" }), err
}

var versionNumber = lazy.Regexp(`\d+\.\d+[\w.+-]*`)

// compareVersion finds nothing if the user lacks the tool.
func (c comparison) compareVersion(ctx context.Context, m toolchain.Manager, hostDir string) protocol.Check {
	ctx, cancel := context.WithTimeout(ctx, versionTimeout)
	defer cancel()
	command, insideDir := strings.Fields(m.Version), c.record.Workspace
	if m.SelfPinning {
		hostDir, insideDir = "/", "/"
	}
	env := toolconfig.VersionEnv(c.Host, c.Tree).With(noInstalls...).With("MISE_TRUSTED_CONFIG_PATHS=" + hostDir)
	said, err := c.guard.Ask(ctx, env, hostDir, command)
	name, yours := command[0], versionNumber().FindString(said)
	if err != nil || yours == "" {
		return protocol.Check{}
	}
	said, ran := c.runInside(ctx, insideDir, command)
	hint := c.recreate() + " takes your PATH as it is now"
	if !c.HostTools {
		hint = "install " + name + " " + yours + " in the image"
	}
	lines := strings.Split(strings.TrimSpace(said), "\n")
	switch its := versionNumber().FindString(said); {
	case !ran:
		return toolconfig.Difference(name, hint, "you have %s, and inside it fails: %.200s", yours, lines[0])
	case its != yours:
		return toolconfig.Difference(name, hint, "you have %s, and the sandbox has %s", yours, cmp.Or(its, "another"))
	}
	return backends.Checked(name, yours, nil)
}

// runInside returns what a command prints, and whether it has succeeded.
func (c comparison) runInside(ctx context.Context, dir string, args []string) (string, bool) {
	p, err := c.client.Start(ctx, guest.Command{Args: args, Dir: dir, Env: noInstalls})
	if err != nil {
		return err.Error(), false
	}
	defer context.AfterFunc(ctx, func() { _ = p.Close() })()
	_ = p.Stdin().Close() // a failure shows in Wait
	said := stream.NewCapped(64 << 10)
	status, err := p.Wait(said, said)
	return said.String(), err == nil && status.ExitCode == 0
}
