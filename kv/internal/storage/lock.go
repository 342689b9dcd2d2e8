package storage

import "github.com/pinion-ps/pinion/kv/internal/container"

// A Lock is one request's turn on a key. Pulls share the key, a push has it alone, and locks are granted in order of arrival.
type Lock struct {
	// Granted is called when the request may go ahead, which may be within [Store.Lock].
	Granted func()

	entry   *Entry
	writes  bool
	changed bool
	node    container.Node[Lock]
}

// Lock asks for a key, which was found in this store. The caller ends that with Unlock, granted or not.
func (s *Store) Lock(l *Lock, e *Entry, writes bool) {
	l.entry, l.writes, l.changed = e, writes, false
	e.waiting.Push(&l.node, l)
	e.grant()
}

func (e *Entry) idle() bool { return !e.writing && e.readers == 0 && e.waiting.First() == nil }

func (e *Entry) grant() {
	for l := e.waiting.First(); l != nil && !e.writing && (!l.writes || e.readers == 0); l = e.waiting.First() {
		l.node.Remove()
		if l.writes {
			e.writing = true
		} else {
			e.readers++
		}
		l.Granted()
	}
}

// Changed records that the holder of a lock has changed its key.
func (s *Store) Changed(l *Lock) {
	l.changed = true
	s.changes++
}

// Unlock lets the next requests have the key. A key that nothing has been stored
// under is forgotten, so that a failed first push leaves no trace.
func (s *Store) Unlock(l *Lock, succeeded bool) {
	e := l.entry
	l.entry = nil
	switch waited := l.node.Remove(); {
	case waited:
	case l.writes:
		e.writing = false
	default:
		e.readers--
	}
	if !e.erased && (l.writes || e.Table != nil) && (succeeded || l.changed) {
		if !e.exists && l.writes {
			s.changes++
		}
		s.list(e)
	}
	if !e.exists && !e.erased && e.idle() {
		e.erased = true
		delete(s.entries, e.Key)
	}
	e.reap()
	e.grant()
}
