package backends

import (
	"fmt"

	"github.com/berth/berth/rpc/protocol"
)

// ErrMissing is the error of Start for an instance that does not exist.
var ErrMissing error = protocol.Errorf(protocol.KindBroken, "the sandbox was deleted outside berth").
	WithHint("`berth recreate` rebuilds it around the files that are left")

// WarnLostVolume is for Create to call on making a volume: a sandbox that had an
// instance before should have had the volume too.
func WarnLostVolume(caller Caller, spec Spec, volume Volume) {
	if spec.Instance > 1 && !volume.Incidental {
		caller.Warn(fmt.Sprintf("the volume for %s was deleted outside berth, and starts empty", volume.Target))
	}
}

// Checked makes a finding: detail if err is nil, and else err with its remedy.
func Checked(name, detail string, err error) protocol.Check {
	if err == nil {
		return protocol.Check{Name: name, Status: protocol.CheckOK, Detail: detail}
	}
	flat := protocol.AsError(err)
	return protocol.Check{Name: name, Status: protocol.CheckFailed, Detail: flat.Message, Hint: flat.Hint}
}

// ErrUnseen is the error for a mount whose source the backend cannot see, as
// when an engine runs in a virtual machine that does not share that directory.
func ErrUnseen(path string) error {
	return protocol.Errorf(protocol.KindUnavailable, "the engine cannot see %s, so the sandbox would not get its files", path).
		WithHint("share that directory with the engine's machine, or use --checkout clone")
}
