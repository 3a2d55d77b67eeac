package sshgw

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	gossh "golang.org/x/crypto/ssh"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
)

// WorkspaceVariable starts a session in the workspace instead of the home, if a client sends it with any value.
const WorkspaceVariable = "BERTH_IN_WORKSPACE"

// maxEnv bounds the variables that a client may send.
const maxEnv = 128

// session is one session channel (RFC 4254, section 6). Its fields belong to the
// goroutine that reads the channel's requests.
type session struct {
	*connection
	channelRequest channelRequest
	channel        gossh.Channel

	command guest.Command
	// run is set by the request that starts something, and is called after the reply.
	run     func()
	started bool
	process *guest.Process
	hangup  func()
}

func (c *connection) serveSession(request channelRequest) {
	c.sandbox.CatchUp(c.ctx)
	channel, requests, err := request.Accept()
	if err != nil {
		return
	}
	s := &session{connection: c, channelRequest: request, channel: channel, hangup: func() {}}
	defer c.sandbox.Edited()
	s.command.TerminalVariable, s.command.ForeignLocale = "SSH_TTY", true
	// Shells and tools look at these to tell that they are remote.
	s.command.Env = protocol.Env{"SSH_CLIENT=127.0.0.1 0 22", "SSH_CONNECTION=127.0.0.1 0 127.0.0.1 22"}
	for req := range requests {
		_ = req.Reply(s.handle(req), nil) // fails only if the client has gone
		if s.run != nil {
			go s.run()
			s.run, s.started = nil, true
		}
	}
	s.hangup()
	_ = channel.Close()
}

func (s *session) handle(req *gossh.Request) bool {
	var text struct{ Value string }
	hasText := gossh.Unmarshal(req.Payload, &text) == nil
	switch {
	case req.Type == "window-change":
		return s.resize(req.Payload)
	case req.Type == "signal":
		return hasText && s.process != nil && s.process.Signal("SIG"+text.Value) == nil
	case req.Type == "eow@openssh.com":
		return s.process != nil && s.process.CloseOutput() == nil
	case s.started:
		return false
	case req.Type == "env":
		return s.setEnv(req.Payload)
	case req.Type == "auth-agent-req@openssh.com" && s.forwardAgent(s.channelRequest) != "":
		s.command.Env = s.command.Env.With("SSH_AUTH_SOCK=" + s.agent)
		return true
	case req.Type == "pty-req":
		return s.requestTerminal(req.Payload)
	case req.Type == "shell":
		s.command.Login = true
		return s.startCommand()
	case req.Type == "exec" && hasText:
		s.command.Args = []string{s.channelRequest.guest.Shell(), "-c", text.Value}
		return s.startCommand()
	case req.Type == "subsystem" && text.Value == "sftp":
		return s.startSFTP()
	default:
		return false
	}
}

// setEnv accepts what Debian's sshd does, and git's protocol switch.
func (s *session) setEnv(payload []byte) bool {
	var v struct{ Name, Value string }
	if gossh.Unmarshal(payload, &v) != nil || len(s.command.Env) >= maxEnv ||
		strings.ContainsAny(v.Name, "=\x00") || strings.ContainsRune(v.Value, 0) {
		return false
	}
	switch {
	case v.Name == WorkspaceVariable:
		s.command.Dir = s.sandbox.Path("")
	case slices.Contains(clientVariables, v.Name):
		s.command.Env = s.command.Env.With(v.Name + "=" + v.Value)
	default:
		return false
	}
	return true
}

// clientVariables are those that a client may set. The locale's are named one by one, because most systems send all of LC_*
// to every host, and people use that to carry other things.
var clientVariables = strings.Fields(`LANG LC_ALL LC_ADDRESS LC_COLLATE LC_CTYPE LC_IDENTIFICATION LC_MEASUREMENT LC_MESSAGES
	LC_MONETARY LC_NAME LC_NUMERIC LC_PAPER LC_TELEPHONE LC_TIME LC_TERMINAL LC_TERMINAL_VERSION COLORTERM NO_COLOR GIT_PROTOCOL`)

