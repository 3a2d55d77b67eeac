package checkout

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/checkout/fileset"
	"github.com/berth/berth/session/internal/checkout/landing"
	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/forge"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/project"
)

// pusher is one push.
type pusher struct {
	lander
	params protocol.PushParams
	result protocol.PushResult
	remote *landing.Remote
	// tips are the remote's branches, and pushed is what berth knows of the one that it moves.
	tips   map[string]string
	pushed landing.Pushed
}

// Push sends the sandbox's commits to a remote of the project's, as the user would from the tree that they are in. gate may be nil.
func (c *Live) Push(ctx context.Context, at project.Location, params protocol.PushParams, gate *Gate) (protocol.PushResult, error) {
	if gate != nil {
		gate.allowsConflicts = true
	}
	p := &pusher{params: params, lander: lander{
		Landing: params.Landing, verb: "push", userTree: c.treeAt(at), choice: choice{params.Commit, params.LeaveUncommitted},
		gate: gate,
		again: func(title string, options protocol.Landing, uncommitted choice) protocol.Action {
			again := params
			again.Sandbox, again.Landing, again.Commit, again.LeaveUncommitted = c.ref(), options, uncommitted.commit, uncommitted.leave
			return protocol.ChangesPush.Action(title, again)
		},
	}}
	err := p.run(ctx, c)
	return p.result, err
}

func (p *pusher) run(ctx context.Context, c *Live) (err error) {
	if err := p.start(ctx, c); err != nil {
		return err
	}
	side, err := p.side(ctx)
	if err != nil {
		return err
	}
	s := scope{side: side, commits: true, history: true}
	if err := p.checkFit(ctx, s); err != nil {
		return errUnchanged(err)
	}
	if err := p.checkSubmodules(ctx, side); err != nil {
		return err
	}
	if err := p.open(ctx); err != nil {
		return err
	}
	defer p.remote.Close()
	if len(p.main.Commits) == 0 && len(side(p.main).Differences) == 0 && len(p.pushed.Tips) == 0 {
		return protocol.Errorf(protocol.KindNotFound, "%s has no commit that its target lacks, so there is nothing to push", c.Name)
	}
	var client forge.Client
	if p.params.PullRequest || p.params.Draft {
		if p.noTarget != nil {
			return p.noTarget
		}
		if client, err = forge.Find(c.Caller, p.remote.URL); err != nil {
			return err
		}
	}
	if err := p.check(ctx, s); err != nil || p.DryRun {
		return err
	}
	if p.choice.commit {
		if _, err := p.passGate(ctx, false); err != nil {
			return err
		}
		if err := p.commitAll(ctx, p.params.Message); err != nil {
			return err
		}
	}
	if p.result.Checks, err = p.passGate(ctx, true); err != nil {
		return err
	}
	if err := p.push(ctx); err != nil || !p.params.PullRequest && !p.params.Draft {
		return err
	}
	if err := p.publish(ctx, client); err != nil {
		return fmt.Errorf("%s is pushed to %s, but: %w", p.result.Branch, p.result.Remote, err)
	}
	return nil
}

// checkSubmodules refuses a pointer to a commit that no remote of the user's copy of that submodule has, since nobody else could get it.
func (p *pusher) checkSubmodules(ctx context.Context, side side) error {
	var names []string
	for _, sub := range p.landingParts() {
		parent := p.parentOf(sub.Path)
		if parent == nil || sub.host == nil {
			continue
		}
		_, files := git.Sides(side(parent).Differences)
		published := true
		if pointer := files[p.nameIn(parent, sub)]; pointer.IsGitlink() {
			holders, _ := sub.host.Refs(ctx, "--contains="+pointer.ID, "refs/remotes/") // git fails for a commit that it lacks
			published = slices.ContainsFunc(holders, func(ref git.Ref) bool { return !strings.HasPrefix(ref.Name, "refs/remotes/berth-") })
		}
		if !published || p.choice.commit && len(sub.Uncommitted()) > 0 {
			names = append(names, sub.Path)
		}
	}
	if len(names) == 0 {
		return ctx.Err()
	}
	c := p.live
	return fileset.Errorf(protocol.KindRefused, names, "%s has work in submodules that no remote has, so nothing was pushed: %s", c.Name).
		WithHint("`berth fetch %s` brings their commits to your copies, to be pushed from there", c.Name).
		WithActions(protocol.ChangesFetch.Action("Fetch its commits", protocol.SandboxParams{Sandbox: c.ref()}))
}

