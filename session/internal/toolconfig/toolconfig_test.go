package toolconfig

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/berth/berth/backends"
	"github.com/berth/berth/backends/toolchain"
	"github.com/berth/berth/rpc/protocol"
)

// secret is short and looks like a word, so that only its place can give it away.
const secret, corp = "hunter2", "corp.example"

// read reads the settings of a user who has those files. The tree is the directory "app" in the home.
func read(t testing.TB, files map[string]string, env []string, lent ...string) Result {
	t.Helper()
	home := t.TempDir()
	for name, text := range files {
		if err := os.MkdirAll(filepath.Dir(filepath.Join(home, name)), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(filepath.Join(home, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	// The machine's own settings count as ones that a sandbox can write, and so are not read.
	host := backends.Caller{Env: append(protocol.Env{"HOME=" + home}, env...), Untrusted: []string{"/etc", "/private/etc", "/conf"}}
	got := Read(Request{Host: host, Tree: home + "/app", Lent: lent})
	got.Unread = slices.DeleteFunc(got.Unread, func(problem string) bool { return !strings.HasPrefix(problem, home) })
	got.HostEnv = nil
	return got
}

// inside is all that a sandbox gets.
func inside(got Result) string {
	text := strings.Join(got.Env, "\n") + "\n"
	for _, file := range got.Files {
		text += file.Text + file.WithProject
	}
	return text
}

// lentOf has a line for each credential, with its host and path, and what it puts in a request.
func lentOf(got Result) string {
	var lines []string
	for _, c := range got.Credentials {
		text := c.Header + c.Secret
		if login, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(c.Header, "Basic ")); err == nil && c.Header != "" {
			text = string(login)
		}
		lines = append(lines, c.Host+c.Path+" "+text)
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

type sample struct {
	name, path, text string
	// holds is a part of what the sandbox gets, and lent is as from lentOf.
	holds, lent string
	env         []string
}

const (
	pipConf, gradleProperties, bundleConfig = ".config/pip/pip.conf", ".gradle/gradle.properties", ".bundle/config"
	registryLine                            = "registry=https://corp.example/npm/\n"
	bearer, pipLogin                        = "corp.example/npm Bearer hunter2", "corp.example/pypi dev:hunter2"
	mavenLogin                              = "corp.example/maven dev\ncorp.example/maven hunter2"
	mavenMirror                             = "<mirrors>\n<mirror><id>corp</id><url>https://corp.example/maven</url></mirror>\n</mirrors>\n"
)

var samples = []sample{
	{name: "npm", path: ".npmrc", text: registryLine + "# hunter2\n; hunter2\n//corp.example/npm/:_authToken=hunter2\n", holds: registryLine, lent: bearer},
	{name: "npm with spaces and quotes", path: ".npmrc", text: "  " + registryLine + "\t\"//corp.example/npm/:_authToken\" = 'hunter2'  \n", holds: registryLine, lent: bearer},
	{name: "npm with comments after values", path: ".npmrc", text: "registry=https://corp.example/npm/ # was hunter2\n//corp.example/npm/:_authToken=hunter2; new\n", holds: registryLine, lent: bearer},
	{name: "npm with a scheme in an indented key", path: ".npmrc", text: registryLine + "  https://corp.example/npm/:_authToken=hunter2\n", holds: registryLine, lent: bearer},
	{name: "npm with a variable", path: ".npmrc", text: registryLine + "//corp.example/npm/:_authToken=${T}\n", env: []string{"T=hunter2"}, holds: registryLine, lent: bearer},
	{name: "npm with a token for the default registry", path: ".npmrc", text: registryLine + "_authToken=hunter2\n", holds: registryLine, lent: bearer},
	{name: "npm with a password", path: ".npmrc", text: registryLine + "//corp.example/:username=dev\n//corp.example/:_password=\"aHVudGVyMg==\"\n", holds: registryLine, lent: "corp.example/ dev:hunter2"},
	{name: "npm with a login in a key", path: ".npmrc", text: registryLine + "//dev:hunter2@corp.example/:always-auth=true\n", holds: registryLine},
	{name: "npm with a variable in the path", path: ".npmrc", text: "registry=https://corp.example/${FURY_TOKEN}/acme/\n", env: []string{"FURY_TOKEN=hunter2"}, holds: "registry=https://corp.example/", lent: "corp.example hunter2"},
	{name: "npm with a secret variable under a plain key", path: ".npmrc", text: registryLine + "sentrycli=${SENTRY_TOKEN}\ntag=${TAG}\n", env: []string{"SENTRY_TOKEN=hunter2", "TAG=next"}, holds: registryLine + "tag=next\n"},
	{name: "npm with lists and switches", path: ".npmrc", text: "omit[]=dev\nomit[]=peer\nlegacy-peer-deps\nhunter2\n", holds: "legacy-peer-deps=true\nomit[]=dev\nomit[]=peer\n"},
	{name: "npm with a proxy", path: ".npmrc", text: "https-proxy=http://hunter2.example\nnoproxy=hunter2\n@proxy-kit:registry=https://corp.example/\n", holds: "@proxy-kit:registry=https://corp.example/"},
	{name: "pnpm", path: ".config/pnpm/rc", text: registryLine + "//corp.example/npm/:_authToken=hunter2 # new\n", holds: registryLine, lent: bearer},

	{name: "Yarn 1", path: ".yarnrc", text: "# hunter2\n\"@acme:registry\"  \"https://dev:hunter2@corp.example/npm/\" # hunter2\n", holds: `"@acme:registry" "https://corp.example/npm/"`, lent: "corp.example/npm dev:hunter2"},
	{name: "Yarn 1 with a line of npm's", path: ".yarnrc", text: "registry \"https://corp.example\"\n//registry.example/:_authToken=hunter2\n", holds: `registry "https://corp.example"`},
	{name: "Yarn", path: ".yarnrc.yml", text: "npmScopes:\n  acme:\n    npmRegistryServer: https://corp.example/npm # hunter2\n    npmAuthToken: hunter2\n", holds: "npmRegistryServer: https://corp.example/npm\n", lent: "corp.example/npm hunter2"},
	{name: "Yarn with a login by address", path: ".yarnrc.yml", text: "npmRegistries:\n  //corp.example/npm:\n    npmAlwaysAuth: true\n    npmAuthIdent: 'dev:hunter2'\n", holds: "npmAlwaysAuth: true", lent: "corp.example/npm dev\ncorp.example/npm hunter2"},
	{name: "Bun", path: ".bunfig.toml", text: "[install.scopes]\nacme = {url = 'https://corp.example/npm', token = '$T'}\n", env: []string{"T=hunter2"}, holds: "https://corp.example/npm", lent: "corp.example/npm hunter2"},

	{name: "pip", path: pipConf, text: "[global]\nindex-url = https://dev:hunter2@corp.example/pypi/simple\n", holds: "[global]\nindex-url=https://corp.example/pypi/simple\n", lent: pipLogin},
	{name: "pip with a colon", path: pipConf, text: "[global]\nindex-url: https://dev:hunter2==@corp.example/pypi/simple\n", holds: "index-url=https://corp.example/pypi/simple\n", lent: pipLogin + "=="},
	{name: "pip with an address for a name", path: pipConf, text: "[global]\nindex-url = https://me@corp.example:hunter2@corp.example/pypi/simple\n", holds: "index-url=https://corp.example/pypi/simple\n", lent: "corp.example/pypi me@corp.example:hunter2"},
	{name: "pip with spaces from a web page", path: pipConf, text: "[global]\nindex-url\u00a0=\u00a0https://dev:hunter2@corp.example/pypi/simple\n", holds: "index-url=https://corp.example/pypi/simple\n", lent: pipLogin},
	{name: "pip in other spellings", path: pipConf, text: "[global] # hunter2\n  Index_URL:HTTPS://dev:hunter2@corp.example/pypi/simple\n  timeout = 9\n", holds: "[global]\nindex-url=https://corp.example/pypi/simple\ntimeout=9\n", lent: pipLogin},
	{name: "pip with a list", path: pipConf, text: "[global]\nextra-index-url =\n  https://open.example/simple\n  # hunter2\n\n  https://dev:hunter2@corp.example/pypi/simple\n", holds: "=\n    https://open.example/simple\n    https://corp.example/pypi/simple\n", lent: pipLogin},
	{name: "pip with a list that has lost its indent", path: pipConf, text: "[global]\ntimeout = 9\nhttps://dev:hunter2@corp.example/?a=b\n", holds: "[global]\ntimeout=9\n"},
	{name: "pip with an escaped path", path: pipConf, text: "[global]\nindex-url = https://dev:hunter2@corp.example/projects/a%2Fb/simple?v=1\n", holds: "https://corp.example/projects/a%2Fb/simple?v=1\n", lent: "corp.example/projects/a/b dev:hunter2"},
	{name: "pip with a token in the query", path: pipConf, text: "[global]\nfind-links = https://corp.example/wheels?token=hunter2\n", holds: "find-links=https://corp.example/wheels\n"},
	{name: "pip with MyGet's token", path: pipConf, text: "[global]\nindex-url = https://corp.example/F/a/auth/01234567-89ab-cdef-0123-456789abcdef/python\n", holds: "/F/a/auth/berth-", lent: "corp.example 01234567-89ab-cdef-0123-456789abcdef"},
	{name: "pip by a variable", env: []string{"PIP_INDEX_URL=https://dev:hunter2@corp.example/pypi/simple", "PIP_PROXY=http://hunter2.example"}, holds: "PIP_INDEX_URL=https://corp.example/pypi/simple\n", lent: pipLogin},
	{name: "uv", path: ".config/uv/uv.toml", text: "[[index]]\nname = 'my-corp' # hunter2\nurl = \"https://corp.example/pypi/simple\"\n", env: []string{"UV_INDEX_MY_CORP_PASSWORD=hunter2"}, holds: "url = 'https://corp.example/pypi/simple'", lent: "corp.example/pypi hunter2"},
	{name: "Poetry", path: ".config/pypoetry/auth.toml", text: "[http-basic.corp]\npassword = \"'hunter2'\"\n[pypi-token]\npypi = 'hunter2'\n", lent: " 'hunter2'"},
	{name: "Poetry with a dollar sign", path: ".config/pypoetry/auth.toml", text: "[http-basic.corp]\npassword = '$hunter2'\n", lent: " $hunter2"},
	{name: "conda", path: ".condarc", text: "channels:\n  - https://corp.example/t/hunter2/acme\nproxy_servers:\n  https: http://hunter2.example\n", holds: "- https://corp.example/t/berth-", lent: "corp.example hunter2"},
	{name: "conda without its defaults", path: ".condarc", text: "default_channels: []\n", holds: "default_channels: []\n"},

	{name: "Go", path: ".config/go/env", text: "GOPROXY=https://open.example,https://dev:hunter2@corp.example/go|direct\nGONOPROXY=none\nGOAUTH=hunter2\n", holds: "GONOPROXY=none\nGOPROXY=https://open.example,https://corp.example/go|direct\n", lent: "corp.example/go dev:hunter2"},
	{name: "cargo", path: ".cargo/config.toml", text: "[registries.corp]\nindex = 'sparse+https://corp.example/cargo/index/'\ntoken = 'hunter2'\n[registry]\ntoken = 'hunter2 for crates.io'\n[env]\nA = 'hunter2'\n", holds: "sparse+https://corp.example/cargo/index/", lent: "corp.example/cargo hunter2"},
	{name: "cargo with a mirror named proxy", path: ".cargo/config.toml", text: "[source.crates-io]\nreplace-with = 'rsproxy'\n[source.rsproxy]\nregistry = 'sparse+https://corp.example/index/'\n", holds: "[source.rsproxy]\nregistry = 'sparse+https://corp.example/index/'"},
	{name: "cargo over SSH", path: ".cargo/config.toml", text: "[registries]\na.index = 'ssh://git@corp.example/a'\nb.index = 'ssh://git:hunter2@corp.example/b'\n", holds: "'ssh://git@corp.example/a'\n\n[registries.b]\nindex = 'ssh://git@corp.example/b'"},

	{name: "Maven", path: ".m2/settings.xml", text: "<settings>\n" + mavenMirror + "<!-- hunter2 &amp; -->\n<servers><server><id>corp</id><username>dev</username><password>\n<![CDATA[hunter2]]>\n</password></server></servers>\n<proxies><proxy><password>hunter2</password></proxy></proxies></settings>\n", holds: "<url>https://corp.example/maven</url>", lent: mavenLogin},
	{name: "Maven with a header", path: ".m2/settings.xml", text: "<settings>" + mavenMirror + "<servers><server><id>corp</id><configuration><httpHeaders><property><name>Private-Token</name><value>${env.T}</value></property></httpHeaders></configuration></server></servers></settings>", env: []string{"T=hunter2"}, holds: "<name>Private-Token</name>", lent: "corp.example/maven hunter2"},
	{name: "Maven with an entity", path: ".m2/settings.xml", text: "<settings><mirrors><mirror><name>J&oslash;rn</name></mirror></mirrors></settings>", holds: "Jørn"},
	{name: "Gradle", path: gradleProperties, text: "corpUrl=https://corp.example/maven\ncorpUser=dev\ncorpPassword=hunter2\n! oldPassword=hunter2\npin=hunter2\nsystemProp.https.proxyPassword=hunter2\n", holds: "corpUrl=https://corp.example/maven\n", lent: mavenLogin},
	{name: "Gradle as Java writes it", path: gradleProperties, text: "corpUrl=https\\://dev\\:hunter2\\=@corp.example/maven\n", holds: "corpUrl=https://corp.example/maven\n", lent: "corp.example/maven dev:hunter2="},
	{name: "Gradle with other separators", path: gradleProperties, text: "corpUrl https://corp.example/maven\ncorpUser : dev\ncorpPassword:hunter\\u0032\n", holds: "corpUrl=https://corp.example/maven\n", lent: mavenLogin},
	{name: "Gradle with accents", path: gradleProperties, text: "android.owner=J\\u00f8rn \\u5c71\n", holds: "android.owner=J\\u00f8rn \\u5c71\n"},
	{name: "Gradle with a continued line", path: gradleProperties, text: "org.gradle.jvmargs=-Xmx2g \\\n  -Dfile.encoding=UTF-8\norg.gradle.parallel=true\n", holds: "org.gradle.jvmargs=-Xmx2g -Dfile.encoding=UTF-8\norg.gradle.parallel=true\n"},

	{name: "Bundler", path: bundleConfig, text: "---\nBUNDLE_CORP__EXAMPLE: \"dev:hunter2%\"\nBUNDLE_WITHOUT: \"development:test\"\n", holds: "BUNDLE_WITHOUT: development:test", lent: "corp.example/ dev:hunter2%"},
	{name: "Bundler with an address", path: bundleConfig, text: "BUNDLE_HTTPS://CORP__EXAMPLE/GEMS/: \"dev:hunter%32\"\n", lent: "corp.example/gems dev:hunter2"},
	{name: "Bundler with hosts that read like settings", path: bundleConfig, text: "BUNDLE_GEM__FURY__IO: hunter2\nBUNDLE_MIRROR__ACME__COM: dev:hunter2\nBUNDLE_NEXUS: dev:hunter2\nBUNDLE_GEM__TEST: rspec\nBUNDLE_BUILD__NET___SSH: --fast\n", holds: "BUNDLE_BUILD__NET___SSH: --fast\nBUNDLE_GEM__TEST: rspec\n"},
	{name: "Bundler with a mirror", path: bundleConfig, text: "BUNDLE_MIRROR__HTTPS://RUBYGEMS__ORG/: https://dev:hunter2@corp.example/gems\nBUNDLE_MIRROR__HTTPS://RUBYGEMS__ORG/__FALLBACK_TIMEOUT/: \"3\"\n", holds: "ORG/: https://corp.example/gems\nBUNDLE_MIRROR__HTTPS://RUBYGEMS__ORG/__FALLBACK_TIMEOUT/", lent: "corp.example/gems dev:hunter2"},
	{name: "RubyGems", path: ".gemrc", text: ":sources:\n- https://hunter2@corp.example/gems/\n:http_proxy: http://hunter2.example\n", holds: ":sources:\n    - https://corp.example/gems/\n", lent: "corp.example/gems hunter2:"},

	{name: "netrc", path: ".netrc", text: "machine other.example login me password other\nmachine CORP.example\n  login dev # mine\n  password hunter2\ndefault login any password any\n", lent: "corp.example/ dev:hunter2"},
	{name: "netrc with quotes and keywords", path: ".netrc", text: "macdef init\nmachine corp.example login a password b\n\nmachine corp.example login default password \"hunter2 \\\"#\"\n", lent: "corp.example/ default:hunter2 \"#"},
	{name: "netrc that is cut short", path: ".netrc", text: "machine corp.example login dev password hunter2\nmachine\n", lent: "corp.example/ dev:hunter2"},
}

func (s sample) files() map[string]string {
	if s.path == "" {
		return nil
	}
	return map[string]string{s.path: s.text}
}

func TestTheAddressHoldsAndTheSecretStaysOutside(t *testing.T) {
	for _, s := range samples {
		t.Run(s.name, func(t *testing.T) {
			for lent, want := range map[string]string{"": "", corp: s.lent} {
				got := read(t, s.files(), s.env, strings.Fields(lent)...)
				stored, _ := json.Marshal(got.Carried)
				if !strings.Contains(inside(got), s.holds) || strings.Contains(string(stored), secret) || len(got.Unread) > 0 {
					t.Errorf("with %q lent, the sandbox gets\n%s\nwant %q and no secret; unread: %q", lent, inside(got), s.holds, got.Unread)
				}
				if lentOf(got) != want {
					t.Errorf("with %q lent, the credentials are %q, want %q", lent, lentOf(got), want)
				}
			}
		})
	}
}

func utf16(text string) string {
	encoded, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	return encoded
}

func TestAFileReadsTheSameHoweverItIsSaved(t *testing.T) {
	for _, s := range samples {
		saved := map[string]string{
			"with a BOM": "\ufeff" + s.text, "with CRLF": strings.ReplaceAll(s.text, "\n", "\r\n"), "in UTF-16": utf16(s.text),
			"without a last newline": strings.TrimSuffix(s.text, "\n"), "between empty lines": "\n" + s.text + "\n\n",
		}
		switch filepath.Ext(s.path) {
		case "":
			if s.path == "" {
				continue
			}
		case ".xml":
			saved["with UTF-16 declared"] = utf16(`<?xml version="1.0" encoding="UTF-16"?>` + s.text)
		case ".npmrc", ".conf", ".properties", ".netrc":
			saved["with CR"] = strings.ReplaceAll(s.text, "\n", "\r")
		}
		want := read(t, s.files(), s.env, corp)
		for how, text := range saved {
			if got := read(t, map[string]string{s.path: text}, s.env, corp); !reflect.DeepEqual(got, want) {
				t.Errorf("%s, %s:\n got %+v\nwant %+v", s.name, how, got, want)
			}
		}
	}
}

func TestAPasswordInAnAddressMayHaveAnyCharacter(t *testing.T) {
	for _, odd := range strings.Split(`!"#$%&'()*+,/:;<=>?@[\]^{|}~é`, "") {
		password := "hun" + odd + "ter"
		got := read(t, nil, []string{"PIP_INDEX_URL=https://dev:" + password + "@corp.example/pypi/simple"}, corp)
		if inside(got) != "PIP_INDEX_URL=https://corp.example/pypi/simple\n" || lentOf(got) != "corp.example/pypi dev:"+password {
			t.Errorf("with %s the sandbox gets %q, and %q is lent", password, inside(got), lentOf(got))
		}
	}
	for _, address := range []string{"https://corp.example/@acme/", "https://corp.example:8443/@acme/a@1", "http://[::1]:4873/@acme"} {
		if got := inside(read(t, nil, []string{"PIP_INDEX_URL=" + address})); got != "PIP_INDEX_URL="+address+"\n" {
			t.Errorf("%s became %s", address, got)
		}
	}
}

func TestOnlyTheLentRegistrysCredentialIsKept(t *testing.T) {
	for _, s := range samples {
		// The samples of Poetry have no address, so theirs serve every lent registry.
		if got := read(t, s.files(), s.env, "another.example", corp+":8443"); !strings.HasPrefix(s.name, "Poetry") {
			for _, c := range got.Credentials {
				// netrc and Bundler name a machine, with all its ports.
				if c.Host != corp+":8443" || s.path != ".netrc" && s.path != bundleConfig {
					t.Errorf("%s lends %+v", s.name, c)
				}
			}
		}
	}
	got := read(t, map[string]string{bundleConfig: "BUNDLE_CORP__EXAMPLE: dev:hunter2"}, nil, corp+":8443")
	if lentOf(got) != "corp.example:8443/ dev:hunter2" {
		t.Errorf("for another port, Bundler lends %q", lentOf(got))
	}
}

func TestAProjectOpensNoRegistryAndReadsNoVariable(t *testing.T) {
	files := map[string]string{"app/.npmrc": registryLine + "@a:registry=http://corp.example/\n//corp.example/npm/:_authToken=${NPM_TOKEN}\ntag=${OTHER}\n"}
	env := []string{"NPM_TOKEN=hunter2", "OTHER=hunter2"}
	if got := read(t, files, env); len(got.Origins) > 0 || strings.Contains(inside(got), secret) || !strings.Contains(inside(got), registryLine) {
		t.Errorf("got %+v", got)
	}
	got := read(t, files, env, corp)
	if fmt.Sprint(got.Origins) != "[https://corp.example]" || lentOf(got) != bearer || strings.Contains(inside(got), secret) {
		t.Errorf("once it is lent, got %+v", got)
	}
}

func TestTheStrongerFileWins(t *testing.T) {
	got := read(t, map[string]string{".pip/pip.conf": "[global]\nindex_url=https://old.example\ntimeout=9\n", pipConf: "[global]\nindex-url=https://corp.example\n"}, nil)
	if want := "\n[global]\nindex-url=https://corp.example\ntimeout=9\n"; inside(got) != want {
		t.Errorf("got %q, want %q", inside(got), want)
	}
}

func TestABrokenFileIsNamedAndNotQuoted(t *testing.T) {
	files := map[string]string{
		".cargo/credentials.toml": "token = hunter2", ".condarc": "a: [hunter2", ".m2/settings.xml": "<hunter2>", gradleProperties: `token=hunter2\u`,
	}
	got := read(t, files, nil, corp)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if all := fmt.Sprintf("%+v", got); !strings.Contains(all, name+" is not carried over") || strings.Contains(all, secret) {
			t.Errorf("for %s, got %s", name, all)
		}
	}
}

func TestTheSpellingsOfALentRegistry(t *testing.T) {
	got, err := CleanHosts([]string{" Corp.Example ", "https://corp.example:443/npm/", "//corp.example/", "http://localhost:4873"})
	if fmt.Sprint(got) != "[corp.example localhost:4873]" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	for _, text := range []string{"", "*.example", "https://dev:hunter2@corp.example", "corp.example:port"} {
		if _, err := CleanHosts([]string{text}); err == nil || strings.Contains(err.Error(), secret) {
			t.Errorf("%q gives %v", text, err)
		}
	}
}

func TestTheTableTellsBundlersSettingsFromItsHosts(t *testing.T) {
	for key, want := range map[string]bool{
		"GEM__FURY__IO": false, "LOCAL__ACME__COM": false, "BUILD__MY___CORP__EXAMPLE": false, "NEXUS": false,
		"GEM__TEST": true, "BUILD__NET___SSH": true, "LOCAL__MY_GEM": true, "WITHOUT": true, "MIRROR__ALL__FALLBACK_TIMEOUT": true,
	} {
		if got := matches(toolchain.Named("Bundler").Public, "BUNDLE_"+key); got != want {
			t.Errorf("%s is public: %v", key, got)
		}
	}
}
