package transfer

import (
	"unsafe"

	"github.com/pinion-ps/pinion/core"
)

// A pin is a hold on a buffer and a lease on part of it. Either may be nil.
type pin struct {
	hold   core.Hold
	lease  core.Lease
	bounce *bounce // set if the buffer is a bounce buffer
	filled bool    // the piece has been copied into that
}

func (p pin) release() {
	if p.lease != nil {
		p.lease.Release()
	}
	if p.hold != nil {
		p.hold.Release()
	}
	p.bounce.release()
}

// exposes is true if a device can reach the piece's own memory.
func (p pin) exposes() bool { return p.lease != nil && p.bounce == nil }

// pinned is what a device reads or writes in place of mem.
func (p pin) pinned(mem []byte) []byte {
	if p.bounce != nil {
		return p.bounce.mem[:len(mem)]
	}
	return mem
}

// target gives the address and the key under which a peer's device writes to mem.
func (p pin) target(mem []byte) (addr, key uint64) {
	keys := p.lease.Keys()
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(p.pinned(mem))))) + keys.Shift, keys.Remote
}

// pooled is true if the memory under a hold can be kept in quarantine.
func pooled(hold core.Hold) bool { return hold != nil && hold.Pooled() }

// pin lets the lane's device move a piece, by pinning its memory or, failing that
// for GPU memory, a bounce buffer. It returns the zero pin if the piece has to be streamed.
func (l *lane) pin(mem []byte, gpu core.GPU) pin {
	if l.rail.Writer == nil {
		return pin{}
	}
	p := l.pinDirectly(mem)
	if p.lease != nil || gpu == nil || mem == nil {
		return p
	}
	return l.pinBounce(l.engine.node.takeBounce(gpu, false), len(mem))
}

// pinAside is pin for a piece that the device may not write where it lies. It prefers a bounce buffer on the piece's own GPU.
func (l *lane) pinAside(mem []byte, gpu core.GPU) pin {
	// A small piece is copied as often if it is streamed, and then takes no buffer.
	if l.rail.Writer == nil || len(mem) < minPoolCopy {
		return pin{}
	}
	if gpu != nil {
		if p := l.pinBounce(l.engine.node.takeBounce(gpu, true), len(mem)); p.lease != nil {
			return p
		}
	}
	return l.pinBounce(l.engine.node.takeBounce(gpu, false), len(mem))
}

func (l *lane) pinBounce(b *bounce, n int) (p pin) {
	if b != nil {
		p = l.pinDirectly(b.mem[:n])
	}
	if p.lease == nil {
		b.release()
		return pin{}
	}
	p.bounce = b
	return p
}

func (l *lane) pinDirectly(mem []byte) pin {
	hold, _ := l.engine.node.Allocator.Hold(mem)
	if hold == nil {
		return pin{}
	}
	lease := hold.Pin(l.rail.Writer.Registrar(), mem)
	if lease == nil {
		hold.Release()
		return pin{}
	}
	return pin{hold: hold, lease: lease}
}
