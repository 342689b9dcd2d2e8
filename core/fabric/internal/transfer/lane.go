package transfer

import (
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/channel"
)

const (
	// credit is how many pieces a lane may have asked for, and how many keys it may hold.
	// The answer to a piece returns its credit.
	credit = 32

	// stripeFrom is the size of piece from which a second rail is worth its acknowledgement.
	stripeFrom = 64 << 10
)

// A lane is the pieces that are under way on one rail.
type lane struct {
	engine *Engine
	rail   *channel.Rail

	// These are pieces of this side's transfers, on the peer's grants.
	fetches fifo[piece] // asked for
	reads   fifo[piece] // fetches that wait for room in the device's queue
	puts    fifo[piece] // waiting for a key or for the link
	sent    fifo[piece] // puts that may not have landed yet
	copies  fifo[piece] // puts that the peer copies by itself
	load    int         // the bytes in all of these, and in writes

	// These are pieces of the peer's transfers, on this side's grants.
	requests    fifo[request]
	keyRequests fifo[extent]
	keys        fifo[key]
	loans       fifo[core.Shared] // that the peer has handles on
	filled      int               // bytes just copied into the peer's pool
	serveNext   bool              // alternates, so that requests and puts share the link

	writes  fifo[piece] // remote writes and reads that the device has not finished
	written uint64

	body     bodyKind // what the rail is streaming out
	bodySlot uint32   // the grant of a bodyOfGrant
	bounce   *bounce  // where that body lies, if it came from a GPU
	landing  landing  // what the rail is streaming in
}

type bodyKind uint8

const (
	noBody      bodyKind = iota
	bodyOfPut            // the last piece in sent
	bodyOfGrant          // the answer to a request
)

// idle is true if only a frame from the peer can lead to more work.
func (l *lane) idle() bool {
	return l.body == noBody && l.puts.len() == 0 && l.reads.len() == 0 && l.requests.len() == 0 && l.keyRequests.len() == 0 && l.writes.len() == 0
}

// pieces lists the queues that hold this side's transfers.
func (l *lane) pieces() [6]*fifo[piece] {
	return [...]*fifo[piece]{&l.fetches, &l.reads, &l.writes, &l.sent, &l.copies, &l.puts}
}

// laneFor returns the lane with the least to do, or nil if none has credit.
func (e *Engine) laneFor(size int, t *Transfer) (best *lane) {
	lanes, most := e.lanes, credit
	if t.gpu != nil {
		most = gpuCredit
	}
	if size < stripeFrom {
		lanes = lanes[:1]
	}
	for _, l := range lanes {
		used := l.fetches.len() + l.reads.len()
		if t.write {
			used = l.puts.len() + l.sent.len() + l.copies.len()
		}
		if t.gpu != nil {
			used += l.writes.len()
		}
		if used < most && (best == nil || l.load < best.load) {
			best = l
		}
	}
	return best
}

// pump sends about one piece's worth of bytes, and reports whether anything happened.
func (l *lane) pump() (worked bool) {
	e, r := l.engine, l.rail
	if l.idle() || e.conn.Err() != nil {
		return r.Flush()
	}
	for l.writes.len() > 0 && l.written < r.Writer.Written() {
		l.written++
		l.endRemote(l.writes.pop())
		worked = true
	}
	for l.keyRequests.len() > 0 && e.conn.Up() && l.serveKeyRequest() {
		worked = true
	}
	for l.reads.len() > 0 && e.conn.Up() && l.sendRead() {
		worked = true
	}
	for streamed := 0; e.conn.Err() == nil && e.conn.Up(); {
		if left := r.BodyLeft(); left > 0 {
			streamed += left
			if l.requests.len()+l.puts.len() == 0 || l.bounce != nil || !r.Gather() {
				worked = r.Flush() || worked
			}
			if r.BodyLeft() > 0 {
				break
			}
		}
		if l.body == bodyOfPut && !e.acksPuts {
			l.sent.at(0).unconfirmed()
			e.endPiece(l.sent.pop(), nil)
			worked = true
		}
		l.bounce.release()
		l.body, l.bounce = noBody, nil
		streamed, l.filled = streamed+l.filled, 0
		if streamed >= maxPiece || !l.sendPiece() {
			break
		}
		worked = true
	}
	if worked {
		e.node.Loop.MarkHeavy()
	}
	// A body that the link has just refused is not worth offering again.
	return r.BodyLeft() == 0 && r.Flush() || worked
}

