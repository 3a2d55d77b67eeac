package toolchain

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/berth/berth/backends/guest"
)

// Table has every manager that berth knows.
var Table = slices.Concat(anyLanguage, javaScript, python, goAndRust, java, ruby, others)

const (
	pipInstall = "RUN pip install --no-cache-dir --break-system-packages "
	aptInstall = "RUN apt-get update && apt-get install -y --no-install-recommends "
)

var (
	toolVersions = VersionFile{Name: ".tool-versions", Format: Words}
	nvmrc        = VersionFile{Name: ".nvmrc", Format: Words}
	nodeVersion  = VersionFile{Name: ".node-version", Format: Words}
	rubyVersion  = VersionFile{Name: ".ruby-version", Format: Words}
)

var anyLanguage = []Manager{{
	Name: "mise", Programs: "mise",
	Root: Root{
		Place: "$MISE_DATA_DIR|$XDG_DATA_HOME/mise", Variable: "MISE_DATA_DIR", Parts: "installs/*.toml installs/*/* plugins/* shims/*",
	},
	// mise's trust is in a path, and the workspace has another. Whatever a config runs, runs in the sandbox.
	Inside:   []string{"MISE_TRUSTED_CONFIG_PATHS=/"},
	Locators: "MISE_*_VERSION MISE_ENV",
	VersionFiles: []VersionFile{
		toolVersions, {"mise.toml", TOML, `^tools\.`}, {".mise.toml", TOML, `^tools\.`}, {"mise.local.toml", TOML, `^tools\.`},
	},
	Files: []File{{
		Path: ".config/mise/config.toml", Format: TOML, Keep: `^(tools|settings|alias|tool_alias)\.`, HostTools: true,
		Sources: "/etc/mise/config.toml $MISE_GLOBAL_CONFIG_FILE|$MISE_CONFIG_DIR/config.toml|$XDG_CONFIG_HOME/mise/config.toml",
	}},
	Caches: ".local/share/mise .local/state/mise", Activation: "mise.toml .mise.toml mise.local.toml .env", ActiveIf: "MISE_SHELL",
}, {
	Name: "direnv", Activation: ".envrc .envrc.local .env", ActiveIf: "DIRENV_DIR",
}, {
	Name: "asdf", Programs: "asdf",
	Root: Root{
		Place: "$ASDF_DATA_DIR|~/.asdf", Variable: "ASDF_DATA_DIR", Parts: "installs/*/* plugins/* shims/* bin lib asdf.sh version.txt",
	},
	Locators: "ASDF_DIR ASDF_*_VERSION", VersionFiles: []VersionFile{toolVersions, nvmrc, nodeVersion, rubyVersion}, VersionsInHome: true,
	Files:  []File{{Path: ".asdfrc", Sources: "$ASDF_CONFIG_FILE|~/.asdfrc", Keep: `^(legacy_version_file|concurrency)$`, HostTools: true}},
	Caches: ".asdf",
}, {
	// A profile is a chain of links into the store, which Find follows. The daemon's socket stays outside.
	Name: "Nix", System: "/nix/store /gnu/store",
	Locators: "IN_NIX_SHELL LOCALE_ARCHIVE* NIX_BINTOOLS* NIX_CC* NIX_CFLAGS_* NIX_HARDENING_ENABLE NIX_LD* NIX_PKG_CONFIG_* NIX_STORE",
}, {
	Name:          "Homebrew",
	Installations: []Installation{{"Cellar", "Cellar opt sbin etc/ca-certificates etc/fonts etc/openssl@3 etc/ld.so.cache Homebrew"}},
	Locators:      "HOMEBREW_PREFIX HOMEBREW_CELLAR HOMEBREW_REPOSITORY",
}}

const (
	nodeModules    = "**/node_modules"
	yarnInstall    = "yarn install --immutable"
	yarnByCorepack = "RUN rm -f /usr/local/bin/yarn /usr/local/bin/yarnpkg && corepack enable yarn"

	jsInputs   = "**/package.json .npmrc patches/** "
	yarnInputs = jsInputs + "yarn.lock .yarnrc .yarnrc.yml .yarn/patches/**"
)

// npmGlobal takes `npm install --global`. nvm refuses a prefix in a variable or in ~/.npmrc, so it is in a file of its own.
const npmGlobal, npmGlobalConfig = ".npm/global", "/etc/berth/npmrc"

