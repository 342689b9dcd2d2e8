package transfer

import (
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/channel"
)

// This file is the lender's side of the protocol: it serves the peer's requests for pieces of its grants.

// An extent is the peer's word for one piece of a grant.
type extent struct{ slot, offset, size uint64 }

// granted checks an extent and returns its memory, which is nil if the grant was revoked.
func (e *Engine) granted(x extent, write bool) ([]byte, core.GPU, error) {
	if x.slot < uint64(len(e.grants)) {
		g := &e.grants[x.slot]
		if g.used && g.writable == write && x.size > 0 && x.size <= maxPiece && x.offset <= g.size && x.size <= g.size-x.offset {
			if g.mem == nil {
				return nil, g.gpu, nil
			}
			return g.mem[x.offset : x.offset+x.size], g.gpu, nil
		}
	}
	return nil, nil, channel.Violation("a request for %d bytes at %d that grant %d does not allow", x.size, x.offset, x.slot)
}

func (l *lane) onPut(x extent) error {
	mem, gpu, err := l.engine.granted(x, true)
	if err == nil {
		l.landing = landing{mem: mem, gpu: gpu, slot: uint32(x.slot), offset: x.offset, whole: l.engine.records(x.slot)}
		l.engine.node.counters.streamed.Add(int64(x.size))
	}
	return err
}

func (l *lane) ackPut() {
	if l.engine.acksPuts {
		l.rail.Queue(channel.PutAck)
	}
}

// A key is one piece of a grant that the peer's device may write.
type key struct {
	pin
	slot   uint32
	offset uint64
	mem    []byte // nil once the grant has ended
	gpu    core.GPU
}

func (l *lane) onKeyRequest(x extent) error {
	if l.keyRequests.len()+l.keys.len() == credit {
		return channel.Violation("a request for more than %d keys", credit)
	}
	l.keyRequests.push(x)
	l.engine.conn.Schedule()
	return nil
}

// serveKeyRequest answers the oldest, and reports whether it could.
func (l *lane) serveKeyRequest() bool {
	e, x := l.engine, *l.keyRequests.at(0)
	mem, gpu, err := e.granted(x, true)
	if err != nil {
		e.conn.Abort(err)
		return false
	}
	var p pin
	var wait bool
	if e.records(x.slot) {
		p, wait = l.pinAside(mem, gpu)
	} else {
		p, wait = l.pin(mem, gpu)
	}
	if wait {
		return false
	}
	var at target
	if p.lease != nil {
		e.expose(x.slot, p)
		l.keys.push(key{p, uint32(x.slot), x.offset, mem, gpu})
		at = p.target(mem)
	}
	l.keyRequests.pop()
	l.rail.Queue(channel.Key, at.addr, at.key)
	return true
}

func (l *lane) onKeyReturn() error {
	if l.keys.len() == 0 {
		return channel.Violation("back a key that it did not have")
	}
	k := l.keys.pop()
	defer k.release()
	if err := l.engine.completeWrite(k.pin, k.mem, k.gpu); err != nil {
		return err
	}
	l.engine.record(k.slot, k.offset, len(k.mem))
	l.ackPut()
	return nil
}

func (e *Engine) expose(slot uint64, under pin) {
	if under.exposes() {
		e.grants[slot].exposed = true
	}
}

// A request is the peer's fetch of one piece.
type request struct {
	extent
	target
	place   core.Place // of the destination, if this process may copy there
	bounced pin        // a bounce buffer that is kept while the device's queue is full
}

func (l *lane) onFetch(r request) error {
	if l.requests.len() == credit {
		return channel.Violation("requests for more than %d pieces at once", credit)
	}
	l.requests.push(r)
	l.engine.conn.Schedule()
	return nil
}

// serveRequest answers the oldest request, and reports whether it could.
func (l *lane) serveRequest() bool {
	e, r := l.engine, l.requests.at(0)
	mem, gpu, err := e.granted(r.extent, false)
	if err != nil {
		e.conn.Abort(err)
		return false
	}
	if gpu != nil && l.writes.len() >= gpuCredit {
		return false
	}
	p, wait := r.bounced, false
	if p.bounce == nil && r.addr != 0 {
		p, wait = l.pin(mem, gpu)
	}
	switch {
	case wait:
		return false
	case mem == nil:
		p.release()
		l.rail.Queue(channel.Refused)
	case gpu != nil && e.conn.Mapper != nil && r.addr == 0 && r.key == acceptsHandle && l.sendHandle(mem, gpu, channel.GPUHandle):
	case gpu == nil && l.fillPool(r.place, mem):
	case p.lease == nil:
		if !l.stream(mem, gpu, channel.Data) {
			return false
		}
		l.body, l.bodySlot = bodyOfGrant, uint32(r.slot)
	case l.writeRemote(&p, mem, gpu, r.target, channel.Written):
		e.expose(r.slot, p)
		l.writes.push(piece{pin: p})
	case p.bounce != nil:
		r.bounced = p
		return false
	default:
		p.release()
		return false
	}
	l.requests.pop()
	return true
}