func (l *lane) sendPiece() bool {
	requests, puts := l.requests.len() > 0, l.puts.len() > 0 && l.puts.at(0).step != awaitingKey
	l.serveNext = !l.serveNext
	if requests && (l.serveNext || !puts) {
		return l.serveRequest()
	}
	return puts && l.sendPut()
}

// stream queues a piece as the body of a frame, and reports whether it could.
func (l *lane) stream(mem []byte, gpu core.GPU, kind channel.Kind, fields ...uint64) bool {
	e := l.engine
	if gpu != nil {
		l.bounce = e.node.takeBounce(gpu, false)
		host := l.bounce.mem[:len(mem)]
		if e.bounceCopy(gpu, host, mem) != nil {
			return false
		}
		mem = host
	}
	l.rail.QueueBody(mem, kind, fields...)
	e.node.counters.streamed.Add(int64(len(mem)))
	return true
}

// writeRemote has the device write a piece, and reports whether that has started. The caller then adds to writes.
// The notice, unless it is 0, is a frame with no fields that follows the piece.
func (l *lane) writeRemote(p *pin, mem []byte, gpu core.GPU, to target, notice channel.Kind) (started bool) {
	e, r := l.engine, l.rail
	// Frames about earlier pieces go first, so that their receiver can start on them.
	r.Flush()
	if !e.conn.Up() || e.prepareWrite(p, mem, gpu) != nil {
		return false
	}
	op := core.Remote{Mem: p.pinned(mem), Local: p.lease.Keys().Local, Addr: to.addr, Remote: to.key}
	var err error
	if r.Remote == nil {
		started, err = r.Writer.WriteRemote(op.Mem, op.Local, op.Addr, op.Remote)
	} else {
		if r.Backlog() == 0 {
			op.Notice, notice = uint8(notice), 0
		}
		started, err = r.Remote.Queue(op)
	}
	if err != nil {
		e.conn.LinkFailed(err)
		return false
	}
	if started {
		e.node.counters.direct.Add(int64(len(mem)))
		if notice != 0 {
			r.Queue(notice)
		}
	}
	return started
}

// endRemote ends a piece that the device has finished.
func (l *lane) endRemote(pc piece) {
	e := l.engine
	var err error
	switch pc.step {
	case placing:
		l.rail.Wrote()
	case reading:
		err = e.completeWrite(pc.pin, pc.mem, pc.gpu)
		e.node.counters.direct.Add(int64(pc.size))
	}
	e.endPiece(pc, err)
}

// A landing is where the body of a streamed piece goes.
type landing struct {
	mem   []byte // nil if it is no longer wanted
	gpu   core.GPU
	fetch bool   // it answers the oldest fetch; otherwise it is a put
	slot  uint32 // the grant of a put

	// These are for a put that is recorded.
	whole   bool
	offset  uint64 // of mem in the grant
	carry   [element]byte
	carried int
}

// Land implements [channel.Transfers].
func (e *Engine) Land(r *channel.Rail, buffered []byte, left int) (n int, err error) {
	l := e.lanes[r.Index]
	in := &l.landing
	switch {
	case in.whole && in.mem != nil:
		n, err = l.landWhole(buffered, left)
	case buffered != nil && in.mem != nil && in.gpu != nil:
		n, err = len(buffered), e.bounceCopy(in.gpu, in.mem[:len(buffered)], buffered)
	case buffered != nil:
		n = len(buffered)
		e.node.counters.recopied.Add(int64(copy(in.mem, buffered)))
	case in.mem == nil:
		n, err = r.Discard()
	case in.gpu != nil:
		n, err = e.readToGPU(r.Link, in.mem, in.gpu)
	default:
		if n, err = r.Link.Read(in.mem); n > 0 {
			e.node.Loop.MarkHeavy()
		}
	}
	switch {
	case err != nil:
	case n == left && in.fetch:
		*in = landing{}
		e.endPiece(l.fetches.pop(), nil)
	case n == left:
		*in = landing{}
		l.ackPut()
	case in.mem != nil && !in.whole:
		in.mem = in.mem[n:]
	}
	return n, err
}

// recall takes back every piece from a lane whose link has been closed.
func (l *lane) recall() {
	for _, q := range l.pieces() {
		for q.len() > 0 {
			l.engine.retry(q.pop())
		}
	}
	for l.keys.len() > 0 {
		l.keys.pop().release()
	}
	for l.requests.len() > 0 {
		l.requests.pop().bounced.release()
	}
	l.bounce.release()
}
