#!/bin/sh
# Runs several tasks at once, each in a sandbox and on a branch of its own, and prints their summaries.
# Usage: parallel.sh AGENT TASK...
set -eu
agent=$1 runs=
shift

for task in "$@"; do
	runs="$runs $(berth run --agent "$agent" --detach --label "$(printf %.40s "$task")" --prompt "$task. Commit your work.")"
done
# shellcheck disable=SC2086
berth wait $runs