func terminalSize(rows, cols uint32) *protocol.TerminalSize {
	return &protocol.TerminalSize{Rows: uint16(min(rows, math.MaxUint16)), Cols: uint16(min(cols, math.MaxUint16))}
}

func (s *session) requestTerminal(payload []byte) bool {
	var pty struct {
		Term                      string
		Cols, Rows, Width, Height uint32
		Modes                     string
	}
	if gossh.Unmarshal(payload, &pty) != nil || strings.ContainsRune(pty.Term, 0) {
		return false
	}
	s.command.Terminal, s.command.Modes = terminalSize(pty.Rows, pty.Cols), []byte(pty.Modes)
	if pty.Term != "" {
		s.command.Env = s.command.Env.With("TERM=" + pty.Term)
	}
	s.command.Terminfo = guest.Terminfo(s.userEnv, pty.Term)
	return true
}

func (s *session) resize(payload []byte) bool {
	var size struct{ Cols, Rows, Width, Height uint32 }
	if gossh.Unmarshal(payload, &size) != nil || s.command.Terminal == nil {
		return false
	}
	s.command.Terminal = terminalSize(size.Rows, size.Cols)
	return s.process == nil || s.process.Resize(*s.command.Terminal) == nil
}

// Errors in writing to the channel are dropped below: they mean that the client has gone.

func (s *session) startCommand() bool {
	s.command.AwaitOutput = true
	process, err := s.channelRequest.guest.Start(s.ctx, s.command)
	if err != nil {
		return s.refuse(err)
	}
	// As with OpenSSH, a command outlives its channel; it just loses its terminal or pipes.
	s.process, s.hangup = process, func() {
		_ = process.Hangup()
		_ = process.Close()
	}
	onTerminal := s.command.Terminal != nil
	s.run = func() {
		go func() {
			_, _ = io.Copy(process.Stdin(), s.channel)
			if !onTerminal {
				_ = process.Stdin().Close()
			}
		}()
		// A failed write must not close the stream before the hangup, or the guest would kill the command.
		status, err := process.Wait(lossy{s.channel}, lossy{s.channel.Stderr()})
		s.exit(status, err)
	}
	return true
}

// lossy hides the failures of a writer.
type lossy struct{ io.Writer }

func (w lossy) Write(p []byte) (int, error) {
	_, _ = w.Writer.Write(p)
	return len(p), nil
}

func (s *session) startSFTP() bool {
	files, err := s.channelRequest.guest.SFTP(s.ctx)
	if err != nil {
		return s.refuse(err)
	}
	s.hangup = func() { _ = files.Close() }
	s.run = func() {
		go func() {
			_, _ = io.Copy(files, s.channel)
			_ = files.CloseWrite()
		}()
		_, err := io.Copy(s.channel, files)
		s.exit(protocol.ExitStatus{}, err)
	}
	return true
}

func (s *session) refuse(err error) bool {
	_, _ = fmt.Fprintf(s.channel.Stderr(), "berth: %+q\r\n", err.Error())
	return false
}

// exit sends the status before it closes the channel; without one, scp fails with no message.
func (s *session) exit(status protocol.ExitStatus, err error) {
	switch {
	case err != nil:
		s.refuse(err)
	case status.Signal != "":
		_, _ = s.channel.SendRequest("exit-signal", false, gossh.Marshal(struct {
			Signal            string
			CoreDumped        bool
			Message, Language string
		}{Signal: strings.TrimPrefix(status.Signal, "SIG")}))
	default:
		_, _ = s.channel.SendRequest("exit-status", false, gossh.Marshal(struct{ Status uint32 }{uint32(status.ExitCode)}))
	}
	_ = s.channel.CloseWrite()
	_ = s.channel.Close()
}
