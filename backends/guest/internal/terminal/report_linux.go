package terminal

import (
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/backends/guest/internal/wire"
)

// reportVariable has the path of the socket on which a held terminal takes reports. A report is a state, a newline and a text.
const reportVariable = "BERTH_REPORT"

const (
	// reportTimeout bounds one report, for which an agent waits.
	reportTimeout = 2 * time.Second
	// maxHookInput bounds the JSON that an agent gives to a hook.
	maxHookInput = 16 << 20
)

// Report is guest.RoleReport. It succeeds even if nobody listens, since an agent would show the user a failed hook.
func Report(args []string) error {
	if len(args) == 0 {
		return errors.New("a report needs a state")
	}
	input, _ := io.ReadAll(io.LimitReader(os.Stdin, maxHookInput)) // the state counts without a text
	text := ""
	for _, path := range args[1:] {
		if text == "" {
			text = gjson.GetBytes(input, path).String()
		}
	}
	if wire.State(args[0]) == wire.StateEnded {
		text = text[max(0, len(text)-wire.MaxReportText):]
	}
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: os.Getenv(reportVariable), Net: "unix"})
	if err != nil {
		return nil
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(reportTimeout))
	_, _ = io.WriteString(conn, args[0]+"\n"+bounded(text))
	_ = conn.CloseWrite()
	// Waiting for the terminal to take this report keeps the next one behind it.
	_, _ = io.Copy(io.Discard, conn)
	return nil
}

// bounded returns a text that JSON will carry at its length.
func bounded(text string) string {
	return strings.ToValidUTF8(text[:min(len(text), wire.MaxReportText)], "")
}

// listenForReports makes a socket at a place that checkpoints leave out. Closing it removes it.
func listenForReports() (net.Listener, error) {
	return net.Listen("unix", "/tmp/.berth-report-"+rand.Text())
}

// takeReports reads them one at a time, until the listener is closed.
func takeReports(listener net.Listener, take func(wire.State, string)) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(reportTimeout)
			continue
		}
		_ = conn.SetDeadline(time.Now().Add(reportTimeout))
		report, err := io.ReadAll(io.LimitReader(conn, 2*wire.MaxReportText))
		if state, text, found := strings.Cut(string(report), "\n"); err == nil && found {
			take(wire.State(state), bounded(text))
		}
		_ = conn.Close()
	}
}
