package session

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// maxAttempts is how often one request is sent. It ends a loop in which the request itself breaks the connection.
const maxAttempts = 16

// A Client is a client's side of its session with one server. R is the caller's record of a request.
//
// Where a method returns requests that have failed, the caller fails each and calls Cancel for it.
type Client[R any] struct {
	Link

	// Grace is how long requests wait for a lost server that has a data folder. They wait half as long
	// for any other, which can only have lost its connection, and not at all if that said goodbye.
	Grace time.Duration

	// Inline is how many bytes of tensors lie inside unanswered requests, which the server has to hold.
	Inline int

	opened wire.Opened
	slots  []slot[R] // by ID
	free   []uint32
	begun  uint64
}

// A slot is one ID, which is taken until the server has answered, even if its request was cancelled.
type slot[R any] struct {
	request  *R
	state    slotState
	op       wire.Op
	seq      uint64
	inline   int
	attempts int
}

type slotState uint8

const (
	unused    slotState = iota
	unsent              // on the present connection
	sent                // and not yet answered
	cancelled           // after it was sent, so an answer is still to come
)

// retried is false for the requests that belong to a generation of workers or to a transaction, which a lost connection ends.
func retried(op wire.Op) bool {
	return !op.Collective() && !op.Transactional() && op != wire.Missing && op != wire.Recall
}

// Begin gives a request its ID. If the link is Up, the caller sends it and calls Sent.
func (c *Client[R]) Begin(request *R, op wire.Op, inline int) (id uint32, err error) {
	switch last := len(c.free) - 1; {
	case c.Err() != nil || c.State == Reconnecting && !retried(op):
		return 0, c.Cause
	case last >= 0:
		id, c.free = c.free[last], c.free[:last]
	case len(c.slots) < wire.MaxIDs:
		id, c.slots = uint32(len(c.slots)), append(c.slots, slot[R]{})
	default:
		return 0, core.Errorf(core.ErrLimit, "a server has left %d requests unanswered, which is the limit", wire.MaxIDs)
	}
	c.begun++
	c.Inline += inline
	c.slots[id] = slot[R]{request: request, state: unsent, op: op, seq: c.begun, inline: inline}
	return id, nil
}

// Sent records that a request has been handed to the connection.
func (c *Client[R]) Sent(id uint32) {
	c.slots[id].state = sent
	c.slots[id].attempts++
}

// Answered ends the request that a reply is for, and returns it, or nil if it was cancelled.
// It reports false if no reply with this ID is due.
func (c *Client[R]) Answered(id uint32) (request *R, ok bool) {
	if int(id) >= len(c.slots) || c.slots[id].state < sent {
		return nil, false
	}
	request = c.slots[id].request
	c.release(id)
	return request, true
}

// Cancel gives a request up, and reports whether the server must be told.
func (c *Client[R]) Cancel(id uint32) (tell bool) {
	if c.slots[id].state != sent {
		c.release(id)
		return false
	}
	c.slots[id].state, c.slots[id].request = cancelled, nil
	return true
}

func (c *Client[R]) release(id uint32) {
	c.Inline -= c.slots[id].inline
	c.slots[id], c.free = slot[R]{}, append(c.free, id)
}

// Durable reports whether the server has a data folder, and so may come back with its store.
func (c *Client[R]) Durable() bool { return c.opened.Durable }

// Disconnected returns the requests that fail with Cause. The others wait.
func (c *Client[R]) Disconnected(now time.Time, why error) (failed []*R) {
	goodbye, grace := errors.Is(why, core.ErrPeerLeft), time.Duration(0)
	switch lost := errors.Is(why, core.ErrPeerLost); {
	case c.Durable() && (lost || goodbye):
		grace = c.Grace
	case lost:
		grace = c.Grace / 2
	}
	c.Link.Disconnected(now, why, grace)
	for id := range c.slots {
		switch s := &c.slots[id]; s.state {
		case cancelled:
			c.release(uint32(id))
		case sent:
			s.state = unsent
		}
	}
	return c.pending(func(s *slot[R]) bool { return c.Err() != nil || !retried(s.op) || s.attempts >= maxAttempts })
}

// DialFailed returns the requests that fail with Cause. A server without a data folder gets one attempt:
// if it cannot be reached, it has ended, and what it held is lost.
func (c *Client[R]) DialFailed() (failed []*R) {
	if c.State == Reconnecting && !c.Durable() {
		c.State = Unreachable
	}
	return c.pending(func(*slot[R]) bool { return c.Err() != nil })
}

// Tick returns the requests that fail with Cause because the grace period has run out.
func (c *Client[R]) Tick(now time.Time) (failed []*R) {
	c.Link.Tick(now)
	return c.pending(func(*slot[R]) bool { return c.Err() != nil })
}

// Opened takes the server's answer on a new connection, and reports whether that has resumed the session,
// and so knows what became of the client's commits. The caller then sends all that is Pending.
func (c *Client[R]) Opened(o wire.Opened) (resumed bool) {
	resumed, c.opened = o.Session == c.opened.Session, o
	c.Connected()
	return resumed
}

// Pending returns the requests that are neither answered nor cancelled, in the order in which they began.
func (c *Client[R]) Pending() []*R { return c.pending(func(*slot[R]) bool { return true }) }

func (c *Client[R]) pending(match func(*slot[R]) bool) (requests []*R) {
	var found []*slot[R]
	for id := range c.slots {
		if s := &c.slots[id]; s.request != nil && match(s) {
			found = append(found, s)
		}
	}
	slices.SortFunc(found, func(a, b *slot[R]) int { return cmp.Compare(a.seq, b.seq) })
	for _, s := range found {
		requests = append(requests, s.request)
	}
	return requests
}
