package sshgw_test

import (
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/sshgw"
)

func TestAClientThatNeverLogsInIsCutOff(t *testing.T) {
	gateway := sshgw.New(sshgw.Config{Dir: t.TempDir(), HandshakeTimeout: 200 * time.Millisecond})
	listener, err := gateway.Listen(t.Context(), 0)
	if err != nil {
		t.Fatal(err)
	}
	conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", listener.Port))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	if said, err := io.ReadAll(conn); err != nil || !strings.HasPrefix(string(said), "SSH-2.0-") {
		t.Errorf("got %q, %v", said, err)
	}
}
