#!/bin/sh
# One agent implements a task and a second reviews it, for up to three rounds.
# Usage: .berth/implement-and-review.sh NAME TASK
# AUTHOR and REVIEWER name other agents than the project's.
set -eu
[ $# = 2 ] || { echo "usage: $0 NAME TASK" >&2 && exit 2; }
name=$1 task=$2 prompts=$(dirname "$0")

for round in 1 2 3; do
	berth run "$name" --agent "${AUTHOR:-}" --label "implement $round" --arg TASK="$task" --prompt-file "$prompts/prompt.md"
	run=$(berth run "$name" --agent "${REVIEWER:-<% .Reviewer %>}" --label "review $round" --arg TASK="$task" --prompt-file "$prompts/review.md" \
		--completion-signal '<approved/>' --detach)
	berth logs "$run" --follow
	outcome=$(berth wait "$run" --json)
	case $outcome in *'"completionSignal":'*)
		echo "Approved. Look at it with \`berth diff $name\`, and take it with \`berth merge $name --rm\`."
		exit 0
	esac
done
echo "Not approved after three rounds. The last review: berth exec $name -- sh -c 'cat ~/review.md'" >&2
exit 1
