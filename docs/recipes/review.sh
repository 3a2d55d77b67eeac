#!/bin/sh
# One agent implements a task and another reviews it, for up to three rounds. Approved work is merged.
# Usage: review.sh AUTHOR REVIEWER TASK
set -eu
sandbox=review-$$ author=$(berth run "review-$$" --agent "$1" --detach "$3. Commit your work.")

for _ in 1 2 3; do
	berth wait "$author"
	# With --merge, a run fails unless the agent gives the signal that its prompt asks for.
	berth run "$sandbox" --agent "$2" "$3" --merge --completion-signal '<approved/>' --prompt-file - <<'END' && exec berth rm "$sandbox"
Review this work on the task: {{TASK}}

!`git diff {{TARGET_BRANCH}}...HEAD`

If it is right, say <approved/>. Otherwise write what must change to ~/review.md.
END
	author=$(berth exec "$sandbox" -- sh -c 'cat ~/review.md' | berth send "$author" -)
done
echo "not approved; see: berth inbox" >&2
exit 1
