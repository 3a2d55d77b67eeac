package cli

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/backends/backendtest/rig"
)

// stringsIn lists the string literals of the program's source below a directory.
func stringsIn(t *testing.T, dir string) (texts []string) {
	rig.Must(t, filepath.WalkDir(rig.Source(dir), func(name string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			if literal, ok := node.(*ast.BasicLit); ok && literal.Kind == token.STRING {
				text, _ := strconv.Unquote(literal.Value)
				texts = append(texts, text)
			}
		}
		return nil
	}))
	return texts
}

// The scenarios run the remedies that they meet. This covers the verb and the flags of all the others.
func TestEveryCommandInAMessageCanBeParsed(t *testing.T) {
	command, value := regexp.MustCompile("`berth ([a-z][^`]*)`"), regexp.MustCompile(`%(\[\d\])?[.\d]*[a-z]`)
	found := 0
	for _, dir := range []string{"session", "rpc", "sshgw", "backends", "cmd/berth/internal"} {
		for _, match := range command.FindAllStringSubmatch(strings.Join(stringsIn(t, dir), "1 "), -1) {
			found++
			cmd, args, err := newRoot(Program{Backends: []string{"native", "docker"}}).Find(strings.Fields(value.ReplaceAllString(match[1], "1")))
			if err == nil {
				err = cmd.ParseFlags(args)
			}
			if err != nil || !cmd.HasParent() {
				t.Errorf("%s: %v", match[0], err)
			}
		}
	}
	if found < 50 {
		t.Errorf("only %d commands were found", found)
	}
}
