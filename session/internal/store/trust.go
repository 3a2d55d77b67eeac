package store

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"

	"github.com/berth/berth/session/internal/config"
)

// Trust is what the user has agreed to in one project.
type Trust struct {
	Format  int    `json:"format"`
	Project string `json:"project"`
	// Digests are those of the files that were last trusted in each of its work trees.
	Digests map[string][]string `json:"digests,omitempty"`
	// Guards are those that the config in each of its work trees has given to sandboxes.
	Guards map[string][]config.Guard `json:"treeGuards,omitempty"`
}

const trustFile = "trust.json"

// Projects is a directory of what is known of projects.
type Projects string

func projectID(project string) string {
	sum := sha256.Sum256([]byte(project))
	return fmt.Sprintf("%x", sum[:12])
}

// Trust is empty for a project that has never been seen.
func (p Projects) Trust(project string) (Trust, error) {
	trust := Trust{Project: project, Digests: map[string][]string{}, Guards: map[string][]config.Guard{}}
	if err := Store(p).read(projectID(project), trustFile, &trust); !errors.Is(err, fs.ErrNotExist) {
		return trust, err
	}
	return trust, nil
}

// SaveTrust writes it.
func (p Projects) SaveTrust(trust Trust) error {
	trust.Format = Format
	return Store(p).write(projectID(trust.Project), trustFile, trust)
}
