package link

import (
	"context"
	"encoding/binary"
	"sync/atomic"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/mempool"
)

// depth is how many large payloads a sender has in flight.
const depth = 32

// An end is one side of the connection. Every payload goes from its source into
// the other side's destination. A message with a header is a note instead.
type end struct {
	ctx    context.Context
	pool   *mempool.Pool
	node   *fabric.Node
	peer   atomic.Pointer[fabric.Peer]
	leads  bool
	signal fabric.Signal
	failed atomic.Pointer[error]

	gpu     *int
	buffers [2]measure.Buffer // the source and the destination
	source  []byte
	grants  [depth]fabric.Grant
	lending [1]*fabric.Grant
	lent    int
	bulk    bulk

	destination atomic.Pointer[[]byte]
	landed      atomic.Int64
	seen        int64 // of those landed
	note        [64]byte
	noted       atomic.Bool

	// Only the node's progress loop touches these.
	transfers [depth]fabric.Transfer
	windows   [depth]fabric.Window
	fetched   int
}

// A note is a control message, which the two sides exchange between batches. Each is read before the next is sent.
type note struct {
	Kind                              noteKind
	Memory                            measure.Memory
	Stream, Verified                  bool
	Size, Behind, Count, Seed         int64
	Allocs, Registrations, PinnedPeak int64
}

type noteKind uint8

const (
	hello  noteKind = iota + 1
	begin           // to the follower: prepare this batch
	ready           // its answer
	report          // from the follower: how the batch went
	done
)

var errOutOfStep = core.Errorf(core.ErrProtocol, "the other worker is out of step").Fix("run the same release of bench on both sides")

func (e *end) Message(p *fabric.Peer, d *fabric.Delivery) {
	switch destination, into := e.destination.Load(), e.bulk.into.Load(); {
	case len(d.Header) > 0 && !e.noted.Load():
		copy(e.note[:], d.Header)
		e.peer.Store(p)
		e.noted.Store(true)
		e.signal.Fire()
	case len(d.Header) > 0 || destination == nil:
		p.Abort(errOutOfStep)
	case len(d.Windows) > 0 && len(d.Payload) > 0 && into != nil:
		e.fetchBulk(d.Windows[0], *into)
	case len(d.Windows) > 0:
		i := e.fetched % depth
		e.fetched++
		e.windows[i] = d.Windows[0]
		if err := e.windows[i].Fetch(&e.transfers[i], *destination, 0); err != nil {
			p.Abort(err)
		}
	case copy(*destination, d.Payload) == len(*destination):
		e.land()
	default:
		p.Abort(errOutOfStep)
	}
}

func (e *end) prepareTransfers() {
	for i := range e.transfers {
		e.transfers[i].Done = func(err error) {
			if e.windows[i].Release(); err != nil {
				e.Down(nil, err)
			} else {
				e.land()
			}
		}
	}
}

func (e *end) land() {
	e.landed.Add(1)
	e.signal.Fire()
}

func (e *end) Down(_ *fabric.Peer, err error) {
	e.failed.CompareAndSwap(nil, new(err))
	e.signal.Fire()
}

func (e *end) wait(ctx context.Context) error {
	if err := e.failed.Load(); err != nil {
		return *err
	}
	return e.node.Wait(ctx, &e.signal)
}

func (e *end) tell(n note) error {
	header, err := binary.Append(nil, binary.LittleEndian, n)
	if err != nil {
		return err
	}
	return e.peer.Load().Send(e.ctx, fabric.Message{Header: header})
}

// expect returns the next note, which may also be done.
func (e *end) expect(ctx context.Context, kind noteKind) (note, error) {
	for !e.noted.Load() {
		if err := e.wait(ctx); err != nil && !e.noted.Load() {
			return note{}, err
		}
	}
	var n note
	_, err := binary.Decode(e.note[:], binary.LittleEndian, &n)
	e.noted.Store(false)
	if err != nil || n.Kind != kind && (kind != begin || n.Kind != done) {
		return n, errOutOfStep
	}
	return n, nil
}

// send sends the source once. If more follow at once, their messages may share a write.
func (e *end) send(p *fabric.Peer, more bool) error {
	var m fabric.Message
	if len(e.source) <= p.InlineLimit() && !e.buffers[0].OnGPU() {
		m.Payload = e.source
	} else {
		g := &e.grants[e.lent%depth]
		e.lent++
		if err := g.Wait(e.ctx); err != nil {
			return err
		}
		g.Memory, e.lending[0], m.Grants = e.source, g, e.lending[:]
	}
	if more {
		return p.Post(m)
	}
	return p.Send(e.ctx, m)
}

// receive waits for new payloads, and returns how many have landed.
func (e *end) receive() (int, error) {
	for {
		if fresh := e.landed.Load() - e.seen; fresh > 0 {
			e.seen += fresh
			return int(fresh), nil
		}
		if err := e.wait(e.ctx); err != nil {
			return 0, err
		}
	}
}

// settle waits until the other side has finished with the source.
func (e *end) settle() error {
	for i := range e.grants {
		if err := e.grants[i].Wait(e.ctx); err != nil {
			return err
		}
	}
	return nil
}
