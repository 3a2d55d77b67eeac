package scaffold

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/toolchain"
)

func TestConfigHasTheDepsOfEachLanguage(t *testing.T) {
	for _, c := range []struct{ files, managers, install, build, input string }{
		{"README", "", "", "", ""},
		{"package.json package-lock.json go.mod", "npm Go", "npm ci;go mod download", "go test", "package-lock.json"},
		{"package.json package-lock.json pnpm-lock.yaml", "pnpm", "CI=1 pnpm install --frozen-lockfile", "", "pnpm-workspace.yaml"},
		{"pom.xml", "Maven", "", "mvn ", "**/pom.xml"},
		{"pom.xml mvnw", "Maven", "", "./mvnw ", "**/pom.xml"},
		{"build.gradle.kts gradlew", "Gradle", "", "./gradlew --no-daemon", "gradle/**"},
	} {
		tree := t.TempDir()
		for name := range strings.FieldsSeq(c.files) {
			rig.Must(t, os.WriteFile(filepath.Join(tree, name), nil, 0o666))
		}
		if !slices.EqualFunc(toolchain.KindsIn(tree), strings.Fields(c.managers), func(k toolchain.Kind, m string) bool { return k.Manager == m }) {
			t.Errorf("%s: kinds are %v", c.files, toolchain.KindsIn(tree))
		}
		_, err := Write(tree, Choices{Template: "blank", Cache: true, Managers: Detect(tree, func(string) bool { return true })})
		rig.Must(t, err)
		text, err := os.ReadFile(filepath.Join(tree, Dir, "config.toml"))
		rig.Must(t, err)
		var config struct {
			Cache bool
			Deps  struct{ Install, Build, Inputs []string }
		}
		rig.Must(t, toml.Unmarshal(text, &config))
		deps := config.Deps
		if !config.Cache || strings.Join(deps.Install, ";") != c.install || !strings.HasPrefix(strings.Join(deps.Build, ";"), c.build) ||
			c.input != "" && !slices.Contains(deps.Inputs, c.input) {
			t.Errorf("%s:\n%s", c.files, text)
		}
	}
}
