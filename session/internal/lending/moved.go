package lending

import (
	"bufio"
	"cmp"
	"context"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/backends/guest/snapshot"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/agent"
	"github.com/berth/berth/session/internal/login"
)

// movable is a file or a directory of an agent's, from the home, which a variable can move.
type movable struct {
	usual string
	moved login.Move
	// isLogin says that it may come later, and so is linked to while it is missing.
	isLogin bool
}

func movablesOf(adapter *agent.Adapter) (all []movable) {
	for _, file := range adapter.Logins {
		all = append(all, movable{file.Path, file.Moved, true})
	}
	for _, dir := range adapter.Setup.Dirs {
		for _, part := range dir.Parts {
			if part.As != "" {
				continue // berth tells the agent where such a copy is
			}
			top, _, _ := strings.Cut(part.Name, "/")
			moved := login.Move{Variable: dir.Moved.Variable, Path: path.Join(dir.Moved.Path, top)}
			all = append(all, movable{usual: path.Join(dir.Path, top), moved: moved})
		}
	}
	return slices.DeleteFunc(all, func(m movable) bool { return m.moved.Variable == "" })
}

// followMoves is for a sandbox or an image that sets a variable such as CODEX_HOME. Logins and copies always go to the usual
// places, which checkpoints know, so the other directory gets a link to each that it lacks. One that cannot be made, as when
// the variable has a path of the host, gives way to the usual one. It returns the variables as the agent is to have them.
func followMoves(ctx context.Context, client *guest.Client, adapter *agent.Adapter, given protocol.Env) (protocol.Env, error) {
	all := movablesOf(adapter)
	var names []string
	for _, m := range all {
		names = append(names, m.moved.Variable)
	}
	env, err := client.Variables(ctx, given, slices.Compact(slices.Sorted(slices.Values(names)))...)
	if err != nil {
		return nil, err
	}
	env = slices.DeleteFunc(env, func(entry string) bool {
		name, value, _ := strings.Cut(entry, "=")
		return value == "" || !slices.Contains(names, name)
	})
	links := map[string]string{}
	for _, m := range all {
		dir := env.Get(m.moved.Variable)
		if dir == "" {
			continue
		}
		if !path.IsAbs(dir) || client.Mkdir(ctx, path.Dir(m.moved.In(env))) != nil {
			env = env.With(m.moved.Variable + "=" + path.Join(guest.Home, strings.TrimSuffix(m.usual, m.moved.Path)))
		}
		from, to := m.moved.In(env), path.Join(guest.Home, m.usual)
		if from == to {
			continue
		}
		if m.isLogin {
			links[from] = to
			continue
		}
		listing, _ := client.List(ctx, path.Dir(to)) // the user may have nothing there
		for _, entry := range listing.Entries {
			if matched, _ := path.Match(path.Base(to), entry.Name); matched {
				link := path.Join(path.Dir(from), entry.Name)
				links[link] = cmp.Or(links[link], path.Join(path.Dir(to), entry.Name))
			}
		}
	}
	if len(links) == 0 {
		return env, nil
	}
	// Without a stamp, an entry replaces nothing.
	_, err = client.WriteFiles(ctx, func(out *bufio.Writer) error {
		for _, link := range slices.Sorted(maps.Keys(links)) {
			_ = snapshot.Write(out, snapshot.Entry{Path: link, Mode: snapshot.Link | 0o777, Size: int64(len(links[link])), ModTime: -1})
			_, _ = out.WriteString(links[link]) // a failure of either shows when out is flushed
		}
		return nil
	})
	return env, err
}
