package wire

import "testing"

func TestWhichBuildIsNewer(t *testing.T) {
	for _, c := range []struct {
		client, host Build
		want         bool
	}{
		{Build{"v1.10.0", 1}, Build{"v1.9.0", 2}, true},
		{Build{"v1.9.0", 2}, Build{"v1.10.0", 1}, false},
		{Build{"v1.9.0", 2}, Build{"v1.9.0", 1}, false}, // two copies of one release
		{Build{"v1.9.0+dirty", 2}, Build{"v1.9.0+dirty", 1}, true},
		{Build{"devel", 2}, Build{"v1.9.0", 1}, true},
		{Build{"devel", 1}, Build{"devel", 1}, false},
	} {
		if got := c.client.Newer(c.host); got != c.want {
			t.Errorf("%v newer than %v: %v", c.client, c.host, got)
		}
	}
}
