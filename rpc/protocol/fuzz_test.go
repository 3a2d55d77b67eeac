package protocol_test

import (
	"encoding/json"
	"fmt"
	"math/big"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/rpc/protocol"
)

func FuzzPort(f *testing.F) {
	for _, seed := range []string{"3000", " 8080 : 03000", "0", "65536", "1:2:3", ":1", "+1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, spec string) {
		port, hostPort, err := protocol.ParsePort(spec)
		if err != nil {
			return
		}
		plain := regexp.MustCompile(`(^|:)0+`).ReplaceAllString(strings.Join(strings.Fields(spec), ""), "$1")
		if got := strings.TrimPrefix(fmt.Sprint(hostPort, ":", port), "0:"); got != plain {
			t.Errorf("it was read as %s", got)
		}
	})
}

func FuzzDuration(f *testing.F) {
	for _, seed := range []string{"90s", "2h 30m", "1.5D", "2w1d", "1M", "-1d", "99999999w", "1..d"} {
		f.Add(seed, uint16(7))
	}
	f.Fuzz(func(t *testing.T, text string, days uint16) {
		if length, err := protocol.ParseDuration(text); err == nil {
			if again, err := protocol.ParseDuration(length.String()); length < 0 || again != length || err != nil {
				t.Errorf("it is %v, which reads as %v, %v", length, again, err)
			}
		}
		if length, err := protocol.ParseDuration(fmt.Sprint(days, "d")); err != nil || length.Hours() != 24*float64(days) {
			t.Errorf("%d days are %v, %v", days, length, err)
		}
	})
}

func FuzzSize(f *testing.F) {
	for _, seed := range []string{"512m", "4 GiB", "1.5k", "-1", "1e30", "9999999p", "NaN", "Infb", "0"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var size, again protocol.Size
		if size.UnmarshalText([]byte(text)) != nil {
			return
		}
		if written, err := json.Marshal(size); err != nil || json.Unmarshal(written, &again) != nil || again != size || size < 0 {
			t.Errorf("it is %d, which comes back as %d", size, again)
		}
		// A limit that overflowed would be a small one, or none.
		number, ok := new(big.Int).SetString(strings.TrimRight(text, " kmgtpib"), 10)
		if ok && number.IsInt64() && int64(size) < number.Int64()/2 {
			t.Errorf("it is only %d", size)
		}
	})
}
