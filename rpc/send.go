package rpc

import (
	"bufio"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"github.com/berth/berth/rpc/internal/spool"
	"github.com/berth/berth/rpc/internal/wire"
	"github.com/berth/berth/rpc/protocol"
)

// maxUnspooled is the size up to which a message is sent from memory if the spool has no room, as on a full disk.
const maxUnspooled = 1 << 20

// attachment is a member of a result that is too large to be in memory. It is encoded as it is sent.
type attachment struct {
	name   string
	data   *spool.Buffer
	encode func(out io.Writer, data *spool.Buffer) error
}

// attach returns a buffer that takes the place of a member of the call's result.
func (c *call) attach(name string, encode func(io.Writer, *spool.Buffer) error) *spool.Buffer {
	data := c.spool.NewBuffer()
	c.cleanups = append(c.cleanups, data.Close)
	c.attachments = append(c.attachments, attachment{name, data, encode})
	return data
}

func asBase64(out io.Writer, data *spool.Buffer) error {
	encoder := base64.NewEncoder(base64.StdEncoding, out)
	if err := copyAll(encoder, data); err != nil {
		return err
	}
	return encoder.Close()
}

// asText gives what json.Marshal would for the whole, without the quotes.
func asText(out io.Writer, data *spool.Buffer) error {
	in := bufio.NewReaderSize(data.Reader(), int(min(data.Size()+1, 32<<10)))
	for {
		part, err := in.Peek(in.Size())
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		// A character that is cut off waits for the next part.
		for start := len(part) - 1; err == nil && start > len(part)-utf8.UTFMax; start-- {
			if !utf8.FullRune(part[start:]) {
				part = part[:start]
				break
			}
		}
		quoted, _ := json.Marshal(string(part)) // any string can be
		if _, writeErr := out.Write(quoted[1 : len(quoted)-1]); writeErr != nil || err != nil {
			return writeErr
		}
		_, _ = in.Discard(len(part)) // it has been read
	}
}

// outgoing is a message that is ready to be sent.
type outgoing struct {
	parts   []func(io.Writer) error
	size    int64
	release func()
}

func (m *outgoing) addText(text string) {
	m.parts = append(m.parts, func(out io.Writer) error {
		_, err := io.WriteString(out, text)
		return err
	})
}

// prepare encodes the last member of a message and spools it, so that the caller holds none of it while it waits for the client.
func (c *connection) prepare(head string, value any, attachments ...attachment) (*outgoing, error) {
	encoded, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	m := &outgoing{release: func() {}}
	m.addText(head)
	if len(attachments) > 0 {
		err = m.addWithAttachments(string(encoded), attachments)
	} else {
		err = m.addSpooled(c.spool.NewBuffer(), encoded)
	}
	m.addText("}")
	if err == nil {
		err = m.writeTo((*counter)(&m.size))
	}
	if err == nil {
		err = wire.CheckSize(m.size)
	}
	if err != nil {
		m.release()
		return nil, err
	}
	return m, nil
}

func (m *outgoing) addSpooled(buffer *spool.Buffer, encoded []byte) error {
	m.release = buffer.Close
	_, _ = buffer.Write(encoded) // Finish returns its failure
	switch err := buffer.Finish(); {
	case err == nil:
		m.parts = append(m.parts, func(out io.Writer) error { return copyAll(out, buffer) })
	case len(encoded) <= maxUnspooled:
		m.addText(string(encoded))
	default:
		return err
	}
	return nil
}

// addWithAttachments adds an object, in which each attachment takes the place of a member's value. They must be in its order.
func (m *outgoing) addWithAttachments(object string, attachments []attachment) error {
	done := 0
	for _, a := range attachments {
		if err := a.data.Finish(); err != nil {
			return err
		}
		member := gjson.Get(object, a.name)
		m.addText(object[done:member.Index] + `"`)
		m.parts = append(m.parts, func(out io.Writer) error { return a.encode(out, a.data) })
		m.addText(`"`)
		done = member.Index + len(member.Raw)
	}
	m.addText(object[done:])
	return nil
}

func (m *outgoing) writeTo(out io.Writer) error {
	for _, part := range m.parts {
		if err := part(out); err != nil {
			return err
		}
	}
	return nil
}

// copyAll gives io.Copy the size, which keeps it from allocating 32 KiB for a small message.
func copyAll(out io.Writer, data *spool.Buffer) error {
	_, err := io.CopyN(out, data.Reader(), data.Size())
	return err
}

type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

// send blocks while the client is not reading. A failure means that the client has gone.
func (c *connection) send(m *outgoing) {
	defer m.release()
	_ = c.objects.WriteFrame(m.size, m.writeTo)
}

// prepareReply is nil only if not even an error can be sent.
func (c *call) prepareReply(result any, err error) *outgoing {
	head := `{"jsonrpc":"2.0","id":` + string(c.req.ID)
	var m *outgoing
	if err == nil {
		m, err = c.prepare(head+`,"result":`, result, c.attachments...)
	}
	// The first error may itself be too large.
	for tries := 0; err != nil && tries < 2; tries++ {
		m, err = c.prepare(head+`,"error":`, wire.EncodeError(err))
	}
	return m
}

// notify blocks while the client is not reading, so it is for goroutines that serve this client alone.
func notify[P any](c *connection, method protocol.Notification[P], params P) {
	m, err := c.prepare(`{"jsonrpc":"2.0","method":"`+method.Method+`","params":`, params)
	if err != nil {
		// A client must not go on with a hole in what it has heard.
		c.Log.Error("could not send a notification, and dropped the client", "method", method.Method, "error", err)
		c.drop()
		return
	}
	c.send(m)
}

// notifyEncoded is notify for params that are JSON already.
func (c *connection) notifyEncoded(method string, params []byte) {
	if len(params) > maxUnspooled {
		notify(c, protocol.Notification[json.RawMessage]{Method: method}, params)
		return
	}
	// A failure means that the client has gone.
	_ = c.objects.WriteParts([]byte(`{"jsonrpc":"2.0","method":"`+method+`","params":`), params, []byte("}"))
}
