package session

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"reflect"
	"slices"

	"github.com/berth/berth/rpc/protocol"
)

// findOrCreate makes a sandbox unless one has that name, or that id. One that is there must be what was asked for.
func (r *Registry) findOrCreate(ctx context.Context, caller Caller, params protocol.CreateParams, agent string) (s *Sandbox, made bool, err error) {
	if s = r.find(caller, params.Name, false); s == nil {
		if s, err = r.create(ctx, caller, params, agent); err == nil {
			return s, true, nil
		}
		// Another request may have taken the name meanwhile.
		if s = r.find(caller, params.Name, false); s == nil || !protocol.IsKind(err, protocol.KindAlreadyExists) {
			return nil, false, err
		}
	}
	if _, err := s.Use(ctx, caller); err != nil {
		return nil, false, err
	}
	return s, false, s.checkFits(caller, params)
}

// checkFits passes over env, which goes to the agent, and what only says where the code first came from.
func (s *Sandbox) checkFits(caller Caller, params protocol.CreateParams) (err error) {
	record := s.snapshot()
	if params, err = caller.anchor(params); err != nil {
		return err
	}
	has := protocol.CreateParams{Source: protocol.Source{Branch: record.Branch}, Options: record.Flags}
	has.Backend, has.Checkout, has.Image, has.Network, has.Profile = record.Backend, record.Checkout, record.Image, record.Network, record.Profile
	params.Name, params.Env, params.Source = "", nil, protocol.Source{Branch: params.Branch}
	var asked, got map[string]any
	for members, from := range map[*map[string]any]protocol.CreateParams{&asked: params, &got: has} {
		text, err := json.Marshal(from)
		if err := cmp.Or(err, json.Unmarshal(text, members)); err != nil {
			return err
		}
	}
	for _, option := range slices.Sorted(maps.Keys(asked)) {
		if !reflect.DeepEqual(asked[option], got[option]) {
			return protocol.Errorf(protocol.KindAlreadyExists, "%s exists already, and differs in the option %q", record.Name, option).
				WithHint("leave that out, or name another sandbox")
		}
	}
	return nil
}

// abandon deletes a sandbox that was made for work which cannot start, and returns cause.
func (s *Sandbox) abandon(ctx context.Context, caller Caller, cause error) error {
	if len(s.workingRuns()) > 0 {
		return cause
	}
	ctx, cancel := uncancelled(ctx)
	defer cancel()
	_, err := s.remove(ctx, caller, removal{force: true, byID: true})
	s.logFailure("remove an unused sandbox", err)
	return cause
}