// open chooses the remote and the branch. The sandbox has no say in either.
func (p *pusher) open(ctx context.Context) (err error) {
	c, to := p.live, p.live.landingIn(p.main.host)
	if err := c.CheckConfig(p.params.AcceptConfig); err != nil {
		return err
	}
	var last landing.Pushed
	if len(c.Pushed) > 0 {
		last = c.Pushed[len(c.Pushed)-1]
	}
	if !slices.Contains(to.Remotes(), last.Remote) {
		last.Remote = ""
	}
	remote, err := to.ChooseRemote(cmp.Or(p.params.Remote, last.Remote), p.target)
	if err != nil {
		return err
	}
	own := c.Branch
	if own == "" || own == p.target {
		own = "berth/" + c.Name
	}
	branch := cmp.Or(p.params.Branch, last.Branch, own)
	if to.Run(ctx, "check-ref-format", git.Heads+branch) != nil || branch[0] == '-' || branch == "HEAD" {
		return protocol.Errorf(protocol.KindInvalidParams, "%q is not a valid branch name", branch)
	}
	p.pushed = landing.Pushed{Remote: remote, Branch: branch}
	if i := slices.IndexFunc(c.Pushed, p.isOwn); i >= 0 {
		p.pushed = c.Pushed[i]
	}
	p.result.Remote, p.result.Branch, to.Tree = remote, branch, p.userTree
	p.remote, err = to.OpenRemote(ctx, c.Caller, remote, p.safeCommit(ctx))
	return err
}

// safeCommit returns the last one that is the user's own for every sandbox which can commit in their repository, or "".
func (p *pusher) safeCommit(ctx context.Context) string {
	c := p.live
	own := cmp.Or(c.ProjectHead, p.main.Origin)
	if c.SharesUserTree() {
		own = p.main.Base
	}
	// Git fails for one that is "", or that it does not have.
	safe, _ := p.main.host.ID(ctx, slices.Concat([]string{"merge-base", "--octopus", own}, c.Reviewed())...)
	return safe
}

func (p *pusher) isOwn(other landing.Pushed) bool {
	return other.Remote == p.pushed.Remote && other.Branch == p.pushed.Branch
}

// check asks the remote where it stands, and refuses a push that would overwrite or publish anything else than the sandbox's work.
func (p *pusher) check(ctx context.Context, s scope) (err error) {
	c := p.live
	c.Caller.Progress("asking "+p.remote.Name, 0)
	if p.tips, err = p.remote.Tips(ctx); err != nil {
		return err
	}
	p.result.Previous, p.result.SHA = p.tips[p.pushed.Branch], p.main.Head
	switch {
	case p.result.Previous == "":
		p.pushed.Foreign = ""
	case !slices.Contains(p.pushed.Tips, p.result.Previous):
		p.pushed.Foreign = p.result.Previous
	}
	// Git fails for a commit that the host has never seen.
	if kept, _ := p.main.Git.IsAncestor(ctx, cmp.Or(p.pushed.Foreign, p.main.Head), p.main.Head); !kept && p.pushed.Foreign != "" {
		return p.errForeign()
	}
	var alerts []protocol.Alert
	if p.result.Landed, alerts, err = p.describe(ctx, s); err != nil {
		return err
	}
	if len(p.result.Conflicts) > 0 {
		c.warn("%v", p.errConflict(p.result.Conflicts))
		p.result.Conflicts = nil
	}
	unpublished, err := p.unpublished(ctx)
	if err != nil {
		return err
	}
	p.result.Alerts = append(p.result.Alerts, unpublished...)
	return p.checkAccepted(append(alerts, unpublished...))
}

