package egress

import (
	"strings"
	"testing"
)

func TestWhatARuleCoversAndLifts(t *testing.T) {
	for pair, want := range map[string]struct{ covers, lifts bool }{
		"10.0.0.1 10.0.0.2:80":           {},
		"10.0.0.0/8 [fd00::1]:80":        {},
		"8.0.0.0/16 8.0.0.0/8":           {},
		"10.0.0.1:81 10.0.0.1:80":        {},
		"10.0.0.0/8 example.com:80":      {},
		"example.com 10.0.0.1:80":        {},
		"localhost 10.0.0.1:80":          {},
		"10.0.0.0/8 10.0.0.2:80":         {true, true},
		"localhost 127.0.0.2:80":         {true, true},
		"localhost:80 [::1]:80":          {true, true},
		"*.example.com a.example.com:80": {true, true},
		"* 93.184.215.14:80":             {true, true},
		"* 10.0.0.1:80":                  {covers: true},
		"0.0.0.0/0 10.0.0.1:80":          {covers: true},
	} {
		rules, err := ParseRules(strings.Fields(pair))
		if err != nil {
			t.Fatal(err)
		}
		if covers, lifts := rules[0].Covers(rules[1]), rules[0].Lifts(rules[1]); covers != want.covers || lifts != want.lifts {
			t.Errorf("%s: covers %v, lifts %v", pair, covers, lifts)
		}
	}
}
