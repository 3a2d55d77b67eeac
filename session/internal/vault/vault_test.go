package vault

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/rpc/protocol"
)

func TestACommandRunsAgainOnlyWhenItsKeyIsOldOrRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		runs := 0
		v := &Vault{Dir: t.TempDir(), Run: func(context.Context, []string, protocol.Env) (string, error) {
			runs++
			return fmt.Sprintln("key", runs), nil
		}}
		if err := v.Set(t.Context(), "api", Entry{Command: []string{"print"}}); err != nil {
			t.Fatal(err)
		}
		for i, step := range []struct {
			after   time.Duration
			refused bool
			want    string
		}{{time.Second, true, "key 1"}, {5 * time.Second, false, "key 2"}, {4 * time.Minute, false, "key 2"},
			{2 * time.Minute, false, "key 3"}} {
			time.Sleep(step.after)
			if step.refused {
				v.Refused("api")
			}
			if key, err := v.Key(t.Context(), "api"); key != step.want || err != nil {
				t.Errorf("step %d: %q, %v; want %q", i, key, err, step.want)
			}
		}
	})
}

func TestADamagedEntryIsNotQuotedAndCanBeRemoved(t *testing.T) {
	v := &Vault{Dir: t.TempDir()}
	if err := os.WriteFile(v.file("api"), []byte(`{"format": "dummy-key"`), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := v.Key(t.Context(), "api"); err == nil || strings.Contains(err.Error(), "dummy-key") {
		t.Errorf("reading it: %v", err)
	}
	if list, err := v.List(); len(list) != 1 || err != nil || v.Remove("api") != nil || v.Has("api") {
		t.Errorf("listing and removing it: %v, %v", list, err)
	}
}
