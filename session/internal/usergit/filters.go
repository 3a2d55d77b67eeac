package usergit

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/checkout/review"
	"github.com/berth/berth/session/internal/git"
	"github.com/berth/berth/session/internal/lazy"
)

// Git stages a file as it is if a filter fails, so each runs in a script that refuses the file instead. The script still lets
// through what berth only looks at, and what has been filtered before.
const (
	filterScript = `f=%%f; t=$(mktemp) && cat >"$t" || exit
if (%s
) <"$t" >"$t.out"; then cat "$t.out"; s=$?
elif %s; then cat "$t"; s=$?
else echo "$f "%s >&2; s=1; fi
rm -f "$t" "$t.out"; exit $s`
	onlyLooks = `[ -n "$` + review.ReadOnly + `" ]`
	isStaged  = onlyLooks + ` || [ "$(git hash-object --no-filters "$t")" = "$(git rev-parse -q --verify ":0:$f")" ]`
	isStored  = onlyLooks + ` || git cat-file -e "$(git hash-object --no-filters "$t")"`
)

func wrap(command, passes, refusal string) string {
	return fmt.Sprintf(filterScript, command, passes, "'"+refusal+"'")
}

func filterConfig(name, clean, smudge string) git.Config {
	key := "filter." + name
	return git.Config{{key + ".clean", clean}, {key + ".smudge", smudge}, {key + ".required", "true"}}
}

// RefusingFilters keeps git inside from staging in clear a file that the user's git would encrypt.
func RefusingFilters(config git.Config) (settings git.Config) {
	const refusal = "would be stored unencrypted, since the sandbox has no key; leave it uncommitted"
	// A repository that is locked has the attribute, and no config.
	for _, name := range slices.Compact(slices.Sorted(slices.Values(append(config.Subsections("filter"), "git-crypt")))) {
		if git.Encrypts(name) {
			settings = append(settings, filterConfig(name, wrap("false", isStored, refusal), "cat")...)
		}
	}
	return settings
}

// filter is one of the user's.
type filter struct{ name, clean, smudge, process string }

func filterOf(config git.Config, name string) filter {
	key := "filter." + name + "."
	return filter{name, config.Get(key + "clean"), config.Get(key + "smudge"), config.Get(key + "process")}
}

func (f filter) smudges() bool { return f.smudge != "" && f.smudge != "cat" }

var plainArgument = lazy.Regexp(`^(%f|[\w.-]+|[\w./ -]+\.(sh|py|rb|pl|sed|awk|jq|[cm]?js))$`)

// mayHoldSecret also holds for a pair of inline scripts, which is how people keep a password in a file and out of its commits.
func (f filter) mayHoldSecret() bool {
	isInline := func(command string) bool {
		fields := words(command)
		return len(fields) == 0 || slices.ContainsFunc(fields[1:], func(word string) bool { return !plainArgument().MatchString(word) }) &&
			inlineProgram().MatchString(fields[0])
	}
	return holdsSecret("command", f.clean+" "+f.smudge+" "+f.process) || f.smudges() && isInline(f.smudge)
}

// inlineProgram matches the programs that take a script or a replacement as an argument.
var inlineProgram = lazy.Regexp(`(^|/)(g?sed|g?awk|perl|ruby|python[\d.]*|node|jq|yq|sd|m4|env|(ba|z|da)?sh)$`)

// filters returns the settings for each of a scope's, apart from git-lfs and those that encrypt.
func (in scope) filters(ctx context.Context) (settings git.Config) {
	config := in.settings.Config()
	for _, name := range config.Subsections("filter") {
		key, f := "filter."+name+".", filterOf(config, name)
		isOwn := func(setting git.Setting) bool {
			return strings.HasPrefix(setting.Key, key) && !slices.Contains(in.Personal, setting)
		}
		if name == "lfs" || git.Encrypts(name) || f == (filter{name: name}) || in.repo != nil && !slices.ContainsFunc(in.settings, isOwn) {
			continue
		}
		settings = append(settings, in.carryFilter(ctx, f)...)
	}
	return settings
}

