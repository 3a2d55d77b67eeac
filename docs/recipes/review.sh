#!/bin/sh
# One agent implements a task and another reviews it, for up to three rounds. Approved work is merged.
# Usage: review.sh AUTHOR REVIEWER TASK
set -eu
author=$1 reviewer=$2 task=$3 sandbox=review-$$

berth run "$sandbox" --agent "$author" --prompt "$task. Commit your work."
for _ in 1 2 3; do
	review=$(berth run "$sandbox" --agent "$reviewer" --detach --completion-signal '<approved/>' --arg TASK="$task" --prompt-file - <<'END'
Review this work on the task: {{TASK}}

!`git diff {{TARGET_BRANCH}}...HEAD`

If it is right, say <approved/>. Otherwise write what must change to ~/review.md.
END
	)
	berth logs "$review" --follow
	result=$(berth wait "$review" --json)
	case $result in
	*'"completionSignal":'*) exec berth merge "$sandbox" --rm ;;
	esac
	berth run "$sandbox" --agent "$author" --prompt-file - <<'END'
Act on this review, and commit your work.

!`cat ~/review.md`
END
done
echo "not approved; see: berth diff $sandbox" >&2
exit 1
