package transfer

import (
	"fmt"
	"math"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/channel"
)

// A Window is memory that a peer has lent by a [Grant]. It is a handle: copies
// refer to the same window, and all fail once it is released or revoked.
type Window struct {
	engine     *Engine
	size       int
	slot       uint32
	generation uint32
	writable   bool
	mapped     bool
}

// A window is the table entry behind a Window.
type window struct {
	descriptor
	mapped     []byte
	targets    [core.MaxRails]target // of its start, on each rail
	generation uint32
	state      windowState
	users      int // transfers, pieces and holds; the peer gets its Release frame only when there is none
	holds      int
}

type windowState uint8

const (
	windowFree     windowState = iota
	windowOpen                 // a message has brought the grant
	windowReleased             // transfers that have begun may finish
	windowRevoked              // transfers that have begun fail
)

// Len is the length of the memory.
func (w Window) Len() int { return w.size }

// Writable is true for a destination and false for a source.
func (w Window) Writable() bool { return w.writable }

// Mapped reports whether the memory can be borrowed.
func (w Window) Mapped() bool { return w.mapped }

// open returns the table entry, or why the window is not open.
func (w Window) open() (*window, error) {
	e := w.engine
	if err := e.conn.Err(); err != nil {
		return nil, err
	}
	if entry := &e.windows[w.slot]; entry.generation == w.generation && entry.state == windowOpen {
		return entry, nil
	}
	return nil, e.errRevoked()
}

func (e *Engine) errRevoked() error {
	return core.Errorf(core.ErrRevoked, "%s has taken back the memory that it lent", e.conn.Session)
}

// Borrow returns n bytes from offset where they lie in the peer's memory, if the window is mapped.
// It is for the driver's calls alone, and the slice is valid until that call returns, or while the
// window is held. The peer can change the bytes at any time, so they must not be used as lengths or indexes.
func (w Window) Borrow(offset, n int) ([]byte, error) {
	if !w.mapped || offset < 0 || n < 0 || n > w.size-offset {
		return nil, core.Errorf(core.ErrInvalid, "cannot borrow %d bytes at %d: the window is not mapped, or has only %d", n, offset, w.size)
	}
	all, err := w.Memory()
	if err != nil {
		return nil, err
	}
	w.engine.node.counters.borrowed.Add(int64(n))
	return all[offset : offset+n : offset+n], nil
}

// Memory is Borrow for the whole of a window that holds no payload, and so is not counted. It is nil unless the window is mapped.
func (w Window) Memory() ([]byte, error) {
	if !w.mapped {
		return nil, nil
	}
	w.engine.conn.Lock()
	defer w.engine.conn.Unlock()
	entry, err := w.open()
	if err != nil {
		return nil, err
	}
	return entry.mapped, nil
}

// Hold keeps the slices that Borrow returns valid, on any goroutine, until Unhold. That is so
// even if the window is released or revoked, or the connection ends: the memory stays mapped, and
// the peer is not told that it may reuse it. Holds are counted. Hold fails as Borrow would.
// It is for the driver's calls alone, and every hold must end before the node is closed.
func (w Window) Hold() error {
	if !w.mapped {
		return core.Errorf(core.ErrInvalid, "cannot hold a window that is not mapped")
	}
	c := w.engine.conn
	c.Lock()
	defer c.Unlock()
	entry, err := w.open()
	if err != nil {
		return err
	}
	entry.users++
	entry.holds++
	c.Retain()
	return nil
}

