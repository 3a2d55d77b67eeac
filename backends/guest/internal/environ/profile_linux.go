package environ

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/backends"
)

// RoleRestore is the role in which the guest program must call Restore.
const RoleRestore = "restore-environment"

// shellsOwn are the variables that a shell keeps up to date, or that only a profile can set well.
var shellsOwn = []string{"_", "PWD", "OLDPWD", "SHLVL", "PS1", "PS2"}

// Restore is run at the end of a login shell's profile, with that shell's pid. It prints the commands that bring back each
// variable which the shell was started with and the profile has replaced. A list that the profile has only added to stays.
func Restore(args []string) error {
	if len(args) != 1 {
		return errors.New("this role needs the pid of a shell")
	}
	// Linux keeps a process's first environment here, whatever it has set since. A shell of another user's stays as it is.
	first, _ := os.ReadFile("/proc/" + args[0] + "/environ")
	isName := regexp.MustCompile(`^[A-Za-z_]\w*$`).MatchString
	for entry := range strings.SplitSeq(string(first), "\x00") {
		name, value, _ := strings.Cut(entry, "=")
		now := os.Getenv(name)
		isKept := strings.Contains(":"+now+":", ":"+value+":") || strings.Contains(" "+now+" ", " "+value+" ")
		if isName(name) && !isKept && !slices.Contains(shellsOwn, name) {
			// Without `command`, a variable that has been made read-only would end the shell.
			fmt.Printf("command export %s=%s 2>/dev/null\n", name, backends.ShellQuote(value))
		}
	}
	return nil
}
