//go:build linux

package checkouts_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

// randomSteps are what both sides do. F and G stand for files, L for a line, and W for a word that is new each time.
var randomSteps = []string{
	"[ ! -f F -o -L F ] || sed -i 'Ls/.*/W/' F", "[ ! -f F -o -L F ] || sed -i 'Ls/.*/W/' F", "[ ! -f F -o -L F ] || sed -i 'La W' F",
	"[ ! -f F -o -L F ] || sed -i 'Ls/.*/L/' F", "rm -rf F; seq 20 > F; echo W >> F", `rm -rf F; printf 'W\0' > F`, "rm -rf F; ln -s W F",
	"rm -rf F", "[ ! -f F -o -L F ] || chmod +x F", "[ -e G -o -L G -o ! -e F ] || mv F G", "rm -rf F; mkdir F; echo W > F/inner",
	"git add -A; git commit -q --allow-empty -m W", "git add -A; git commit -q --allow-empty -m W", "git add -A; git commit -q --allow-empty -m W",
	"[ ! -e F ] || git add F", "git add -A; git commit -q --allow-empty --amend -m W", "git reset -q --hard HEAD~1 2>/dev/null || true",
	"git reset -q HEAD~1 2>/dev/null || true", "git checkout -q -- . 2>/dev/null || true",
}

// history is one random course of events between a user and a sandbox.
type history struct {
	checkedOut
	random *rand.Rand
	words  int
	log    []string
}

func (h *history) steps(n int) string {
	var script []string
	for range n {
		h.words++
		script = append(script, strings.NewReplacer("HEAD", "HEAD", "-L", "-L", "F", fmt.Sprint("f", h.random.IntN(6)), "G", fmt.Sprint("f", h.random.IntN(8)),
			"L", fmt.Sprint(1+h.random.IntN(20)), "W", fmt.Sprint("word", h.words)).Replace(randomSteps[h.random.IntN(len(randomSteps))]))
	}
	return strings.Join(script, "\n")
}

// treeOfFiles is git's id for the user's files as they are.
func (h *history) treeOfFiles() string {
	return h.Script("export GIT_INDEX_FILE=$HOME/index; rm -f $GIT_INDEX_FILE; git add -A; git write-tree")
}

// patched is git's own result of applying a patch to a tree.
func (h *history) patched(tree, patch string) string {
	cmd := h.Program("sh", "-ec", `export GIT_INDEX_FILE=$HOME/index; rm -f $GIT_INDEX_FILE; git read-tree "$0"; git apply --cached --allow-empty -p"$1"; git write-tree`,
		tree, fmt.Sprint(1+strings.Count(h.prefix, "/")))
	cmd.Stdin = strings.NewReader(patch)
	return h.Must(cmd)
}

// land reports whether the work has landed, and fails unless that went by the patch, or changed nothing.
func (h *history) land(command string) bool {
	before, target, files := h.userState(), h.Git("rev-parse", "HEAD^{tree}"), h.treeOfFiles()
	patch, listing := h.Run("diff", "fix"), h.listing()
	args := append(e2e.Argv(command), "--accept-alerts", "--if-revision", listing.Revision)
	dry := h.Run(append(args, "--dry-run")...)
	e2e.Equal(h, "the user's tree after a dry run", h.userState(), before)
	got := h.Run(args...)
	h.log = append(h.log, fmt.Sprintf("berth %s: %d %s", command, got.Code, got.Stderr))
	e2e.Equal(h, "the status of the dry run", dry.Code, got.Code)
	if got.Code != 0 {
		e2e.Equal(h, "the user's tree after a refusal", h.userState(), before)
		e2e.Equal(h, "the refusal is berth's own", strings.Contains(got.Stderr, "berth: git "), false)
		return false
	}
	want := h.patched(target, patch.Stdout)
	if command != "apply fix" {
		e2e.Equal(h, "the target", h.Git("rev-parse", "HEAD^{tree}"), want)
		e2e.Equal(h, "what is left to land", h.OK("diff", "fix"), "")
		// The patch itself could leave work out. Whatever the sandbox has written must have been on the target.
		everLanded := h.Git("log", "--format=", "--patch", "--text", "-m")
		for _, word := range strings.Fields(h.work("git grep -ahoE 'word[0-9]+' HEAD || true")) {
			if !regexp.MustCompile(word + `\b`).MatchString(everLanded) {
				h.Errorf("%s has not landed", word)
			}
		}
	}
	if files == target {
		e2e.Equal(h, "the files", h.treeOfFiles(), want)
	}
	return true
}

func (h *history) round() (landed bool) {
	inside, outside := h.steps(1+h.random.IntN(5)), h.steps(h.random.IntN(3))
	if h.random.IntN(3) > 0 {
		outside += "\ngit add -A; git commit -q --allow-empty -m Saved"
	}
	h.log = append(h.log, "inside: "+inside, "outside: "+outside)
	h.work(inside)
	h.Script(outside)
	landed = h.land([]string{"apply fix", "apply fix", "merge fix --commit", "merge fix --commit --squash"}[h.random.IntN(4)])
	if landed && h.random.IntN(5) > 0 {
		return true
	}
	// The update may well conflict, and the agent then solves that in its own way, or leaves it to the next landing.
	update := []string{"update fix", "update fix --rebase"}[h.random.IntN(2)]
	h.log = append(h.log, "berth "+update+": "+h.Run(e2e.Argv(update)...).Stderr)
	if h.listing().Operation != nil {
		if !h.land("merge fix --commit") && h.random.IntN(2) == 0 {
			h.OK("update", "fix", "--abort")
			h.log = append(h.log, "aborted")
		}
		h.work("git rebase --quit 2>/dev/null || true; git stash clear; git reset -q --hard; git clean -qfd; git checkout -qB $(cat ~/branch)")
		h.work("git reset -q --hard " + h.Git("rev-parse", "HEAD"))
	}
	return landed
}

// BERTH_TEST_SEED and BERTH_TEST_LONG make it another or a longer run.
func TestWhatLandsIsExactlyThePatchOrNothing(t *testing.T) {
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("BERTH_TEST_SEED"), "1"), 10, 64)
	rig.Must(t, err)
	rounds := 15
	if os.Getenv("BERTH_TEST_LONG") != "" {
		rounds = 150
	}
	onEachKind(t, func(w *e2e.World) {
		w.Script("for n in 0 1 2 3; do seq 20 > f$n; echo $n >> f$n; git add .; git commit -qm $n; done; for n in $(seq 20); do git commit -q --allow-empty -m $n; done")
	}, func(c checkedOut) {
		h, landed := &history{checkedOut: c, random: rand.New(rand.NewPCG(seed, uint64(len(c.kind))))}, 0
		c.Cleanup(func() {
			if c.Failed() {
				c.Logf("with seed %d:\n%s", seed, strings.Join(h.log[max(0, len(h.log)-16):], "\n"))
			}
		})
		c.work("git branch --show-current > ~/branch")
		for n := 0; n < rounds && !c.Failed(); n++ {
			if h.round() {
				landed++
			}
		}
		if landed < rounds/3 && !c.Failed() {
			c.Errorf("only %d of %d rounds landed anything", landed, rounds)
		}
	})
}
