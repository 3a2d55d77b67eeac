package redact

import (
	"net/url"
	"slices"
	"strings"
	"unicode"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

// minBare is the length from which a secret is hidden wherever it stands. A shorter one would match ordinary text.
const minBare = 8

var (
	// A secret's name has one of these words. Only the long ones count at the end of another word, as in PGPASSWORD.
	secretWord = lazy.Regexp(`^(KEY|PAT|PASS|PWD|PW|AUTH|AUTHORIZATION|BEARER|COOKIE|CREDS|SALT|JWT|WEBHOOK|` +
		`.*(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|(API|ACCESS|SECRET|PRIVATE|MASTER|LICENSE|SIGNING|AUTH|APP)KEY))S?\d*$`)
	// A name that ends in one of these says something about a secret, as TOKEN_TYPE does.
	describingWord = lazy.Regexp(
		`^(FILE|PATH|DIR|SOCK|TYPE|STYLE|MODE|METHOD|NAME|USER|USERNAME|HOST|DOMAIN|PROVIDER|FORMAT|ALGORITHM|HELPER|STORE|TTL|TIMEOUT|LIMIT)$`)
	word = lazy.Regexp(`[A-Z]?[a-z][a-z0-9]*|[A-Z0-9]+`)
	// pair matches a setting in a query or a connection string.
	pair = lazy.Regexp(`(?:^|[?&;\s])([\w.-]+)=("[^"]*"|'[^']*'|[^&;\s]+)`)
	// generated is the alphabet of random keys. A slash is left out, or paths would match.
	generated = lazy.Regexp(`^[A-Za-z0-9+_=]{24,}$`)
)

// InEnv returns the secrets in variables: the values of those that are named like a secret or look like one,
// and the passwords within addresses and connection strings.
func InEnv(env protocol.Env) (secrets []string) {
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		if name != "PWD" && isSecretName(name) || looksGenerated(value) {
			secrets = append(secrets, named(name, value)...)
		}
		for _, setting := range pair().FindAllStringSubmatch(value, -1) {
			if isSecretName(setting[1]) || setting[1] == "sig" {
				secrets = append(secrets, named(setting[1], strings.Trim(setting[2], `"'`))...)
			}
		}
		for _, found := range userinfo().FindAllStringSubmatch(value, -1) {
			// A token may stand where the user's name does. A password such as "postgres" is hidden only within its address.
			user, password := found[1], found[2]
			if password == "" && len(user) >= 2*minBare {
				secrets = append(secrets, user)
			} else if len(password) >= minBare && strings.Count(value, password) == 1 {
				decoded, _ := url.PathUnescape(password) // what is not encoded is there already
				secrets = append(secrets, password, decoded)
			}
		}
	}
	return secrets
}

func isSecretName(name string) bool {
	words := word().FindAllString(name, -1)
	for i := range words {
		words[i] = strings.ToUpper(words[i])
	}
	return slices.ContainsFunc(words, secretWord().MatchString) && !describingWord().MatchString(words[len(words)-1])
}

// looksGenerated is false for a commit's id, which has no capitals, and for names, which change between letters and digits seldom.
func looksGenerated(value string) bool {
	return digitChanges(value) >= 4 && generated().MatchString(value) && value != strings.ToLower(value) && value != strings.ToUpper(value)
}

func digitChanges(value string) (changes int) {
	for i := 1; i < len(value); i++ {
		if unicode.IsDigit(rune(value[i])) != unicode.IsDigit(rune(value[i-1])) {
			changes++
		}
	}
	return changes
}

// named returns the forms in which a secret value shows. Output is logged by line, so each line of a private key is one.
func named(name, value string) (forms []string) {
	switch value = strings.TrimSpace(value); {
	case len(value) >= minBare:
		forms = []string{value}
	case len(value) > len("false"):
		forms = []string{name + "=" + value}
	}
	for line := range strings.Lines(value) {
		if line = strings.TrimSpace(line); len(line) >= 2*minBare && !strings.HasPrefix(line, "-----") {
			forms = append(forms, line)
		}
	}
	return forms
}
