package session

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/mod/semver"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/lazy"
	"github.com/berth/berth/watch"
)

const checkTimeout = 10 * time.Second

// needed leaves a failure as one only if the caller's setup depends on it.
func needed(is bool, check protocol.Check) protocol.Check {
	if check.Status == protocol.CheckFailed && !is {
		check.Status = protocol.CheckWarning
	}
	return check
}

// Doctor checks what this caller's sandboxes would need. Only what the caller's
// config depends on can fail; the rest warns.
func (r *Registry) Doctor(ctx context.Context, caller Caller) []protocol.Check {
	o, err := r.options(caller, protocol.Options{}, func() []string { return r.installedAgents(caller) })
	files := []string{caller.configFile}
	for _, s := range o.file.layer {
		files = union(files, []string{s.Source})
	}
	if err != nil && protocol.AsError(err).Hint == "" {
		err = protocol.AsError(err).WithHint("correct that; `berth config schema` describes every key")
	}
	checks := []protocol.Check{backends.Checked("config", strings.Join(files, ", "), err)}
	for _, backend := range r.config.Backends {
		ctx, cancel := context.WithTimeout(ctx, checkTimeout)
		check, chosen := backend.Check(ctx, o.forBackend(r.onHost(caller))), backend.Properties().Name == o.Backend
		if backend.Properties().Boots && check.Status == protocol.CheckOK {
			check = backends.Checked(check.Name, check.Detail, r.config.Guests.CheckBootable())
		}
		checks = append(checks, needed(chosen, check))
		if images, ok := backend.(backends.ImageStore); ok && chosen && o.Image != "" && err == nil && check.Status == protocol.CheckOK {
			checks = append(checks, r.checkImage(ctx, caller, images, o))
		}
		cancel()
	}
	checks = append(checks, r.checkGit(ctx, caller, o), r.checkSSH(caller))
	checks = slices.Concat(checks, r.checkAgents(caller, o), []protocol.Check{r.checkWatches(caller)})
	return append(checks, r.checkRecords(ctx, caller)...)
}

func unavailable(hint, format string, args ...any) error {
	return protocol.Errorf(protocol.KindUnavailable, format, args...).WithHint("%s", hint)
}

func (r *Registry) checkImage(ctx context.Context, caller Caller, images backends.ImageStore, o settings) protocol.Check {
	id, err := images.FindImage(ctx, r.onHost(caller), nil, o.Image)
	if err == nil && id == "" {
		return needed(false, backends.Checked("image", "", unavailable("`berth image pull` gets it ahead of the first create", "%s is not here yet", o.Image)))
	}
	return backends.Checked("image", o.Image, err)
}

var gitVersion = lazy.Regexp(`\d+\.\d+`)

func (r *Registry) checkGit(ctx context.Context, caller Caller, o settings) protocol.Check {
	said, err := r.askProgram(ctx, []string{"git", "--version"}, helperEnv(caller.env), "")
	if err != nil {
		return needed(o.Checkout == protocol.CheckoutWorktree || o.Checkout == protocol.CheckoutClone,
			backends.Checked("git", "", unavailable("install git 2.38 or later, outside the directories that sandboxes can write", "%v", err)))
	}
	if said = strings.TrimSpace(said); semver.Compare("v"+gitVersion().FindString(said), "v2.38") < 0 {
		err = unavailable("install git 2.38 or later", "%s cannot do `berth merge` or `berth apply`", said)
	}
	return needed(false, backends.Checked("git", said, err))
}

func (r *Registry) checkSSH(caller Caller) protocol.Check {
	path, err := r.LookPath(caller, "ssh")
	if err != nil {
		err = unavailable("install OpenSSH's client for `berth ssh` and `berth open`", "%v", err)
	}
	return needed(false, backends.Checked("ssh", path, err))
}

// checkAgents looks at the config's agents and at those that are installed. What an image has shows only inside.
func (r *Registry) checkAgents(caller Caller, o settings) (checks []protocol.Check) {
	file, _, err := r.loadConfig(caller)
	if err != nil {
		return nil
	}
	installed, inImage := r.installedAgents(caller), o.backend != nil && !showsHostTools(o.backend, o.Image)
	for _, name := range agentNames(file) {
		if _, configured := file.Agents[name]; !configured && name != file.Agent && !slices.Contains(installed, name) && !slices.Contains(o.agents, name) {
			continue
		}
		a, err := r.chooseAgent(caller.Reporting(nil), file, protocol.AgentChoice{Agent: name})
		where := "taken from the image"
		if err == nil && !inImage && !strings.Contains(a.Command[0], "/") {
			if where, err = r.LookPath(caller, a.Command[0]); err != nil && a.Adapter != nil {
				err = unavailable("npm install -g "+a.Adapter.Package, "%v", err)
			}
		} else if err == nil && !inImage {
			where = a.Command[0]
		}
		if err != nil || a.Adapter == nil {
			checks = append(checks, needed(name == file.Agent, backends.Checked(name, where, err)))
			continue
		}
		profile, stored := cmp.Or(file.Profile, protocol.DefaultProfile), caller.env.With(file.Env...).With(a.env...)
		for _, service := range agent.Services(nil) {
			if r.vault.Has(service.Name) {
				stored = stored.With(service.KeyEnv + "=stored")
			}
		}
		if r.logins.Has(profile, a.Adapter.Name) {
			where += ", logged in"
		} else if where += ", with an API key"; !a.HasKey(stored) {
			err = unavailable(a.HowToLogIn(profile, nil), "%s has no login and no API key", name)
		}
		checks = append(checks, needed(false, backends.Checked(name, where, err)))
	}
	if len(checks) == 0 {
		err := unavailable("install one, as with `npm install -g "+agent.BuiltIn[0].Package+"`, or add yours under [agents] in the config",
			"none of %s is on the PATH", strings.Join(agentNames(file), ", "))
		return []protocol.Check{needed(false, backends.Checked("agents", "", err))}
	}
	return checks
}

func (r *Registry) checkWatches(caller Caller) protocol.Check {
	found, remedy := watch.CheckLimits(caller.dir)
	if remedy == "" {
		return backends.Checked("watch", found, nil)
	}
	return protocol.Check{Name: "watch", Status: protocol.CheckWarning, Detail: found, Hint: remedy}
}

func (r *Registry) checkRecords(ctx context.Context, caller Caller) (checks []protocol.Check) {
	for _, err := range r.unreadable {
		checks = append(checks, backends.Checked("records", "", protocol.AsError(err).
			WithHint("it is left untouched; upgrade berth or repair the file, then run `berth host stop`")))
	}
	for _, s := range r.List(ctx, caller.Reporting(nil), protocol.ListParams{}) {
		if s.State == protocol.StateBroken {
			hint := fmt.Sprintf("`berth recreate %s` rebuilds it, and `berth rm %[1]s` removes it", s.Name)
			if found := r.byID(s.ID); found != nil && found.retrying.Load() {
				hint = "berth keeps trying to reach it, and what runs inside may be well"
			}
			err := unavailable(hint, "%s is broken: %s", s.Name, s.Problem)
			checks = append(checks, needed(false, backends.Checked("records", "", err)))
		}
	}
	if len(checks) == 0 {
		return []protocol.Check{backends.Checked("records", fmt.Sprintf("%d in %s", len(r.all()), r.store), nil)}
	}
	return checks
}
