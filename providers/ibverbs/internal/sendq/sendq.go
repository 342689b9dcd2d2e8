// Package sendq counts a send queue in software, so that the device never refuses a request.
//
// A request holds its place until a completion is polled for it or for a later
// one, and only signalled requests have completions. Two rules keep that from
// stalling: a chain that holds a slot or a caller's memory ends in a signal, and a run of unsignalled
// requests never fills the queue. So whenever a queue has no room, a completion that makes some is on its way.
//
// Nothing here is safe for concurrent use.
package sendq

import (
	"fmt"

	"github.com/pinion-ps/pinion/providers/ibverbs/internal/slots"
)

const (
	// maxRun bounds a run of unsignalled requests. Longer runs save completions, and
	// leave less of the queue free.
	maxRun = 16

	// runBytes bounds it too, so that the caller can go on with one long piece while the next is moved.
	runBytes = 512 << 10
)

// An Op says where a request's bytes lie on this side.
type Op uint8

// The operations.
const (
	Inline Op = iota
	FromSlot
	Write
	Read
)

// An Entry is one request.
type Entry struct {
	Op          Op
	Slot        uint8
	Len         int
	Here, There uint64 // the addresses of a Write or a Read
}

// A Queue follows the send queue of one queue pair.
type Queue struct {
	holder *slots.Holder
	run    uint64 // every run-th request is signalled, at the least

	ring                       []Entry
	posted, signalled, retired uint64 // the latest ID in each state; they count from 1
	holding                    int    // the bytes of slots and of callers' memory since the last signal
	written                    uint64
}

// New makes a queue whose depth is a power of two. It puts the slots of its entries back to the holder.
func New(holder *slots.Holder, depth int) *Queue {
	return &Queue{holder: holder, run: uint64(max(1, min(maxRun, depth/2))), ring: make([]Entry, depth)}
}

// HasRoom reports whether Push may be called.
func (q *Queue) HasRoom() bool { return q.posted-q.retired < uint64(len(q.ring)) }

func (q *Queue) at(id uint64) *Entry { return &q.ring[id&uint64(len(q.ring)-1)] }

// Push adds a request to the chain that is about to be posted.
func (q *Queue) Push(e Entry) (id uint64, signal bool) {
	q.posted++
	if *q.at(q.posted) = e; e.Op != Inline {
		q.holding += e.Len
	}
	if signal = q.posted-q.signalled >= q.run || q.holding >= runBytes; signal {
		q.signalled, q.holding = q.posted, 0
	}
	return q.posted, signal
}

// EndChain reports whether the last request must be signalled after all.
func (q *Queue) EndChain() (signal bool) {
	if signal = q.holding > 0; signal {
		q.signalled, q.holding = q.posted, 0
	}
	return signal
}

// Complete retires the request id and all before it. It ignores an ID that is not in the queue.
func (q *Queue) Complete(id uint64) {
	for id <= q.posted && q.retired < id {
		if q.retire() >= Write {
			q.written++
		}
	}
}

// Abandon gives back every slot, once the device can no longer read them.
func (q *Queue) Abandon() {
	for q.holder.Leave(); q.retired < q.posted; {
		q.retire()
	}
}

func (q *Queue) retire() Op {
	q.retired++
	e := q.at(q.retired)
	if e.Op == FromSlot {
		q.holder.Put(e.Slot)
	}
	return e.Op
}

// Written counts the remote writes and reads that are complete.
func (q *Queue) Written() uint64 { return q.written }

// Describe names the operation and the buffer of the request id, which is in the queue.
func (q *Queue) Describe(id uint64) string {
	switch e := q.at(id); e.Op {
	case Write:
		return fmt.Sprintf("RDMA write of %d bytes from %#x to the peer's %#x", e.Len, e.Here, e.There)
	case Read:
		return fmt.Sprintf("RDMA read of %d bytes from the peer's %#x to %#x", e.Len, e.There, e.Here)
	case Inline:
		return fmt.Sprintf("inline send of %d bytes", e.Len)
	default:
		return fmt.Sprintf("send of %d bytes from slot %d", e.Len, e.Slot)
	}
}
