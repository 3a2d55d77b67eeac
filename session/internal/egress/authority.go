package egress

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"slices"
	"sync"
	"time"
)

// A machine's clock may be a little behind the host's.
const clockSkew, authorityLife, leafLife = 24 * time.Hour, 20 * 365 * 24 * time.Hour, 360 * 24 * time.Hour

// NewAuthority makes the certificate and the key, in PEM, with which the host answers for hosts. One sandbox trusts it, and
// the key stays outside.
func NewAuthority(hosts []string) (string, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "berth registries", OrganizationalUnit: hosts},
		NotBefore: time.Now().Add(-clockSkew), NotAfter: time.Now().Add(authorityLife),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	private, keyErr := x509.MarshalPKCS8PrivateKey(key)
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})
	text = append(text, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})...)
	return string(text), errors.Join(err, keyErr)
}

// serverConfig is nil unless the authority was made for the host.
func serverConfig(authority, host string) *tls.Config {
	signer, err := tls.X509KeyPair([]byte(authority), []byte(authority))
	if err != nil || !slices.Contains(signer.Leaf.Subject.OrganizationalUnit, host) {
		return nil
	}
	leaf := sync.OnceValues(func() (*tls.Certificate, error) {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		if err != nil {
			return nil, err
		}
		template := &x509.Certificate{
			Subject: pkix.Name{CommonName: "berth registry"}, NotBefore: time.Now().Add(-clockSkew), NotAfter: time.Now().Add(leafLife),
			KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		}
		if address := net.ParseIP(host); address != nil {
			template.IPAddresses = []net.IP{address}
		} else {
			template.DNSNames = []string{host}
		}
		certificate, err := x509.CreateCertificate(rand.Reader, template, signer.Leaf, key.Public(), signer.PrivateKey)
		return &tls.Certificate{Certificate: [][]byte{certificate}, PrivateKey: key}, err
	})
	return &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return leaf() }}
}

// IsPublicRegistry reports whether a host is one of the usual ones, which need no help to be reached.
func IsPublicRegistry(host string) bool { return slices.Contains(presets["@packages"], host) }
