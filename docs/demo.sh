#!/bin/sh
# Shows berth's main job in a scratch repository, with state of its own, and removes all of it.
# Usage: demo.sh PATH_TO_BERTH
set -eu
program=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
scratch=$(mktemp -d)
export BERTH_HOME="$scratch/berth"

berth() { "$program" "$@"; }
say() { printf '\n== %s\n' "$*"; }
show() {
	printf '$'
	for word; do
		case $word in *' '*) printf ' "%s"' "$word" ;; *) printf ' %s' "$word" ;; esac
	done
	echo
	"$@"
}

finish() {
	exec 3>&-
	wait
	ids=$({ berth ls; berth ls --removed; } | awk '$2 != "ID" { print $2 }')
	# shellcheck disable=SC2086
	[ -z "$ids" ] || berth rm --force $ids >/dev/null 2>&1 || echo "demo: could not remove its sandboxes in $scratch" >&2
	berth host stop
	rm -rf "$scratch"
}
mkdir "$scratch/demo"
cd "$scratch/demo"
trap finish EXIT
trap 'exit 130' INT TERM

git init -q
echo "hello" >greeting.txt
git add greeting.txt
git -c user.name=demo -c user.email=demo@example.com -c commit.gpgsign=false -c core.hooksPath=/dev/null commit -qm "Greet"

say "A sandbox on this repository"
show berth create edit --checkout shared
show berth exec edit -- id

say "An editor spawns berth serve and subscribes to the sandbox's edits"
mkfifo "$scratch/requests"
: >"$scratch/replies"
berth serve <"$scratch/requests" >"$scratch/replies" &
exec 3>"$scratch/requests"
send() {
	printf 'editor -> %s\n' "$1"
	printf 'Content-Length: %d\r\n\r\n%s' "${#1}" "$1" >&3
}
await() {
	tries=0
	until message=$(sed 's/Content-Length.*//' "$scratch/replies" | grep -m 1 "$1"); do
		[ $((tries += 1)) -lt 300 ] || { echo "demo: berth never sent $1" >&2; exit 1; }
		sleep 0.1
	done
	printf 'editor <- %s\n' "$message"
}
send '{"jsonrpc":"2.0","id":1,"method":"initialize","params":{}}'
send '{"jsonrpc":"2.0","id":2,"method":"watch/subscribe","params":{"sandbox":"edit"}}'
await '"id":2'

say "A command edits a file inside, and the editor hears of it"
show berth exec edit -- sed -i s/hello/ahoy/ greeting.txt
await 'greeting.txt'
show cat greeting.txt

say "A sandbox with nothing of the host in it, opened with your own ssh and scp"
show berth create remote --checkout mountless
berth ssh-config >"$scratch/ssh_config"
echo "hello over ssh" >note.txt
show scp -q -F ../ssh_config note.txt remote.demo.berth:/workspace/
show ssh -n -F ../ssh_config remote.demo.berth cat /workspace/note.txt
show berth ls

say "A run. This agent is a three-line script that stands in for a real one, and calls no model"
cat >"$BERTH_HOME/config.toml" <<'END'
[agents.scripted]
command = ["sh", "-ec", """
echo "(scripted agent) I was asked: $(cat)"
echo farewell >farewell.txt; git add farewell.txt; git -c user.name=demo -c user.email=demo@example.com commit -qm 'Say farewell'
echo '<promise>COMPLETE</promise>'"""]
END
git checkout -q greeting.txt
rm note.txt
show berth run --agent scripted "add a farewell" --merge
show git log --oneline

say "Cleaning up"
