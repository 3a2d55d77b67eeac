package sshgw

import (
	"crypto/ed25519"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/moby/sys/atomicwriter"
	gossh "golang.org/x/crypto/ssh"
)

const (
	hostKeyFile   = "host_key"
	clientKeyFile = "client_key"
)

// keys are the gateway's own, and the only one that it lets in.
type keys struct{ host, client gossh.Signer }

func (g *Gateway) loadKeys() (keys, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := os.MkdirAll(g.config.Dir, 0o700); err != nil {
		return keys{}, err
	}
	host, hostErr := loadKey(filepath.Join(g.config.Dir, hostKeyFile))
	client, clientErr := loadKey(filepath.Join(g.config.Dir, clientKeyFile))
	return keys{host, client}, errors.Join(hostErr, clientErr)
}

func loadKey(path string) (gossh.Signer, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		text, err = makeKey(path)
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

func makeKey(path string) ([]byte, error) {
	_, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	block, err := gossh.MarshalPrivateKey(private, "berth")
	if err != nil {
		return nil, err
	}
	text := pem.EncodeToMemory(block)
	return text, atomicwriter.WriteFile(path, text, 0o600)
}
