package store

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
)

func saved(t *testing.T, s Store, id string) *Handle {
	t.Helper()
	h := s.Handle(Record{ID: id, Name: "first", Instance: Instance{Spec: backends.Spec{ID: id, Instance: 1}}})
	rig.Must(t, h.Update(func(*Record) {}))
	return h
}

func names(t *testing.T, dir string) string {
	t.Helper()
	entries, err := os.ReadDir(dir)
	rig.Must(t, err)
	var all []string
	for _, entry := range entries {
		all = append(all, entry.Name())
	}
	return strings.Join(all, " ")
}

func TestLoadClearsUpAHalfWrittenFirstRecordAndKeepsAllElse(t *testing.T) {
	s := Store(t.TempDir())
	saved(t, s, "whole")
	rig.WriteFile(t, filepath.Join(s.Dir("killed"), ".tmp-record.json123"), "{")
	rig.WriteFile(t, filepath.Join(s.Dir("work"), "files/notes"), "")
	rig.WriteFile(t, filepath.Join(s.Dir("damaged"), recordFile), "{")
	rig.WriteFile(t, filepath.Join(s.Dir("newer"), recordFile), `{"format": 99}`)
	rig.WriteFile(t, filepath.Join(s.Dir("copied"), recordFile), rig.ReadFile(t, filepath.Join(s.Dir("whole"), recordFile)))

	records, unreadable := s.Load()
	if len(records) != 1 || records[0].ID != "whole" {
		t.Errorf("the records are %+v", records)
	}
	for _, reason := range []string{"is damaged", "newer berth", "describes another"} {
		if !slices.ContainsFunc(unreadable, func(err error) bool { return strings.Contains(err.Error(), reason) }) {
			t.Errorf("no %q among %v", reason, unreadable)
		}
	}
	if got := names(t, string(s)); got != "copied damaged newer whole work" {
		t.Errorf("the directories are %s", got)
	}
}

func TestAnUpdateThatCannotBeSavedChangesNothing(t *testing.T) {
	s := Store(t.TempDir())
	h := saved(t, s, "a")
	rig.Must(t, os.RemoveAll(h.Dir))
	rig.WriteFile(t, h.Dir, "a file in the way")
	if err := h.Update(func(r *Record) { r.Name = "second" }); err == nil || h.Get().Name != "first" {
		t.Errorf("the name is %s after %v", h.Get().Name, err)
	}
}

func TestNothingIsWrittenAfterDelete(t *testing.T) {
	s := Store(t.TempDir())
	h := saved(t, s, "a")
	rig.Must(t, h.Delete())
	rig.Must(t, h.Update(func(r *Record) { r.Pinned = true }))
	rig.Must(t, h.SaveSecrets(1, Secrets{}))
	if got := names(t, string(s)); got != "" || !h.Deleted() {
		t.Errorf("the store holds %q", got)
	}
}

func TestSecretsChangeInTheSameStepAsTheInstance(t *testing.T) {
	s := Store(t.TempDir())
	h := saved(t, s, "a")
	afterACrash := func(when, want string) {
		t.Helper()
		records, _ := s.Load()
		if secrets, err := s.Handle(records[0]).Secrets(); err != nil || secrets.Salt != want {
			t.Errorf("%s the secrets are %q, %v; want %q", when, secrets.Salt, err, want)
		}
	}
	rig.Must(t, h.SaveSecrets(1, Secrets{Salt: "old"}))
	rig.Must(t, h.SaveSecrets(2, Secrets{Salt: "abandoned"}))
	afterACrash("before the swap", "old")
	rig.Must(t, h.DropUnusedSecrets())
	afterACrash("after a failed swap", "old")

	rig.Must(t, h.SaveSecrets(3, Secrets{Salt: "new"}))
	rig.Must(t, h.Update(func(r *Record) { r.Spec.Instance = 3 }))
	afterACrash("after the swap", "new")
	rig.Must(t, h.DropUnusedSecrets())
	afterACrash("at rest", "new")
	if got := names(t, h.Dir); got != "record.json secrets.json" {
		t.Errorf("the files are %s", got)
	}
}
