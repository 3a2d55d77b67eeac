package agentconfig

import (
	"context"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/session/internal/agent"
)

// ReadInside returns the settings that an agent will read in a sandbox, in the home and in each of dirs.
func ReadInside(ctx context.Context, client *guest.Client, adapter *agent.Adapter, dirs ...string) (config agent.Config) {
	read := func(dir string, parts []agent.Part) {
		for _, part := range parts {
			if part.Kind != agent.Settings || part.Pick != nil {
				continue
			}
			for _, name := range namesInside(ctx, client, dir, part.Name) {
				// The agent reports a file that it cannot read.
				content, err := client.Read(ctx, name, 0, maxSettings)
				if settings, broken := parse(name, content.Data); err == nil && broken == nil {
					config.Files = append(config.Files, configFile(name, settings))
				}
			}
		}
	}
	for _, dir := range adapter.Setup.Dirs {
		read(path.Join(guest.Home, dir.Path), dir.Parts)
	}
	for _, dir := range slices.Compact(dirs) {
		read(dir, adapter.Setup.Project)
	}
	return config
}

// maxMatches bounds the files that one pattern stands for inside.
const maxMatches = 32

func namesInside(ctx context.Context, client *guest.Client, dir, pattern string) (names []string) {
	if !strings.Contains(pattern, "*") {
		return []string{path.Join(dir, pattern)}
	}
	listing, _ := client.List(ctx, dir) // there may be no such directory
	for _, entry := range listing.Entries {
		if matched, _ := path.Match(pattern, entry.Name); matched && len(names) < maxMatches {
			names = append(names, path.Join(dir, entry.Name))
		}
	}
	return names
}
