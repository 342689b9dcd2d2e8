package transfer

import (
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/bulk"
	"github.com/pinion-ps/pinion/core/fabric/internal/channel"
)

// This file is the borrower's side of the protocol, and serve.go is the lender's.

const maxPiece = channel.MaxPiece

// A piece is up to maxPiece bytes on their way. One with no size only marks a remote write, or an acknowledgement to come.
type piece struct {
	transfer *Transfer // nil if it was cancelled
	mem      []byte
	gpu      core.GPU // that mem lies on, or nil
	size     int
	pin
	lane   *lane // that counts it in its load
	slot   uint32
	step   step
	offset int
	target // of a remote write or read
}

func (pc *piece) unconfirmed() {
	if pc.transfer != nil {
		pc.transfer.unconfirmed = true
	}
}

// mapped is true if the peer may touch the piece through its mapping of the pool.
func (pc *piece) mapped() bool { return pc.step == copyingPool || pc.step == fillingPool }

// A step is what a piece has asked of the peer, or does without asking.
type step uint8

const (
	nothingAsked step = iota
	awaitingKey       // a KeyRequest has no answer yet
	holdingKey        // the key has come, and must be returned
	copyingPool       // the peer copies the piece out of this process's pool
	fillingPool       // the peer copies the piece into this process's pool
	placing           // the device writes it with its grant's key, and a Placed frame follows
	reading           // the device reads it with its grant's key
)

// heavyCopy is the size from which a copy takes so long that reading the clock after it costs nothing noticeable.
const heavyCopy = 32 << 10

// startPieces cuts queued transfers into pieces, as far as credit allows, and reports whether it got anywhere.
func (e *Engine) startPieces() (worked bool) {
	for ; e.retries.len() > 0; worked = true {
		if pc := e.retries.at(0); pc.transfer == nil {
			e.endPiece(e.retries.pop(), nil)
		} else if e.start(*pc) {
			e.retries.pop()
		} else {
			return worked
		}
	}
	for copied := 0; e.queued.first != nil && copied < maxPiece; worked = true {
		t := e.queued.first
		w := &e.windows[t.slot]
		mem := t.rest[:min(len(t.rest), maxPiece)]
		switch {
		case w.state == windowRevoked:
			t.err, mem = e.errRevoked(), t.rest
		case len(mem) == 0:
		case w.mapped != nil:
			dst, src := mem, w.mapped[t.offset:][:len(mem)]
			if t.write {
				dst, src = src, dst
			}
			if t.gpu == nil {
				bulk.Piece(dst, src, w.size >= bulk.Large && len(t.rest) > maxPiece)
			} else if err := t.gpu.Copy(dst, src); err != nil {
				t.err, mem = err, t.rest
			}
			copied += len(mem)
			if copied >= heavyCopy || t.gpu != nil {
				e.node.Loop.MarkHeavy()
			}
			e.node.counters.mapped.Add(int64(len(mem)))
		default:
			if !e.start(piece{transfer: t, mem: mem, gpu: t.gpu, size: len(mem), slot: t.slot, offset: t.offset}) {
				return worked
			}
			t.pieces++
			w.users++
		}
		t.rest, t.offset = t.rest[len(mem):], t.offset+len(mem)
		if len(t.rest) == 0 {
			e.queued.remove(t)
			if t.pieces == 0 {
				e.finish(t)
			}
		}
	}
	return worked
}

// start gives a piece to a lane, unless it must wait for credit or for a registration.
func (e *Engine) start(pc piece) bool {
	l, w := e.laneFor(pc.size, pc.transfer), &e.windows[pc.slot]
	wait := l == nil
	if !wait && (!pc.transfer.write || w.flags&flagPinnable != 0) {
		pc.pin, wait = l.pin(pc.mem, pc.gpu)
	}
	if wait {
		return false
	}
	if lent := w.targets[l.rail.Index]; lent.addr != 0 && pc.lease != nil {
		pc.target = target{lent.addr + uint64(pc.offset), lent.key}
	}
	e.node.Loop.MarkHeavy()
	pc.lane = l
	l.load += pc.size
	if l.rail.Index > 0 {
		e.node.counters.striped.Add(int64(pc.size))
	}
	if pc.transfer.write {
		l.startPut(pc)
	} else {
		l.startFetch(pc)
	}
	return true
}

func (e *Engine) endPiece(pc piece, err error) {
	pc.release()
	if pc.lane != nil {
		pc.lane.load -= pc.size
	}
	if t := pc.transfer; t != nil {
		if t.err == nil {
			t.err = err
		}
		t.pieces--
		if t.pieces == 0 && len(t.rest) == 0 {
			e.finish(t)
		}
	}
	if pc.size > 0 {
		e.conn.Delivered()
		e.leaveWindow(pc.slot)
	}
}

// retry has a piece moved again from its start.
func (e *Engine) retry(pc piece) {
	pc.release()
	e.retries.push(piece{transfer: pc.transfer, mem: pc.mem, gpu: pc.gpu, size: pc.size, slot: pc.slot, offset: pc.offset})
}