var javaScript = []Manager{{
	Name: "Node", Programs: "node", Version: "node --version", UsedBy: "package.json",
	Locators: "NODE_PATH", Settings: "NODE_OPTIONS",
	VersionFiles: []VersionFile{nvmrc, nodeVersion},
	Proxy:        []string{guest.NodeProxyVariable + "=1"},
	Caches:       ".deno", TempCaches: "node-compile-cache v8-compile-cache-* jest_* tsx-*", Dependencies: "node_modules",
}, {
	Name:   "nvm",
	Root:   Root{Place: "$NVM_DIR|~/.nvm", Variable: "NVM_DIR", Parts: "versions/*/* alias/* alias/lts/* current nvm.sh nvm-exec"},
	Shell:  `nvm() { . "$NVM_DIR/nvm.sh" --no-use && nvm "$@"; }`,
	Caches: ".nvm", Settings: "NVM_NODEJS_ORG_MIRROR", Locators: "NVM_BIN NVM_INC",
}, {
	Name: "fnm", Programs: "fnm",
	Root:     Root{Place: "$FNM_DIR|$XDG_DATA_HOME/fnm", Variable: "FNM_DIR", Parts: "node-versions/* aliases/* fnm", Except: ".downloads"},
	Locators: "FNM_MULTISHELL_PATH FNM_ARCH FNM_VERSION_FILE_STRATEGY FNM_RESOLVE_ENGINES", Settings: "FNM_NODE_DIST_MIRROR",
	ShellLink: "FNM_MULTISHELL_PATH",
	// It switches by replacing a link, and a sandbox starts without one.
	Shell:  `fnm() { [ "$1" != use ] || [ -w "${FNM_MULTISHELL_PATH%/*}" ] || eval "$(command fnm env --shell bash)"; command fnm "$@"; }`,
	Caches: ".local/share/fnm .local/state/fnm_multishells",
}, {
	Name: "Volta", Programs: "volta",
	Root: Root{
		Place: "$VOLTA_HOME|~/.volta", Variable: "VOLTA_HOME",
		Parts: "bin/* layout.v* tools/image/*/* tools/inventory/*/* tools/shared/* tools/user/* tools/user/bins/* tools/user/packages/*",
	},
	Locators: "VOLTA_FEATURE_PNPM", Caches: ".volta", VersionFiles: []VersionFile{{"package.json", JSON, `^volta\.(node|npm|pnpm|yarn)$`}},
}, {
	Name: "nodenv", Programs: "nodenv", Root: shimRoot("nodenv"), Locators: "NODENV_VERSION",
}, {
	Name: "corepack", Programs: "corepack", UsedBy: "package.json",
	Root:     Root{Place: "$COREPACK_HOME|$XDG_CACHE_HOME/node/corepack", Variable: "COREPACK_HOME", Parts: "lastKnownGood.json v1/*/*"},
	Settings: "COREPACK_*", CacheVariables: "COREPACK_HOME={cache}/corepack", Downloads: ".cache/node/corepack",
}, {
	Name: "npm", Programs: "npm", Version: "npm --version",
	Private: "etc/npmrc",
	Inside:  []string{"NPM_CONFIG_GLOBALCONFIG=" + npmGlobalConfig}, OwnBin: npmGlobal + "/bin",
	RootFiles: map[string]string{npmGlobalConfig: "prefix=" + guest.Home + "/" + npmGlobal + "\n"},
	Settings:  "NPM_CONFIG_* npm_config_*registry npm_config_//*",
	Files: []File{{
		Path: ".npmrc", Format: NpmINI, InProject: ".npmrc",
		Sources: "$NPM_CONFIG_GLOBALCONFIG|{prefix}/etc/npmrc /etc/npmrc $NPM_CONFIG_USERCONFIG|~/.npmrc",
	}},
	Secret:    `(^|:)(_auth|username|email|key|cert|otp)$`,
	Downloads: ".npm/_cacache",
	Caches:    ".npm", CacheVariables: "npm_config_cache={cache}/npm", Manifests: "package.json tsconfig.json",
	Locks: "package-lock.json npm-shrinkwrap.json",
	Projects: []Project{
		{
			Language: "js", Rank: 1, Markers: "package-lock.json npm-shrinkwrap.json",
			Install: "npm ci", Unlocked: "npm install", Dirs: nodeModules, Inputs: jsInputs + "package-lock.json npm-shrinkwrap.json",
		},
		{Language: "js", Markers: "package.json", Install: "npm install --no-package-lock", Dirs: nodeModules, Inputs: jsInputs},
	},
}, {
	Name: "pnpm", Programs: "pnpm", Version: "pnpm --version", SelfPinning: true,
	Root: Root{Place: "$PNPM_HOME|$XDG_DATA_HOME/pnpm", Variable: "PNPM_HOME", Parts: "* bin/* store/*/links", Except: "store"},
	// The user's global packages lie in a part of their store, so the sandbox's need another.
	Inside: []string{"PNPM_HOME=" + guest.Home + "/.local/share/pnpm"}, OwnBin: ".local/share/pnpm/bin .local/share/pnpm",
	Settings: "pnpm_config_* PNPM_CONFIG_*",
	Files: []File{
		{Path: ".config/pnpm/rc", Format: NpmINI, Sources: "~/Library/Preferences/pnpm/rc $XDG_CONFIG_HOME/pnpm/rc"},
		{Path: ".config/pnpm/auth.ini", Format: NpmINI, Sources: "~/Library/Preferences/pnpm/auth.ini $XDG_CONFIG_HOME/pnpm/auth.ini"},
		{Path: ".config/pnpm/config.yaml", Format: YAML, Sources: "~/Library/Preferences/pnpm/config.yaml $XDG_CONFIG_HOME/pnpm/config.yaml"},
	},
	Secret: `(^|:)(_auth|username|email|key|cert|otp)$`,
	Caches: ".local/share/pnpm .local/state/pnpm", Dependencies: ".pnpm-store", CacheVariables: "PNPM_HOME={cache}/pnpm",
	Manifests: "pnpm-workspace.yaml", Locks: "pnpm-lock.yaml", Downloads: ".local/share/pnpm/store .cache/pnpm",
	Projects: []Project{
		{
			Language: "js", Rank: 6, Markers: "pnpm-lock.yaml",
			Install: "CI=1 pnpm install --frozen-lockfile", Unlocked: "CI=1 pnpm install --no-frozen-lockfile", Dirs: nodeModules,
			Inputs: jsInputs + "pnpm-lock.yaml pnpm-workspace.yaml .pnpmfile.*",
		},
	},
}, {
	Name: "Yarn", Programs: "yarn", Version: "yarn --version", SelfPinning: true, Locks: "yarn.lock",
	Settings: "YARN_*", Secret: `(?i)ident$|(^|\.)(username|email)$`,
	Files: []File{
		{Path: ".yarnrc", Format: Words, Sources: "~/.yarnrc", Keep: `(?i)registry|^network-|^strict-ssl$|^--`},
		{
			Path: ".yarnrc.yml", Format: YAML, Sources: "~/.yarnrc.yml", InProject: ".yarnrc.yml", Keep: `^(npm|enable|node|http|unsafe|network)`,
			// It reads no no_proxy, and a project's tests may start a registry of their own.
			Defaults: `networkSettings: {localhost: {httpProxy: ""}, 127.0.0.1: {httpProxy: ""}}`,
		},
	},
	Proxy:  []string{"YARN_HTTP_PROXY=http://{host}:{port}", "YARN_HTTPS_PROXY=http://{host}:{port}"},
	Caches: ".yarn/berry", TempCaches: "yarn--*", CacheVariables: "YARN_CACHE_FOLDER={cache}/yarn YARN_GLOBAL_FOLDER={cache}/yarn-berry",
	Downloads: ".cache/yarn .yarn/berry/cache .yarn/berry/metadata",
	Projects: []Project{
		{
			Language: "js", Rank: 4, Markers: ".yarnrc.yml", Matching: `(?m)^nodeLinker:\W*(node-modules|pnpm)`,
			Install: yarnInstall, Unlocked: "yarn install", Dirs: nodeModules, Inputs: yarnInputs, ImageStep: yarnByCorepack,
		},
		// With Plug'n'Play, which is the default since Yarn 2, an install removes node_modules.
		{
			Language: "js", Rank: 3, Markers: ".yarnrc.yml",
			Install: yarnInstall, Unlocked: "yarn install", Inputs: yarnInputs, ImageStep: yarnByCorepack,
		},
		{
			Language: "js", Rank: 3, Markers: "yarn.lock", Matching: `(?m)^__metadata:`,
			Install: yarnInstall, Unlocked: "yarn install", Inputs: yarnInputs, ImageStep: yarnByCorepack,
		},
		{
			Language: "js", Rank: 2, Markers: "yarn.lock",
			Install: "yarn install --frozen-lockfile", Unlocked: "yarn install", Dirs: nodeModules, Inputs: yarnInputs,
		},
	},
}, {
	Name: "Bun", Programs: "bun", Version: "bun --version", Locks: "bun.lock bun.lockb",
	OwnBin: ".bun/bin", Settings: "BUN_CONFIG_*",
	Files: []File{{
		Path: ".bunfig.toml", Format: TOML, InProject: "bunfig.toml", Keep: `^install\.`,
		Sources: "$XDG_CONFIG_HOME/.bunfig.toml ~/.bunfig.toml",
	}},
	Caches: ".bun/install", CacheVariables: "BUN_INSTALL_CACHE_DIR={cache}/bun", Downloads: ".bun/install/cache",
	Projects: []Project{{
		Language: "js", Rank: 5, Markers: "bun.lock bun.lockb", Install: "bun install --frozen-lockfile", Dirs: nodeModules,
		Unlocked: "bun install", Inputs: jsInputs + "bun.lock bun.lockb bunfig.toml", ImageStep: "RUN npm install --global bun",
	}},
}}

