//go:build cgo

package ibverbs

import (
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/providers/ibverbs/internal/flow"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/sendq"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

// stallTime is how long large slots may all be held before their holders count as stopped. The others then make do with small ones.
const stallTime = 100 * time.Millisecond

// receiveID plus its small slot's index is the ID of a receive. That of any other request is less.
const receiveID = 1 << 63

// A poster is what a device has yet to post. It is guarded by the device's mu, which everything here needs unless it says otherwise.
type poster struct {
	chain   verbs.Chain
	chained []*link // those with a request in it
	due     []*link // those that may owe a control message
	pending atomic.Bool
	refused func(qp uint32, err error)

	handedOn bool // a send slot has gone to a link that waited for it

	stall   *time.Timer
	ticking bool
}

// Post takes the mutex.
func (l *link) Post() { l.dev.postPending() }

// postPending takes the mutex.
func (d *device) postPending() {
	if d.pending.Load() {
		d.mu.Lock()
		d.postAll()
		d.mu.Unlock()
	}
}

// postAll adds the control messages that are due, and posts the chain.
func (d *device) postAll() {
	for i := 0; i < len(d.due); i++ {
		l := d.due[i]
		for l.isDue = false; l.failure.get() == nil && l.queue.HasRoom() && l.flow.ControlDue(); {
			m, payload := l.flow.Control(l.qp.Inline)
			copy(l.addMessage(m, sendq.Entry{Len: len(payload)}), payload)
		}
	}
	d.due = d.due[:0]
	d.postChain()
	if d.pending.Load() {
		d.pending.Store(false)
	}
	if !d.ticking && (d.sendSlots.Waiting() || d.receiveSlots.Waiting()) {
		if d.ticking = true; d.stall == nil {
			d.stall = time.AfterFunc(stallTime, d.tick)
		} else {
			d.stall.Reset(stallTime)
		}
	}
}

// tick takes the mutex.
func (d *device) tick() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ticking = false; len(d.links) == 0 { // The device may have been closed.
		return
	}
	d.receiveSlots.Tick()
	if d.sendSlots.Tick(); d.sendSlots.Stalled() {
		d.bell.ring()
	}
	d.postAll()
}

func (d *device) postChain() {
	for _, l := range d.chained {
		if l.queue.EndChain() {
			d.chain.Signal(l.lastInChain)
		}
		l.lastInChain = -1
	}
	if d.chained = d.chained[:0]; d.chain.Len() > 0 {
		d.chain.Post(d.refused)
	}
}

func (d *device) markPending() {
	if !d.pending.Load() {
		d.pending.Store(true)
	}
}

// markDue has the next postAll look at the link.
func (l *link) markDue() {
	if d := l.dev; !l.isDue {
		l.isDue, d.due = true, append(d.due, l)
		d.markPending()
	}
}

// addReceives also makes room in the chain for one request more.
func (l *link) addReceives(slots []uint8) {
	d, size := l.dev, int(l.terms.Small)
	if !d.chain.Fits(len(slots) + 1) {
		d.postChain()
	}
	for _, slot := range slots {
		d.chain.Add(l.qp, &verbs.Request{Opcode: verbs.Receive, ID: receiveID + uint64(slot), Addr: verbs.Address(l.small(slot)), Len: size, Key: l.mailbox.key})
	}
}

// push gives a request its place in the send queue. The caller adds it to the chain next.
func (l *link) push(r *verbs.Request, e sendq.Entry) {
	if l.lastInChain < 0 {
		l.dev.chained = append(l.dev.chained, l)
	}
	l.lastInChain, r.Len = l.dev.chain.Len(), e.Len
	r.ID, r.Signal = l.queue.Push(e)
}

// addMessage returns the payload for the caller to fill.
func (l *link) addMessage(m flow.Message, e sendq.Entry) []byte {
	d, r := l.dev, verbs.Request{Opcode: verbs.Send, Immediate: uint32(m.Header)}
	if m.Header.Kind() == flow.Large {
		r.Opcode, r.RemoteAddr, r.RemoteKey = verbs.WriteWithImm, l.theirs.SlotsAt+uint64(m.Slot)*uint64(l.theirs.Large), l.theirs.SlotsKey
	}
	l.addReceives(m.Repost)
	if l.push(&r, e); e.Op == sendq.Inline {
		return d.chain.AddInline(l.qp, &r)
	}
	payload := d.sendMem[int(e.Slot)*d.layout.slotSize:][:e.Len]
	r.Addr, r.Key = verbs.Address(payload), uint32(d.keys.Local)
	d.chain.Add(l.qp, &r)
	return payload
}
