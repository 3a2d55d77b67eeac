# CGO_ENABLED=0 makes the program static, so that it also runs as the guest in any image.
VERSION ?=

NODE = PATH="$(CURDIR)/.tools/node/bin:$$PATH"

.PHONY: build vsix dist demo test check fuzz lint faults bench clean

build:
	CGO_ENABLED=0 go build -trimpath -ldflags '-s -w -X main.release=$(VERSION)' -o bin/berth ./cmd/berth

# VSIX_TARGET, such as linux-x64, marks the .vsix as one platform's. It must be that of bin/berth.
vsix: build editors/vscode/node_modules/.package-lock.json
	$(NODE) npm --prefix editors/vscode run --silent package -- --berth "$(CURDIR)/bin/berth" \
		--out "$(CURDIR)/bin/berth$(VSIX_TARGET:%=-%).vsix" $(VSIX_TARGET:%=--target %) $(VERSION:%=--version %)

# TARGETS, such as linux/amd64, chooses among the platforms.
dist: editors/vscode/node_modules/.package-lock.json
	$(NODE) VERSION='$(VERSION)' TARGETS='$(TARGETS)' .ci/dist

editors/vscode/node_modules/.package-lock.json: editors/vscode/package-lock.json
	$(NODE) npm --prefix editors/vscode ci --no-audit --no-fund --loglevel=error

demo: build
	sh docs/demo.sh bin/berth

# RACE=1 adds the race detector, which needs a C compiler. STRICT=1 makes a skip a failure.
# RACED is a pattern for the tests in which the berth program has the detector too; by default all.
# The longest packages come first, so that the others run beside them.
PACKAGES = ./editors/... ./cmd/... ./...
test:
	@skips=$$(mktemp); \
	BERTH_TEST_SKIPS=$$skips BERTH_TEST_STRICT=$(STRICT) BERTH_TEST_RACED='$(RACED)' \
		go test $(if $(RACE),-race) -count=1 -timeout=60m $(TESTFLAGS) $(PACKAGES); status=$$?; \
	if [ -s $$skips ]; then echo "Tests skipped, by what they need (.ci/install-tools gets the tools):"; \
		sort -u $$skips | cut -f 1 | uniq -c; \
	else echo "Nothing was skipped for a missing tool."; fi; \
	rm -f $$skips; exit $$status

# The unit tests, and the scenarios of one directory of cmd/berth/e2e on the native backend.
AREA = lifecycle
check:
	@$(MAKE) --no-print-directory test TESTFLAGS='-short $(TESTFLAGS)' \
		PACKAGES="./cmd/berth/e2e/$(AREA) $$(go list ./... | grep -vE '/(cmd/berth/e2e|editors)/' | xargs)"

# FUZZTIME is the time for each target, and FUZZ chooses among them.
fuzz:
	@FUZZTIME='$(FUZZTIME)' FUZZ='$(FUZZ)' .ci/fuzz

# The linter includes go vet. With the flags of `build`, it shares its compiled packages.
# Its own cache is found by content but holds absolute paths, so each place of a checkout needs one:
# with another's, it looks for nolint comments in that checkout, which may have changed or gone.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/lint-cache$(CURDIR)
lint: export PATH := $(CURDIR)/.tools/linters/bin:$(PATH)
lint: editors/vscode/node_modules/.package-lock.json
	CGO_ENABLED=0 GOFLAGS="$$(go env GOFLAGS) -trimpath" golangci-lint run
	actionlint .github/workflows/*.yml && shellcheck $$(find .ci -maxdepth 1 -type f)
	$(NODE) npm --prefix editors/vscode run --silent lint
	cd editors/nvim && stylua --check . && selene . && \
		VIMRUNTIME="$(CURDIR)/.tools/nvim/share/nvim/runtime" lua-language-server --check . --checklevel Warning \
		--logpath "$(CURDIR)/.tools/linters/log" --metapath "$(CURDIR)/.tools/linters/meta"

# The fault tests at full length. SEED chooses other points for the faults.
faults:
	BERTH_TEST_LONG=1 BERTH_TEST_SEED=$(SEED) BERTH_TEST_STRICT=1 go test -count=1 -timeout=60m -run 'TestFault|TestRandomWork' ./cmd/berth/e2e/faults ./cmd/berth/e2e/checkpoints

# BENCH chooses among the benchmarks, as -bench does.
bench:
	@bash .ci/install-peers
	@rows=$$(mktemp); \
	BERTH_BENCH_REPORT=$$rows go test -run '^$$' -bench '$(or $(BENCH),.)' -benchtime 1x -timeout=40m ./cmd/berth/e2e/bench; status=$$?; \
	printf '\n| Work | berth | Peer | Its figure | Ratio | Goal |\n|---|---|---|---|---|---|\n'; cat $$rows; \
	rm -f $$rows; exit $$status

clean:
	rm -rf bin
