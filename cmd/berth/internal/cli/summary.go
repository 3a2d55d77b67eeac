package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/docker/go-units"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
)

func timeTaken(run protocol.Run) string {
	return cmp.Or(run.EndedAt, time.Now()).Sub(run.StartedAt).Round(time.Second).String()
}

func tokens(usage protocol.Usage) string {
	in := usage.InputTokens + usage.CacheReadTokens + usage.CacheWriteTokens
	if in+usage.OutputTokens == 0 {
		return ""
	}
	short := func(n int64) string {
		return units.CustomSize("%.4g%s", float64(n), 1000, []string{"", "k", "M", "G", "T"})
	}
	return short(in) + " in, " + short(usage.OutputTokens) + " out"
}

// inWords spells a status or an activity for a person.
func inWords[T ~string](value T) string {
	return strings.Replace(string(value), "needsInput", "needs input", 1)
}

// maxSaid is how much of the agent's last message a summary repeats, in characters.
const maxSaid = 300

func printSummary(run protocol.Run) {
	facts := []string{inWords(run.Status) + " after " + timeTaken(run)}
	if run.MaxIterations > 1 {
		facts = append(facts, fmt.Sprintf("%d of %d iterations", run.Iterations, run.MaxIterations))
		if run.Status == protocol.RunSucceeded && run.CompletionSignal == "" {
			facts = append(facts, "with no completion signal")
		}
	}
	usage := tokens(run.Usage)
	if run.Usage.CostUSD > 0 {
		usage += fmt.Sprintf(", about $%.2f", run.Usage.CostUSD)
	}
	said := []string{"it said", shortened(run.Text, maxSaid)}
	if run.Question != "" {
		said = []string{"it asks", oneLine(run.Question)}
	}
	fields := [][]string{{run.ID, strings.Join(facts, ", ")}, {"task", run.Title}, {"reason", oneLine(run.Error)}, said}
	printFields(slices.Concat(
		fields, workFields(run), checkFields(run), [][]string{{"tokens", usage}}, locationFields(run), refusalFields(run.Refused), nextSteps(run),
	))
}

func workFields(run protocol.Run) (fields [][]string) {
	const most = 20
	for _, commit := range run.Commits[:min(len(run.Commits), most)] {
		fields = append(fields, []string{"commit", fmt.Sprintf("%.12s %s", commit.SHA, commit.Subject)})
	}
	if more := len(run.Commits) - most; more > 0 {
		fields = append(fields, []string{"commits", fmt.Sprint("and ", more, " more")})
	}
	switch work := run.Work; {
	case work == nil:
	case work.Files > 0:
		files := strings.Join(work.Paths, ", ")
		if more := work.Files - len(work.Paths); more > 0 {
			files += fmt.Sprint(" and ", more, " more")
		}
		fields = append(fields, []string{"changed", fmt.Sprintf("%s (+%d -%d)", files, work.Added, work.Removed)})
		if work.Uncommitted > 0 {
			fields = append(fields, []string{"uncommitted", fmt.Sprint(work.Uncommitted, " of ", work.Files)})
		}
	case len(work.Ignored) > 0:
		fields = append(fields, []string{"changed", "only files that git ignores, which do not land: " + strings.Join(work.Ignored, ", ")})
	case len(run.Commits) == 0:
		fields = append(fields, []string{"changed", "nothing"})
	}
	return fields
}

func checkFields(run protocol.Run) (fields [][]string) {
	for _, check := range run.Checks {
		fields = append(fields, []string{"check", describeCheck(check)})
	}
	if run.Fixes > 0 {
		fields = append(fields, []string{"fixes", fmt.Sprint(run.Fixes)})
	}
	return fields
}

func refusalFields(refused *protocol.RunRefusals) (fields [][]string) {
	if refused == nil {
		return nil
	}
	for _, entry := range refused.Entries {
		fields = append(fields, []string{"refused", entry.Reason})
	}
	if refused.More > 0 {
		fields = append(fields, []string{"refused", fmt.Sprint("and ", refused.More, " more")})
	}
	for _, args := range refused.Commands {
		line := "berth"
		for _, arg := range args {
			// Of all that a rule may hold, only these mean something to a shell.
			if strings.ContainsAny(arg, "*[") {
				arg = backends.ShellQuote(arg)
			}
			line += " " + arg
		}
		if args[0] == "run" {
			line += ` "THE TASK"`
		}
		fields = append(fields, []string{"allow it", line})
	}
	return fields
}

func locationFields(run protocol.Run) (fields [][]string) {
	if run.Merge != nil {
		fields = append(fields, []string{
			"merged", fmt.Sprintf("%s %s %.12s", run.Merge.Into, mergeWords[run.Merge.Outcome].done, run.Merge.SHA),
		})
	} else if len(run.Commits) > 0 {
		fields = append(fields, []string{"branch", run.Branch})
	}
	switch {
	case run.PreservedPath != "":
		fields = append(fields, []string{"sandbox", run.Sandbox + " is kept, with its files at " + run.PreservedPath})
	case !run.Removed:
		fields = append(fields, []string{"sandbox", run.Sandbox})
	}
	for _, work := range run.Dropped {
		fields = append(fields, []string{"dropped", work})
	}
	for _, work := range run.Lacks {
		fields = append(fields, []string{"left there", work})
	}
	return fields
}

// nextSteps has only commands that can work.
func nextSteps(run protocol.Run) (fields [][]string) {
	if run.Status == protocol.RunNeedsInput {
		fields = append(fields, []string{"answer it", "berth send " + run.ID + " ANSWER"})
	}
	if !run.Landed && !run.Removed {
		fields = append(fields, landingSteps(run)...)
	}
	if run.Undo != "" {
		fields = append(fields, []string{"undo it", "berth rewind " + run.ID + " " + run.Undo})
	}
	if run.PreservedPath != "" {
		fields = append(fields, []string{"remove it", "berth rm " + run.ID})
	}
	switch {
	case run.Status == protocol.RunNeedsInput || run.Removed && !run.Resumable:
	case run.Status == protocol.RunInterrupted:
		fields = append(fields, []string{"go on", "berth send " + run.ID + " continue"})
	default:
		fields = append(fields, []string{"go on", "berth send " + run.ID + " TEXT"})
	}
	return fields
}

func landingSteps(run protocol.Run) [][]string {
	work := cmp.Or(run.Work, &protocol.RunWork{Files: len(run.Commits)})
	if work.Files == 0 && len(work.Ignored) > 0 {
		return [][]string{{"take it", "berth cp " + backends.ShellQuote(run.ID+":"+work.Ignored[0]) + " ."}}
	}
	if work.Files == 0 {
		return nil
	}
	merge, label := "berth merge "+run.ID, "take it"
	if work.Uncommitted > 0 {
		merge += " --commit"
	}
	if slices.ContainsFunc(run.Checks, func(check protocol.CheckResult) bool { return check.ExitCode != 0 }) {
		merge, label = merge+" --no-check", "take it anyway"
	}
	return [][]string{{"review", "berth diff " + run.ID}, {label, merge}, {"or try it", "berth apply " + run.ID}}
}
