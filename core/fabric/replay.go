package fabric

// seenEvery is how many bytes of kept frames are acknowledged at once. Fewer would
// cost more frames, and more would make each peer's log longer.
const seenEvery = 16 << 10

// A replay keeps the frames that must arrive exactly once, until the peer has seen
// them. It counts their bytes from the start of the connection, across links.
type replay struct {
	// These are guarded by the peer's mu.
	log   []byte
	head  int    // log[:head] has been seen
	start uint64 // the count at head

	// These belong to the driver.
	received, told uint64
}

// kept is true of the frames that a replay keeps. The others are about pieces, which
// are moved again whole, or about one link.
func (k frameKind) kept() bool {
	return k == frameMessage || k == frameGoodbye || k == frameRelease || k == frameRevoke
}

func (r *replay) unseen() []byte { return r.log[r.head:] }

func (r *replay) keep(frame, payload []byte) { r.log = append(append(r.log, frame...), payload...) }

// seen forgets the frames up to a count.
func (r *replay) seen(count uint64) error {
	if count < r.start || count-r.start > uint64(len(r.unseen())) {
		return violation("word of %d bytes of frames, which is not between %d and %d", count, r.start, r.start+uint64(len(r.unseen())))
	}
	r.head, r.start = r.head+int(count-r.start), count
	switch left := r.unseen(); {
	case cap(r.log) > keepOutbox && len(left) < seenEvery:
		r.log, r.head = append([]byte(nil), left...), 0
	case len(left) <= r.head:
		r.log, r.head = append(r.log[:0], left...), 0
	}
	return nil
}

// acknowledge tells the peer what it may forget, if that is enough. It is for the driver.
func (p *Peer) acknowledge() {
	if r := &p.replay; r.received-r.told >= seenEvery {
		r.told, p.move.fruitless = r.received, 0
		p.mu.Lock()
		defer p.mu.Unlock()
		p.first.queue(frameSeen, r.received)
	}
}
