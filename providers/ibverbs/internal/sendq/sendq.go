// Package sendq counts a send queue in software, so that the device never refuses
// a request, and shares one set of send slots among many queues.
//
// A request holds its place until a completion is polled for it or for a later
// one, and only signalled requests have completions. Two rules keep that from
// stalling: requests that hold a slot or a caller's memory are always followed at
// once by a signal, and a run of unsignalled requests never fills the queue. So
// whenever a queue refuses work, a completion that makes room is on its way.
//
// Queues that find no slot wait in line, and each slot that comes free goes to the
// first of them. So a peer is not starved by those that the caller looks at sooner.
//
// Nothing here is safe for concurrent use. Queues that share [Slots] share a lock.
package sendq

import "fmt"

// NoSlot is the slot of a request that needs none.
const NoSlot = -1

// maxRun bounds a run of unsignalled requests. Longer runs save completions, and
// leave less of the queue free.
const maxRun = 16

// Slots is the free list of the send slots of one device.
type Slots struct {
	free []int

	first, last *Queue // the line; it is empty while a slot is free

	// burst is the most slots in one batch. It is a quarter of what one queue may
	// hold, so that the device sends some while the next are being filled.
	burst int
}

// NewSlots makes n free slots, numbered from 0.
func NewSlots(n int) *Slots {
	s := &Slots{free: make([]int, n), burst: max(1, n/8)}
	for i := range s.free {
		s.free[i] = i
	}
	return s
}

// Free counts the slots that no queue holds.
func (s *Slots) Free() int { return len(s.free) }

// put hands a slot to the first queue that still waits, or frees it.
func (s *Slots) put(slot int) {
	for q := s.first; q != nil; q = s.first {
		s.first, q.next, q.inLine = q.next, nil, false
		if q.waits {
			q.given, q.waits = slot, false
			return
		}
	}
	s.free = append(s.free, slot)
}

func (s *Slots) wait(q *Queue) {
	if q.waits = true; q.inLine {
		return
	}
	if s.first == nil {
		s.first = q
	} else {
		s.last.next = q
	}
	s.last, q.inLine = q, true
}

// A Buffer is what a remote write moves.
type Buffer struct {
	Len      int
	From, To uint64
}

// A Request is one entry of the send queue.
type Request struct {
	ID     uint64 // counts from 1
	Len    int
	Slot   int // or NoSlot, for an inline send or a remote write
	Signal bool
}

type entry struct {
	Buffer // of a send, only the length
	slot   int
	remote bool // part of a remote write
	last   bool // the end of one
}

// A Queue follows the send queue of one queue pair.
type Queue struct {
	slots            *Slots
	inline, slotSize int
	run              int // every run-th request is signalled, at the least

	ring                       []entry
	posted, signalled, retired uint64 // the latest ID in each state
	held                       int
	written                    uint64

	given         int // a slot that was handed to it in line, or NoSlot
	waits, inLine bool
	next          *Queue
}

// New makes a queue of the given depth. An inline request carries up to inline
// bytes, which may be 0, and a slot up to slotSize.
func New(slots *Slots, depth, inline, slotSize int) *Queue {
	return &Queue{
		slots: slots, inline: inline, slotSize: slotSize,
		run: max(1, min(maxRun, depth/2)), ring: make([]entry, depth), given: NoSlot,
	}
}

func (q *Queue) used() int { return int(q.posted - q.retired) }

func (q *Queue) at(id uint64) *entry { return &q.ring[id%uint64(len(q.ring))] }

func (q *Queue) push(e entry) Request {
	q.posted++
	*q.at(q.posted) = e
	r := Request{ID: q.posted, Len: e.Len, Slot: e.slot}
	if q.posted-q.signalled >= uint64(q.run) {
		q.signal(&r)
	}
	return r
}

func (q *Queue) signal(latest *Request) {
	latest.Signal = true
	q.signalled = latest.ID
}

