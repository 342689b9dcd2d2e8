// Package transfer moves large payloads between memory that one peer lends and memory that the other names.
//
// The lender's side of a loan is a [Grant], and the borrower's is a [Window]. A [Transfer] is one fetch
// from a window or one write into it. It is cut into pieces of up to 1 MiB, and each piece travels on a
// lane, which is this package's side of a rail. A lane has credit for a fixed number of pieces.
//
// Follow one fetch. The lender sends a message with a grant, which holds the memory but pins nothing.
// The borrower calls [Window.Fetch]. If it maps the lender's pool, the driver just copies. Otherwise it
// tries to pin the destination of each piece. If the source was pinned already, its key has come with the grant, and
// the borrower's device reads the piece. If not, the borrower sends a Fetch frame, with its own address and key if it has
// them. The lender then writes the piece with its device and says so, or streams it through the link.
// GPU memory that the link cannot reach goes through a bounce buffer. When the last piece has arrived the
// transfer is reported, and once the borrower has released the window, a Release frame ends the grant.
//
// After a failover, each piece that was under way is moved again from its start. That is safe because
// neither side may change the memory of a transfer before it has ended.
//
// The exported methods of Grant, Window and Transfer take the connection's lock. Everything else is
// called with that lock held, and by the driver unless it serves one of those methods.
package transfer

import (
	"log/slog"
	"slices"
	"sync"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/channel"
	"github.com/pinion-ps/pinion/core/fabric/internal/progress"
)

// A Node is what the engines of one node share.
type Node struct {
	Loop      *progress.Loop
	Allocator core.Allocator
	Logger    *slog.Logger

	counters                  counters
	bounces                   bouncePools
	streamed                  [32 << 10]byte // the driver's, for landWhole
	warnedUnmapped, warnedGPU sync.Once
}

// An Engine has the grants, windows and transfers of one connection. It implements [channel.Transfers].
type Engine struct {
	conn *channel.Conn
	node *Node

	lanes []*lane
	first lane

	// acksPuts is true if a write ends only with the peer's acknowledgement. That is needed where
	// a failover could lose its bytes, or a message on the first rail could overtake them.
	acksPuts bool

	// trustsWritten is true if a remote write is safe once the link counts it as
	// written. Only then may a put use its grant's key, for which the peer sends no acknowledgement.
	trustsWritten bool

	grants    []grant
	freeSlots []uint32
	windows   []window

	queued   transferList // not yet all cut into pieces
	retries  fifo[piece]  // to be moved again from their start
	finished transferList // not yet reported

	pinning pinStates
	pinner  sync.WaitGroup // runs while that is registering

	noGPUCopy  bool   // the two processes cannot reach each other's GPUs
	noPoolCopy bool   // the peer cannot map this process's pool
	scratch    []byte // for the grants of one message
}

// Init prepares an engine, before its connection.
func (e *Engine) Init(node *Node, conn *channel.Conn) { e.node, e.conn = node, conn }

// Attach implements [channel.Transfers].
func (e *Engine) Attach() {
	e.first = lane{engine: e, rail: &e.conn.First}
	e.lanes = []*lane{&e.first}
	for _, r := range e.conn.Rails[1:] {
		e.lanes = append(e.lanes, &lane{engine: e, rail: r})
	}
	e.acksPuts = e.conn.Replaceable || len(e.lanes) > 1
	writer := e.conn.First.Writer
	e.trustsWritten = !e.conn.Replaceable || writer != nil && writer.Registrar().Device().Acks
}

// Frame implements [channel.Transfers].
func (e *Engine) Frame(r *channel.Rail, kind channel.Kind, f channel.Fields, body []byte, size int) error {
	l, part := e.lanes[r.Index], extent{slot: f[0], offset: f[1], size: f[2]}
	switch kind {
	case channel.Release:
		return e.onRelease(f[0])
	case channel.Revoke:
		e.onRevoke(f[0])
	case channel.Fetch:
		return l.onFetch(request{extent: part, target: target{f[3], f[4]}})
	case channel.FetchPool:
		return l.onFetch(request{extent: part, place: core.Place{Segment: f[3], Size: f[4], Offset: f[5]}})
	case channel.Data, channel.Written, channel.GPUHandle, channel.Refused:
		return l.onAnswer(kind, body, size)
	case channel.Put:
		return l.onPut(extent{f[0], f[1], uint64(size)})
	case channel.KeyRequest:
		return l.onKeyRequest(part)
	case channel.Key:
		return l.onKey(f[0], f[1])
	case channel.KeyReturn:
		return l.onKeyReturn()
	case channel.PutAck:
		return l.onPutAck()
	case channel.CopyGPU:
		return l.onCopyGPU(part, body)
	case channel.CopyPool:
		return l.onCopyPool(part, core.Place{Segment: f[3], Size: f[4], Offset: f[5]})
	case channel.Copied:
		return l.onCopied(f[0] != 0)
	case channel.Returned:
		return l.onReturned()
	case channel.RailKey:
		e.onRailKey(f[0], f[1], target{f[2], f[3]})
	}
	return nil
}

// Advance implements [channel.Transfers]. It moves about one piece's worth of bytes on each lane.
func (e *Engine) Advance() (worked, idle bool) {
	if e.conn.Up() {
		if e.conn.Err() == nil && (e.queued.first != nil || e.retries.len() > 0) {
			worked = e.startPieces()
		}
		for _, l := range e.lanes {
			worked = l.pump() || worked
		}
	}
	e.pinning.endPass()
	if e.finished.first != nil {
		e.report()
		worked = true
	}
	for _, l := range e.lanes {
		if !l.idle() || l.rail.Backlog() > 0 {
			return worked, false
		}
	}
	return worked, e.queued.first == nil && e.retries.len() == 0
}

// Detach implements [channel.Transfers]. The peer does the same with its own pieces.
func (e *Engine) Detach() {
	for _, l := range e.lanes {
		l.recall()
	}
	e.first, e.lanes = lane{engine: e, rail: &e.conn.First}, e.lanes[:1]
	for i := range e.grants {
		e.grants[i].endLeases()
		e.grants[i].exposed = false
	}
	for i := range e.windows {
		e.windows[i].targets = [core.MaxRails]target{}
	}
}

// Drop implements [channel.Transfers].
func (e *Engine) Drop() {
	err := e.conn.Err()
	for e.Detach(); e.retries.len() > 0; {
		e.endPiece(e.retries.pop(), err)
	}
	for t := e.queued.first; t != nil; t = e.queued.first {
		t.err = err
		e.finish(t)
	}
	for slot := range e.grants {
		if e.grants[slot].used {
			e.endGrant(uint32(slot), err)
		}
	}
	e.grants, e.freeSlots = nil, nil
	if !slices.ContainsFunc(e.windows, func(w window) bool { return w.holds > 0 }) {
		e.windows = nil
	}
	e.report()
}

func (e *Engine) warn(once *sync.Once, message string, cause error) {
	once.Do(func() { e.node.Logger.Warn(message, "peer", e.conn.Session.String(), "cause", cause) })
}
