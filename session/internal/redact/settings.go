package redact

import "github.com/berth/berth/rpc/protocol"

// NamesSecret reports whether a setting's name says that its value is a secret.
func NamesSecret(name string) bool { return isSecretName(name) }

// HoldsSecret reports whether a value looks like a key, or has a password among its options or in an address.
func HoldsSecret(value string) bool { return len(InEnv(protocol.Env{"VALUE=" + value})) > 0 }
