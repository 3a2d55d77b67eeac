//go:build linux

package bench_test

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/berth/berth/backends/backendtest/rig"
	"github.com/berth/berth/cmd/berth/e2e"
)

func middle[T time.Duration | float64](values []T) T {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

func median(runs int, work func()) time.Duration {
	return inTurns(runs, func() time.Duration { return e2e.Timed(work) })[0]
}

// inTurns returns the median of each. They take turns, so that all meet the machine in the same state.
func inTurns(rounds int, measures ...func() time.Duration) (medians []time.Duration) {
	times := make([][]time.Duration, len(measures))
	for range rounds {
		for i, measure := range measures {
			times[i] = append(times[i], measure())
		}
	}
	for _, of := range times {
		medians = append(medians, middle(of))
	}
	return medians
}

// amount is a measured value.
type amount struct {
	value float64
	unit  string
}

func ms(d time.Duration) amount          { return amount{d.Seconds() * 1e3, "ms"} }
func megabytes(bytes float64) amount     { return amount{bytes / 1e6, "MB"} }
func rate(bytesPerSecond float64) amount { return amount{bytesPerSecond / 1e6, "MB/s"} }

func (a amount) String() string { return figure(a.value) + " " + a.unit }

// figure keeps about the digits that a second run would repeat.
func figure(value float64) string {
	if value >= 10 {
		return fmt.Sprintf("%.0f", value)
	}
	return strconv.FormatFloat(value, 'g', map[bool]int{false: 2, true: 3}[value >= 1], 64)
}

// goal judges a value. A benchmark that misses one says so in its row, and does not fail.
type goal func(value float64) string

func noGoal(float64) string { return "" }

func bound(words string, limit float64, met func(value float64) bool) goal {
	return func(value float64) string {
		return fmt.Sprint(words, limit, map[bool]string{false: ", **missed**"}[met(value)])
	}
}

func atMost(limit float64) goal {
	return bound("≤ ", limit, func(value float64) bool { return value <= limit })
}

func atLeast(limit float64) goal {
	return bound("≥ ", limit, func(value float64) bool { return value >= limit })
}

// compared reports berth beside a peer. The goal is for their ratio.
func compared(b *testing.B, work string, ours amount, peer string, theirs amount, wanted goal) {
	ratio := ours.value / theirs.value
	reportRow(b, fmt.Sprintf("| %s | %v | %s | %v | %s | %s |\n", work, ours, peer, theirs, figure(ratio), wanted(ratio)))
}

// measured reports a figure that has no peer.
func measured(b *testing.B, work string, ours amount, wanted goal) {
	reportRow(b, fmt.Sprintf("| %s | %v | | | | %s |\n", work, ours, wanted(ours.value)))
}

// reportRow adds to the table that `make bench` ends with.
func reportRow(b *testing.B, row string) {
	b.ReportMetric(0, "ns/op")
	name := os.Getenv("BERTH_BENCH_REPORT")
	if name == "" {
		fmt.Print(row)
		return
	}
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_APPEND, 0)
	rig.Must(b, err)
	defer file.Close()
	_, err = file.WriteString(row)
	rig.Must(b, err)
}
