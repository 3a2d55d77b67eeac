package lease

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOthersLeavesOutOnesOwnAndWeakerLeases(t *testing.T) {
	var set Set
	own := set.Acquire(Terms{Holder: "own", Kind: Agent})
	set.Acquire(Terms{Holder: "command"})
	merge := set.Acquire(Terms{Holder: "request"})
	merge.Change(Terms{Holder: "merge", Kind: Task})
	for least, want := range map[Kind]string{Use: "command merge ", Task: "merge ", Agent: ""} {
		got := ""
		for _, held := range set.Others(own, least) {
			got += held.Holder + " "
		}
		if got != want {
			t.Errorf("from the kind %d on: got %q, want %q", least, got, want)
		}
	}
}

func TestACancelledHolderIsAwaitedAndItsReleaseIsTheLastUse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var set Set
		var agent *Lease
		agent = set.Acquire(Terms{Kind: Agent, Cancel: func(string) { time.AfterFunc(time.Hour, agent.Release) }})
		held, began := set.Others(nil, Agent)[0], time.Now()
		set.CancelAll("stopped")
		<-held.Done
		time.Sleep(time.Hour)
		agent.Release()
		set.Touch(began)
		if last := set.LastUse().Sub(began); last != time.Hour || len(set.Others(nil, Use)) != 0 || set.Granted() != 1 {
			t.Errorf("the last use is after %v, of %d", last, set.Granted())
		}
	})
}
