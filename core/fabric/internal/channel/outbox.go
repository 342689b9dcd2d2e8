package channel

import (
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/progress"
)

const (
	// fullBacklog is the backlog above which senders wait.
	fullBacklog = 256 << 10

	// keepOutbox is the largest empty outbox whose storage is kept.
	keepOutbox = 4 << 20
)

// An outbox holds the frames that the link has not taken yet. The body of one
// frame may be left where it lies rather than copied in.
type outbox struct {
	bytes  []byte
	sent   int    // bytes[:sent] is gone
	body   []byte // belongs at bytes[bodyAt]
	bodyAt int
	parts  [3][]byte

	waiters []*progress.Signal // senders in WaitForRoom
}

func (o *outbox) backlog() int { return len(o.bytes) - o.sent + len(o.body) }

func (o *outbox) attach(body []byte) { o.body, o.bodyAt = body, len(o.bytes) }

// spill copies what is left of the body, so that its owner can have it back.
func (o *outbox) spill() {
	if len(o.body) > 0 {
		o.bytes = slices.Insert(o.bytes, o.bodyAt, o.body...)
	}
	o.body = nil
}

// write offers everything to the link, and returns how much it took.
func (o *outbox) write(link core.Link) (int, error) {
	parts := o.parts[:1]
	if len(o.body) == 0 {
		parts[0] = o.bytes[o.sent:]
	} else {
		o.parts = [3][]byte{o.bytes[o.sent:o.bodyAt], o.body, o.bytes[o.bodyAt:]}
		parts = o.parts[:]
	}
	n, err := link.Write(parts)
	ofBody := 0
	if len(o.body) > 0 {
		ofBody = min(max(n-(o.bodyAt-o.sent), 0), len(o.body))
		o.body, o.parts[1] = o.body[ofBody:], nil
	}
	o.sent += n - ofBody
	if left := len(o.bytes) - o.sent; left <= o.sent {
		if left > 0 {
			copy(o.bytes, o.bytes[o.sent:])
		}
		o.bytes, o.bodyAt, o.sent = o.bytes[:left], o.bodyAt-o.sent, 0
		if cap(o.bytes) > keepOutbox && o.backlog() == 0 {
			o.bytes = nil
		}
	}
	if len(o.waiters) > 0 && !o.full() {
		o.wake()
	}
	return n, err
}

func (o *outbox) full() bool { return len(o.bytes)-o.sent > fullBacklog }

func (o *outbox) wake() {
	for _, s := range o.waiters {
		s.Fire()
	}
	o.waiters = o.waiters[:0]
}