// Send takes room for the start of n bytes, and returns the requests, in batch's
// memory, that the caller must now post. None means that the queue is full.
func (q *Queue) Send(n int, batch []Request) []Request {
	count, slotted := 0, 0
	for n > 0 && count < len(batch) && q.used() < len(q.ring) && slotted < q.slots.burst {
		slot, size := q.take(n)
		if size == 0 {
			break
		}
		if slot != NoSlot {
			slotted++
		}
		batch[count] = q.push(entry{Buffer: Buffer{Len: size}, slot: slot})
		count++
		n -= size
	}
	if slotted > 0 {
		q.signal(&batch[count-1])
	}
	if n == 0 {
		q.leaveLine()
	}
	return batch[:count]
}

func (q *Queue) leaveLine() {
	slot := q.given
	if q.given, q.waits = NoSlot, false; slot != NoSlot {
		q.slots.put(slot)
	}
}

// take chooses how the next of n bytes travel. A size of 0 means that they wait.
func (q *Queue) take(n int) (slot, size int) {
	free := q.slots.free
	switch {
	case n <= q.inline:
		return NoSlot, n
	case q.given != NoSlot:
		slot, q.given = q.given, NoSlot
		q.held++
		return slot, min(n, q.slotSize)
	case q.held < len(free):
		// A queue leaves as many slots as it holds, so a stalled peer keeps half
		// at most, and a second one half of the rest.
		slot, q.slots.free = free[len(free)-1], free[:len(free)-1]
		q.held++
		return slot, min(n, q.slotSize)
	case q.held > 0:
		return NoSlot, 0
	}
	if q.slots.wait(q); q.used() < q.run {
		// Others hold every slot, perhaps for good. Each inline piece costs the
		// peer a whole receive slot, so only a few are sent at a time.
		return NoSlot, q.inline
	}
	return NoSlot, 0
}

// MaxPieces is the most requests that one remote write may need. More might never
// fit behind a run of unsignalled ones.
func (q *Queue) MaxPieces() int { return len(q.ring) - q.run + 1 }

// Write is Send for one remote write, in pieces of up to limit. It takes
// room for all of them or none. They must fit in batch and in [Queue.MaxPieces].
func (q *Queue) Write(b Buffer, limit int, batch []Request) []Request {
	batch = batch[:(b.Len+limit-1)/limit]
	if q.used()+len(batch) > len(q.ring) {
		return nil
	}
	for i := range batch {
		batch[i] = q.push(entry{Buffer: Buffer{min(b.Len, limit), b.From, b.To}, slot: NoSlot, remote: true, last: b.Len <= limit})
		b = Buffer{b.Len - limit, b.From + uint64(limit), b.To + uint64(limit)}
	}
	q.signal(&batch[len(batch)-1])
	return batch
}

// Complete retires the request id and all before it. It ignores an ID that is not in the queue.
func (q *Queue) Complete(id uint64) {
	for id <= q.posted && q.retired < id {
		if q.retire().last {
			q.written++
		}
	}
}

// Abandon gives back every slot, once the device can no longer read them.
func (q *Queue) Abandon() {
	for q.leaveLine(); q.used() > 0; {
		q.retire()
	}
}

func (q *Queue) retire() *entry {
	q.retired++
	e := q.at(q.retired)
	if e.slot != NoSlot {
		q.slots.put(e.slot)
		q.held--
	}
	return e
}

// Written counts the remote writes that are complete.
func (q *Queue) Written() uint64 { return q.written }

// Describe names the operation and the buffer of the request id, which is in the queue.
func (q *Queue) Describe(id uint64) string {
	switch e := q.at(id); {
	case e.remote:
		return fmt.Sprintf("RDMA write of %d bytes from %#x to the peer's %#x", e.Len, e.From, e.To)
	case e.slot == NoSlot:
		return fmt.Sprintf("inline send of %d bytes", e.Len)
	default:
		return fmt.Sprintf("send of %d bytes from slot %d", e.Len, e.slot)
	}
}
