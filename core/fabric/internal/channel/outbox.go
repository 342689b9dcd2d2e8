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

// An outbox holds the frames that the link has not taken yet. The body of one frame
// may be left where it lies rather than copied in, and so may others until the next write.
type outbox struct {
	bytes  []byte
	sent   int    // bytes[:sent] is gone
	body   []byte // belongs at bytes[bodyAt]
	bodyAt int
	parts  [3][]byte

	gathered      [][]byte // all that comes before bytes[sent:]
	gatheredBytes int
	refused       bool   // the last write left bytes over
	spare         []byte // takes turns with bytes

	waiters []*progress.Signal // senders in WaitForRoom
}

func (o *outbox) backlog() int { return o.gatheredBytes + len(o.bytes) - o.sent + len(o.body) }

func (o *outbox) attach(body []byte) { o.body, o.bodyAt = body, len(o.bytes) }

// spill copies what is left of the body, so that its owner can have it back.
func (o *outbox) spill() {
	if len(o.body) > 0 {
		o.bytes = slices.Insert(o.bytes, o.bodyAt, o.body...)
	}
	o.body = nil
}

// gather makes room for another body.
func (o *outbox) gather() {
	o.gathered = append(o.gathered, o.bytes[o.sent:o.bodyAt], o.body)
	o.gatheredBytes += o.bodyAt - o.sent + len(o.body)
	o.sent, o.body = o.bodyAt, nil
}

// settle forgets the first n bytes that were gathered, copies the others, and returns what is left of n.
func (o *outbox) settle(n int) int {
	if n < o.gatheredBytes {
		rest, skip := o.spare[:0], n
		for _, part := range o.gathered {
			rest, skip = append(rest, part[min(skip, len(part)):]...), max(skip-len(part), 0)
		}
		o.bytes, o.spare, o.bodyAt, o.sent = append(rest, o.bytes[o.sent:]...), o.bytes, o.bodyAt-o.sent+len(rest), 0
	}
	n = max(n-o.gatheredBytes, 0)
	clear(o.gathered[:cap(o.gathered)])
	o.gathered, o.gatheredBytes = o.gathered[:0], 0
	return n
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
	if o.gatheredBytes > 0 {
		parts = append(o.gathered, parts...)
		o.gathered = parts[:len(o.gathered)]
	}
	taken, err := link.Write(parts)
	n := taken
	if o.gatheredBytes > 0 {
		n = o.settle(taken)
	}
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
			o.bytes, o.spare = nil, nil
		}
	}
	o.refused = o.backlog() > 0
	if len(o.waiters) > 0 && !o.full() {
		o.wake()
	}
	return taken, err
}

func (o *outbox) full() bool { return len(o.bytes)-o.sent > fullBacklog }

func (o *outbox) wake() {
	for _, s := range o.waiters {
		s.Fire()
	}
	o.waiters = o.waiters[:0]
}
