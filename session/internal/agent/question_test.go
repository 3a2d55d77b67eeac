package agent_test

import (
	"strings"
	"testing"
)

func TestTheQuestionThatAMessageEndsWith(t *testing.T) {
	const same, offer = "the same", "an offer"
	for _, c := range [][2]string{
		{"I found two configs. Which one should I change?", "Which one should I change?"},
		{"Done.\n\n**Should I use Postgres or SQLite?**", "**Should I use Postgres or SQLite?**"},
		{"Is it v1.2? Or is it `a.b`?", same},
		{"Should I use a queue, e.g. Redis? Let me know and I'll go on.", "Should I use a queue, e.g. Redis?"},
		{"Which port?\n\nOnce you confirm, I'll start.", "Which port?"},
		{"Two ways. Which do you prefer?\n\n1. Postgres\n   It scales.\n2. SQLite\n\nLet me know.",
			"Which do you prefer?\n1. Postgres\n   It scales.\n2. SQLite"},
		{"I need to know:\n- Which database?\n- Which port?", same},
		{"Would you like me to:\n1. Revert it, or\n2. Fix the test?", same},
		{"Would you like me to revert it or fix the test?", same},
		{"This drops the table. Do you want me to proceed?", "Do you want me to proceed?"},
		{"```\ncode\n```\nIs that the right file? 🙂", "Is that the right file?"},
		{"完成了。要用哪个数据库？", "要用哪个数据库？"},
		{"どちらにしますか？\n1. A\n2. B", same},
		{"Stopped. Which do you prefer? 1. Postgres 2. SQLite", "Which do you prefer?\n1. Postgres 2. SQLite"},
		{"Stopped.\n\nPlease tell me which database to use.", "Please tell me which database to use."},
		{"I need the port before I can continue.", same},
		{"Quelle base faut-il utiliser ?", same},
		{"Which " + strings.Repeat("é", 400) + "?", "Which " + strings.Repeat("é", 247) + "…"},

		{"Anything else?", offer},
		{"Would you like me to also add tests?", offer},
		{"Want me to open a pull request?", offer},
		{"Is there anything else you'd like me to add or change?", offer},

		{"", ""},
		{"All tests pass.", ""},
		{"Done. Let me know what you think.", ""},
		{"Which one? DONE", ""},
		{"DONE\nWhich one?", ""},
		{"Why did it fail? The cache was stale.", ""},
		{"Why did it fail?\n\nThe cache was stale.", ""},
		{"## What changed?\n- the parser\n- its tests", ""},
		{"The pattern is now `colou?`", ""},
		{"The pattern is:\n```\nab?\n```", ""},
		{"The pattern is:\n```\nab?", ""},
		{"The pattern is:\n\n    ab?", ""},
		{"See https://example.com/search?", ""},
		{"You asked:\n> Is it safe?", ""},
		{`The dialog now says "Are you sure?"`, ""},
		{"Let me know if you need anything else.", ""},
	} {
		message, want := c[0], c[1]
		if want == same || want == offer {
			want = message
		}
		if got := play("plain", "", message, 0); got.Question != want || got.Offer != (c[1] == offer) {
			t.Errorf("%q: got %q, offer %v; want %q", message, got.Question, got.Offer, c[1])
		}
	}
}

func TestAQuestionThroughAToolStandsUnlessItWasAnswered(t *testing.T) {
	const asking = `{"type":"assistant","message":{"content":[{"type":"tool_use","id":"1","name":"AskUserQuestion",` +
		`"input":{"questions":[{"question":"Which?","options":[{"label":"A"},{"label":"B"}]}]}}]}}
{"type":"user","message":{"content":[{"type":"tool_result","tool_use_id":"1","is_error":true}]}}
{"type":"result","result":"I could not ask."}`
	for output, want := range map[string]string{
		asking: "Which?\n- A\n- B",
		strings.Replace(asking, "I could not ask.", "Anything else?", 1): "Which?\n- A\n- B",
		strings.Replace(asking, "I could not ask.", "A or B?", 1):        "A or B?",
		strings.Replace(asking, "I could not ask.", "DONE", 1):           "",
		strings.Replace(asking, "true", "false", 1):                      "",
	} {
		if got := play("claude", "", output, 0); got.Question != want || got.Offer {
			t.Errorf("%s: got %+v, want %q", output, got, want)
		}
	}
}
