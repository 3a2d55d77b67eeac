version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - errorlint
    - forbidigo
    - gocritic
    - lll
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
  settings:
    errorlint:
      errorf: false # %v is how a cause is kept from deciding an error's kind
    forbidigo:
      forbid:
        - pattern: \.Skip(f|Now)?$
          msg: skip with rig.Missing, which lists the skip and fails in CI
    gocritic:
      disabled-checks: [appendAssign]
    lll:
      line-length: 140
    misspell:
      ignore-rules: [cancelled]
  exclusions:
    presets:
      - std-error-handling
    rules:
      - path: _test\.go$ # their scripts and samples read best on one line
        linters: [lll]

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes: [github.com/berth/berth]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
