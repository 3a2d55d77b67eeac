package async

import (
	"context"
	"sync"
)

// Queues is a Lock for each key, which its waiters get in the order of their arrival. The zero value is ready.
type Queues struct {
	mu     sync.Mutex
	queues map[string]*queue
}

type queue struct {
	lock Lock
	// members counts the holder and the waiters. It is guarded by the mutex of Queues.
	members int
}

// Wait returns once it is the caller's turn, or ctx has ended. It calls waiting first if others are ahead.
func (q *Queues) Wait(ctx context.Context, key string, waiting func()) (leave func(), err error) {
	own, ahead := q.join(key)
	if ahead > 0 {
		waiting()
	}
	if err := own.lock.Lock(ctx); err != nil {
		q.leave(key, own)
		return nil, err
	}
	return func() {
		own.lock.Unlock()
		q.leave(key, own)
	}, nil
}

func (q *Queues) join(key string) (own *queue, ahead int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.queues == nil {
		q.queues = map[string]*queue{}
	}
	if q.queues[key] == nil {
		q.queues[key] = &queue{lock: NewLock()}
	}
	own = q.queues[key]
	own.members++
	return own, own.members - 1
}

func (q *Queues) leave(key string, own *queue) {
	q.mu.Lock()
	defer q.mu.Unlock()
	own.members--
	if own.members == 0 {
		delete(q.queues, key)
	}
}