// shimRoot is that of rbenv, or of one of the managers that were made after it.
func shimRoot(name string) Root {
	variable := strings.ToUpper(name) + "_ROOT"
	return Root{
		Place: "$" + variable + "|~/." + name, Variable: variable,
		Parts: "bin libexec completions " + name + ".d plugins/* shims/* version versions/*", Except: "." + name + "-shim",
	}
}

// newVenv keeps the environment that a sandbox has on top of the user's active one.
const newVenv = "test -x .venv/bin/pip || python3 -m venv .venv && "

var python = []Manager{{
	Name: "Python", Programs: "python3 python", Version: "python3 --version", UsedBy: "pyproject.toml setup.py requirements*.txt",
	Installations: []Installation{{"pyvenv.cfg", "pyvenv.cfg"}},
	Locators:      "PYTHONPATH", OwnBin: ".local/bin", Activation: "$VIRTUAL_ENV/bin/activate $VIRTUAL_ENV/bin/postactivate",
	Settings: "PYTHONDONTWRITEBYTECODE PYTHONHASHSEED PYTHONIOENCODING PYTHONUNBUFFERED PYTHONUTF8 PYTHONWARNINGS",
	Caches:   ".local/lib/python*", Dependencies: "__pycache__",
	VersionFiles: []VersionFile{{Name: ".python-version", Format: Words}},
}, {
	Name: "pyenv", Programs: "pyenv", Root: shimRoot("pyenv"), Locators: "PYENV_VERSION", Caches: ".pyenv",
}, {
	Name: "uv", Programs: "uv", Version: "uv --version", Locks: "uv.lock",
	Root: Root{
		Place: "$UV_PYTHON_INSTALL_DIR|$XDG_DATA_HOME/uv/python", Variable: "UV_PYTHON_INSTALL_DIR", Parts: "*", Except: ".lock .temp .cache",
	},
	Settings: "UV_*",
	Files: []File{
		{Path: ".config/uv/uv.toml", Format: TOML, InProject: "uv.toml", Sources: "/etc/uv/uv.toml $UV_CONFIG_FILE|$XDG_CONFIG_HOME/uv/uv.toml"},
		{Path: ".config/uv/.python-version", Format: Words, Sources: "$XDG_CONFIG_HOME/uv/.python-version", HostTools: true},
	},
	Caches: ".local/share/uv", CacheVariables: "UV_CACHE_DIR={cache}/uv", Downloads: ".cache/uv",
	Projects: []Project{
		{
			Language: "python", Rank: 4, Markers: "uv.lock",
			Install: "uv sync --frozen", Unlocked: "uv sync", Dirs: ".venv", ImageStep: pipInstall + "uv",
			Inputs: "uv.lock **/pyproject.toml uv.toml .python-version",
		},
	},
}, {
	Name: "Poetry", Programs: "poetry", Version: "poetry --version", Locks: "poetry.lock",
	Settings: "POETRY_*", Secret: `(?i)http.basic`,
	Files: []File{
		{Path: ".config/pypoetry/config.toml", Format: TOML, InProject: "poetry.toml", Sources: poetryConfig("config.toml")},
		{Path: ".config/pypoetry/auth.toml", Format: TOML, Keep: `^http-basic\.`, Sources: poetryConfig("auth.toml")},
	},
	CacheVariables: "POETRY_CACHE_DIR={cache}/poetry", Downloads: ".cache/pypoetry/artifacts .cache/pypoetry/cache",
	Projects: []Project{{
		Language: "python", Rank: 3, Markers: "poetry.lock", Install: newVenv + "poetry install", Dirs: ".venv",
		Inputs: "poetry.lock **/pyproject.toml poetry.toml .python-version", ImageStep: pipInstall + "poetry",
	}},
}, {
	Name: "conda", Programs: "conda mamba micromamba", Version: "conda --version", UsedBy: "environment.y*ml",
	Installations: []Installation{{"conda-meta", "bin sbin condabin opt ssl conda-meta *-conda-linux-gnu etc/profile.d etc/fonts envs/*"}},
	Private:       ".condarc condarc conda-meta/state={} conda-meta/history etc/conda",
	Locators:      "CONDA_PREFIX CONDA_DEFAULT_ENV CONDA_EXE CONDA_PYTHON_EXE CONDA_SHLVL CONDA_BUILD_SYSROOT MAMBA_EXE",
	Shell: `[ -z "$CONDA_EXE" ] || conda() { . "${CONDA_EXE%/*/*}/etc/profile.d/conda.sh" && conda "$@"; }
[ "${MAMBA_EXE##*/}" != micromamba ] || micromamba() { eval "$("$MAMBA_EXE" shell hook --shell bash)" && micromamba "$@"; }`,
	Activation: "$CONDA_PREFIX/etc/conda/activate.d/*.sh $CONDA_PREFIX/conda-meta/state",
	Settings:   "CONDA_CHANNELS CONDA_CHANNEL_ALIAS",
	Files: []File{{
		Path: ".condarc", Format: YAML,
		Sources: "/etc/conda/.condarc {prefix}/.condarc $XDG_CONFIG_HOME/conda/.condarc ~/.conda/.condarc ~/.condarc ~/.mambarc $CONDARC",
	}},
	Caches: ".conda .mamba .local/share/mamba",
}, {
	Name: "pip", Programs: "pip3 pip",
	Private: "pip.conf", Settings: "PIP_*",
	Files: []File{{
		Path: ".config/pip/pip.conf", Format: PipINI,
		Sources: "/etc/xdg/pip/pip.conf /etc/pip.conf ~/.pip/pip.conf $XDG_CONFIG_HOME/pip/pip.conf " +
			"$VIRTUAL_ENV/pip.conf|$CONDA_PREFIX/pip.conf $PIP_CONFIG_FILE",
	}},
	CacheVariables: "PIP_CACHE_DIR={cache}/pip", Downloads: ".cache/pip", Manifests: "pyproject.toml requirements*.txt",
	Projects: []Project{
		{
			Language: "python", Rank: 1, Markers: "requirements.txt", Standard: true,
			Install: newVenv + ".venv/bin/pip install -r requirements.txt", Dirs: ".venv",
			Inputs: "requirements*.txt requirements/*.txt constraints*.txt pyproject.toml .python-version",
		},
		{
			Language: "python", Markers: "pyproject.toml setup.py", Standard: true,
			Install: newVenv + ".venv/bin/pip install -e .", Dirs: ".venv",
			Inputs: "pyproject.toml setup.py setup.cfg requirements*.txt .python-version",
		},
	},
}}