// Unhold ends one Hold, whatever has become of the window since. It is for the driver's calls alone.
func (w Window) Unhold() {
	e := w.engine
	if e == nil {
		return
	}
	e.conn.Lock()
	defer e.conn.Unlock()
	if e.windows != nil && e.windows[w.slot].generation == w.generation && e.windows[w.slot].holds > 0 {
		e.windows[w.slot].holds--
		e.leaveWindow(w.slot)
		e.conn.Release()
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
	e := w.engine
	switch {
	case e == nil || t == nil || t.active.Load():
		return core.Errorf(core.ErrInvalid, "a transfer needs a window from a message, and a Transfer that is not in use")
	case write != w.writable:
		return core.Errorf(core.ErrInvalid, "%s lent this memory for the other direction", e.conn.Session)
	case offset < 0 || len(mem) > w.size-offset:
		return core.Errorf(core.ErrInvalid, "%d bytes at %d do not fit the %d that %s lent", len(mem), offset, w.size, e.conn.Session)
	}
	e.conn.Lock()
	defer e.conn.Unlock()
	entry, err := w.open()
	if err != nil {
		return err
	}
	hold, err := e.node.Allocator.Hold(mem)
	if err != nil {
		return fmt.Errorf("transfer %d bytes with %s: %w", len(mem), e.conn.Session, err)
	}
	entry.users++
	t.transferState = transferState{engine: e, slot: w.slot, write: write, rest: mem, offset: offset, hold: hold, gpu: core.GPUOf(hold)}
	t.active.Store(true)
	e.queued.push(t)
	e.conn.Schedule()
	return nil
}

// Release ends the peer's grant, once the transfers already started have finished.
// It does nothing to a window that is already released or revoked.
func (w Window) Release() {
	e := w.engine
	if e == nil {
		return
	}
	e.conn.Lock()
	if e.conn.Err() == nil {
		if entry := &e.windows[w.slot]; entry.generation == w.generation && entry.state == windowOpen {
			entry.state = windowReleased
			e.settleWindow(entry)
		}
	}
	e.conn.Unlock()
}

// OpenWindows appends a window for each descriptor of a message. It takes the connection's lock.
func (e *Engine) OpenWindows(windows []Window, descriptors []byte) ([]Window, error) {
	e.conn.Lock()
	defer e.conn.Unlock()
	for ; len(descriptors) > 0; descriptors = descriptors[channel.GrantSize:] {
		d := parseDescriptor(descriptors)
		if d.slot >= maxGrants {
			return nil, channel.Violation("grant %d, and the limit is %d", d.slot, maxGrants)
		}
		for int(d.slot) >= len(e.windows) {
			e.windows = append(e.windows, window{})
		}
		entry := &e.windows[d.slot]
		if entry.state != windowFree || d.size > math.MaxInt {
			return nil, channel.Violation("grant %d twice, or with an impossible length", d.slot)
		}
		entry.descriptor, entry.state = d, windowOpen
		if d.flags&flagMapped != 0 && e.conn.Mapper != nil {
			entry.mapped = e.mapPeer(core.Place{Segment: d.where[0], Size: d.where[1], Offset: d.where[2]}, d.size)
		}
		for i := 0; d.flags&flagKeyed != 0 && d.where[2] == e.conn.Epoch() && i < len(entry.targets); i++ {
			if i == 0 || d.flags&(flagSameKey<<(i-1)) != 0 {
				entry.targets[i] = target{d.where[0], d.where[1]}
			}
		}
		windows = append(windows, Window{
			engine: e, size: int(d.size), slot: d.slot, generation: entry.generation,
			writable: d.flags&flagWritable != 0, mapped: entry.mapped != nil,
		})
	}
	return windows, nil
}

// mapPeer returns part of the peer's pool, or nil if that cannot be mapped.
func (e *Engine) mapPeer(at core.Place, size uint64) []byte {
	mem, err := e.conn.Mapper.Map(at, int(size))
	if err != nil {
		e.warn(&e.node.warnedUnmapped, "cannot map a peer's memory, so its bytes are copied twice", err)
		return nil
	}
	return mem
}

// onRailKey finds no window if it has been released already.
func (e *Engine) onRailKey(slot, rail uint64, at target) {
	if slot < uint64(len(e.windows)) && rail < core.MaxRails && e.windows[slot].state != windowFree {
		e.windows[slot].targets[rail] = at
	}
}

// onRevoke finds no window if the revocation crossed the release.
func (e *Engine) onRevoke(slot uint64) {
	if slot < uint64(len(e.windows)) && e.windows[slot].state != windowFree {
		e.windows[slot].state = windowRevoked
		e.settleWindow(&e.windows[slot])
	}
}

// settleWindow frees a window that is released or revoked and has no user, and tells the peer.
func (e *Engine) settleWindow(w *window) {
	if w.state > windowOpen && w.users == 0 {
		e.conn.First.Queue(channel.Release, uint64(w.slot))
		*w = window{generation: w.generation + 1}
	}
}

// leaveWindow ends one use of a window.
func (e *Engine) leaveWindow(slot uint32) {
	w := &e.windows[slot]
	w.users--
	e.settleWindow(w)
}
