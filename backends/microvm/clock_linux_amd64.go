package microvm

import "time"

func ticks() uint64

// clockKHz measures the time-stamp counter, which an emulated machine reads as its own.
func clockKHz() uint64 {
	// Of a few tries, the quickest was not interrupted between its two readings.
	read := func() (at time.Time, count uint64) {
		quickest := time.Hour
		for range 5 {
			before := time.Now()
			if now, taken := ticks(), time.Since(before); taken < quickest {
				at, count, quickest = before, now, taken
			}
		}
		return at, count
	}
	began, first := read()
	time.Sleep(5 * time.Millisecond)
	ended, last := read()
	return (last - first) * uint64(time.Millisecond) / uint64(ended.Sub(began))
}