// macOSSettings is a place with "?" for its space, which Sources cannot hold.
const macOSSettings = "~/Library/Application?Support/"

func poetryConfig(name string) string {
	return macOSSettings + "pypoetry/" + name + " $POETRY_CONFIG_DIR/" + name + "|$XDG_CONFIG_HOME/pypoetry/" + name
}

const goSettings = "GOFLAGS GOPROXY GOPRIVATE GONOPROXY GONOSUMDB GONOSUMCHECK GOSUMDB GOINSECURE GOVCS GOTOOLCHAIN GOEXPERIMENT GODEBUG"

var goAndRust = []Manager{{
	Name: "Go", Programs: "go", Version: "go version", SelfPinning: true,
	Installations: []Installation{{"pkg/tool", "."}},
	Locators:      "GOROOT GOWORK CGO_*", OwnBin: "go/bin", Settings: goSettings,
	Files: []File{{
		Path: ".config/go/env", Sources: macOSSettings + "go/env $GOENV|$XDG_CONFIG_HOME/go/env",
		Keep: "^(CGO_ENABLED|" + strings.ReplaceAll(goSettings, " ", "|") + ")$",
	}},
	Caches: "go/pkg .config/go/telemetry", TempCaches: "go-build*", CacheVariables: "GOMODCACHE={cache}/go-mod GOCACHE={cache}/go-build",
	Manifests: "go.mod go.work", Downloads: "go/pkg/mod .cache/go-build",
	Projects: []Project{{
		Language: "go", Markers: "go.mod", Install: "go mod download", Inputs: "**/go.mod **/go.sum go.work go.work.sum",
		// It compiles, vets and links the tests, and runs true in the place of each.
		Build:     "go test -exec true ./...",
		ImageStep: "COPY --from=golang:1-bookworm /usr/local/go /usr/local/go\nENV PATH=/usr/local/go/bin:$PATH",
	}},
}, {
	Name: "rustup", Programs: "rustup", Version: "rustc --version", UsedBy: "Cargo.toml",
	Root:     Root{Place: "$RUSTUP_HOME|~/.rustup", Variable: "RUSTUP_HOME", Parts: "toolchains/* update-hashes/* settings.toml"},
	Locators: "RUSTUP_TOOLCHAIN", Settings: "RUSTUP_DIST_SERVER RUSTUP_UPDATE_ROOT", Caches: ".rustup", ChosenFor: rustupOverride,
	VersionFiles: []VersionFile{{Name: "rust-toolchain", Format: Words}, {"rust-toolchain.toml", TOML, `^toolchain\.channel$`}},
}, {
	Name: "cargo", Programs: "cargo", Version: "cargo --version",
	Locators: "RUSTC_WRAPPER", OwnBin: ".cargo/bin",
	Settings: "CARGO_REGISTRIES_* CARGO_REGISTRY_DEFAULT CARGO_NET_* CARGO_PROFILE_* CARGO_INCREMENTAL RUSTFLAGS RUSTDOCFLAGS RUST_BACKTRACE",
	Files: []File{{
		Path: ".cargo/config.toml", Format: TOML, InProject: ".cargo/config.toml",
		Sources: "$CARGO_HOME/config|~/.cargo/config $CARGO_HOME/config.toml|~/.cargo/config.toml",
		Keep:    `^(registries|registry|source|net|alias|profile|resolver|unstable)\.|^build\.(jobs|rustflags|rustdocflags|incremental)`,
	}, {
		Path: ".cargo/credentials.toml", Format: TOML, Keep: `^registries\.`,
		Sources: "$CARGO_HOME/credentials|~/.cargo/credentials $CARGO_HOME/credentials.toml|~/.cargo/credentials.toml",
	}},
	Caches: ".cargo/registry .cargo/git .cargo/.global-cache .cargo/.package-cache*", CacheVariables: "CARGO_HOME={cache}/cargo",
	Manifests: "Cargo.toml", Locks: "Cargo.lock", Downloads: ".cargo/registry .cargo/git",
	Projects: []Project{{
		Language: "rust", Markers: "Cargo.toml", Install: "cargo fetch", Build: "cargo test --no-run", Dirs: "target", Outputs: "target",
		Inputs: "Cargo.lock **/Cargo.toml .cargo/config.toml rust-toolchain*",
		ImageStep: "COPY --from=rust:1-slim-bookworm /usr/local/rustup /usr/local/rustup\n" +
			"COPY --from=rust:1-slim-bookworm /usr/local/cargo/bin /usr/local/bin\nENV RUSTUP_HOME=/usr/local/rustup",
	}},
}}

