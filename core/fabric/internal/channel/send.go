package channel

import (
	"context"
	"slices"
	"sync"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/progress"
)

const (
	// maxBacklog limits the bytes of messages that wait for one peer's link.
	// Only senders that never wait can reach it, and the peer is then dropped.
	maxBacklog = 256 << 20

	// copyBelow is the payload size under which one more copy costs less than
	// giving the link a second slice.
	copyBelow = 1 << 10

	// Bodies of up to gatherBelow share a socket's write, until that has gatherUpTo.
	gatherBelow, gatherUpTo = 128 << 10, 512 << 10
)

// Check says why a message with so many bytes and grants cannot be sent.
func (c *Conn) Check(size, grants int) error {
	if c.Err() == nil && (size > MaxMessage || grants > MaxGrants) {
		return core.Errorf(core.ErrLimit, "a message to %s has %d bytes and %d grants, and the limits are %d and %d",
			c.Session, size, grants, MaxMessage, MaxGrants).Fix("send a large payload under a grant")
	}
	return c.Err()
}

// Enqueue copies a message into the outbox, and the caller goes on with Post or Push.
// A message with grants has passed Check, and then cannot fail.
func (c *Conn) Enqueue(header, payload, grants []byte) error {
	if size := len(header) + len(payload); c.Err() != nil || size > MaxMessage {
		return c.Check(size, 0)
	}
	c.announce()
	o := &c.First.outbox
	start := len(o.bytes)
	o.bytes = head{kind: Message, grants: len(grants) / GrantSize, header: len(header), body: len(payload)}.append(o.bytes)
	if len(grants) > 0 {
		o.bytes = append(o.bytes, grants...)
	}
	o.bytes = append(o.bytes, header...)
	if c.Replaceable {
		c.machine.Log.Append(o.bytes[start:], payload)
	}
	if len(payload) >= copyBelow && start == 0 && len(o.body) == 0 {
		o.attach(payload)
		c.First.Flush()
		o.spill()
	} else {
		o.bytes = append(o.bytes, payload...)
	}
	return nil
}

// Wrote says that the device has finished a write on this rail, which a Placed frame follows.
func (r *Rail) Wrote() { r.written++ }

// announce comes before each frame that may tell the peer to use what was written. The peer's device
// has acknowledged those bytes, but only a later frame on their own rail shows that they are in its memory.
func (c *Conn) announce() {
	for _, r := range c.Rails[1:] {
		if r.announced != r.written {
			r.announced = r.written
			c.First.Queue(After, uint64(r.Index), r.written)
		}
	}
}

// Post leaves what was queued on a rail to the driver.
func (r *Rail) Post() {
	c := r.conn
	if max(r.outbox.backlog(), c.Unacked()) > maxBacklog {
		c.Abort(core.Errorf(core.ErrLimit, "it has left %s of messages unread", humanize.IBytes(maxBacklog)))
	}
	c.Schedule()
}

// Unacked is how many bytes the replay log holds.
func (c *Conn) Unacked() int { return len(c.machine.Log.Unacked()) }

// Push writes what the first link takes now, and leaves the rest to the driver.
func (c *Conn) Push() {
	c.First.Flush()
	if c.First.outbox.backlog() > 0 {
		c.Schedule()
	}
}

// Full reports whether senders should wait.
func (c *Conn) Full() bool { return c.First.outbox.full() }

var signals = sync.Pool{New: func() any { return new(progress.Signal) }}

// WaitForRoom returns when the connection is not Full. It drops the lock while it waits.
func (c *Conn) WaitForRoom(ctx context.Context) error {
	for o := &c.First.outbox; c.Err() == nil && o.full(); {
		s := signals.Get().(*progress.Signal)
		o.waiters = append(o.waiters, s)
		c.Unlock()
		err := c.set.loop.Wait(ctx, s)
		c.Lock()
		o.waiters = slices.DeleteFunc(o.waiters, func(w *progress.Signal) bool { return w == s })
		signals.Put(s)
		if err != nil {
			return err
		}
	}
	return c.Err()
}

// Flush offers the outbox to the link, and reports whether that took anything.
func (r *Rail) Flush() bool {
	if !r.conn.Up() || r.outbox.backlog() == 0 {
		return false
	}
	n, err := r.outbox.write(r.Link)
	if err != nil {
		r.conn.LinkFailed(err)
	}
	return n > 0
}

// Backlog is how many bytes the link has not taken yet.
func (r *Rail) Backlog() int { return r.outbox.backlog() }

// BodyLeft is how much the link has not taken yet of the body that was given to QueueBody.
func (r *Rail) BodyLeft() int { return len(r.outbox.body) }

// Spill copies what is left of that body into the outbox, so that its owner can have it back.
func (r *Rail) Spill() { r.outbox.spill() }

// Gather lets that body share a write with the frames that follow, and reports whether that is worth it. The body
// is then in use until the next Flush, which copies what the link does not take. The caller keeps the lock until then.
func (r *Rail) Gather() bool {
	o := &r.outbox
	// A link that has left bytes over is likely to leave these too.
	worth := r.polled == nil && len(o.body) <= gatherBelow && o.backlog() <= gatherUpTo && !o.refused
	if worth {
		o.gather()
	}
	return worth
}

// Queue adds a frame that has no body. It does nothing once the connection has an error.
func (r *Rail) Queue(kind Kind, fields ...uint64) { r.QueueBody(nil, kind, fields...) }

// QueueBody adds a frame whose body stays where it lies until the link has taken it. No other body may be waiting.
func (r *Rail) QueueBody(body []byte, kind Kind, fields ...uint64) {
	if r.conn.Err() == nil {
		r.queue(body, kind, fields)
	}
}

func (r *Rail) queue(body []byte, kind Kind, fields []uint64) {
	c, o := r.conn, &r.outbox
	if kind.reliable() {
		c.announce()
	}
	start, size := len(o.bytes), kind.headerSize()
	o.bytes = head{kind: kind, header: size, body: len(body)}.append(o.bytes)
	for _, f := range fields {
		o.bytes = le.AppendUint64(o.bytes, f)
	}
	if kind.streamed() {
		var zeros [bodyLead]byte
		o.bytes = append(o.bytes, zeros[:size-8*len(fields)]...)
	}
	if len(body) > 0 {
		o.attach(body)
	}
	if c.Replaceable && kind.reliable() {
		c.machine.Log.Append(o.bytes[start:], nil)
	}
	r.Post()
}
