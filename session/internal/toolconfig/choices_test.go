package toolconfig

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/rpc/protocol"
)

func TestASigningKeysPasswordIsNeverARegistrys(t *testing.T) {
	text := "repositoryUrl=https://corp.example/maven\nnexusPassword=for-nexus\n"
	for key := range strings.FieldsSeq(`signing.password signingInMemoryKeyPassword signing.gnupg.passphrase RELEASE_STORE_PASSWORD
		keyPassword keystorePassword android.injected.signing.store.password systemProp.javax.net.ssl.trustStorePassword`) {
		text += key + "=hunter2\n"
	}
	got := read(t, map[string]string{
		gradleProperties:   text,
		".m2/settings.xml": "<settings><servers><server><id>gpg.passphrase</id><password>hunter2</password></server></servers></settings>",
	}, []string{"ORG_GRADLE_PROJECT_signingKey=hunter2"}, corp)
	if lentOf(got) != " for-nexus" || strings.Contains(inside(got), secret) {
		t.Errorf("%q is lent, and the sandbox gets %q", lentOf(got), inside(got))
	}
}

func TestAProjectCanNameOnlyARegistrysToken(t *testing.T) {
	for name, text := range map[string]string{
		"app/.npmrc":      "//corp.example/:_authToken=${NAME}\n",
		"app/.yarnrc.yml": "npmRegistryServer: https://corp.example\nnpmAuthToken: ${NAME:-}\n",
		"app/bunfig.toml": "[install.registry]\nurl = 'https://corp.example'\ntoken = '$NAME'\n",
	} {
		for variable, want := range map[string]bool{
			"NPM_TOKEN": true, "GITHUB_TOKEN": true, "NODE_AUTH_TOKEN": true, "CODEARTIFACT_AUTH_TOKEN": true, "CORP_TOKEN": true,
			"AWS_SECRET_ACCESS_KEY": false, "AWS_SESSION_TOKEN": false, "ANTHROPIC_API_KEY": false, "NPM_SIGNING_KEY": false,
		} {
			got := read(t, map[string]string{name: strings.ReplaceAll(text, "NAME", variable)}, []string{variable + "=hunter2"}, corp)
			if strings.Contains(lentOf(got), secret) != want {
				t.Errorf("with %s in %s, %q is lent", variable, name, lentOf(got))
			}
		}
	}
	login := map[string]string{"app/.npmrc": "//corp.example/:username=${DB_PASSWORD}\n//corp.example/:_password=eA==\n"}
	if got := read(t, login, []string{"DB_PASSWORD=hunter2"}, corp); lentOf(got) != "" {
		t.Errorf("as a user's name, %q is lent", lentOf(got))
	}
}

func TestANamedSecretGoesOnlyWhereTheManifestHasThatName(t *testing.T) {
	got := read(t, map[string]string{
		".m2/settings.xml": "<settings><servers><server><id>corp</id><password>a</password></server>" +
			"<server><id>other</id><password>hunter2</password></server></servers></settings>",
		"app/pom.xml": "<project><repositories><repository><id>corp</id><url>https://corp.example/maven</url></repository>" +
			"<repository><id>other</id><url>https://other.example</url></repository></repositories></project>",
		".config/pypoetry/auth.toml": "[http-basic.wheels]\npassword = 'b'\n",
		"app/pyproject.toml":         "[[tool.poetry.source]]\nname = 'wheels'\nurl = 'https://wheels.example/simple'\n",
	}, nil, corp, "wheels.example")
	if lentOf(got) != "corp.example a\nwheels.example b" {
		t.Errorf("%q is lent", lentOf(got))
	}
}

func TestWhatASandboxCouldHaveWrittenChoosesNoFurtherSecret(t *testing.T) {
	home := rig.TempDir(t)
	request := Request{Tree: home + "/app", Lent: []string{corp}, Host: backends.Caller{
		Env: protocol.Env{"HOME=" + home, "NEXUS_TOKEN=first", "NPM_TOKEN=usual", "GITHUB_TOKEN=hunter2"}, Untrusted: []string{"/etc"},
	}}
	const pom = "<project><repositories><repository><id>other</id><url>https://%s</url></repository></repositories></project>"
	const first = "//corp.example/a/:_authToken=${NEXUS_TOKEN}\n"
	rig.WriteFile(t, home+"/.yarnrc.yml", "npmAuthToken: hunter2\n")
	rig.WriteFile(t, home+"/.m2/settings.xml", "<settings><servers><server><id>other</id><password>pw</password></server></servers></settings>")
	rig.WriteFile(t, home+"/app/pom.xml", fmt.Sprintf(pom, "other.example"))
	rig.WriteFile(t, home+"/app/.npmrc", first)
	request.Earlier = Read(request).Choices

	request.Host.Untrusted = append(request.Host.Untrusted, request.Tree)
	rig.WriteFile(t, home+"/app/.npmrc", first+"//corp.example/b/:_authToken=${GITHUB_TOKEN}\n//corp.example/c/:_authToken=${NPM_TOKEN}\n")
	rig.WriteFile(t, home+"/app/.yarnrc.yml", "npmRegistryServer: https://corp.example\n")
	rig.WriteFile(t, home+"/app/pom.xml", fmt.Sprintf(pom, corp))
	got := Read(request)
	stored, _ := json.Marshal(got.Carried)
	if lentOf(got) != "corp.example/a Bearer first" || strings.Contains(string(stored), secret) {
		t.Errorf("%q is lent, and %s is stored", lentOf(got), stored)
	}
	if !strings.Contains(fmt.Sprint(got.Unread), "$GITHUB_TOKEN") {
		t.Errorf("the user is told %q", got.Unread)
	}

	request.Earlier = nil
	if got := lentOf(Read(request)); got != "corp.example pw\ncorp.example/c Bearer usual" {
		t.Errorf("a new sandbox is lent %q", got)
	}
}

func TestATokenForPublishingIsNeverLent(t *testing.T) {
	got := read(t, nil, []string{"UV_PUBLISH_TOKEN=" + secret, "POETRY_PYPI_TOKEN_PYPI=" + secret}, corp)
	if lent := lentOf(got) + strings.TrimSpace(inside(got)); lent != "" {
		t.Errorf("the sandbox has the use of %s", lent)
	}
}
