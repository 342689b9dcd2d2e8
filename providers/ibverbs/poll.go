//go:build cgo

package ibverbs

import (
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

func (l *link) Fd() int { return l.dev.bell.fd }

func (l *link) Poll() {
	l.dev.poll()
	l.dev.postPending()
}

func (l *link) Arm() {
	d := l.dev
	d.pollMu.Lock()
	defer d.pollMu.Unlock()
	if d.closed {
		return
	}
	if err := d.cqs.Arm(); err != nil {
		d.fail("arm the completion queue", err)
	}
}

func (l *link) Ack() {
	d := l.dev
	d.pollMu.Lock()
	defer d.pollMu.Unlock()
	if !d.closed {
		d.cqs.Clear()
		d.bell.clear()
	}
}

// poll empties the completion queue. It must leave nothing, because completions
// that are older than the last Arm give no signal.
func (d *device) poll() {
	d.pollMu.Lock()
	defer d.pollMu.Unlock()
	for !d.closed {
		n, err := d.cqs.Poll(d.completions[:])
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
	d.mu.Lock()
	defer d.mu.Unlock()
	l := d.last
	for i := range completions {
		c := &completions[i]
		if l == nil || l.qp.Number != c.QP() {
			l = d.links[c.QP()]
		}
		switch {
		case l == nil || l.garbled:
			continue
		case c.ID() < receiveID:
			l.sent(c)
		default:
			l.received(c)
		}
		l.checkDue()
	}
	d.last = l
}