func (p *pusher) errForeign() error {
	other := p.pushed.Branch
	for n := 2; p.tips[other] != ""; n++ {
		other = fmt.Sprint(p.pushed.Branch, "-", n)
	}
	elsewhere := p.params
	elsewhere.Sandbox, elsewhere.Remote, elsewhere.Branch = p.live.ref(), p.pushed.Remote, other
	merge := "merge them into the sandbox's branch"
	if p.live.HasWorktree() {
		merge = fmt.Sprintf("merge them with `git fetch %s && git -C %s merge --no-edit %s`",
			shellWords(p.pushed.Remote), shellWords(p.live.HostPath), shellWords(p.pushed.Remote+"/"+p.pushed.Branch))
	}
	return protocol.Errorf(protocol.KindConflict, "%s on %s has commits that berth did not push and %s lacks, so nothing was pushed",
		p.pushed.Branch, p.pushed.Remote, p.live.Name).
		WithHint("%s, or use another branch with `berth push %s --remote %s --branch %s`",
			merge, p.live.Name, shellWords(p.pushed.Remote), shellWords(other)).
		WithActions(protocol.ChangesPush.Action("Push as "+other, elsewhere))
}

// unpublished points out the user's own commits that the work builds on and the remote lacks. No diff has shown those.
func (p *pusher) unpublished(ctx context.Context) ([]protocol.Alert, error) {
	if len(p.tips) == 0 || p.main.Target == "" {
		return nil, nil
	}
	// What the upstream of a fork has is public already.
	args := []string{"--stdin", p.main.Fork, "--not"}
	for _, remote := range p.live.landingIn(p.main.host).Remotes() {
		if remote == p.remote.Name || remote == "upstream" {
			args = append(args, "--remotes="+remote)
		}
	}
	known := "^" + strings.Join(slices.Collect(maps.Values(p.tips)), "\n^") + "\n"
	commits, err := review.Commits(ctx, p.main.Git.WithInput(known), args...)
	if len(commits) == 0 {
		return nil, err
	}
	reason := fmt.Sprintf("the push would also publish commits of yours that %s lacks: %s", p.remote.Name, DescribeCommits(commits))
	return []protocol.Alert{{Sandbox: p.live.Name, Path: cmp.Or(p.target, "HEAD"), Reason: reason}}, err
}

func (p *pusher) push(ctx context.Context) error {
	c := p.live
	if err := p.fetchCommits(ctx); err != nil {
		return err
	}
	if err := p.keepSubmodules(ctx); err != nil {
		return err
	}
	signer, err := p.signer(ctx)
	if err != nil {
		return err
	}
	head, err := p.signedHead(ctx, signer, slices.Collect(maps.Values(p.tips))...)
	if err != nil {
		return err
	}
	p.result.SHA = head
	p.pushed.Tips = []string{head}
	if previous := p.result.Previous; previous != "" && previous != p.pushed.Foreign {
		p.pushed.Tips = append(p.pushed.Tips, previous)
	}
	c.Pushed = append(slices.DeleteFunc(slices.Clone(c.Pushed), p.isOwn), p.pushed)
	if err := c.Save(c.State); err != nil {
		return err
	}
	if head != p.result.Previous {
		c.Caller.Progress("pushing to "+p.remote.Name, 0)
		if err := p.remote.Push(ctx, p.pushed.Branch, p.result.Previous, head, c.Branch, p.main.State.Branch); err != nil {
			return err
		}
	}
	p.reportSigning()
	p.adoptLanded(ctx, head)
	p.noteLanding(true)
	return c.Save(c.State)
}

// publish opens or updates the pull request.
func (p *pusher) publish(ctx context.Context, client forge.Client) (err error) {
	c, h := p.live, p.main.host
	request := forge.PullRequest{
		RemoteURL: p.remote.URL, Fork: p.remote.Name != "upstream" && slices.Contains(c.landingIn(h).Remotes(), "upstream"),
		Head: p.pushed.Branch, Base: p.target, Title: p.title(), Task: c.Task, Summary: c.Summary, Draft: p.params.Draft,
	}
	for _, commit := range slices.Backward(p.main.Commits) {
		request.Commits = append(request.Commits, commit.Subject)
	}
	c.Caller.Progress("opening the pull request", 0)
	p.result.URL, err = client.Publish(ctx, cmp.Or(p.remote.Dir, h.Dir), h.EnvForTool(c.Caller, p.remote.GitDir, p.remote.Dir), request)
	return err
}