func (l *lane) startFetch(pc piece) {
	switch {
	case pc.addr != 0 && l.rail.Remote != nil:
		pc.step = reading
		l.reads.push(pc)
		return
	case pc.lease != nil:
		pc.target = pc.pin.target(pc.mem)
	case l.engine.betweenGPUs(&pc):
		pc.key = acceptsHandle
	case l.askToFill(pc):
		return
	}
	l.fetches.push(pc)
	l.rail.Queue(channel.Fetch, uint64(pc.slot), uint64(pc.offset), uint64(pc.size), pc.addr, pc.key)
}

// sendRead has the device read the oldest piece that waits for it, and reports whether it could.
func (l *lane) sendRead() bool {
	e, pc := l.engine, l.reads.at(0)
	if pc.transfer == nil || e.windows[pc.slot].state == windowRevoked {
		e.endPiece(l.reads.pop(), e.errRevoked())
		return true
	}
	queued, err := l.rail.Remote.Queue(core.Remote{Mem: pc.pinned(pc.mem), Local: pc.lease.Keys().Local, Addr: pc.addr, Remote: pc.key, Read: true})
	if err != nil {
		e.conn.LinkFailed(err)
	} else if queued {
		l.writes.push(l.reads.pop())
	}
	return queued && err == nil
}

// onAnswer takes the answer to the oldest fetch.
func (l *lane) onAnswer(kind channel.Kind, body []byte, size int) error {
	e := l.engine
	if l.fetches.len() == 0 {
		return channel.Violation("a piece that was not asked for")
	}
	switch pc := l.fetches.at(0); {
	case kind == channel.Refused:
		e.endPiece(l.fetches.pop(), e.errRevoked())
	case kind == channel.Written && pc.addr != 0:
		if err := e.completeWrite(pc.pin, pc.mem, pc.gpu); err != nil {
			return err
		}
		e.node.counters.direct.Add(int64(pc.size))
		e.endPiece(l.fetches.pop(), nil)
	case kind == channel.Written && pc.step == fillingPool:
		e.endPiece(l.fetches.pop(), nil)
	case kind == channel.Data && size == pc.size:
		l.landing = landing{mem: pc.mem, gpu: pc.gpu, fetch: true}
		e.node.counters.streamed.Add(int64(size))
	case kind == channel.GPUHandle && pc.addr == 0 && pc.key == acceptsHandle:
		done, err := l.copyFromHandle(pc.mem, pc.gpu, body)
		if err != nil {
			return err
		}
		e.endCopy(l.fetches.pop(), done)
	default:
		return channel.Violation("an answer that does not fit the piece asked for")
	}
	return nil
}

func (l *lane) startPut(pc piece) {
	switch keyed := pc.addr != 0 && l.engine.trustsWritten; {
	case pc.lease == nil || keyed && l.rail.Index == 0:
	case keyed && l.rail.Remote != nil:
		pc.step = placing
	default:
		pc.step, pc.target = awaitingKey, target{}
		l.rail.Queue(channel.KeyRequest, uint64(pc.slot), uint64(pc.offset), uint64(pc.size))
	}
	l.puts.push(pc)
}

func (l *lane) onKey(addr, key uint64) error {
	for i := range l.puts.len() {
		if pc := l.puts.at(i); pc.step == awaitingKey {
			pc.step, pc.addr, pc.key = holdingKey, addr, key
			if addr == 0 {
				pc.step = nothingAsked
			}
			return nil
		}
	}
	return channel.Violation("a key that was not asked for")
}

// sendPut sends the oldest put, and reports whether it could.
func (l *lane) sendPut() bool {
	e, pc := l.engine, l.puts.at(0)
	hasKey, notice := pc.step == holdingKey, channel.Kind(0)
	if hasKey {
		notice = channel.KeyReturn
	} else if pc.step == placing {
		notice = channel.Placed
	}
	switch {
	case pc.transfer == nil || e.windows[pc.slot].state == windowRevoked:
		e.endPiece(*pc, e.errRevoked())
		if hasKey {
			l.rail.Queue(channel.KeyReturn)
		}
		if hasKey && e.acksPuts {
			l.sent.push(piece{})
		}
	case l.askToCopy(pc):
		l.copies.push(*pc)
	case pc.addr == 0:
		if !l.stream(pc.mem, pc.gpu, channel.Put, uint64(pc.slot), uint64(pc.offset)) {
			return false
		}
		l.sent.push(*pc)
		l.body = bodyOfPut
	case !l.writeRemote(&pc.pin, pc.mem, pc.gpu, pc.target, notice):
		return false
	case hasKey && e.acksPuts:
		l.writes.push(piece{})
		l.sent.push(*pc)
	default:
		if !e.conn.Replaceable { // Only such a link's writes are trusted with no word from the device.
			pc.unconfirmed()
		}
		l.writes.push(*pc)
	}
	l.puts.pop()
	return true
}

func (l *lane) onPutAck() error {
	if !l.engine.acksPuts || l.sent.len() == 0 || l.sent.len() == 1 && l.body == bodyOfPut && l.rail.BodyLeft() > 0 {
		return channel.Violation("an acknowledgement of a piece that had not been sent")
	}
	l.engine.endPiece(l.sent.pop(), nil)
	return nil
}
