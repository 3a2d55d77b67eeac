package backends

import "time"

// Settings are what the config says to particular backends. Paths are absolute.
type Settings struct {
	// Runtime names the engine's OCI runtime, if that is not to be its default.
	Runtime string
	MicroVM MicroVMSettings
}

// MicroVMSettings leave what is zero to the backend.
type MicroVMSettings struct {
	Kernel, Modules string
	Accel           string
	BootTimeout     time.Duration
}

// The accelerators of a microvm. The second is emulation, and is never a default.
const (
	AccelKVM = "kvm"
	AccelTCG = "tcg"
)
