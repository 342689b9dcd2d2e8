//go:build cgo

package ibverbs

import (
	"fmt"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

// repostBytes is how much is read of what one poll brought before slots are posted again.
// Less keeps the receive queue fuller during a long Read, and costs more calls into C.
const repostBytes = 128 << 10

// received takes a receive's completion, and tells whether the link keeps the
// slot. The caller holds the device's mu.
func (l *link) received(c *verbs.Completion, slot int32) bool {
	r := l.dev.receiver
	switch {
	case c.Status() != verbs.Success:
		l.failCompletion(fmt.Sprintf("receive into slot %d, of %d bytes,", slot, r.slotSize), c)
	case c.Len() < tagSize || c.Len() > r.slotSize || r.tag(slot) != l.tag:
		l.failure.set(core.Errorf(core.ErrProtocol, "receive on %s: a message of %d bytes lacks this link's tag", l, c.Len()))
		l.garbled = true
	case !l.garbled:
		r.push(&l.inbox, slot, c.Len())
		l.hasMail.Store(true)
		return true
	}
	return false
}

func (l *link) Read(p []byte) (int, error) {
	// Loaded first, so that the messages from before the failure are seen below.
	failure := l.failure.get()
	r := l.dev.receiver
	n := 0
	for n < len(p) && l.fetch() {
		rest := r.payload(l.reading.head)[l.offset:]
		copied := copy(p[n:], rest)
		n += copied
		if copied < len(rest) {
			l.offset += copied
			break
		}
		l.unposted, l.offset = l.unposted+l.offset+copied, 0
		r.push(&l.emptied, r.pop(&l.reading), 0)
		if l.unposted >= repostBytes || l.reading == emptyChain {
			l.dev.repost(l.emptied)
			l.unposted, l.emptied = 0, emptyChain
		}
	}
	if n > 0 || failure == nil || l.fetch() {
		return n, nil
	}
	return 0, failure
}

// fetch tells whether there is a message to read, and takes over the inbox if need be.
func (l *link) fetch() bool {
	if l.reading == emptyChain && l.hasMail.Load() {
		l.dev.mu.Lock()
		l.reading, l.inbox = l.inbox, emptyChain
		l.hasMail.Store(false)
		l.dev.mu.Unlock()
	}
	return l.reading != emptyChain
}

func (d *device) repost(c chain) {
	if err := d.receiver.post(c); err != nil {
		d.fail("post receive slots", err)
	}
}
