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

// A target is how a peer's device reaches some memory. Its address is 0 if it cannot.
type target struct{ addr, key uint64 }

func (p pin) target(mem []byte) target {
	keys := p.lease.Keys()
	return target{uint64(uintptr(unsafe.Pointer(unsafe.SliceData(p.pinned(mem))))) + keys.Shift, keys.Remote}
}

// pooled is true if the memory under a hold can be kept in quarantine.
func pooled(hold core.Hold) bool { return hold != nil && hold.Pooled() }

// pin lets the lane's device move a piece, by pinning its memory or, failing that for GPU memory, a bounce buffer.
// It returns the zero pin if the piece has to be streamed. With wait, the caller asks again in a later pass.
func (l *lane) pin(mem []byte, gpu core.GPU) (p pin, wait bool) {
	if l.rail.Writer == nil {
		return pin{}, false
	}
	if p, wait = l.pinDirectly(mem); p.lease != nil || wait || gpu == nil || mem == nil {
		return p, wait
	}
	return l.pinBounce(l.engine.node.takeBounce(gpu, false), len(mem))
}

// pinAside is pin for a piece that the device may not write where it lies. It prefers a bounce buffer on the piece's own GPU.
func (l *lane) pinAside(mem []byte, gpu core.GPU) (p pin, wait bool) {
	// A small piece is copied as often if it is streamed, and then takes no buffer.
	if l.rail.Writer == nil || len(mem) < minPoolCopy {
		return pin{}, false
	}
	if gpu != nil {
		if p, wait = l.pinBounce(l.engine.node.takeBounce(gpu, true), len(mem)); p.lease != nil || wait {
			return p, wait
		}
	}
	return l.pinBounce(l.engine.node.takeBounce(gpu, false), len(mem))
}

func (l *lane) pinBounce(b *bounce, n int) (p pin, wait bool) {
	if b != nil {
		p, wait = l.pinDirectly(b.mem[:n])
	}
	if p.lease == nil {
		b.release()
		return pin{}, wait
	}
	p.bounce = b
	return p, false
}

func (l *lane) pinDirectly(mem []byte) (p pin, wait bool) {
	e, registrar := l.engine, l.rail.Writer.Registrar()
	hold, _ := e.node.Allocator.Hold(mem)
	if hold == nil {
		return pin{}, false
	}
	lease, pinnable := hold.Lease(registrar, mem)
	if lease != nil {
		return pin{hold: hold, lease: lease}, false
	}
	state := &e.pinning.host
	if core.GPUOf(hold) != nil {
		state = &e.pinning.gpu
	}
	if pinnable && *state == notPinning {
		e.register(state, hold, registrar, mem)
	} else {
		hold.Release()
	}
	return pin{}, pinnable && *state == registering
}

// A registration takes milliseconds, so it runs beside the driver, and only the pieces that need it wait.
type pinState uint8

const (
	notPinning  pinState = iota
	registering          // one is under way
	refused              // it has just failed, so this pass streams what is not pinned
)

// The two are apart so that a piece which is refused on its GPU can still wait for a bounce buffer.
type pinStates struct{ host, gpu pinState }

func (s *pinStates) endPass() {
	if s.host != registering && s.gpu != registering {
		*s = pinStates{}
	}
}

// register takes over the hold.
func (e *Engine) register(state *pinState, hold core.Hold, registrar core.Registrar, mem []byte) {
	*state = registering
	e.pinner.Go(func() {
		next, lease := refused, hold.Pin(registrar, mem)
		if lease != nil {
			next = notPinning
		}
		pin{hold: hold, lease: lease}.release()
		e.node.Loop.Post(func() {
			e.conn.Lock()
			defer e.conn.Unlock()
			*state = next
			e.conn.Schedule()
		})
		e.node.Loop.Wake()
	})
}

// Quiesce implements [channel.Transfers].
func (e *Engine) Quiesce() { e.pinner.Wait() }
