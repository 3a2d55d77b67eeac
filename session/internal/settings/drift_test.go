package settings

import (
	"testing"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/config"
)

const everyFacet = `image = "node:22"
runtime = "runsc"
env = ["B=2", "A=1", "BARE"]
mounts = ["/b:ro", "/a"]
copy = [".env"]
hide = ["secret"]
private = ["node_modules"]
git_guard = false
setup = ["make", { run = "apt", root = true, timeout = "1m" }]
cache = true
cpus = 1.5
memory = "1500m"
pids = 100
git_credentials = ["example.com"]
ports = [3000, "81:80"]
ssh_agent = true
share_config = true
dotfiles = [".vimrc"]
hooks.start = ["serve"]
network = { mode = "proxy", host_ports = [5432], allow = [], deny = ["bad.example"], ca_certs = ["b.pem", "a.pem"] }
microvm = { kernel = "k", modules = "m", accel = "tcg", boot_timeout = "1m" }
services.api.url = "https://api.example"
`

// Records hold these hashes, and the first release computed the ones below. If one changes, users' sandboxes are recreated.
func TestTheHashOfTheSameSettingsNeverChanges(t *testing.T) {
	for _, c := range []struct{ backend, config, hash string }{
		{"microvm", everyFacet, "8b366ea2cdeb465e07b236d23b616e2f"},
		{"native", everyFacet, "b248339c12272f1af24bf332f9ddf502"},
		{"native", "git_guard = true\ncache = false\nnetwork.allow = ['b', 'a']", "1ead2a101e75f4f426e501e893e89627"},
	} {
		layer, err := config.Parse("config.toml", []byte(c.config))
		if err != nil {
			t.Fatal(err)
		}
		file := config.Merge(layer)
		o := Settings{
			Options: file.Under(protocol.Options{Backend: c.backend}), Config: layered{File: file},
			SetupHooks: timedHooks(file, file.Setup), StartHooks: timedHooks(file, file.Hooks.Start),
		}
		if facets := o.Facets("sha256:1"); SpecHash(facets) != c.hash {
			t.Errorf("on %s the hash is %s, of %v", c.backend, SpecHash(facets), facets)
		}
	}
}
