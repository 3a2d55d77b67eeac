package session

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/store"
)

const cacheDir = "/var/cache/berth"

// cacheVariables point package managers at the cache. pnpm keeps its store in its home, and cargo its registry.
var cacheVariables = strings.Fields(`npm_config_cache=npm PNPM_HOME=pnpm YARN_CACHE_FOLDER=yarn YARN_GLOBAL_FOLDER=yarn-berry
	BUN_INSTALL_CACHE_DIR=bun COREPACK_HOME=corepack PIP_CACHE_DIR=pip UV_CACHE_DIR=uv POETRY_CACHE_DIR=poetry
	GOMODCACHE=go-mod GOCACHE=go-build CARGO_HOME=cargo COMPOSER_CACHE_DIR=composer BUNDLE_USER_CACHE=bundler`)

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
func cacheEnv(instance store.Instance) (env protocol.Env) {
	if instance.Cache == "" {
		return nil
	}
	for _, entry := range cacheVariables {
		env = append(env, strings.Replace(entry, "=", "="+cacheDir+"/", 1))
	}
	return append(env, "BUNDLE_GLOBAL_GEM_CACHE=true")
}
