package rpc

import "sync"

// lane runs jobs in order, off the goroutine that adds them. Its goroutine lives
// only while it has jobs. The zero value is ready.
type lane struct {
	mu      sync.Mutex
	jobs    []job
	load    int
	running sync.WaitGroup
}

type job struct {
	weight int
	run    func()
}

// add queues run, unless that would take the weight of the unfinished jobs past limit.
func (l *lane) add(weight, limit int, run func()) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.load+weight > limit {
		return false
	}
	l.load += weight
	if l.jobs = append(l.jobs, job{weight, run}); len(l.jobs) == 1 {
		l.running.Go(l.drain)
	}
	return true
}

func (l *lane) drain() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.jobs) > 0 {
		next := l.jobs[0]
		l.mu.Unlock()
		next.run()
		l.mu.Lock()
		l.jobs[0] = job{}
		l.jobs, l.load = l.jobs[1:], l.load-next.weight
	}
}

// wait returns when the lane is empty. Nothing may be added meanwhile.
func (l *lane) wait() { l.running.Wait() }
