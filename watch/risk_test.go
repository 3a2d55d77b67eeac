package watch_test

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/watch"
)

func (w *watched) hostSpec() watch.Spec {
	return watch.Spec{
		Root: w.dir, OnHost: true, HooksDir: "tools/hooks", GitDirs: map[string][]string{".": {w.at(".git")}},
		AgentPaths: []string{".claude/settings.local.json", ".claude/hooks"},
	}
}

func pathsOf(risks []watch.Risk) (paths []string) {
	for _, risk := range risks {
		paths = append(paths, risk.Path)
	}
	slices.Sort(paths)
	return paths
}

func TestScanFindsWhatAHostWouldRun(t *testing.T) {
	risky := strings.Fields(".VSCode/Tasks.json .berth/config.toml .claude/settings.local.json .envrc " +
		".husky/pre-commit a/b/.envrc my.code-workspace tools/hooks/pre-push")
	w := prepare(t, append(strings.Fields(".git/config .claude/notes.md node_modules/dep/.vscode/settings.json tools/hooks.md "+
		"envrc linked/tasks.json nested/.git/config"), risky...)...)
	must(t, os.Symlink("linked", w.at(".zed")))
	spec := w.hostSpec()
	found, err := watch.Scan(spec)
	must(t, err)
	if want := slices.Sorted(slices.Values(append(risky, "nested/.git", ".zed", "linked/tasks.json"))); found.Partial ||
		!slices.Equal(pathsOf(found.Risks), want) {
		t.Errorf("got %q, want %q", pathsOf(found.Risks), want)
	}

	spec.Since = time.Now()
	for found.Risks = nil; len(found.Risks) == 0; {
		w.write(".envrc", "new")
		must(t, os.Chtimes(w.at(".envrc"), time.Unix(1, 0), time.Unix(1, 0)))
		if found, err = watch.Scan(spec); err != nil || time.Since(spec.Since) > time.Minute {
			t.Fatal("a file that was dated back is not found: ", err)
		}
	}
	if !slices.Equal(pathsOf(found.Risks), []string{".envrc"}) {
		t.Errorf("the recent ones are %q", pathsOf(found.Risks))
	}
}

func TestTheRiskWatcherSeesRefsAndRisksAtTheTop(t *testing.T) {
	w := prepare(t, ".vscode/settings.json")
	w.git("init", "-qb", "main")
	var dirs watch.Dirs
	watcher, first := watch.NewRiskWatcher(w.hostSpec(), dirs.Notifier())
	if first.Branch != "main" || first.Head != "" {
		t.Errorf("at first: %+v", first)
	}
	ctx, stop := context.WithCancel(t.Context())
	seen, done := make(chan watch.RiskReport, 100), make(chan struct{})
	go func() {
		defer close(done)
		watcher.Run(ctx, func(s watch.RiskReport) { seen <- s })
	}()
	defer func() {
		stop()
		<-done
		must(t, dirs.Close())
	}()
	await := func(what string, wanted func(watch.RiskReport) bool) {
		for {
			select {
			case s := <-seen:
				if wanted(s) {
					return
				}
			case <-time.After(time.Minute):
				t.Fatal("the watcher missed ", what)
			}
		}
	}
	for _, step := range []string{"commit -q --allow-empty -m 1", "switch -qc deep/er",
		"commit -q --allow-empty -m 2", "switch -q --detach main"} {
		w.git(strings.Fields(step)...)
		w.git("pack-refs", "--all")
		head, branch := strings.TrimSpace(w.git("rev-parse", "HEAD")), strings.TrimSpace(w.git("branch", "--show-current"))
		await(step, func(s watch.RiskReport) bool { return s.Moved && s.Head == head && s.Branch == branch })
	}
	for file, path := range map[string]string{
		".vscode/settings.json": ".vscode/settings.json", ".claude/hooks/stop.sh": ".claude/hooks/stop.sh",
		"tools/hooks/pre-push": "tools/hooks/pre-push", "vendor/.git/config": "vendor/.git",
	} {
		w.write(file, "new content")
		await(file, func(s watch.RiskReport) bool { return slices.Contains(pathsOf(s.Risks), path) })
	}
}
