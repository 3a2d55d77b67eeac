package egress

import (
	"bytes"
	"encoding/pem"
	"slices"

	"github.com/berth/berth/rpc/protocol"
)

// CertificateVariables each name a file of authorities for some program to trust.
var CertificateVariables = []string{
	"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE",
}

// SystemBundles are where Linux systems keep the authorities that they trust.
var SystemBundles = []string{"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}

// CertificateEnv points programs at a bundle.
func CertificateEnv(bundle string) (env protocol.Env) {
	for _, name := range CertificateVariables {
		env = append(env, name+"="+bundle)
	}
	return env
}

// Certificates returns those of some PEM files, each once. A private key that lies among them is left out.
func Certificates(files ...[]byte) []byte {
	var blocks [][]byte
	for _, rest := range files {
		rest = bytes.TrimPrefix(rest, []byte("\ufeff"))
		for {
			var block *pem.Block
			if block, rest = pem.Decode(rest); block == nil {
				break
			}
			if block.Type == "CERTIFICATE" {
				blocks = append(blocks, pem.EncodeToMemory(&pem.Block{Type: block.Type, Bytes: block.Bytes}))
			}
		}
	}
	slices.SortFunc(blocks, bytes.Compare)
	return bytes.Join(slices.CompactFunc(blocks, bytes.Equal), nil)
}
