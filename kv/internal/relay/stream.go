package relay

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

const (
	// grace is how much a stream keeps for a follower of which nobody knows yet. Each byte of it costs a copy.
	grace = 64 << 20

	// poolShare is the part of the pool's limit that all streams may keep. The eight readers of a host then leave half of its memory alone.
	poolShare = 16
)

// A Buffer is the pool's memory, or Go's if the pool is full. The zero Buffer is empty.
type Buffer struct {
	Bytes  []byte
	pooled core.Buffer
}

// Alloc returns one, which the caller frees.
func Alloc(pool *mempool.Pool, size int) Buffer {
	if b, err := pool.Alloc(size); err == nil {
		return Buffer{b.Bytes(), b}
	}
	return Buffer{Bytes: make([]byte, size)}
}

// Free gives the memory back.
func (b Buffer) Free() { _ = b.pooled.Free() } // It is freed here alone.

// A Stream is the items of one fetch. Its exported methods are for the goroutine that fetches, and do nothing to nil.
type Stream struct {
	relay      *Relay
	name, plan string
	wanted     atomic.Bool // a follower has come, or is expected
	offered    int

	slots     []slot
	kept      []int // the items that it holds, oldest first
	bytes     int64
	followers map[*fabric.Peer]struct{}
	came      int // followers so far
	expected  int
	ended     bool
	active    time.Time
	alarm     process.Alarm
}

type slot struct {
	state   slotState
	reply   wire.Extracted
	data    Buffer
	served  int
	waiting []*request
	sending []*request
}

type slotState uint8

const (
	awaited slotState = iota
	held
	dropped
)

// Expect says how many followers may come.
func (s *Stream) Expect(followers int) {
	if s != nil && followers > 0 {
		s.wanted.Store(true)
		s.relay.process.Node.Run(func() { s.expected = followers })
	}
}

// Wants reports whether the next item is worth a copy.
func (s *Stream) Wants(size int) bool {
	if s == nil {
		return false
	}
	s.offered += size
	return s.offered <= grace || s.wanted.Load()
}

// Give takes an item's buffer, which is empty if the item went straight to its destination.
func (s *Stream) Give(item int, reply wire.Extracted, from *Buffer) {
	if s == nil {
		return
	}
	data, came := *from, from.Bytes != nil
	if _, length, _, _ := reply.Parse(len(from.Bytes)); length < len(from.Bytes) { // A delta must not keep the room of its whole item.
		data = Alloc(s.relay.process.Pool, length)
		copy(data.Bytes, from.Bytes)
	} else {
		*from = Buffer{}
	}
	s.relay.process.Node.Run(func() {
		at := &s.slots[item]
		if at.state != awaited || !came {
			data.Free()
			s.discard(at)
			return
		}
		at.state, at.reply, at.data, s.kept = held, reply, data, append(s.kept, item)
		s.count(len(data.Bytes))
		for _, q := range at.waiting {
			s.send(at, q)
		}
		at.waiting = nil
		s.tidy()
	})
}

// End says that no more items will come.
func (s *Stream) End() {
	if s == nil {
		return
	}
	s.relay.process.Node.Run(func() {
		for i := range s.slots {
			if s.slots[i].state == awaited {
				s.discard(&s.slots[i])
			}
		}
		s.ended, s.active = true, time.Now()
		s.tidy()
	})
}

func (s *Stream) count(n int) { s.bytes, s.relay.bytes = s.bytes+int64(n), s.relay.bytes+int64(n) }

// awaited reports whether some reader may still want what the stream holds.
func (s *Stream) awaited() bool {
	return len(s.followers) > 0 || s.came < s.expected && len(s.kept) > 0
}

func (s *Stream) ask(item int, q *request) {
	if _, known := s.followers[q.peer]; !known {
		s.followers[q.peer] = struct{}{}
		s.came++
		s.wanted.Store(true)
	}
	s.active = time.Now()
	switch at := &s.slots[item]; at.state {
	case awaited:
		at.waiting = append(at.waiting, q)
	case held:
		s.send(at, q)
	default:
		q.answer(absent)
	}
}

func (s *Stream) send(at *slot, q *request) {
	at.served++
	q.transfer.Done = func(err error) {
		if at.sending = slices.DeleteFunc(at.sending, func(other *request) bool { return other == q }); err != nil {
			q.answer(absent)
		} else {
			q.answer(at.reply)
		}
		s.tidy()
	}
	switch {
	case len(at.data.Bytes) == 0:
		q.answer(at.reply)
	case q.window.Write(&q.transfer, at.data.Bytes, 0) != nil:
		q.answer(absent)
	default:
		at.sending = append(at.sending, q)
	}
}

// discard frees an item, and tells those who wait for it.
func (s *Stream) discard(at *slot) {
	for _, q := range at.sending {
		q.transfer.Cancel()
	}
	for _, q := range slices.Concat(at.waiting, at.sending) {
		q.answer(absent)
	}
	s.count(-len(at.data.Bytes))
	at.data.Free()
	*at = slot{state: dropped}
}

// tidy drops the oldest items while they are too many, or all followers have had them. A stream that has ended is kept for a while.
func (s *Stream) tidy() {
	p := s.relay.process
	for ; len(s.kept) > 0; s.kept = s.kept[1:] {
		at := &s.slots[s.kept[0]]
		spent := at.served >= max(s.expected, s.came) && len(at.sending) == 0
		if s.relay.bytes <= p.Pool.Limit()/poolShare && (!spent || s.bytes <= grace) {
			break
		}
		s.discard(at)
	}
	switch {
	case !s.ended || s.relay.streams[s.name] != s:
	case s.awaited():
		s.alarm.Set(s.active.Add(p.PeerTimeout))
	default:
		s.alarm.Set(s.active.Add(s.relay.Patience))
	}
}

// drop frees all. It does nothing to nil.
func (s *Stream) drop() {
	if s == nil {
		return
	}
	for i := range s.slots {
		s.discard(&s.slots[i])
	}
	s.kept = nil
	s.alarm.Set(time.Time{})
	if s.relay.streams[s.name] == s {
		delete(s.relay.streams, s.name)
	}
}
