//go:build cgo

package ibverbs

import (
	"math"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/flow"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/sendq"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

func (l *link) Write(parts [][]byte) (int, error) {
	d, total := l.dev, 0
	for _, part := range parts {
		total += len(part)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := l.failure.get(); err != nil {
		return 0, err
	}
	d.handedOn = false
	var part []byte // what is left of the part before parts[0]
	left := total
	for slotted := 0; left > 0; {
		kind, e := l.plan(left)
		if e.Len == 0 {
			break
		}
		left -= e.Len
		l.flow.Waiting(left)
		for room := l.addMessage(l.flow.Send(kind, 0), e); len(room) > 0; {
			if len(part) == 0 {
				part, parts = parts[0], parts[1:]
			}
			n := copy(room, part)
			room, part = room[n:], part[n:]
		}
		// The device sends some slots while the next are being filled.
		if e.Op == sendq.FromSlot {
			slotted++
		}
		if slotted > d.layout.sendSlots/8 {
			slotted = 0
			d.postChain()
		}
	}
	if left == 0 {
		l.sendSlots.Leave()
	}
	if d.handedOn { // No completion will tell its caller.
		d.bell.ring()
	}
	if l.flow.ControlDue() {
		l.markDue()
	}
	d.postAll()
	return total - left, l.failure.get()
}

// plan chooses how the next of so many bytes travel, and takes a slot if they need one. A length of 0 means that they wait.
func (l *link) plan(left int) (flow.Kind, sendq.Entry) {
	kind, size := l.flow.Next(left)
	switch {
	case size == 0 || !l.queue.HasRoom():
		l.sendSlots.Leave()
		return kind, sendq.Entry{}
	case size <= l.qp.Inline:
		return kind, sendq.Entry{Len: size}
	}
	if slot, ok := l.sendSlots.Take(); ok {
		return kind, sendq.Entry{Op: sendq.FromSlot, Slot: slot, Len: size}
	}
	if l.sendSlots.Held() == 0 && (kind == flow.Small || l.dev.sendSlots.Stalled()) {
		return flow.Small, sendq.Entry{Len: min(l.qp.Inline, int(l.theirs.Small))}
	}
	return kind, sendq.Entry{}
}

func (l *link) Registrar() core.Registrar { return l.dev }

func (l *link) WriteRemote(src []byte, local, addr, remote uint64) (bool, error) {
	started, err := l.Queue(core.Remote{Mem: src, Local: local, Addr: addr, Remote: remote})
	l.Post()
	return started, err
}

func (l *link) Queue(op core.Remote) (bool, error) {
	d := l.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	switch err := l.failure.get(); {
	case err != nil:
		return false, err
	case len(op.Mem) == 0 || len(op.Mem) > l.attr.MaxMessage:
		return false, core.Errorf(core.ErrInvalid, "RDMA on %s: %d bytes is not between 1 B and %s", l, len(op.Mem), humanize.IBytes(uint64(l.attr.MaxMessage)))
	case op.Local > math.MaxUint32 || op.Remote > math.MaxUint32:
		return false, core.Errorf(core.ErrInvalid, "RDMA on %s: the keys %#x and %#x must fit in 32 bits", l, op.Local, op.Remote)
	case !l.queue.HasRoom() || !op.Read && op.Notice != 0 && !l.flow.CanSend():
		return false, nil
	}
	r := verbs.Request{Opcode: verbs.Write, Addr: verbs.Address(op.Mem), Key: uint32(op.Local), RemoteAddr: op.Addr, RemoteKey: uint32(op.Remote)}
	e := sendq.Entry{Op: sendq.Write, Len: len(op.Mem), Here: r.Addr, There: op.Addr}
	var m flow.Message
	if op.Read {
		r.Opcode, e.Op = verbs.Read, sendq.Read
	} else if op.Notice != 0 {
		m = l.flow.Send(flow.Notice, op.Notice)
		r.Opcode, r.Immediate = verbs.WriteWithImm, uint32(m.Header)
	}
	l.addReceives(m.Repost)
	l.push(&r, e)
	d.chain.Add(l.qp, &r)
	d.markPending()
	return true, nil
}

func (l *link) Written() uint64 { return l.written.Load() }

// sent takes the completion of anything but a receive. The caller holds the device's mu.
func (l *link) sent(c *verbs.Completion) {
	if c.Status() != verbs.Success {
		l.failCompletion(l.queue.Describe(c.ID()), c)
		return
	}
	l.queue.Complete(c.ID())
	l.written.Store(l.queue.Written())
}
