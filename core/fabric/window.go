package fabric

import (
	"fmt"
	"math"

	"github.com/pinion-ps/pinion/core"
)

// A Window is memory that a peer has lent by a [Grant]. It is a handle: copies
// refer to the same window, and all fail once it is released or revoked.
type Window struct {
	peer       *Peer
	size       int
	slot       uint32
	generation uint32
	writable   bool
	mapped     bool
}

// A window is the table entry behind a Window.
type window struct {
	offer
	mapped     []byte
	generation uint32
	used       bool
	closed     bool // released or revoked; the peer is told when busy is 0
	revoked    bool
	busy       int // transfers and pieces under way, and holds
	holds      int
}

// Len is the length of the memory.
func (w Window) Len() int { return w.size }

// Writable is true for a destination and false for a source.
func (w Window) Writable() bool { return w.writable }

// Mapped reports whether the memory can be borrowed.
func (w Window) Mapped() bool { return w.mapped }

// entry returns the table entry, or why there is none. mu is held.
func (w Window) entry() (*window, error) {
	p := w.peer
	if p.err != nil {
		return nil, p.err
	}
	if e := &p.windows[w.slot]; e.generation == w.generation && !e.closed {
		return e, nil
	}
	return nil, p.errRevoked()
}

func (p *Peer) errRevoked() error {
	return core.Errorf(core.ErrRevoked, "%s has taken back the memory that it lent", p)
}

// Borrow returns n bytes from offset where they lie in the peer's memory, if the
// window is mapped. It is for the driver's calls alone, and the slice is valid
// until that call returns. The peer can change the bytes at any time, so they must
// not be used as lengths or indexes.
func (w Window) Borrow(offset, n int) ([]byte, error) {
	if !w.mapped || offset < 0 || n < 0 || n > w.size-offset {
		return nil, core.Errorf(core.ErrInvalid, "cannot borrow %d bytes at %d: the window is not mapped, or has only %d", n, offset, w.size)
	}
	p := w.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	e, err := w.entry()
	if err != nil {
		return nil, err
	}
	p.node.counters.borrowed.Add(int64(n))
	return e.mapped[offset : offset+n : offset+n], nil
}

// Hold keeps the slices that Borrow returns valid, on any goroutine, until Unhold. That is so
// even if the window is released or revoked, or the connection ends: the memory stays mapped, and
// the peer is not told that it may reuse it. Holds are counted. Hold fails as Borrow would.
// It is for the driver's calls alone, and every hold must end before [Node.Close].
func (w Window) Hold() error {
	if !w.mapped {
		return core.Errorf(core.ErrInvalid, "cannot hold a window that is not mapped")
	}
	p := w.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	e, err := w.entry()
	if err != nil {
		return err
	}
	e.busy++
	e.holds++
	p.held++
	return nil
}

// Unhold ends one Hold, whatever has become of the window since. It is for the driver's calls alone.
func (w Window) Unhold() {
	p := w.peer
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.held == 0 || p.windows[w.slot].generation != w.generation || p.windows[w.slot].holds == 0 {
		return
	}
	p.windows[w.slot].holds--
	p.held--
	p.leaveWindow(w.slot)
	if f := p.afterHolds; p.held == 0 && f != nil {
		p.afterHolds = nil
		f()
	}
}

// Fetch starts copying a source, from offset, into dst. If it returns nil, t
// reports the outcome, and dst is in use until then.
func (w Window) Fetch(t *Transfer, dst []byte, offset int) error {
	return w.start(t, dst, offset, false)
}

// Write starts copying src into a destination, at offset. If it returns nil, t
// reports the outcome, and src is in use until then. The bytes land before the
// grant ends, and before any message that is sent after t has finished.
// Writes that are under way together land in any order.
func (w Window) Write(t *Transfer, src []byte, offset int) error {
	return w.start(t, src, offset, true)
}

func (w Window) start(t *Transfer, mem []byte, offset int, write bool) error {
	p := w.peer
	switch {
	case p == nil || t == nil || t.active.Load():
		return core.Errorf(core.ErrInvalid, "a transfer needs a window from a message, and a Transfer that is not in use")
	case write != w.writable:
		return core.Errorf(core.ErrInvalid, "%s lent this memory for the other direction", p)
	case offset < 0 || len(mem) > w.size-offset:
		return core.Errorf(core.ErrInvalid, "%d bytes at %d do not fit the %d that %s lent", len(mem), offset, w.size, p)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	e, err := w.entry()
	if err != nil {
		return err
	}
	hold, err := p.node.cfg.Allocator.Hold(mem)
	if err != nil {
		return fmt.Errorf("transfer %d bytes with %s: %w", len(mem), p, err)
	}
	e.busy++
	t.transferState = transferState{peer: p, slot: w.slot, write: write, rest: mem, offset: offset, hold: hold, gpu: core.GPUOf(hold)}
	t.active.Store(true)
	p.queued.push(t)
	p.attend()
	return nil
}

// Release ends the peer's grant, once the transfers already started have finished.
// It does nothing to a window that is already released or revoked.
func (w Window) Release() {
	p := w.peer
	if p == nil {
		return
	}
	p.mu.Lock()
	if p.err == nil {
		if e := &p.windows[w.slot]; e.generation == w.generation {
			e.closed = true
			p.settleWindow(e)
		}
	}
	p.mu.Unlock()
}

func (p *Peer) openWindows(d *Delivery, offers []byte) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; len(offers) > 0; offers = offers[grantSize:] {
		o := parseOffer(offers)
		if o.slot >= maxGrants {
			return violation("grant %d, and the limit is %d", o.slot, maxGrants)
		}
		for int(o.slot) >= len(p.windows) {
			p.windows = append(p.windows, window{})
		}
		e := &p.windows[o.slot]
		if e.used || o.size > math.MaxInt {
			return violation("grant %d twice, or with an impossible length", o.slot)
		}
		e.offer, e.used = o, true
		if o.flags&offerMapped != 0 && p.mapper != nil {
			var err error
			e.mapped, err = p.mapper.Map(core.Place{Segment: o.where[0], Size: o.where[1], Offset: o.where[2]}, int(o.size))
			if err != nil {
				p.logUnmapped(err)
			}
		}
		d.Windows = append(d.Windows, Window{
			peer: p, size: int(o.size), slot: o.slot, generation: e.generation,
			writable: o.flags&offerWritable != 0, mapped: e.mapped != nil,
		})
	}
	return nil
}

func (p *Peer) logUnmapped(why error) {
	p.node.logOnce("map", "cannot map a peer's memory, so its bytes are copied twice", "peer", p.String(), "cause", why)
}

// onRevoke finds no window if the revocation crossed the release. mu is held.
func (p *Peer) onRevoke(slot uint64) {
	if slot < uint64(len(p.windows)) && p.windows[slot].used {
		e := &p.windows[slot]
		e.closed, e.revoked = true, true
		p.settleWindow(e)
	}
}

// settleWindow tells the peer when a closed window is no longer touched. mu is held.
func (p *Peer) settleWindow(e *window) {
	if e.closed && e.busy == 0 {
		p.first.queue(frameRelease, uint64(e.slot))
		*e = window{generation: e.generation + 1}
	}
}

// leaveWindow ends one use of a window. mu is held.
func (p *Peer) leaveWindow(slot uint32) {
	e := &p.windows[slot]
	e.busy--
	p.settleWindow(e)
}