func (in scope) carryFilter(ctx context.Context, f filter) git.Config {
	const refusal = "needs a filter of your git config that does not work in the sandbox; leave it uncommitted, for berth apply to take"
	refuse := func(why, hint string) git.Config {
		in.leaveOut("git filters", fmt.Sprintf("files with the filter %s cannot be committed inside, since %s", f.name, why), hint)
		return filterConfig(f.name, wrap("false", isStaged, refusal), "cat")
	}
	// A shared sandbox can read the repository's own config anyway.
	if f.mayHoldSecret() && (!in.Shared || in.repo == nil) {
		return refuse("its command may hold a secret", "move the command to a script in the project, and run `berth recreate "+in.Name+"`")
	}
	f.clean, f.smudge, f.process = in.relocate(f.clean), in.relocate(f.smudge), in.relocate(f.process)
	// No script can stand between git and a long-running filter.
	if program := programOf(f.process); f.clean == "" && f.process != "" {
		if !in.has(ctx, program) {
			return refuse("it has no "+program, in.installHint(program))
		}
		in.Filters, in.Smudging = append(in.Filters, f.name), append(in.Smudging, f.name)
		return git.Config{{"filter." + f.name + ".process", f.process}, {"filter." + f.name + ".required", "true"}}
	}
	smudge := "cat"
	if f.smudges() {
		smudge, in.Smudging = wrap(f.smudge, "true", ""), append(in.Smudging, f.name)
	}
	in.Filters, in.cleaners[f.name] = append(in.Filters, f.name), programOf(f.clean)
	if f.clean == "" {
		return git.Config{{"filter." + f.name + ".smudge", smudge}}
	}
	return filterConfig(f.name, wrap(f.clean, isStaged, refusal), smudge)
}

var attributeValue = lazy.Regexp(`^[\w-]+$`)

// filtered lists the checked-out files of a work tree that have one of the filters.
func filtered(ctx context.Context, repo git.Repo, filters ...string) (names []string, err error) {
	var pathspecs []string
	for _, name := range filters {
		if attributeValue().MatchString(name) {
			pathspecs = append(pathspecs, ":(attr:filter="+name+")")
		}
	}
	if len(pathspecs) == 0 {
		return nil, nil
	}
	entries, err := repo.Fields(ctx, append([]string{"ls-files", "-t", "-z", "--"}, pathspecs...)...)
	for _, entry := range entries {
		if name, isThere := strings.CutPrefix(entry, "H "); isThere {
			names = append(names, name)
		}
	}
	return names, err
}

// Smudge checks out again, with those filters, the files of a new work tree that have been written without them.
func Smudge(ctx context.Context, repo git.Repo, filters []string) error {
	names, err := filtered(ctx, repo, filters...)
	if err != nil || len(names) == 0 {
		return err
	}
	// Git leaves alone a file that is as its index says.
	list := strings.Join(names, "\x00")
	if err := repo.WithInput(list).Script(ctx, "xargs -0 rm -f --"); err != nil {
		return err
	}
	return repo.WithInput(list).Run(ctx, "checkout-index", "--index", "-z", "--stdin")
}

// NeedSmudging returns, by filter, those of some files that the user's git would change as it checks them out.
// tree is git in their work tree, and only the filters named count.
func NeedSmudging(ctx context.Context, tree git.Repo, config git.Config, filters, files []string) (map[string][]string, error) {
	filters = slices.DeleteFunc(slices.Clone(filters), func(name string) bool { return !filterOf(config, name).smudges() })
	if len(filters) == 0 || len(files) == 0 {
		return nil, nil
	}
	fields, err := tree.WithInput(strings.Join(files, "\x00")).Fields(ctx, "check-attr", "-z", "--stdin", "filter")
	found := map[string][]string{}
	for ; len(fields) >= 3; fields = fields[3:] {
		if slices.Contains(filters, fields[2]) {
			found[fields[2]] = append(found[fields[2]], fields[0])
		}
	}
	return found, err
}