// rustupOverride reads what `rustup override set` has noted for a directory, or for the nearest above it.
func rustupOverride(root, dir string) []string {
	var settings struct{ Overrides map[string]string }
	_ = toml.Unmarshal([]byte(readStart(root+"/settings.toml", maxRewritten)), &settings) // rustup will complain of it
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if name := settings.Overrides[dir]; name != "" {
			return []string{"RUSTUP_TOOLCHAIN=" + name}
		}
		if has(dir, "rust-toolchain") || has(dir, "rust-toolchain.toml") {
			break
		}
	}
	return nil
}

// javaProxy is not in JAVA_TOOL_OPTIONS, which makes every JVM print a line.
const javaProxy = "-Dhttp.proxyHost={host} -Dhttp.proxyPort={port} -Dhttps.proxyHost={host} -Dhttps.proxyPort={port}"

// JavaOptions are the variables in which Java's build tools take the options of their JVM.
var JavaOptions = []string{"MAVEN_OPTS", "GRADLE_OPTS", "SBT_OPTS"}

const (
	installJDK = aptInstall + "default-jdk-headless"

	mavenBuild  = " --batch-mode test -DskipTests"
	mavenDirs   = "**/target"
	mavenInputs = "**/pom.xml .mvn/**"

	gradleBuild  = " --no-daemon -Pkotlin.compiler.execution.strategy=in-process testClasses"
	gradleDirs   = ".gradle **/build"
	gradleInputs = "**/*.gradle **/*.gradle.kts **/gradle.lockfile gradle.properties gradle/**"
)

