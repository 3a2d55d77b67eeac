package redact

import (
	"slices"
	"strings"

	"github.com/berth/berth/session/internal/lazy"
)

// minRandom is the length from which a word of letters and digits may be a key.
const minRandom = 16

var (
	privateKey = lazy.Regexp(`(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----\s*([A-Za-z0-9+/=\s\\:,-]{64,}?)-----END`)
	// assignment matches a name and its value in most languages, in a header and on a command line.
	assignment = lazy.Regexp(`([A-Za-z][\w-]*)\\?["']?(?:\s*[:=]\s*| )\\?["']?(?:(?:Bearer|Basic|[Tt]oken) )?([\w.+/=~-]{8,})`)
	webhook    = lazy.Regexp(`(?:hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot)([\w/:-]{20,})`)
	// randomRun is what a key is made of, and reference is how the agents' settings name a variable or a file.
	randomRun = lazy.Regexp(`[\w-]{16,}`)
	reference = lazy.Regexp(`^(?:(?:Bearer|Basic|[Tt]oken) )?(?:\$\w+|\$\{\w+(?::-)?\}|\{(?:env|file):[^}]+\})$`)
)

// IsReference reports whether a setting only says where its value is.
func IsReference(value string) bool { return reference().MatchString(value) }

// isRandom tells a key from a word, a path, and the name of a variable or a function.
func isRandom(value string) bool {
	hasLongPart := slices.ContainsFunc(strings.FieldsFunc(value, func(r rune) bool { return strings.ContainsRune("_-.", r) }),
		func(part string) bool { return len(part) >= 12 })
	return len(value) >= minRandom && digitChanges(value) >= 3 && hasLongPart && !strings.ContainsAny(value[:1], "/~.")
}

// Literals is Text for a file that is still to be read or run. It leaves examples and references alone, such as
// user:password@host and TOKEN=$1, and also finds a key by the name that it is given.
func Literals(text string, known []string) string {
	var spans []span
	for _, secret := range known {
		// A variable that is named like a secret may hold an ordinary word or a path.
		if len(secret) >= minRandom && !strings.ContainsAny(secret[:1], "/~") || isRandom(secret) {
			spans = appendSpans(spans, text, secret)
		}
	}
	spans = append(spans, prefixedTokens(text)...)
	// The look at the text spares most files the slow patterns.
	if strings.Contains(text, "PRIVATE KEY") {
		for _, found := range privateKey().FindAllStringSubmatchIndex(text, -1) {
			spans = append(spans, span{found[2], found[3]})
		}
	}
	at := 0
	for line := range strings.Lines(text) {
		for _, s := range literalsInLine(line) {
			spans = append(spans, span{at + s.from, at + s.to})
		}
		at += len(line)
	}
	return replace(text, spans)
}

// secretStems are in every name that isSecretName accepts for a key.
var secretStems = strings.Fields("key token secret pass pw auth bearer cred pat cookie jwt")

func literalsInLine(line string) (spans []span) {
	if strings.Contains(line, "://") {
		for _, found := range userinfo().FindAllStringSubmatchIndex(line, -1) {
			if password := line[max(0, found[4]):max(0, found[5])]; isPassword(password) {
				spans = append(spans, span{found[4], found[5]})
			} else if isRandom(line[found[2]:found[3]]) {
				spans = append(spans, span{found[2], found[3]})
			}
		}
		for _, found := range webhook().FindAllStringSubmatchIndex(line, -1) {
			spans = append(spans, span{found[2], found[3]})
		}
	}
	lower := strings.ToLower(line)
	if !slices.ContainsFunc(secretStems, func(stem string) bool { return strings.Contains(lower, stem) }) {
		return spans
	}
	// A value that is no secret may be the next name.
	for from := 0; ; {
		found := assignment().FindStringSubmatchIndex(line[from:])
		if found == nil {
			return spans
		}
		if isSecretName(line[from+found[2]:from+found[3]]) && isRandom(line[from+found[4]:from+found[5]]) {
			spans = append(spans, span{from + found[4], from + found[5]})
		}
		from += found[3]
	}
}

func isPassword(text string) bool {
	return text != "" && !strings.ContainsAny(text, "${}%*[") &&
		!slices.Contains(strings.Fields("password pass passwd pwd secret token postgres"), strings.ToLower(text))
}

// Strictly is for a value in which a secret is likely and has no name, such as the address of a server. It also hides
// every password, and every word that looks random.
func Strictly(value string, known []string) string {
	if IsReference(value) {
		return value
	}
	var spans []span
	for _, secret := range InEnv([]string{"_=" + value}) {
		if !strings.ContainsAny(secret, "${") {
			spans = appendSpans(spans, value, secret)
		}
	}
	for _, found := range randomRun().FindAllStringIndex(value, -1) {
		// The name of a package or a model has short parts.
		if slices.ContainsFunc(strings.Split(value[found[0]:found[1]], "-"), isRandom) || isUUID().MatchString(value[found[0]:found[1]]) {
			spans = append(spans, span{found[0], found[1]})
		}
	}
	for _, found := range userinfo().FindAllStringSubmatchIndex(value, -1) {
		if found[4] >= 0 && !strings.ContainsAny(value[found[4]:found[5]], "${") {
			spans = append(spans, span{found[4], found[5]})
		}
	}
	return Literals(replace(value, spans), known)
}

var (
	isUUID = lazy.Regexp(`[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}`)
	// namedWord matches a word such as --token=VALUE, NAME=VALUE or "Header: VALUE", also after a bracket or a quote.
	namedWord = lazy.Regexp(`(?s)^((?:\w*\()?["']?)(-*\b[A-Za-z][\w.-]*)(=|: +)(.+)$`)
)

// Arguments hides the secrets in the words of a command line, whatever they look like if an option's name gives them away.
func Arguments(words, known []string) []string {
	hidden := make([]string, len(words))
	for i, word := range words {
		afterOption := i > 0 && strings.HasPrefix(words[i-1], "-") && !strings.Contains(words[i-1], "=") && namesKey(words[i-1])
		switch named := namedWord().FindStringSubmatch(word); {
		case afterOption && !strings.HasPrefix(word, "-") && isLiteral(word):
			hidden[i] = Mark
		case named != nil && namesKey(named[2]) && isLiteral(named[4]):
			hidden[i] = named[1] + named[2] + named[3] + Mark
		default:
			hidden[i] = Literals(word, known)
		}
	}
	return hidden
}

// namesKey is false for the name of a variable that has the key, as in env_key or --token-env-var.
func namesKey(name string) bool {
	return isSecretName(name) && !variableName().MatchString(name)
}

var variableName = lazy.Regexp(`(?i:(^|[_-])env([_-](key|var|vars))?$)|Env(Var)?s?$`)

// isLiteral is false for a reference or a command, and for a number or a switch such as that of --max-tokens.
func isLiteral(value string) bool {
	value = strings.Trim(value, `"`)
	isSmallNumber := len(value) < minBare && strings.Trim(value, "0123456789") == ""
	return !IsReference(value) && !strings.HasPrefix(value, "$(") && !isSmallNumber && value != "true" && value != "false"
}

// IsSecretSetting reports whether a setting has a secret, to judge by its name.
func IsSecretSetting(name, value string) bool { return namesKey(name) && isLiteral(value) }
