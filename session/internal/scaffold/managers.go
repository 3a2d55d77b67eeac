package scaffold

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// manager is a package manager.
type manager struct {
	// Of those for one language, the first that has one of its markers is the project's.
	name, language, markers string
	setup, private          string
	// step installs it in the built-in image.
	step string
}

const (
	nodeModules = "**/node_modules"
	pipInstall  = "RUN pip install --no-cache-dir --break-system-packages "
	aptInstall  = "RUN apt-get update && apt-get install -y --no-install-recommends "
)

var managers = []manager{
	{"pnpm", "js", "pnpm-lock.yaml", "CI=1 pnpm install --frozen-lockfile", nodeModules, ""},
	{"bun", "js", "bun.lock bun.lockb", "bun install --frozen-lockfile", nodeModules, "RUN npm install --global bun"},
	{"yarn", "js", ".yarnrc.yml", "yarn install --immutable", nodeModules, "RUN rm -f /usr/local/bin/yarn /usr/local/bin/yarnpkg && corepack enable yarn"},
	{"yarn", "js", "yarn.lock", "yarn install --frozen-lockfile", nodeModules, ""},
	{"npm", "js", "package-lock.json npm-shrinkwrap.json", "npm ci", nodeModules, ""},
	{"npm", "js", "package.json", "npm install --no-package-lock", nodeModules, ""},
	{"uv", "python", "uv.lock", "uv sync --frozen", ".venv", pipInstall + "uv"},
	{"poetry", "python", "poetry.lock", "python3 -m venv .venv && poetry install", ".venv", pipInstall + "poetry"},
	{"pip", "python", "requirements.txt", "python3 -m venv .venv && .venv/bin/pip install -r requirements.txt", ".venv", ""},
	{"pip", "python", "pyproject.toml setup.py", "python3 -m venv .venv && .venv/bin/pip install -e .", ".venv", ""},
	{"go", "go", "go.mod", "go mod download", "", "COPY --from=golang:1-bookworm /usr/local/go /usr/local/go\nENV PATH=/usr/local/go/bin:$PATH"},
	{"cargo", "rust", "Cargo.toml", "cargo fetch", "target", "COPY --from=rust:1-slim-bookworm /usr/local/rustup /usr/local/rustup\n" +
		"COPY --from=rust:1-slim-bookworm /usr/local/cargo/bin /usr/local/bin\nENV RUSTUP_HOME=/usr/local/rustup"},
	{"bundler", "ruby", "Gemfile", "bundle config set --global path vendor/bundle && bundle install", "vendor/bundle", aptInstall + "bundler ruby-dev"},
	{"composer", "php", "composer.json", "composer install --no-interaction", "vendor", aptInstall + "composer"},
}

func detect(tree string) (found []manager) {
	for _, m := range managers {
		marked := slices.ContainsFunc(strings.Fields(m.markers), func(name string) bool {
			_, err := os.Stat(filepath.Join(tree, name))
			return err == nil
		})
		if marked && !slices.ContainsFunc(found, func(other manager) bool { return other.language == m.language }) {
			found = append(found, m)
		}
	}
	return found
}
