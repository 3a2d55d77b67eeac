package session

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/berth/berth/backends/guest"
	"github.com/berth/berth/rpc/protocol"
	"github.com/berth/berth/session/internal/egress"
	"github.com/berth/berth/session/internal/store"
)

const (
	// Root has a bundle of its own, which the sandbox's user cannot change.
	userBundle, rootBundle = guest.OwnDir + "/ca-certificates.crt", "/etc/berth/ca-certificates.crt"
	maxBundle              = 4 << 20
)

// localAuthorities are where an administrator adds to those of the host's system, which an image knows nothing of.
var localAuthorities = []string{"/usr/local/share/ca-certificates/*.crt", "/etc/pki/ca-trust/source/anchors/*"}

// gatherSecrets takes from the caller what an instance needs and its record must not hold. old are the last instance's.
func (r *Registry) gatherSecrets(caller Caller, o settings, old store.Secrets) (next store.Secrets, err error) {
	next = store.Secrets{FlagEnv: old.FlagEnv, Salt: old.Salt, Keys: map[string]string{}}
	if next.Salt == "" {
		next.Salt = rand.Text()
	}
	if next.Env, err = caller.resolveEnv(o.Env, old.Env); err != nil {
		return next, err
	}
	if next.Proxies, err = egress.ProxyVariables(caller.env); err != nil {
		return next, err
	}
	for _, service := range o.services {
		if key, set := caller.env.Lookup(service.KeyEnv); set {
			next.Keys[service.Name] = key
		} else {
			next.Keys[service.Name] = old.Keys[service.Name]
		}
	}
	if len(o.GitCredentials) > 0 {
		next.HelperEnv = helperEnv(caller.env)
	}
	next.Certificates, err = r.gatherCertificates(caller, o)
	return next, err
}

func (r *Registry) gatherCertificates(caller Caller, o settings) (string, error) {
	var files [][]byte
	for _, name := range o.file.Network.CACerts {
		text, err := readCertificates(caller.absolute(name, o.file.tree))
		if err != nil {
			return "", protocol.Errorf(protocol.KindInvalidConfig, "read ca_certs: %v", err)
		}
		files = append(files, text)
	}
	for _, variable := range egress.CertificateVariables {
		if name := caller.env.Get(variable); name != "" {
			text, err := readCertificates(caller.absolute(name, caller.dir))
			if files = append(files, text); err != nil {
				r.onHost(caller).Warn(fmt.Sprintf("your %s is not passed on: %v", variable, err))
			}
		}
	}
	var patterns []string
	for _, dir := range filepath.SplitList(caller.env.Get("SSL_CERT_DIR")) {
		patterns = append(patterns, filepath.Join(caller.absolute(dir, caller.dir), "*"))
	}
	if !showsHostTools(o.backend, o.Image) {
		patterns = append(patterns, localAuthorities...)
	}
	for _, pattern := range patterns {
		names, _ := filepath.Glob(pattern)
		for _, name := range names {
			text, _ := readCertificates(name) // other files may lie there
			files = append(files, text)
		}
	}
	return string(egress.Certificates(files...)), nil
}

func readCertificates(name string) ([]byte, error) {
	file, err := os.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a file", name)
	}
	text, err := io.ReadAll(io.LimitReader(file, maxBundle))
	if text = egress.Certificates(text); err == nil && len(text) == 0 {
		err = fmt.Errorf("%s has no certificate in PEM form", name)
	}
	return text, err
}

// installCertificates writes a bundle of the sandbox's own authorities and the user's, since most programs take only one.
func installCertificates(ctx context.Context, client *guest.Client, secrets store.Secrets, bundle string) error {
	if secrets.Certificates == "" {
		return nil
	}
	var system protocol.ReadResult
	for _, name := range egress.SystemBundles {
		if len(system.Data) == 0 {
			system, _ = client.Read(ctx, name, 0, maxBundle) // a system has one of them at most
		}
	}
	_, err := client.Write(ctx, bundle, bytes.NewReader(egress.Certificates(system.Data, []byte(secrets.Certificates))))
	// apt reads none of the variables.
	const aptSettings = "/etc/apt/apt.conf.d"
	if _, noApt := client.Stat(ctx, aptSettings); err == nil && noApt == nil && bundle == rootBundle {
		_, err = client.Write(ctx, aptSettings+"/00berth", strings.NewReader(`Acquire::https::CaInfo "`+bundle+"\";\n"))
	}
	if err != nil {
		return fmt.Errorf("install your CA certificates: %w", err)
	}
	return nil
}
