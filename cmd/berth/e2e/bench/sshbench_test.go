//go:build linux

package bench_test

import (
	"cmp"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

func BenchmarkSSH(b *testing.B) {
	const same, size = "KexAlgorithms curve25519-sha256\nCiphers aes128-gcm@openssh.com\n", 1 << 30
	w := e2e.NewWorld(b, "native")
	peer := w.RemoteOf("sshd", same+rig.StartSSHD(b).ClientConfig)
	ours := w.RemoteOf(w.Create("fix", "mountless").SSHHost, same+w.OK("ssh-config"))
	zeros := w.Home + "/zeros"
	rig.Must(b, cmp.Or(os.WriteFile(zeros, nil, 0o644), os.Truncate(zeros, size)))
	both := func(rounds int, script, input string) []time.Duration {
		on := func(r e2e.Remote) func() time.Duration {
			return func() time.Duration {
				file, err := os.Open(input)
				rig.Must(b, err)
				defer file.Close()
				cmd := r.SSH(script)
				cmd.Stdin = file
				return e2e.Timed(func() { rig.Must(b, cmd.Run()) })
			}
		}
		return inTurns(rounds, on(peer), on(ours))
	}
	for b.Loop() {
		t := both(31, "true", os.DevNull)
		compared(b, "`ssh HOST true`", ms(t[1]), "sshd", ms(t[0]), atMost(0.7))
		t = both(5, fmt.Sprint("head -c ", size, " /dev/zero"), os.DevNull)
		compared(b, "Download by SSH", rate(size/t[1].Seconds()), "sshd", rate(size/t[0].Seconds()), atLeast(0.8))
		t = both(5, "cat >/dev/null", zeros)
		compared(b, "Upload by SSH", rate(size/t[1].Seconds()), "sshd", rate(size/t[0].Seconds()), noGoal)
	}
}
