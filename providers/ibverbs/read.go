//go:build cgo

package ibverbs

import (
	"encoding/binary"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/flow"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

// A message has arrived, and has not been read to its end.
type message struct {
	rest         []byte
	kind         flow.Kind
	small, large uint8
}

func (l *link) small(slot uint8) []byte {
	return l.mailbox.mem[int(slot)*int(l.terms.Small):][:l.terms.Small]
}

// received takes a receive's completion. The caller holds the device's mu.
func (l *link) received(c *verbs.Completion) {
	if c.Status() != verbs.Success {
		l.failCompletion("receive", c)
		return
	}
	h, m := flow.Header(c.Immediate()), message{small: uint8(c.ID() - receiveID)}
	m.kind, m.rest = h.Kind(), l.small(m.small)
	var err error
	if m.large, err = l.flow.Arrive(h, m.small, m.rest, c.Len()); err != nil {
		l.garbled = true
		l.failure.set(core.Errorf(core.ErrProtocol, "receive on %s: it sent %w", l, err))
		return
	}
	switch m.kind {
	case flow.Control:
		return
	case flow.Small:
		m.rest = m.rest[:c.Len()]
	case flow.Large:
		m.rest = l.dev.receiveMem[int(m.large)*l.dev.layout.slotSize:][:c.Len()]
	case flow.Notice:
		m.rest = binary.LittleEndian.AppendUint64(m.rest[:0], uint64(h.Extra()))
	}
	l.inbox[l.arrived.Load()%flow.MaxWindow] = m
	l.arrived.Add(1)
}

func (l *link) Read(p []byte) (n int, err error) {
	// Loaded first, so that the messages from before the failure are seen below.
	failure := l.failure.get()
	next, arrived := l.read, l.arrived.Load()
	if next == arrived {
		return 0, failure
	}
	for ; next != arrived && n < len(p); next++ {
		m := &l.inbox[next%flow.MaxWindow]
		copied := copy(p[n:], m.rest)
		if n, m.rest = n+copied, m.rest[copied:]; len(m.rest) > 0 {
			break
		}
	}
	if next != l.read {
		l.dev.mu.Lock()
		l.empty(next)
		l.dev.mu.Unlock()
	}
	return n, nil
}

// empty gives back the slots of the messages before end. The caller holds the device's mu.
func (l *link) empty(end uint32) {
	for ; l.read != end; l.read++ {
		m := &l.inbox[l.read%flow.MaxWindow]
		l.flow.Emptied(m.kind, m.small, m.large)
	}
	l.checkDue()
}

func (l *link) checkDue() {
	if l.failure.get() == nil && l.flow.ControlDue() || l.dev.receiveSlots.Waiting() && !l.dev.ticking {
		l.markDue()
	}
}
