// Package slots shares a few large slots among many links.
//
// A link takes more only while it leaves as many as it has taken, so one whose peer has stalled keeps half at most,
// and a second one half of the rest. Links that have none wait in line, and each slot that comes free goes to the
// first of them. So a peer is not starved by those that the caller looks at sooner.
//
// Nothing here is safe for concurrent use.
package slots

// A Pool is the slots of one device, for one direction.
type Pool struct {
	free     []uint8
	promised int // of those, what holders with fewer than their standing may take at any time
	unsold   int // what can still be given as standing

	first, last *Holder // the line
	moved       bool    // a slot has come back since the last Tick
	stalled     bool
}

// Most limits the slots of a pool.
const Most = 255

// NewPool makes n free slots, numbered from 0.
func NewPool(n int) *Pool {
	p := &Pool{free: make([]uint8, n), unsold: n * 3 / 4}
	for i := range p.free {
		p.free[i] = uint8(i)
	}
	return p
}

// Free counts the slots that no holder has.
func (p *Pool) Free() int { return len(p.free) }

// Waiting reports whether Tick must be called.
func (p *Pool) Waiting() bool { return p.first != nil && !p.stalled }

// Stalled is true if holders have waited for a whole tick in which no slot came back. They should then do without.
func (p *Pool) Stalled() bool { return p.stalled }

// Tick says that some time has passed. If the pool has stalled, it wakes the line.
func (p *Pool) Tick() {
	p.stalled, p.moved = p.first != nil && !p.moved, false
	for h := p.first; h != nil && p.stalled; h = h.next {
		h.wake()
	}
}

// A Holder is one link's share of a pool.
type Holder struct {
	pool           *Pool
	wake           func()
	held, standing int

	given         uint8 // in line
	hasGiven      bool
	waits, inLine bool
	next          *Holder
}

// Join returns a holder that can always have up to standing slots, or fewer if so many cannot be promised.
// Its wake is called when a Take that has failed is worth trying again.
func (p *Pool) Join(standing int, wake func()) *Holder {
	standing = max(min(standing, p.unsold, len(p.free)-p.promised-1), 0)
	p.unsold, p.promised = p.unsold-standing, p.promised+standing
	return &Holder{pool: p, wake: wake, standing: standing}
}

// Standing is how many it can always have.
func (h *Holder) Standing() int { return h.standing }

// Held is how many it has.
func (h *Holder) Held() int { return h.held }

// Take returns a slot if it may have one. If it has none at all, it then waits in line until Leave.
func (h *Holder) Take() (slot uint8, ok bool) {
	p := h.pool
	switch {
	case h.hasGiven:
		slot, h.hasGiven = h.given, false
		h.held++
		return slot, true
	case h.held < h.standing:
		p.promised--
	case h.held-h.standing >= len(p.free)-p.promised:
		if h.held == 0 {
			h.wait()
		}
		return 0, false
	}
	slot, p.free = p.free[len(p.free)-1], p.free[:len(p.free)-1]
	h.held++
	return slot, true
}

func (h *Holder) wait() {
	p := h.pool
	if h.waits = true; h.inLine {
		return
	}
	if p.first == nil {
		p.first, p.moved = h, true
	} else {
		p.last.next = h
	}
	p.last, h.inLine = h, true
}

// Put gives a slot back.
func (h *Holder) Put(slot uint8) {
	p := h.pool
	if h.held--; h.held < h.standing {
		p.free, p.promised = append(p.free, slot), p.promised+1
	} else {
		p.put(slot)
	}
}

func (p *Pool) put(slot uint8) {
	p.moved, p.stalled = true, false
	for h := p.first; h != nil; h = p.first {
		p.first, h.next, h.inLine = h.next, nil, false
		if h.waits {
			h.given, h.hasGiven, h.waits = slot, true, false
			h.wake()
			return
		}
	}
	p.free = append(p.free, slot)
}

// Leave says that it no longer wants a slot.
func (h *Holder) Leave() {
	if h.waits = false; h.hasGiven {
		h.hasGiven = false
		h.pool.put(h.given)
	}
}

// Close ends a holder that has put all its slots back.
func (h *Holder) Close() {
	p := h.pool
	h.Leave()
	for ; h.standing > 0; h.standing-- {
		slot := p.free[len(p.free)-1]
		p.free, p.promised, p.unsold = p.free[:len(p.free)-1], p.promised-1, p.unsold+1
		p.put(slot)
	}
}
