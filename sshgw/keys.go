package sshgw

import (
	"crypto/ed25519"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gliderlabs/ssh"
	"github.com/moby/sys/atomicwriter"
	gossh "golang.org/x/crypto/ssh"
)

// Each sandbox has a key of its own, under its SSH host name. The comment of the
// public half is the sandbox's id, so that a later one of that name gets another key.
const keysDir = "keys"

func (g *Gateway) file(name ...string) string {
	return filepath.Join(append([]string{g.config.Dir}, name...)...)
}

func (g *Gateway) hostKey() (gossh.Signer, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	path := g.file("host_key")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return makeKey(path)
	}
	if err != nil {
		return nil, err
	}
	signer, err := gossh.ParsePrivateKey(text)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged, and can be deleted: %w", path, err)
	}
	return signer, nil
}

func makeKey(path string) (gossh.Signer, error) {
	_, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	block, err := gossh.MarshalPrivateKey(private, "berth")
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if err := atomicwriter.WriteFile(path, pem.EncodeToMemory(block), 0o600); err != nil {
		return nil, err
	}
	return gossh.NewSignerFromKey(private)
}

// authorized returns the key that opens a sandbox, or nil.
func (g *Gateway) authorized(host, id string) gossh.PublicKey {
	text, _ := os.ReadFile(g.file(keysDir, host+".pub")) // what cannot be read opens nothing
	if key, comment, _, _, err := gossh.ParseAuthorizedKey(text); err == nil && comment == id {
		return key
	}
	return nil
}

func (g *Gateway) opens(offered gossh.PublicKey, sandbox Sandbox) bool {
	return ssh.KeysEqual(offered, g.authorized(sandbox.SSHHost(), sandbox.ID()))
}

// authorize makes a sandbox's key unless it has one.
func (g *Gateway) authorize(sandbox Sandbox) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	path := g.file(keysDir, sandbox.SSHHost())
	if _, err := os.Stat(path); err == nil && g.authorized(sandbox.SSHHost(), sandbox.ID()) != nil {
		return nil
	}
	// A crash must not leave halves of two keys.
	if err := os.RemoveAll(path + ".pub"); err != nil {
		return err
	}
	key, err := makeKey(path)
	if err != nil {
		return err
	}
	line := gossh.MarshalAuthorizedKey(key.PublicKey())
	return update(path+".pub", fmt.Sprintf("%s %s\n", line[:len(line)-1], sandbox.ID()))
}

// Revoke deletes the key of a sandbox that is giving up its name.
func (g *Gateway) Revoke(host, id string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.authorized(host, id) != nil {
		// A key that is left opens no other sandbox.
		_ = os.Remove(g.file(keysDir, host))
		_ = os.Remove(g.file(keysDir, host+".pub"))
	}
}
