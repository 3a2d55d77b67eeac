package backendtest

import (
	"errors"
	"io"
	"net"
	"strings"
	"testing/iotest"

	"github.com/pkg/sftp"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

func files(b *Box) {
	ctx, g, dir := b.Context(), b.Guest, guest.Home+"/new"
	wantKind := func(err error, kind protocol.Kind) {
		b.Helper()
		if !protocol.IsKind(err, kind) {
			b.Errorf("got %v, want an error of kind %s", err, kind)
		}
	}
	_, err := g.Write(ctx, dir+"/file", strings.NewReader("first"))
	rig.Must(b, err)
	b.Sh("cd ~/new; chmod 750 file; ln -s file link; mkfifo pipe")
	info, err := g.Write(ctx, dir+"/link", strings.NewReader("0123\x00\xff6789"))
	if err != nil || info.Mode != 0o750 || info.Size != 10 {
		b.Errorf("writing through a link: %+v, %v", info, err)
	}
	if _, err := g.Write(ctx, dir+"/file", io.MultiReader(strings.NewReader("half"), iotest.ErrReader(errors.New("cut")))); err == nil {
		b.Error("a write that was cut short succeeded")
	}
	for _, c := range []struct {
		offset, length int64
		want           string
		eof            bool
	}{{0, 99, "0123\x00\xff6789", true}, {3, 3, "3\x00\xff", false}, {8, 2, "89", true}, {20, 1, "", true}} {
		if got, err := g.Read(ctx, dir+"/file", c.offset, c.length); err != nil || string(got.Data) != c.want || got.EOF != c.eof {
			b.Errorf("reading %+v: %+v, %v", c, got, err)
		}
	}
	_, err = g.Read(ctx, dir+"/pipe", 0, 1)
	wantKind(err, protocol.KindFailed)

	listing, err := g.List(ctx, dir)
	if e := listing.Entries; err != nil || len(e) != 3 || e[0].Type != protocol.FileRegular ||
		e[1].Target != "file" || e[2].Type != protocol.FileOther {
		b.Errorf("the listing is %+v, %v", listing, err)
	}
	wantKind(g.Rename(ctx, dir+"/pipe", dir+"/file", false), protocol.KindAlreadyExists)
	rig.Must(b, g.Rename(ctx, dir+"/file", dir+"/pipe", true))
	if g.Remove(ctx, dir, false) == nil {
		b.Error("removed a directory that is not empty")
	}
	rig.Must(b, g.Remove(ctx, dir, true))
	_, err = g.Stat(ctx, dir)
	wantKind(err, protocol.KindNotFound)
}

func serveSFTP(b *Box) {
	conn, err := b.Guest.SFTP(b.Context())
	rig.Must(b, err)
	client, err := sftp.NewClientPipe(conn, conn)
	rig.Must(b, err)
	defer client.Close()
	file, err := client.Create("by-sftp")
	rig.Must(b, err)
	_, err = io.WriteString(file, "content")
	rig.Must(b, errors.Join(err, file.Close()))
	b.Want("cat ~/by-sftp", "content")
}

// dialAndListen sends a connection in through Dial and back out through Listen.
func dialAndListen(b *Box) {
	const address = "127.0.0.1:80"
	endless := make(chan error, 1)
	answer := func(conn net.Conn) {
		defer conn.Close()
		question, _ := io.ReadAll(conn)
		_, err := conn.Write(append([]byte("re: "), question...))
		for string(question) == "more" && err == nil {
			if _, err = conn.Write(make([]byte, 1<<16)); err != nil {
				endless <- err
			}
		}
	}
	ask := func(question string) string {
		conn, err := b.Guest.Dial(b.Context(), "tcp", address)
		rig.Must(b, err)
		defer conn.Close()
		_, err = io.WriteString(conn, question)
		rig.Must(b, errors.Join(err, conn.CloseWrite()))
		reply, err := io.ReadAll(io.LimitReader(conn, 8))
		rig.Must(b, err)
		return string(reply)
	}
	for range 2 {
		rig.Must(b, b.Guest.Listen(b.Context(), address, answer))
		if got := ask("hi"); got != "re: hi" {
			b.Errorf("the reply after a half-close is %q", got)
		}
		// A peer that sends for ever must hear that nobody listens any more.
		ask("more")
		b.Log("the sender stopped with:", <-endless)
		rig.Must(b, b.Guest.Close())
		b.Guest = b.connect(nil)
	}
}
