package toolconfig

import (
	"fmt"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/backends/toolchain"
)

// Choice is a project's word that a secret of the user's is for a registry. It holds no secret.
type Choice struct {
	Host string `json:"host"`
	// Variable has the secret, Manager has it as that of its default registry, or else the user's settings have it under Name.
	Variable string `json:"variable,omitempty"`
	Manager  string `json:"manager,omitempty"`
	Name     string `json:"name,omitempty"`
}

// These match names as wordsOf writes them.
const (
	// signingWords name the password of a signing key, or of a store of keys.
	signingWords = `\b(sign|signing|signer|gpg|gnupg|pgp|passphrase|keystore|truststore|jks)\b|\b(key|store) ?(pass|password|pwd)\b`
	// publishingWords name a token for uploads alone, such as UV_PUBLISH_TOKEN and POETRY_PYPI_TOKEN_PYPI.
	publishingWords = `\b(publish|upload)\b|\bpypi token\b`
	// registryWords name a package manager, a registry, or a product that serves packages.
	registryWords = `\b(npm\w*|pnpm|yarn|bun|node auth|registry|packages?|pkg|feed|artifacts?|artifactory|jfrog|nexus|verdaccio|` +
		`codeartifact|cloudsmith|(gem)?fury|myget|proget|github|gh|ghp|gpr|gitlab|gitea|ci job)\b`
)

// wordsOf returns the words of a name in small letters, with spaces between them.
func wordsOf(name string) string {
	return strings.ToLower(strings.Join(keyWord().FindAllString(name, -1), " "))
}

// servesNoDownload reports whether a secret is for signing or for publishing. One whose key is a registry's address is neither,
// whatever that is called.
func servesNoDownload(s setting) bool {
	hasAddress := strings.Contains(s.path(), "//") || strings.HasPrefix(s.key(), "BUNDLE_")
	signs := matches(signingWords, wordsOf(s.id)) || matches(signingWords, wordsOf(s.key()))
	return !hasAddress && (signs || matches(publishingWords, wordsOf(s.id+" "+s.path())))
}

// namesOwner reports whether a variable is named after a host's domain, as TIPTAP_TOKEN is after registry.tiptap.dev.
func namesOwner(variable, host string) bool {
	labels := strings.Split((&url.URL{Host: host}).Hostname(), ".")
	return len(labels) > 1 && matches(`^[a-z]`, labels[len(labels)-2]) &&
		slices.Contains(strings.Fields(wordsOf(variable)), labels[len(labels)-2])
}

// isWritable reports whether a sandbox could have written a file of the project, or have removed it.
func (r *reader) isWritable(name string) bool {
	at := filepath.Join(r.Tree, name)
	if _, err := os.Lstat(at); err != nil {
		at = r.Tree
	}
	return !r.Host.Trusts(at)
}

// accept reports whether a choice in a file of the project counts. Once a sandbox can write the file, only the earlier ones do.
// A new sandbox has none to go by, and takes a choice that is usual.
func (r *reader) accept(choice Choice, file string, isUsual bool) bool {
	if r.isWritable(file) && !slices.Contains(r.Earlier, choice) && (r.Earlier != nil || !isUsual) {
		return false
	}
	if !slices.Contains(r.Choices, choice) {
		r.Choices = append(r.Choices, choice)
	}
	return true
}

// acceptVariables reports whether a project's secret may have the values of the variables that it names.
func (r *reader) acceptVariables(file toolchain.File, s setting, host string) bool {
	written := literal(file.Format, fmt.Sprint(s.value))
	found := reference().FindAllStringSubmatch(written, -1)
	if registry, isPassword := strings.CutSuffix(s.key(), ":_password"); isPassword {
		user, _ := s.siblings[registry+":username"].(string)
		found = append(found, reference().FindAllStringSubmatch(literal(file.Format, user), -1)...)
	}
	for _, reference := range found {
		name, why := reference[1]+reference[3], ""
		isUsual := name == "NPM_TOKEN" || name == "NODE_AUTH_TOKEN" || namesOwner(name, host) && strings.HasSuffix(name, "_TOKEN")
		switch words := wordsOf(name); {
		case matches(signingWords, words) || !matches(registryWords, words) && !namesOwner(name, host):
			why = "it is not named like a registry's token"
		case !r.accept(Choice{Host: host, Variable: name}, file.InProject, isUsual):
			why = "a sandbox can write that file"
		}
		// A variable that is not set gives nothing away, and the setting may have a default.
		if why == "" || r.Host.Env.Get(name) == "" {
			continue
		}
		problem := fmt.Sprintf("$%s, which the project's %s names for %s, is not lent, since %s; to lend it, name it in your ~/%s",
			name, file.InProject, host, why, file.Path)
		if slices.Contains(r.Lent, host) && !slices.Contains(r.Unread, problem) {
			r.Unread = append(r.Unread, problem)
		}
		return false
	}
	return true
}

// addressNamed returns the registry that a manager's settings have under a secret's name, or nil.
// For a secret of the user's, their own address goes before the project's.
func (r *reader) addressNamed(m toolchain.Manager, name string, inProject bool) *url.URL {
	var named []address
	for _, a := range r.addresses {
		if a.manager == m.Name && a.name == name {
			named = append(named, a)
		}
	}
	if i := slices.IndexFunc(named, func(a address) bool { return inProject || !a.inProject }); i >= 0 {
		return named[i].URL
	}
	for _, a := range named {
		choice := Choice{Host: hostOf(a.URL), Name: name}
		if name == "" {
			choice.Manager = m.Name
		}
		// Without an address, a secret with a name would serve every lent registry.
		if r.accept(choice, a.file, name != "") {
			return a.URL
		}
	}
	return nil
}

var manifestFormats = map[string]toolchain.Format{".xml": toolchain.XML, ".toml": toolchain.TOML}

// readManifests notes where the project's pom.xml, pyproject.toml and the like have the registries that they call by a name.
func (r *reader) readManifests() {
	for _, name := range toolchain.All(func(m toolchain.Manager) string { return m.Manifests }) {
		format, isData := manifestFormats[path.Ext(name)]
		if !isData || r.Tree == "" {
			continue
		}
		data, _ := readBelow(r.Tree, name) // a missing file names no registry
		manifest, _ := parse(format, data) // nor does a broken one
		filter(setting{value: manifest}, func(s setting) any {
			text, _ := s.value.(string)
			at, err := parseAddress(text)
			// A repository that is only published to may have the name of one that a parent POM downloads from.
			if err == nil && isWeb(at) && s.key() == "url" && s.id != "" && !strings.Contains(s.path(), "distributionManagement") {
				r.accept(Choice{Host: hostOf(at), Name: nameOf(s)}, name, true)
			}
			return nil
		})
	}
}

// hostsFor returns the registries that the project has under a name.
func (r *reader) hostsFor(name string) (hosts []string) {
	for _, choice := range r.Choices {
		if name != "" && choice.Name == name {
			hosts = append(hosts, choice.Host)
		}
	}
	return hosts
}
