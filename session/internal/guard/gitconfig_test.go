package guard

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/session/internal/git"
)

func TestTheCopyOfAConfigHasNoCredential(t *testing.T) {
	caller := backends.Caller{Env: []string{"PATH=" + os.Getenv("PATH")}}
	const kept = "[core]\n\tbare = false\n[credential]\n\thelper = store\n[remote \"ssh\"]\n\turl = git@example.com:a/b\n"
	for secret, wanted := range map[string]string{
		"": "",
		"[remote \"o\"]\nurl = ssh://git@example.com/a":                       "",
		"[remote \"o\"]\nurl = https://dummy@example.com/a":                   "https://example.com/a",
		"[remote \"o\"]\r\nurl = \"https://u:dum\\\r\nmy@example.com/a\"\r\n": "https://example.com/a",
		"[lfs]\nurl = https://example.com/a?key=dummy":                        "https://example.com/a",
		"[HTTP \"https://example.com\"]\nExtraHeader = Authorization: dummy":  "store",
		"[url \"https://u:dummy@example.com/\"]\ninsteadOf = x:":              `[url "https://example.com/"]`,
		"[http]\nproxy = u:dummy@proxy.example:8080":                          `"proxy.example:8080"`,
		"[credential]\nhelper = \"!f() { echo password=dummy; }; f\"":         "store",
		"[github]\ntoken = dummy\n[sendemail]\nsmtpPass = dummy":              "git@example.com:a/b",
		"[alias]\nup = !git push https://u:dummy@example.com/a main":          "https://example.com/a main",
	} {
		rule := Rule{Kind: Config, Source: filepath.Join(t.TempDir(), "copy")}
		cover, stripped, err := rule.ConfigCover(t.Context(), caller, kept+secret+"\n")
		copied, _ := os.ReadFile(rule.Source)
		isCopied := cover.Source != "" && len(stripped) > 0
		if err != nil || isCopied != (wanted != "") || !strings.Contains(string(copied), wanted) ||
			strings.Contains(string(copied)+strings.Join(stripped, ""), "dummy") {
			t.Errorf("%q gives %+v, %q, %v:\n%s", secret, cover, stripped, err, copied)
		}
	}
}

func TestOnlySettingsThatCouldRunAProgramAreRisky(t *testing.T) {
	before := git.Config{{"core.editor", "vim"}, {"core.hookspath", ".husky"}, {"remote.origin.url", "https://example.com/a"}}
	after := slices.Concat(before[:1], before[2:], git.Config{
		{"user.name", "A"}, {"branch.x.remote", "origin"}, {"branch.x.merge", "refs/heads/x"}, {"branch.x.vscode-merge-base", "origin/main"},
		{"remote.fork.url", "git@example.com:b/a"}, {"rebase.autosquash", "true"}, {"remote.berth-x.uploadpack", "berth"},
		{"core.fsmonitor", "./x"}, {"include.path", "../x"}, {"remote.origin.pushurl", "./x"}, {"branch.y.remote", "./x"},
		{"remote.o.url", "ext::sh x"}, {"hook.x.command", "x"}, {"url.https://dummy@example.com/.insteadof", "https://"},
		{"core.hookspath", "1"}, {"gc.auto", "1"},
	})
	got := RiskyChanges(before, after, func(_, value string) bool { return value == "berth" })
	want := "core.fsmonitor include.path remote.origin.pushurl branch.y.remote remote.o.url hook.x.command url.https://example.com/.insteadof" +
		" core.hookspath"
	if strings.Join(got, " ") != want {
		t.Errorf("the risky keys are %q", got)
	}
}

func TestAHooksPathIsRiskyUnlessEveryFileThereRaisesAnAlert(t *testing.T) {
	for dir, isRisky := range map[string]bool{
		".husky/_": false, "web/.husky/_": false, ".githooks": false,
		"hooks": true, ".husky/../x": true, "../.husky": true, "/tmp/.husky": true, ".git/.husky": true, "node_modules/.husky": true,
	} {
		got := RiskyChanges(nil, git.Config{{"core.hookspath", dir}}, func(string, string) bool { return false })
		if len(got) > 0 != isRisky {
			t.Errorf("%s gives %q", dir, got)
		}
	}
}
