package fabric

// Transfers move in pieces. Everything in this file is called by the driver with mu held.

// A piece is up to maxPiece bytes on their way.
type piece struct {
	transfer *Transfer // nil if it was cancelled, or if the piece answers a want
	mem      []byte
	size     int
	pin
	windowed  bool // it keeps the window at slot busy
	slot      uint32
	offset    int
	addr, key uint64 // where a remote write goes; addr is 0 if there is none
	asking    bool   // the key has been asked for and has not come
	asked     bool   // the key must be given back
}

// moves is what is under way with one peer.
type moves struct {
	// Of our transfers, on the peer's grants.
	queued    transferList // not yet all cut into pieces
	finished  transferList
	fetches   fifo[piece] // asked for
	puts      fifo[piece] // waiting for a key or for the link
	streaming piece       // the put whose body is in the outbox

	// Of the peer's transfers, on our grants.
	wants   fifo[want]
	keys    fifo[pin]
	serving uint32 // 1 + the grant whose bytes are in the outbox, or 0

	writes  fifo[piece] // remote writes that the device has not finished
	written uint64
	turn    bool // alternates between wants and puts
}

// idle is true if only a frame from the peer can lead to more work.
func (m *moves) idle() bool {
	return m.queued.first == nil && m.finished.first == nil && !m.streaming.windowed && m.serving == 0 &&
		m.puts.len() == 0 && m.wants.len() == 0 && m.writes.len() == 0
}

// pump moves about one piece's worth of bytes, and reports whether anything happened.
func (p *Peer) pump() bool {
	m := &p.moves
	if m.idle() || p.err != nil {
		return p.flush()
	}
	worked := p.cut()
	for m.writes.len() > 0 && m.written < p.writer.Written() {
		m.written++
		p.endPiece(m.writes.pop(), nil)
		worked = true
	}
	for streamed := 0; p.err == nil; {
		if len(p.outbox.body) > 0 {
			streamed += len(p.outbox.body)
			worked = p.flush() || worked
			if len(p.outbox.body) > 0 {
				break
			}
		}
		m.serving = 0
		if m.streaming.windowed {
			p.endPiece(m.streaming, nil)
			m.streaming, worked = piece{}, true
		}
		if streamed >= maxPiece || !p.sendPiece() {
			break
		}
		worked = true
	}
	p.node.driver.heavy = p.node.driver.heavy || worked
	// A body that the link has just refused is not worth offering again.
	return len(p.outbox.body) == 0 && p.flush() || worked
}

func (p *Peer) sendPiece() bool {
	m := &p.moves
	wants, puts := m.wants.len() > 0, m.puts.len() > 0 && !m.puts.at(0).asking
	if m.turn = !m.turn; wants && (m.turn || !puts) {
		return p.serveWant()
	}
	return puts && p.sendPut()
}

// cut turns queued transfers into pieces, as far as credit allows.
func (p *Peer) cut() bool {
	m := &p.moves
	worked := false
	for copied := 0; m.queued.first != nil && copied < maxPiece; worked = true {
		t := m.queued.first
		w := &p.windows[t.slot]
		mem := t.rest[:min(len(t.rest), maxPiece)]
		switch {
		case w.revoked:
			t.err, mem = p.errRevoked(), t.rest
		case len(mem) == 0:
		case w.mapped != nil:
			if t.write {
				copy(w.mapped[t.offset:], mem)
			} else {
				copy(mem, w.mapped[t.offset:])
			}
			copied += len(mem)
			p.node.counters.mapped.Add(int64(len(mem)))
		case t.write && m.puts.len() < maxPieces:
			p.startPut(p.newPiece(t, mem), w)
		case !t.write && m.fetches.len() < maxPieces:
			p.startFetch(p.newPiece(t, mem))
		default:
			return worked
		}
		t.rest, t.offset = t.rest[len(mem):], t.offset+len(mem)
		if len(t.rest) == 0 {
			m.queued.remove(t)
			if t.pieces == 0 {
				p.finish(t)
			}
		}
	}
	return worked
}

func (p *Peer) newPiece(t *Transfer, mem []byte) piece {
	t.pieces++
	p.windows[t.slot].busy++
	return piece{transfer: t, mem: mem, size: len(mem), windowed: true, slot: t.slot, offset: t.offset}
}

