//go:build cgo

package ibverbs

import (
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

func (l *link) Fd() int { return l.dev.bell.fd }

func (l *link) Poll() { l.dev.poll() }

func (l *link) Arm() {
	d := l.dev
	d.pollMu.Lock()
	defer d.pollMu.Unlock()
	if d.closed {
		return
	}
	if err := d.cq.Arm(); err != nil {
		d.fail("arm the completion queue", err)
	}
}

func (l *link) Ack() {
	d := l.dev
	d.pollMu.Lock()
	defer d.pollMu.Unlock()
	if !d.closed {
		d.cq.Clear()
		d.bell.clear()
	}
}

// poll empties the completion queue. It must leave nothing, because completions
// that are older than the last Arm give no signal.
func (d *device) poll() {
	d.pollMu.Lock()
	defer d.pollMu.Unlock()
	for !d.closed {
		n, err := d.cq.Poll(d.completions[:])
		if err != nil {
			d.fail("poll the completion queue", err)
		}
		if n > 0 {
			d.dispatch(d.completions[:n])
		}
		if n < len(d.completions) {
			return
		}
	}
}

func (d *device) dispatch(completions []verbs.Completion) {
	unwanted := emptyChain
	d.mu.Lock()
	var l *link
	for i := range completions {
		c := &completions[i]
		if l == nil || l.qp.Number != c.QP() {
			l = d.links[c.QP()]
		}
		if c.ID() < verbs.ReceiveID {
			if l != nil {
				l.sent(c)
			}
		} else if slot := int32(c.ID() - verbs.ReceiveID); l == nil || !l.received(c, slot) {
			d.receiver.push(&unwanted, slot, 0)
		}
	}
	d.mu.Unlock()
	if unwanted != emptyChain {
		d.repost(unwanted)
	}
}
