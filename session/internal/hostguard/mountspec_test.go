package hostguard

import (
	"path"
	"strings"
	"testing"

	"github.com/berth/berth/rpc/protocol"
)

func FuzzMountSpec(f *testing.F) {
	for _, seed := range []string{
		"data", "/a:/b:ro", "a:~/b:rw", "~", "~:/b", "~/a:ro", "a:b", "a:/b/../../c", "/a:/b/~/c", "a:/b:/c", ":/b",
		":ro", "a:ro:ro", "a:~/../..",
	} {
		f.Add(seed, "/project")
		f.Add(seed, "/a:ro")
		f.Add(seed, "/a:/b")
	}
	f.Fuzz(func(t *testing.T, spec, dir string) {
		m, err := ParseMount(spec)
		if err != nil {
			if !protocol.IsKind(err, protocol.KindInvalidParams) {
				t.Errorf("the error is %v", err)
			}
			return
		}
		if m.Source == "" || !strings.HasPrefix(spec, m.Source) || m.ReadOnly != strings.HasSuffix(spec, ":ro") ||
			m.Target != "" && m.Target != path.Clean("/"+m.Target) {
			t.Fatalf("it is %+v", m)
		}
		written := strings.TrimSuffix(strings.TrimSuffix(spec[len(m.Source):], ":ro"), ":rw")
		if strings.HasPrefix(written, ":/") && !strings.Contains(written, ":r") && m.Target != path.Clean(written[1:]) {
			t.Errorf("the target %q became %q", written[1:], m.Target)
		}
		// A spec is stored with its source made absolute, and read again at each recreate.
		dir = path.Clean("/" + dir)
		caller := Caller{Dir: dir, Env: protocol.Env{"HOME=" + dir}}
		stored, err := caller.AbsoluteMounts([]string{spec})
		if err != nil {
			if !strings.Contains(dir, ":") {
				t.Error(err)
			}
			return
		}
		again, err := ParseMount(stored[0])
		if m.Source = caller.Absolute(m.Source); err != nil || again != m {
			t.Errorf("stored as %q it is %+v, %v; want %+v", stored[0], again, err, m)
		}
	})
}
