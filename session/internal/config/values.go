package config

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/berth/berth/rpc/protocol"
)

// Duration is written as in 90s, 10m, 2h30m or 7d.
type Duration struct{ time.Duration }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) (err error) {
	written := strings.ReplaceAll(string(text), " ", "")
	if days, ok := strings.CutSuffix(written, "d"); ok {
		var count float64
		count, err = strconv.ParseFloat(days, 64)
		written = strconv.FormatFloat(24*count, 'f', -1, 64) + "h"
	}
	if err == nil {
		d.Duration, err = time.ParseDuration(written)
	}
	if err != nil || d.Duration < 0 {
		return fmt.Errorf("%q is not a duration such as 90s, 10m or 7d", text)
	}
	return nil
}

// word is text that may be written as a number.
type word struct{ text string }

func (w *word) UnmarshalText(text []byte) error {
	w.text = string(text)
	return nil
}

func texts(words []word) (all protocol.Ports) {
	for _, w := range words {
		all = append(all, w.text)
	}
	return all
}
