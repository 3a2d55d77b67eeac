package session

import (
	"crypto/sha256"
	"fmt"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
)

const cacheDir = "/var/cache/berth"

// cacheName is that of a project's shared volume.
func cacheName(project string) string {
	sum := sha256.Sum256([]byte(project))
	return fmt.Sprintf("cache-%x", sum[:8])
}

func cacheVolumes(instance store.Instance) []backends.Volume {
	if instance.Cache == "" {
		return nil
	}
	return []backends.Volume{{Name: instance.Cache, Target: cacheDir, Incidental: true, Shared: true}}
}

// cacheEnv is not for root, who would run what another sandbox has put there, and leave files that the user cannot change.
func cacheEnv(instance store.Instance) protocol.Env {
	if instance.Cache == "" {
		return nil
	}
	return toolchain.SharedCacheEnv(cacheDir)
}
