package prompt

import (
	"strings"

	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/lazy"
)

// command is a shell script in which each key has become a variable, so that the shell never reads a value as code.
type command struct {
	written, script string
	keys            []string
}

func variable(key string) string { return "BERTH_ARG_" + key }

func (c *command) env(values map[string]string) (env protocol.Env) {
	for _, key := range c.keys {
		env = env.With(variable(key) + "=" + values[key])
	}
	return env
}

var wholeNumber = lazy.Regexp(`^-?\d+$`)

func parseCommand(written string, args map[string]string) (*command, error) {
	c := &command{written: written}
	var q quoting
	for _, p := range splitKeys(written) {
		if p.key == "" {
			q.scan(p.text)
			c.script += p.text
			continue
		}
		c.keys = append(c.keys, p.key)
		switch reference := "${" + variable(p.key) + "}"; {
		case strings.Contains(string(q), string(inSum)):
			// Some shells run commands that they find in a number.
			if value, given := args[p.key]; !wholeNumber().MatchString(value) && (given || p.key == SourceBranch || p.key == TargetBranch) {
				return nil, protocol.Errorf(protocol.KindInvalidParams, "%s is used in a sum, and must be a whole number", p.key)
			}
			c.script += reference
		case q.innermost() == '\'':
			c.script += `'"` + reference + `"'`
		case q.innermost() == '"':
			c.script += reference
		default:
			c.script += `"` + reference + `"`
		}
	}
	return c, nil
}

// quoting is the stack of what a shell has open: quotes, parentheses and sums.
type quoting []byte

const inSum = '+'

func (q quoting) innermost() byte {
	if len(q) == 0 {
		return 0
	}
	return q[len(q)-1]
}

func (q *quoting) scan(text string) {
	for i := 0; i < len(text); i++ {
		switch c, in := text[i], q.innermost(); {
		case c == in && (c == '\'' || c == '"'), c == ')' && (in == '(' || in == inSum):
			*q = (*q)[:len(*q)-1]
		case in == '\'':
		case c == '\\':
			i++
		case strings.HasPrefix(text[i:], "$(("):
			*q, i = append(*q, inSum, inSum), i+2
		case strings.HasPrefix(text[i:], "$("):
			*q, i = append(*q, '('), i+1
		case in != '"' && (c == '\'' || c == '"' || c == '('):
			*q = append(*q, c)
		}
	}
}
