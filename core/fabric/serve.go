package fabric

// The side that lent memory serves the peer's requests for pieces of it.
// Everything in this file is called by the driver with mu held.

// granted returns one piece of a grant, or nil if the grant was revoked.
func (p *Peer) granted(slot, offset, size uint64, write bool) ([]byte, error) {
	if slot < uint64(len(p.grants.entries)) {
		e := &p.grants.entries[slot]
		if e.used && e.writable == write && size > 0 && size <= maxPiece && offset <= e.size && size <= e.size-offset {
			if e.mem == nil {
				return nil, nil
			}
			return e.mem[offset : offset+size], nil
		}
	}
	return nil, violation("a request for %d bytes at %d that grant %d does not allow", size, offset, slot)
}

func (r *rail) onPut(slot, offset uint64, size int) error {
	mem, err := r.peer.granted(slot, offset, uint64(size), true)
	if err == nil {
		r.startLanding(landing{left: size, mem: mem, slot: uint32(slot)})
	}
	return err
}

func (r *rail) onAsk(slot, offset, size uint64) error {
	mem, err := r.peer.granted(slot, offset, size, true)
	if err != nil {
		return err
	}
	if r.keys.len() == maxPieces {
		return violation("a request for more than %d keys", maxPieces)
	}
	pin := r.tryPin(mem)
	if pin.lease == nil {
		r.queue(frameKey, 0, 0)
		return nil
	}
	r.peer.grants.entries[slot].exposed = true
	r.keys.push(pin)
	r.queue(frameKey, address(mem), pin.lease.Keys().Remote)
	return nil
}

func (r *rail) onUnkey() error {
	if r.keys.len() == 0 {
		return violation("back a key that it did not have")
	}
	r.keys.pop().release()
	r.confirm()
	return nil
}

// confirm answers a put that has landed.
func (r *rail) confirm() {
	if r.peer.confirms {
		r.queue(frameLanded)
	}
}

// A want is the peer's request for one piece of a grant.
type want struct{ slot, offset, size, addr, key uint64 }

func (r *rail) onWant(w want) error {
	if r.wants.len() == maxPieces {
		return violation("requests for more than %d pieces at once", maxPieces)
	}
	r.wants.push(w)
	r.peer.attend()
	return nil
}

// serveWant answers the oldest want, and reports whether it could.
func (r *rail) serveWant() bool {
	p, w := r.peer, *r.wants.at(0)
	mem, err := p.granted(w.slot, w.offset, w.size, false)
	if err != nil {
		p.lose(err)
		return false
	}
	var pin pin
	if w.addr != 0 {
		pin = r.tryPin(mem)
	}
	switch {
	case mem == nil:
		r.queue(frameRefused)
	case pin.lease == nil:
		r.stream(mem, frameData)
		r.serving = uint32(w.slot) + 1
	case r.writeRemote(piece{mem: mem, pin: pin, addr: w.addr, key: w.key}):
		p.grants.entries[w.slot].exposed = true
		r.writes.push(piece{pin: pin})
		r.queue(framePlaced)
	default:
		pin.release()
		return false
	}
	r.wants.pop()
	return true
}
