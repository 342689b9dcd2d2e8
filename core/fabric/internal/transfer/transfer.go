package transfer

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/progress"
)

// A Transfer follows one [Window.Fetch] or [Window.Write]. When it has finished
// it can be used again, so that transfers allocate nothing.
type Transfer struct {
	// Done, if set, is called by the driver with the outcome. Otherwise use Wait.
	Done func(error)

	// Open lets a peer on this host copy into a fetch's destination, if that is pool memory, which spares a copy.
	// A peer that is lost may still do so later. So after any failure, ask Cancel before the memory is used again.
	Open bool

	active atomic.Bool
	signal progress.Signal
	transferState
}

type transferState struct {
	engine *Engine
	slot   uint32
	write  bool
	rest   []byte // not yet cut into pieces
	offset int    // of rest in the window
	pieces int    // under way
	hold   core.Hold
	gpu    core.GPU
	err    error

	unconfirmed bool
	quarantined bool // its connection has ended while the peer could touch its memory

	list       *transferList // which one it is on, if any
	prev, next *Transfer
}

// Wait returns the outcome. If ctx ends first, it cancels the transfer. The error
// then also matches [core.ErrQuarantined] if Cancel would have returned true.
func (t *Transfer) Wait(ctx context.Context) error {
	for t.active.Load() {
		if err := t.engine.node.Loop.Wait(ctx, &t.signal); err != nil && t.cancel(err) {
			return errors.Join(err, core.ErrQuarantined)
		}
	}
	return t.err
}

// Active reports whether it has started, and has not been reported.
func (t *Transfer) Active() bool { return t.active.Load() }

// Confirmed reports whether a write that has finished is known to have landed. Otherwise some of it may still lie in the
// link, and be lost with this process. It has landed once a later fetch from the same peer has finished.
func (t *Transfer) Confirmed() bool { return !t.unconfirmed }

// Cancel ends the transfer now, if it has not finished, and Done is not called.
// Part of the bytes may have moved. The result is as for [Grant.Revoke], also for a transfer that has failed.
func (t *Transfer) Cancel() (quarantined bool) { return t.cancel(context.Canceled) }

func (t *Transfer) cancel(why error) (quarantined bool) {
	if !t.active.Load() {
		return t.quarantined
	}
	e := t.engine
	e.conn.Lock()
	defer e.conn.Unlock()
	if quarantined = t.quarantined; !t.active.Load() {
		return quarantined
	}
	if t.list != &e.finished {
		quarantined = e.disown(t)
		t.err = why
		e.finish(t)
	}
	e.finished.remove(t)
	t.active.Store(false)
	t.signal.Fire()
	return quarantined
}

// disown separates a transfer from its pieces, which then finish without touching its memory.
func (e *Engine) disown(t *Transfer) (quarantined bool) {
	exposed := false
	detach := func(q *fifo[piece]) {
		for i := range q.len() {
			if pc := q.at(i); pc.transfer == t {
				pc.transfer, pc.mem = nil, nil
				exposed = exposed || pc.exposes() || pc.mapped()
			}
		}
	}
	detach(&e.retries)
	for _, l := range e.lanes {
		if l.fetches.len() > 0 && l.fetches.at(0).transfer == t && l.landing.fetch {
			l.landing.mem = nil
		}
		if last := l.sent.len() - 1; l.body == bodyOfPut && last >= 0 && l.sent.at(last).transfer == t {
			l.rail.Spill()
		}
		for _, q := range l.pieces() {
			detach(q)
		}
	}
	if exposed && !pooled(t.hold) {
		e.conn.Halt()
		return false
	}
	return exposed
}

// finish moves a transfer to the list of those to report.
func (e *Engine) finish(t *Transfer) {
	if t.list != nil {
		t.list.remove(t)
	}
	if t.hold != nil {
		t.hold.Release()
	}
	t.rest, t.hold = nil, nil
	e.leaveWindow(t.slot)
	e.finished.push(t)
	e.conn.Schedule()
}

// report passes on the outcomes of finished transfers. It drops the lock around each
// call of Done, which may cancel the ones that follow.
func (e *Engine) report() {
	finished := &e.finished
	for t := finished.first; t != nil; t = finished.first {
		finished.remove(t)
		done, err := t.Done, t.err
		t.active.Store(false)
		if done == nil {
			t.signal.Fire()
			continue
		}
		e.conn.Unlock()
		done(err)
		e.conn.Lock()
	}
}

// A transferList is a queue from which any member can be removed.
type transferList struct{ first, last *Transfer }

func (l *transferList) push(t *Transfer) {
	t.list, t.prev, t.next = l, l.last, nil
	if l.last == nil {
		l.first = t
	} else {
		l.last.next = t
	}
	l.last = t
}

func (l *transferList) remove(t *Transfer) {
	if t.prev == nil {
		l.first = t.next
	} else {
		t.prev.next = t.next
	}
	if t.next == nil {
		l.last = t.prev
	} else {
		t.next.prev = t.prev
	}
	t.list, t.prev, t.next = nil, nil, nil
}