var java = []Manager{{
	Name: "Java", Programs: "java", Version: "java -version", UsedBy: "pom.xml build.gradle* build.sbt",
	Installations: []Installation{{"bin/java", "conf jmods jre release"}},
	Locators:      "JAVA_HOME", Caches: ".ivy2", TempCaches: "hsperfdata_*", Proxy: []string{guest.PrependPrefix + "SBT_OPTS=" + javaProxy},
}, {
	Name: "SDKMAN",
	Root: Root{
		Place: "$SDKMAN_DIR|~/.sdkman", Variable: "SDKMAN_DIR",
		Parts: "candidates/*/* bin src libexec contrib etc/config var/candidates var/platform var/version*",
	},
	Shell: `sdk() { . "$SDKMAN_DIR/bin/sdkman-init.sh" && sdk "$@"; }`, Caches: ".sdkman",
}, {
	Name: "Maven", Programs: "mvn", Version: "mvn --batch-mode --version", SelfPinning: true,
	Installations: []Installation{{"bin/m2.conf", "boot conf"}},
	Private:       "conf/settings.xml=<settings/> opt/maven/conf/settings.xml=<settings/>",
	Locators:      "MAVEN_HOME M2_HOME", Settings: "MAVEN_OPTS MAVEN_ARGS MVNW_REPOURL",
	Files: []File{{
		Path: ".m2/settings.xml", Format: XML, Sources: "{prefix}/conf/settings.xml ~/.m2/settings.xml",
		Keep: `^settings\.(mirrors|activeProfiles|pluginGroups|offline|servers\.server\.(id|username|password|configuration\.httpHeaders)|` +
			`profiles\.profile\.(id|activation|repositories|pluginRepositories))`,
	}, {Path: ".m2/toolchains.xml", Format: XML, Sources: "~/.m2/toolchains.xml", HostTools: true}},
	Secret: `httpHeaders\.property\.value$`,
	// Since 3.9 Maven ignores the JVM's properties unless it is told otherwise.
	Proxy:  []string{guest.PrependPrefix + "MAVEN_OPTS=" + javaProxy + " -Daether.connector.http.useSystemProperties=true"},
	Caches: ".m2/repository .m2/wrapper", Downloads: ".m2/repository .m2/wrapper", Manifests: "pom.xml",
	Projects: []Project{
		{
			Language: "java", Rank: 3, Markers: "mvnw", Needs: "java", Build: "./mvnw" + mavenBuild,
			Dirs: mavenDirs, Outputs: mavenDirs, Inputs: mavenInputs, ImageStep: installJDK,
		},
		{
			Language: "java", Rank: 1, Markers: "pom.xml", Build: "mvn" + mavenBuild,
			Dirs: mavenDirs, Outputs: mavenDirs, Inputs: mavenInputs, ImageStep: installJDK + " maven",
		},
	},
}, {
	Name: "Gradle", Programs: "gradle", Version: "gradle --version", SelfPinning: true,
	Locators: "GRADLE_HOME", Settings: "GRADLE_OPTS ORG_GRADLE_PROJECT_*",
	Files: []File{{
		Path: ".gradle/gradle.properties", Format: Properties,
		Sources: "$GRADLE_USER_HOME/gradle.properties|~/.gradle/gradle.properties",
		Keep:    `^(org\.gradle|kotlin|android)\.|(?i)(url|user|username|password|token|gpr\.key)$`,
	}},
	Proxy: []string{guest.PrependPrefix + "GRADLE_OPTS=" + javaProxy},
	Caches: ".gradle/caches .gradle/daemon .gradle/jdks .gradle/native .gradle/notifications " +
		".gradle/workers .gradle/wrapper .gradle/.tmp",
	Dependencies: ".gradle", Manifests: "settings.gradle* build.gradle*", Downloads: ".gradle/caches .gradle/wrapper",
	Projects: []Project{
		{
			Language: "java", Rank: 2, Markers: "gradlew", Needs: "java", Build: "./gradlew" + gradleBuild,
			Dirs: gradleDirs, Inputs: gradleInputs, ImageStep: installJDK,
		},
		{
			Language: "java", Markers: "settings.gradle settings.gradle.kts build.gradle build.gradle.kts", Build: "gradle" + gradleBuild,
			Dirs: gradleDirs, Inputs: gradleInputs,
			ImageStep: installJDK + "\nCOPY --from=gradle:8 /opt/gradle /opt/gradle\nENV PATH=/opt/gradle/bin:$PATH",
		},
	},
}}

