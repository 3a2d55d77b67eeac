package backends

import (
	"fmt"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
)

// Settings are what the config says to particular backends. Paths are absolute.
type Settings struct {
	// Runtime names the engine's OCI runtime, if that is not to be its default.
	Runtime string
	Tables
}

// Tables has the config table of each backend that has one, under the backend's name. A project's config needs trust for
// any of their keys, and a change to one that is text is drift. The tags doc, choices and path give the rest of what the config needs.
type Tables struct {
	MicroVM MicroVMSettings `toml:"microvm" doc:"The machines of the microvm backend."`
}

// MicroVMSettings leave what is zero to the backend.
type MicroVMSettings struct {
	Kernel      string   `toml:"kernel" path:"true" doc:"The Linux kernel to boot."`
	Modules     string   `toml:"modules" path:"true" doc:"The directory of its modules, if that is in no usual place."`
	Accel       string   `toml:"accel" choices:"kvm tcg" doc:"kvm, or tcg for slow emulation."`
	BootTimeout Duration `toml:"boot_timeout" doc:"How long a boot may take."`
}

// The accelerators of a microvm. The second is emulation, and is never a default.
const (
	AccelKVM = "kvm"
	AccelTCG = "tcg"
)

// Duration is written as protocol.ParseDuration reads it.
type Duration struct{ time.Duration }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) (err error) {
	d.Duration, err = protocol.ParseDuration(string(text))
	return err
}

func (d Duration) String() string {
	const day = 24 * time.Hour
	if d.Duration > 0 && d.Duration%day == 0 {
		return fmt.Sprint(int64(d.Duration/day), "d")
	}
	return strings.NewReplacer("h0m0s", "h", "m0s", "m").Replace(d.Duration.String())
}

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }
