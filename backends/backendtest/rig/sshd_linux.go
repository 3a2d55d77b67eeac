package rig

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
)

// FreePort returns a port of the loopback on which nothing listens now.
func FreePort(t testing.TB) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(t, err)
	defer listener.Close()
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
}

// Listens reports whether a port of the loopback accepts a connection.
func Listens(port string) bool {
	conn, err := net.Dial("tcp", "127.0.0.1:"+port)
	return err == nil && conn.Close() == nil
}

// SSHD is OpenSSH's server on the loopback. Its one user, agent, has a home of its own.
type SSHD struct {
	// ClientConfig is the text of an ssh config that reaches it as the host "sshd".
	ClientConfig string
	Home, Port   string
}

// sshdScript gives sshd its own accounts and profile, in a mount namespace. It takes a directory and a command.
const sshdScript = `cd "$1"; shift; mount -t tmpfs tmpfs /run; mkdir /run/sshd
	mount --bind passwd /etc/passwd; mount --bind empty /etc/profile; [ ! -e /etc/bash.bashrc ] || mount --bind empty /etc/bash.bashrc
	exec "$@"`

// StartSSHD starts one, which ends with the test.
func StartSSHD(t testing.TB) SSHD {
	t.Helper()
	NeedRoot(t)
	tools, dir := Installed(t, "sshd"), TempDir(t)
	s := SSHD{Home: filepath.Join(dir, "home"), Port: FreePort(t)}
	Must(t, os.Mkdir(s.Home, 0o755))
	Must(t, os.Chown(s.Home, OrdinaryID, OrdinaryID))
	for _, key := range []string{"host_key", "key"} {
		Must(t, exec.Command(Tool(t, "ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", filepath.Join(dir, key)).Run())
	}
	// Its user must be able to run this, wherever the project lies.
	Must(t, exec.Command("cp", tools+"/usr/lib/openssh/sftp-server", dir).Run())
	config := fmt.Sprintf("ListenAddress 127.0.0.1:%s\nHostKey %s/host_key\nAuthorizedKeysFile %[2]s/key.pub\n"+
		"Subsystem sftp %[2]s/sftp-server\n", s.Port, dir) +
		"PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nPrintMotd no\nPrintLastLog no\nMaxSessions 200\n" +
		"AcceptEnv LANG LC_* GIT_PROTOCOL\n"
	for option, program := range map[string]string{"SshdSessionPath": "sshd-session", "SshdAuthPath": "sshd-auth"} {
		if path := tools + "/usr/lib/openssh/" + program; Exists(path) {
			config += option + " " + path + "\n"
		}
	}
	WriteFile(t, dir+"/config", config)
	WriteFile(t, dir+"/empty", "")
	WriteFile(t, dir+"/passwd",
		fmt.Sprintf("root:*:0:0::/:/bin/false\nsshd:*:65533:65533::/:/bin/false\nagent:*:%d:%[1]d::%s:/bin/bash\n", OrdinaryID, s.Home))
	WriteFile(t, dir+"/known_hosts", "sshd "+ReadFile(t, dir+"/host_key.pub"))
	s.ClientConfig = fmt.Sprintf("Host sshd\n HostName 127.0.0.1\n Port %s\n User agent\n IdentityFile %s/key\n IdentitiesOnly yes\n",
		s.Port, dir) +
		" HostKeyAlias sshd\n UserKnownHostsFile " + dir + "/known_hosts\n PreferredAuthentications publickey\n UpdateHostKeys no\n"
	cmd := exec.Command(Tool(t, "unshare"), "--mount", "--pid", "--fork", "--kill-child", "sh", "-ec", sshdScript, "sh", dir,
		tools+"/usr/sbin/sshd", "-D", "-f", dir+"/config", "-E", dir+"/log")
	cmd.Env, cmd.Stderr = []string{"PATH=/usr/bin:/bin"}, os.Stderr
	Must(t, cmd.Start())
	t.Cleanup(func() {
		_, _ = cmd.Process.Kill(), cmd.Wait()
		if log, _ := os.ReadFile(dir + "/log"); t.Failed() {
			t.Logf("the end of sshd's log:\n%s", log[max(0, len(log)-500):])
		}
	})
	Eventually(t, "sshd listens", func() bool { return Listens(s.Port) })
	return s
}