func (p *Peer) endPiece(pc piece, err error) {
	pc.release()
	if t := pc.transfer; t != nil {
		if t.err == nil {
			t.err = err
		}
		if t.pieces--; t.pieces == 0 && len(t.rest) == 0 {
			p.finish(t)
		}
	}
	if pc.windowed {
		p.leaveWindow(pc.slot)
	}
}

func (p *Peer) startFetch(pc piece) {
	if pc.pin = p.tryPin(pc.mem); pc.lease != nil {
		pc.addr, pc.key = address(pc.mem), pc.lease.Keys().Remote
	}
	p.moves.fetches.push(pc)
	p.queue(frameWant, uint64(pc.slot), uint64(pc.offset), uint64(pc.size), pc.addr, pc.key)
}

func (p *Peer) onAnswer(h head) error {
	fetches := &p.moves.fetches
	if fetches.len() == 0 {
		return violation("a piece that was not asked for")
	}
	switch pc := fetches.at(0); {
	case h.kind == frameRefused:
		p.endPiece(fetches.pop(), p.errRevoked())
	case h.kind == framePlaced && pc.addr != 0:
		p.node.counters.direct.Add(int64(pc.size))
		p.endPiece(fetches.pop(), nil)
	case h.kind == frameData && h.body == pc.size:
		p.startLanding(landing{left: pc.size, mem: pc.mem, fetch: true})
	default:
		return violation("an answer that does not fit the piece asked for")
	}
	return nil
}

func (p *Peer) startPut(pc piece, w *window) {
	if w.flags&offerPinnable != 0 {
		pc.pin = p.tryPin(pc.mem)
	}
	switch {
	case pc.lease == nil:
	case w.flags&offerKeyed != 0:
		pc.addr, pc.key = w.where[0]+uint64(pc.offset), w.where[1]
	default:
		pc.asking = true
		p.queue(frameAsk, uint64(pc.slot), uint64(pc.offset), uint64(pc.size))
	}
	p.moves.puts.push(pc)
}

func (p *Peer) onKey(addr, key uint64) error {
	puts := &p.moves.puts
	for i := range puts.len() {
		if pc := puts.at(i); pc.asking {
			pc.asking, pc.asked, pc.addr, pc.key = false, addr != 0, addr, key
			return nil
		}
	}
	return violation("a key that was not asked for")
}

// sendPut sends the oldest put, and reports whether it could.
func (p *Peer) sendPut() bool {
	m := &p.moves
	pc := *m.puts.at(0)
	switch {
	case pc.transfer == nil || p.windows[pc.slot].revoked:
		p.endPiece(pc, p.errRevoked())
	case pc.addr == 0:
		p.stream(pc.mem, framePut, uint64(pc.slot), uint64(pc.offset))
		m.streaming = pc
	case !p.writeRemote(pc):
		return false
	}
	m.puts.pop()
	if pc.asked {
		p.queue(frameUnkey)
	}
	return true
}

func (p *Peer) stream(body []byte, kind frameKind, fields ...uint64) {
	p.queueWith(body, kind, fields...)
	p.node.counters.streamed.Add(int64(len(body)))
}

// writeRemote takes over the piece's pin if it returns true.
func (p *Peer) writeRemote(pc piece) bool {
	// Frames about earlier pieces go first, so that their receiver can start on them.
	p.flush()
	if p.broken {
		return false
	}
	started, err := p.writer.WriteRemote(pc.mem, pc.lease.Keys().Local, pc.addr, pc.key)
	if err != nil {
		p.lose(err)
		return false
	}
	if started {
		p.moves.writes.push(pc)
		p.node.counters.direct.Add(int64(len(pc.mem)))
	}
	return started
}

// dropMoves fails everything that is under way. The link is closed.
func (p *Peer) dropMoves() {
	m := &p.moves
	for _, q := range []*fifo[piece]{&m.fetches, &m.puts, &m.writes} {
		for q.len() > 0 {
			p.endPiece(q.pop(), p.err)
		}
	}
	p.endPiece(m.streaming, p.err)
	for t := m.queued.first; t != nil; t = m.queued.first {
		t.err = p.err
		p.finish(t)
	}
	for m.keys.len() > 0 {
		m.keys.pop().release()
	}
	m.streaming, m.wants = piece{}, fifo[want]{}
}
