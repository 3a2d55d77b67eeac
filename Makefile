# CGO_ENABLED=0 makes the program static, so that it also runs as the guest in any image.
VERSION ?=

.PHONY: build demo test lint bench clean

build:
	CGO_ENABLED=0 go build -trimpath -ldflags '-s -w -X main.release=$(VERSION)' -o bin/berth ./cmd/berth

demo: build
	sh docs/demo.sh bin/berth

# RACE=1 adds the race detector, which needs a C compiler. STRICT=1 makes a skip a failure.
test:
	@skips=$$(mktemp); \
	BERTH_TEST_SKIPS=$$skips BERTH_TEST_STRICT=$(STRICT) go test $(if $(RACE),-race) -count=1 -timeout=20m ./...; status=$$?; \
	if [ -s $$skips ]; then echo "Skipped for a missing tool (.ci/install-tools gets them):"; sort -u $$skips | sed 's/^/  /'; \
	else echo "Nothing was skipped."; fi; \
	rm -f $$skips; exit $$status

lint:
	go vet ./...
	PATH="$(CURDIR)/.tools/bin:$$PATH" golangci-lint run

bench:
	go test -run '^$$' -bench . -benchtime 1x ./cmd/berth

clean:
	rm -rf bin
