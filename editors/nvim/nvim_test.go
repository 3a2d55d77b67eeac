//go:build linux

// Package nvim has the Neovim plugin, whose tests run in the real editor against the real berth.
package nvim

import (
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/charmbracelet/x/ansi"
	"github.com/charmbracelet/x/vt"
	"github.com/creack/pty"

	"github.com/berth/berth/backends/backendtest/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// user has a home, a berth whose agent is a shell, and a repository.
type user struct {
	*testing.T
	home, project, nvim, plugin string
}

func newUser(t *testing.T, version string) *user {
	t.Parallel()
	plugin, err := os.Getwd()
	rig.Must(t, err)
	u := &user{T: t, home: rig.TempDir(t), nvim: rig.Installed(t, version) + "/bin/nvim", plugin: plugin}
	u.project = filepath.Join(u.home, "my project")
	rig.WriteFile(t, u.home+"/.gitconfig", "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n")
	rig.WriteFile(t, u.home+"/berth/config.toml",
		"agent = 'sh'\nagents.sh = { command = ['sh', '-e'], interactive = ['echo', 'its own interface'] }\n")
	rig.WriteFile(t, u.home+"/bin/xdg-open", "#!/bin/sh\necho \"$1\" > ~/opened\n")
	rig.Must(t, os.Symlink(rig.Guest(t), u.home+"/bin/berth"))
	rig.WriteFile(t, u.project+"/README.md", "# A project\n")
	rig.WriteFile(t, u.project+"/src/main.lua", "local a = 1\nreturn a\n")
	u.run("sh", "-c", "git init -q && git add . && git commit -qm Begin")
	t.Cleanup(func() {
		u.run("sh", "-c", `berth ls --all | awk 'NR > 1 { print $2 }' | xargs -r berth rm --force; berth host stop`)
	})
	return u
}

func (u *user) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Dir, cmd.WaitDelay = u.project, time.Second
	cmd.Env = []string{
		"HOME=" + u.home, "BERTH_HOME=" + u.home + "/berth", "PATH=" + u.home + "/bin:/usr/bin:/bin", "LANG=C.UTF-8", "TERM=xterm-256color",
		"GIT_CONFIG_NOSYSTEM=1", "DOCKER_HOST=unix://" + u.home + "/no-engine.sock",
	}
	return cmd
}

func (u *user) run(args ...string) string {
	u.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 3*rig.Timeout)
	defer cancel()
	output, err := u.command(ctx, args...).CombinedOutput()
	if err != nil {
		u.Fatalf("%q: %v\n%s", args, err, output)
	}
	return string(output)
}

func onEachVersion(t *testing.T, test func(t *testing.T, version string)) {
	t.Parallel()
	for _, version := range []string{"nvim", "nvim-oldest"} {
		t.Run(version, func(t *testing.T) { test(t, version) })
	}
}

func TestScenarios(t *testing.T) {
	scripts, err := filepath.Glob("tests/*_test.lua")
	if err != nil || len(scripts) == 0 {
		t.Fatal("there are no scenarios: ", err)
	}
	onEachVersion(t, func(t *testing.T, version string) {
		t.Parallel()
		for _, script := range scripts {
			t.Run(filepath.Base(script), func(t *testing.T) {
				u := newUser(t, version)
				if strings.Contains(rig.ReadFile(t, script), "socat") {
					rig.Tool(t, "socat")
				}
				said := u.run(u.nvim, "--clean", "--headless", "-l", u.plugin+"/tests/run.lua", u.plugin+"/"+script)
				if !strings.HasSuffix(strings.TrimSpace(said), "passed") {
					t.Error(said)
				}
			})
		}
	})
}

// TestInstalledFromGitOnARealTerminal has Neovim's own prompts and messages, which the scenarios replace.
func TestInstalledFromGitOnARealTerminal(t *testing.T) {
	onEachVersion(t, func(t *testing.T, version string) {
		u := newUser(t, version)
		u.run("sh", "-ec", `mkdir -p ~/origin/editors; cp -R "$0" ~/origin/editors/nvim; cd ~/origin; git init -q; git add .; git commit -qm Plugin
			git clone -q "file://$HOME/origin" ~/.local/share/nvim/berth`, u.plugin)
		rig.WriteFile(t, u.home+"/.config/nvim/init.lua", `vim.opt.runtimepath:append(vim.fn.stdpath("data") .. "/berth/editors/nvim")
			vim.cmd("filetype plugin off")`)
		editor, screen := u.command(t.Context(), u.nvim, "README.md"), vt.NewSafeEmulator(120, 40)
		terminal, err := pty.StartWithSize(editor, &pty.Winsize{Rows: 40, Cols: 120})
		rig.Must(t, err)
		var copying sync.WaitGroup
		copying.Go(func() { _, _ = io.Copy(screen, terminal) })
		go io.Copy(terminal, screen) //nolint:errcheck // it ends with the screen
		for _, step := range [][2]string{
			{"# A project", ":Berth\r"}, {"Press r", "r"}, {
				"Task:", "mkdir .vscode .zed; touch .vscode/tasks.json .zed/tasks.json; echo all ''done\r",
			},
			{"1: worktree", "1\r"}, {"Name", "fix\r"}, {"all done", ""}, {"A .zed/tasks.json", ""}, {"finished in fix", ":help berth\r"},
			{"berth.txt", ":qa!\r"},
		} {
			for deadline := time.Now().Add(rig.Timeout); !strings.Contains(ansi.Strip(screen.Render()),
				step[0]); time.Sleep(20 * time.Millisecond) {
				if time.Now().After(deadline) {
					t.Fatalf("no %q on the screen:\n%s", step[0], ansi.Strip(screen.Render()))
				}
			}
			if shown := ansi.Strip(screen.Render()); strings.Contains(shown, "Press ENTER") {
				t.Fatalf("the editor waits:\n%s", shown)
			}
			_, err = terminal.WriteString(step[1])
			rig.Must(t, err)
		}
		rig.Must(t, editor.Wait())
		rig.Must(t, terminal.Close())
		copying.Wait()
	})
}
