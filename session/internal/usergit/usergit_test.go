package usergit

import "testing"

func TestWhichValuesSeemToHoldASecret(t *testing.T) {
	for value, wanted := range map[string]bool{
		"log --graph --format='%h %s'": false, "!git fetch && git rebase origin/main": false, "push -u origin HEAD:main": false,
		"!git push ssh://git@example.com/a": false, "true": false, "sed '/^output/d'": false,
		"!git push https://me:dummy@example.com/a":       true,
		"!curl -H 'Authorization: Bearer dummy' x":       true,
		"!curl -u me:dummy https://example.com":          true,
		"!GH_TOKEN=dummy gh pr create":                   true,
		"!deploy --api-key dummy":                        true,
		"!notify ghp_0123456789012345678901234567890123": true,
	} {
		if got := holdsSecret("mine", value); got != wanted {
			t.Errorf("%q: got %v", value, got)
		}
	}
}

func TestWhichFiltersMayHoldASecret(t *testing.T) {
	for f, wanted := range map[filter]bool{
		{clean: `"/usr/bin/python3" -m nbstripout`, smudge: "cat"}:    false,
		{clean: `jq --indent 1 '.cells[].outputs = []'`}:              false,
		{clean: "gzip -d", smudge: "gzip -n"}:                         false,
		{clean: "sh tools/clean.sh", smudge: "sh tools/smudge.sh %f"}: false,
		{clean: "sed s/dummy/X/", smudge: "sed s/X/dummy/"}:           true,
		{clean: "cat", smudge: "cat | perl -pe 's/X/dummy/'"}:         true,
		{process: "serve --token dummy"}:                              true,
	} {
		if got := f.mayHoldSecret(); got != wanted {
			t.Errorf("%+v: got %v", f, got)
		}
	}
}

func TestTheHostOfAnAddress(t *testing.T) {
	for address, wanted := range map[string]string{
		"git@work:team/app": "work", "work:": "work", "ssh://me@work:2222/app": "work", "git+ssh://work/app": "work",
		"https://example.com/app": "", "../app:1": "", "/srv/app": "", "ext::sh x": "", "-oProxyCommand=x:app": "", "ssh://a`b`/app": "",
	} {
		if got := sshHostOf(address); got != wanted {
			t.Errorf("%s: got %q", address, got)
		}
	}
}
