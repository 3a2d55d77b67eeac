package watch

import (
	"errors"
	"path/filepath"
	"slices"
	"sync"

	"github.com/fsnotify/fsnotify"
)

// Dirs watches single directories for many listeners with one watcher of the
// system's, of which a user has few. The zero value is ready.
type Dirs struct {
	// changing orders the calls to fsnotify, which may wait for dispatch.
	changing sync.Mutex
	notify   *fsnotify.Watcher
	done     chan struct{}

	mu        sync.Mutex
	listeners map[string][]*func(name string)
}

// Listen calls heard with the name of each entry that is made, replaced or
// removed in dir, or with "" if events were lost. heard must not block.
func (d *Dirs) Listen(dir string, heard func(name string)) (stop func(), err error) {
	d.changing.Lock()
	defer d.changing.Unlock()
	if d.notify == nil {
		if d.notify, err = fsnotify.NewWatcher(); err != nil {
			return nil, explainLimit(err)
		}
		d.done, d.listeners = make(chan struct{}), map[string][]*func(string){}
		go d.dispatch()
	}
	if err := d.notify.Add(dir); err != nil {
		return nil, explainLimit(err)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.listeners[dir] = append(d.listeners[dir], &heard)
	return func() { d.remove(dir, &heard) }, nil
}

func (d *Dirs) remove(dir string, heard *func(string)) {
	d.changing.Lock()
	defer d.changing.Unlock()
	d.mu.Lock()
	left := slices.DeleteFunc(d.listeners[dir], func(other *func(string)) bool { return other == heard })
	if d.listeners[dir] = left; len(left) == 0 {
		delete(d.listeners, dir)
	}
	d.mu.Unlock()
	if len(left) == 0 {
		_ = d.notify.Remove(dir) // the directory may have gone first
	}
}

func (d *Dirs) dispatch() {
	defer close(d.done)
	for {
		select {
		case event, ok := <-d.notify.Events:
			if !ok {
				return
			}
			if event.Op&replaced != 0 {
				d.tell(filepath.Dir(event.Name), filepath.Base(event.Name))
			}
		case err := <-d.notify.Errors:
			if errors.Is(err, fsnotify.ErrEventOverflow) {
				d.tell("", "")
			}
		}
	}
}

// tell tells one directory's listeners, or for "" everyone's.
func (d *Dirs) tell(dir, name string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	listeners := d.listeners[dir]
	if dir == "" {
		for _, more := range d.listeners {
			listeners = append(listeners, more...)
		}
	}
	for _, heard := range listeners {
		(*heard)(name)
	}
}

// Close stops all watching.
func (d *Dirs) Close() error {
	d.changing.Lock()
	defer d.changing.Unlock()
	if d.notify == nil {
		return nil
	}
	err := d.notify.Close()
	<-d.done
	return err
}