var ruby = []Manager{{
	Name: "Ruby", Programs: "ruby", Version: "ruby --version", UsedBy: "Gemfile",
	Installations: []Installation{{"specifications", "gems specifications extensions bundler plugins"}},
	System:        "/var/lib/gems", Locators: "GEM_PATH RUBYLIB RUBYOPT",
	Inside: []string{"GEM_HOME=" + guest.Home + "/.gem"}, OwnBin: ".gem/bin",
	Files:  []File{{Path: ".gemrc", Format: YAML, Sources: "/etc/gemrc $XDG_CONFIG_HOME/gem/gemrc ~/.gemrc"}},
	Caches: ".gem .local/share/gem", VersionFiles: []VersionFile{rubyVersion},
}, {
	Name: "rbenv", Programs: "rbenv", Root: shimRoot("rbenv"), Locators: "RBENV_VERSION", Caches: ".rbenv",
}, {
	Name: "Bundler", Programs: "bundle", Version: "bundle --version", SelfPinning: true,
	Settings: "BUNDLE_*",
	Files: []File{{
		Path: ".bundle/config", Format: YAML, InProject: ".bundle/config",
		Sources: "$BUNDLE_USER_CONFIG|$BUNDLE_USER_HOME/config|~/.bundle/config",
	}},
	// A credential's key is its host, with "__" for each dot.
	// A setting's key has one "__" at most, so gem.fury.io is not gem.test. A host without a dot shows only by its value.
	Secret: `^BUNDLE_(HTTPS?:|LOCALHOST|.*__)`, SecretPair: `^BUNDLE_[A-Z0-9]+=[^\s:/]+:\S+$`,
	Public: `^BUNDLE_(WITH|WITHOUT|ONLY|(BUILD|GEM|LOCAL|MIRROR)__[^_]+((_|___)[^_]+)*|MIRROR__.*__FALLBACK_TIMEOUT/?)$`,
	Caches: ".bundle/cache", CacheVariables: "BUNDLE_USER_CACHE={cache}/bundler BUNDLE_GLOBAL_GEM_CACHE=true", Manifests: "Gemfile",
	Locks: "Gemfile.lock", Downloads: ".bundle/cache",
	Projects: []Project{{
		Language: "ruby", Markers: "Gemfile", Install: "bundle config set --global path vendor/bundle && bundle install",
		Dirs: "vendor/bundle", Inputs: "Gemfile Gemfile.lock *.gemspec .ruby-version", ImageStep: aptInstall + "bundler ruby-dev",
	}},
}}

var others = []Manager{{
	Name: "C compiler", Programs: "cc", Version: "cc --version",
	Locators: "CC CXX AR LD CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH LD_LIBRARY_PATH " +
		"PKG_CONFIG_PATH PKG_CONFIG_PATH_FOR_TARGET CMAKE_PREFIX_PATH",
	Manifests: "CMakeLists.txt",
}, {
	Name: "Composer", Programs: "composer", Version: "php --version",
	Caches: ".composer/cache", CacheVariables: "COMPOSER_CACHE_DIR={cache}/composer", Manifests: "composer.json", Locks: "composer.lock",
	Downloads: ".composer/cache .cache/composer",
	Projects: []Project{{
		Language: "php", Markers: "composer.json", Install: "composer install --no-interaction", Dirs: "vendor",
		Inputs: "composer.json composer.lock", ImageStep: aptInstall + "composer",
	}},
}, {
	Name: "NuGet", Caches: ".nuget/packages", Downloads: ".nuget/packages",
}, {
	Name: "pub", Caches: ".pub-cache", Manifests: "pubspec.yaml",
}, {
	Name: "TeX", System: "/var/lib/texmf",
}, {
	Name: "GHC", System: "/var/lib/ghc",
}}
