package jobs

import (
	"bytes"
	"testing"
	"testing/synctest"
)

func TestACommandWaitsRatherThanLoseUnreadOutputAndOnlyTheLastSentIsKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size, count = 1 << 20, 30
		o, written := newOutput(), 0
		go func() {
			for ; written < count; written++ {
				_, _ = o.writer(written%2 == 1).Write(bytes.Repeat([]byte{byte(written)}, size))
			}
		}()
		synctest.Wait()
		if written != maxUnsent/size {
			t.Errorf("%d pieces were taken with no reader", written)
		}
		for i := range count {
			synctest.Wait()
			if p, _ := o.take(int64(i * size)); len(p.data) != size || p.data[0] != byte(i) || p.isError != (i%2 == 1) {
				t.Fatalf("piece %d is at %d, with %d bytes", i, p.offset, len(p.data))
			}
		}
		if kept := count*size - o.earliestFrom(0); kept > keptSent || kept < keptSent-size {
			t.Errorf("%d bytes are kept", kept)
		}
	})
}
