package microvm

import (
	"io"
	"time"

	"github.com/libp2p/go-yamux/v5"

	"github.com/berth/berth/backends/guest/stream"
)

// The machine has one serial port, on which a new connection could not be told from the rest of the last. So it stays
// joined to the supervisor, and each connection of a host is a stream on it, whose first byte says what it is for.
const (
	// forUser and forRoot lead to a guest.
	forUser, forRoot = 'u', 'r'
	// forPing is echoed, and forStop shuts the machine down.
	forPing, forStop = 'p', 's'
)

// linkWindow is that of a guest's own streams, several times over.
const linkWindow = 4 << 20

// openLink is for both ends. The init opens streams only to ask for the time.
func openLink(port io.ReadWriteCloser, inside bool) (*yamux.Session, error) {
	config := yamux.DefaultConfig()
	config.LogOutput, config.EnableKeepAlive, config.MeasureRTTInterval = io.Discard, false, 24*time.Hour
	config.InitialStreamWindowSize, config.MaxStreamWindowSize = linkWindow, linkWindow
	if inside {
		return yamux.Server(stream.Timeless{ReadWriteCloser: port}, config, nil)
	}
	config.MaxIncomingStreams = 2
	return yamux.Client(stream.Timeless{ReadWriteCloser: port}, config, nil)
}
