package snapshotter

import (
	"runtime"
	"sync"
)

// queue runs jobs, which may add more, on as many goroutines as can run at once. More of them would each take a thread
// while they wait for the kernel, and a sandbox may have a limit on those.
type queue struct {
	mu      sync.Mutex
	changed sync.Cond
	// waiting is taken from its end, so that a walk goes deep first and few directories wait at a time.
	waiting []func()
	running int
}

func (q *queue) add(jobs ...func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting = append(q.waiting, jobs...)
	q.changed.Broadcast()
}

// run returns when there is no job left.
func (q *queue) run() {
	q.changed.L = &q.mu
	var workers sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		workers.Go(q.work)
	}
	workers.Wait()
}

func (q *queue) work() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.waiting) > 0 || q.running > 0 {
		if len(q.waiting) == 0 {
			q.changed.Wait()
			continue
		}
		job := q.waiting[len(q.waiting)-1]
		q.waiting = q.waiting[:len(q.waiting)-1]
		q.running++
		q.mu.Unlock()
		job()
		q.mu.Lock()
		q.running--
	}
	q.changed.Broadcast()
}
