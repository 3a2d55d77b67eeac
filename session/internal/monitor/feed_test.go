package monitor

import (
	"testing"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/watch"
)

var oneEdit = watch.Batch{Changes: []protocol.Change{{Path: "a", Kind: protocol.Changed}}}

func subscribeTo(all *feeds, since int64) (*feed, *subscriber) {
	sub := &subscriber{wake: make(chan struct{}, 1)}
	f, _ := all.join("tree", sub, since, func() {})
	return f, sub
}

func drain(all *feeds, f *feed, sub *subscriber) (heard []Edits) {
	for edits, ok := all.next(f, sub); ok; edits, ok = all.next(f, sub) {
		heard = append(heard, edits)
	}
	return heard
}

func TestASubscriberThatFallsBehindGetsAResyncInBoundedMemory(t *testing.T) {
	for _, batch := range []watch.Batch{oneEdit, {Changes: make([]protocol.Change, watch.MaxBatch)}} {
		all := &feeds{}
		f, slow := subscribeTo(all, 0)
		for range 2 * maxRemembered {
			all.publish(f, batch)
		}
		if len(f.history) > maxRemembered || len(f.history)*len(batch.Changes) > maxRememberedChanges {
			t.Errorf("%d batches are kept", len(f.history))
		}
		if heard := drain(all, f, slow); len(heard) != 1 || !heard[0].Resync || heard[0].Seq != f.seq {
			t.Errorf("it heard %+v", heard)
		}
	}
}

func TestSinceReplaysOrResyncs(t *testing.T) {
	all := &feeds{}
	f, first := subscribeTo(all, 0)
	start := f.seq
	for range 3 {
		all.publish(f, oneEdit)
	}
	_, back := subscribeTo(all, start+1)
	if heard := drain(all, f, back); len(heard) != 2 || heard[0].Seq != start+2 || heard[0].Resync {
		t.Errorf("after a short absence it heard %+v", heard)
	}
	last := f.seq
	all.leave(f, first)
	all.leave(f, back)
	for _, since := range []int64{1, last, 1 << 60, -1} {
		f, sub := subscribeTo(all, since)
		from := sub.heard
		if heard := drain(all, f, sub); len(heard) != 1 || !heard[0].Resync || heard[0].Seq <= from {
			t.Errorf("since %d it heard %+v", since, heard)
		}
	}
}

func TestALateSubscriberIsToldThatTheTreeIsPolled(t *testing.T) {
	all := &feeds{}
	f, _ := subscribeTo(all, 0)
	all.publish(f, watch.Batch{Notice: "polling"})
	_, late := subscribeTo(all, 0)
	if heard := drain(all, f, late); len(heard) != 1 || heard[0].Notice != "polling" {
		t.Errorf("it heard %+v", heard)
	}
}
