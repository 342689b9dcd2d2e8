package mempool

import (
	"errors"
	"slices"
	"syscall"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

const (
	// spanSize is how much of a long region one registration covers, which bounds
	// the time that it takes.
	spanSize = 64 << 20

	// coldTicks is how long a pin must be idle before data may evict it. A working
	// set above the budget is then partly copied through the reserve, where plain
	// LRU would register all of it anew on every pass.
	coldTicks = 2
)

// A span is the part of a region that one registration covers.
type span struct{ start, end int }

// spanAt returns the span of a region of the given size for a piece that starts at offset.
// Spans overlap by
// core.MaxPin if the device allows, so that no piece of a transfer straddles two.
func spanAt(size, offset int, device core.Device) span {
	length := spanSize + core.MaxPin
	if device.MaxRegion > 0 {
		length = int(min(device.MaxRegion, int64(length)))
	}
	overlap := min(core.MaxPin, length/2)
	// A tail shorter than the overlap belongs to the span before it.
	offset = min(offset, max(size-overlap-1, 0))
	start := offset - offset%(length-overlap)
	return span{start, min(start+length, size)}
}

func (r *region) cost(s span, device core.Device) int64 {
	if device.Free {
		return 0
	}
	return r.pool.account.cost(memfd.Address(r.mem[s.start:]), s.end-s.start)
}

// reachedBy is false for a caller's own memory and a device in another process.
func (r *region) reachedBy(device core.Device) bool { return r.tier != ownTier || device.Process == 0 }

// A pin is one registration. It implements [core.Lease].
type pin struct {
	region       *region
	span         span
	size         int64
	keys         core.Keys
	registration core.Registration

	// These are guarded by the pool's mutex. A pin with no lease is on the idle list.
	registrar  core.Registrar // nil once the pin is void, or set aside
	leases     int
	idleSince  int64
	prev, next *pin
}

func (p *pin) Keys() core.Keys { return p.keys }

func (p *pin) leased() bool { return p.leases > 0 }

func (p *pin) Release() {
	p.region.pool.mu.Lock()
	defer p.region.pool.mu.Unlock()
	p.release()
}

func (b *block) Pin(r core.Registrar, mem []byte) core.Lease { return b.region.lease(r, mem, true) }

func (b *block) Pinned(r core.Registrar, mem []byte) core.Lease { return b.region.lease(r, mem, false) }

func (r *region) lease(registrar core.Registrar, mem []byte, register bool) core.Lease {
	p, b := r.pool, &r.pool.budget
	offset := int(memfd.Address(mem) - memfd.Address(r.mem))
	if offset < 0 || offset+len(mem) > len(r.mem) || p.account.draining.Load() {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, pin := range r.pins {
		if pin.registrar != registrar || offset < pin.span.start || offset+len(mem) > pin.span.end {
			continue
		}
		if !register && b.pinned-b.idle.bytes+pin.size > b.current()/2 {
			return nil
		}
		if pin.leases++; pin.leases == 1 {
			b.idle.remove(pin)
		}
		return pin
	}
	if !register {
		return nil
	}
	if s := spanAt(len(r.mem), offset, registrar.Device()); offset+len(mem) <= s.end {
		if pin := p.pinData(r, registrar, s); pin != nil {
			return pin
		}
	}
	return nil
}

// Unpin implements [core.Allocator].
func (p *Pool) Unpin(registrar core.Registrar) {
	p.gpus.unpinAll(registrar)
	p.mu.Lock()
	defer p.mu.Unlock()
	for r := range p.regions {
		for _, pin := range slices.Clone(r.pins) {
			if pin.registrar == registrar && r.tier != reserveTier {
				p.unpin(pin)
			}
		}
		p.retireIfDue(r)
	}
	p.budget.retry = 0 // If that device refused, it has no more say.
	p.serveWaiters()
}

// Everything below is called with the pool's mutex held.

func (p *pin) release() {
	r, pool := p.region, p.region.pool
	if p.registrar == nil {
		return
	}
	if p.leases--; p.leases > 0 {
		return
	}
	p.idleSince = pool.budget.ticks
	pool.budget.idle.push(p)
	if r.tier == reserveTier {
		i := slices.Index(pool.devices, p.registrar)
		pool.devices = slices.Delete(pool.devices, i, i+1)
	}
	pool.retireIfDue(r)
	pool.serveWaiters()
}

// retireIfDue gives up a region that is of no use to anyone once its user is done.
func (p *Pool) retireIfDue(r *region) {
	if r.tier == reserveTier || r.tier == ownTier || p.isClosed() {
		p.retire(r)
	} else {
		p.noteFreed(r)
	}
}

// pinData returns a new pin with one lease, or nil.
func (p *Pool) pinData(r *region, registrar core.Registrar, s span) *pin {
	device := registrar.Device()
	if !r.reachedBy(device) {
		return nil
	}
	cost := r.cost(s, device)
	// After a refusal the budget is lower, so the second try evicts first.
	for range 2 {
		if r.faulty || !p.makeRoom(cost) {
			break
		}
		switch pin, err := p.pin(r, registrar, s); {
		case err == nil:
			return pin
		case errors.Is(err, errNoRoom):
		case r.tier == ownTier && errors.Is(err, syscall.EFAULT):
			r.faulty = true
			p.logger.Info("registered memory cannot be pinned, so it is copied: it may be read-only, or a file's", "cause", err)
		default:
			if p.budget.refused(cost); p.budget.refusals == 1 {
				p.logger.Info("a registration was refused, so the pin budget is lower for a while",
					"device", device.Name, "size", size(cost), "pinned", size(p.budget.pinned), "cause", err)
			}
		}
	}
	return nil
}

// makeRoom evicts cold pins, if that makes n bytes fit, and reports whether they do.
func (p *Pool) makeRoom(n int64) bool {
	b := &p.budget
	over, victims := b.pinned+n-b.current(), 0
	for pin := b.idle.first; over > 0 || b.pins-victims >= maxPins; pin = pin.next {
		if pin == nil || b.ticks-pin.idleSince < coldTicks || over > b.idle.bytes {
			return false
		}
		over, victims = over-pin.size, victims+1
	}
	for range victims {
		b.evictions++
		if !p.unpin(b.idle.first) {
			return false
		}
	}
	return true
}

// evict frees up to n bytes, however warm their pins are.
func (p *Pool) evict(n int64) {
	for b := &p.budget; n > 0 && b.idle.first != nil; b.evictions++ {
		n -= b.idle.first.size
		p.unpin(b.idle.first)
	}
}

// pin registers a span, and returns it with one lease.
func (p *Pool) pin(r *region, registrar core.Registrar, s span) (*pin, error) {
	b, fixed, cost := &p.budget, r.tier == reserveTier, r.cost(s, registrar.Device())
	p.account.mu.Lock()
	defer p.account.mu.Unlock()
	if b.pinned+cost > b.allowed(!fixed) {
		return nil, errNoRoom
	}
	registration, err := registrar.Register(r.mem[s.start:s.end])
	if err != nil {
		return nil, err
	}
	added := &pin{
		region: r, registrar: registrar, span: s, size: cost,
		keys: registration.Keys(), registration: registration, leases: 1,
	}
	r.pins = append(r.pins, added)
	b.pins++
	b.registrations++
	b.count(added.size, fixed)
	return added, nil
}

// unpin deregisters a pin. If the device refuses, the pin and its region are kept for good.
func (p *Pool) unpin(old *pin) bool {
	b, r := &p.budget, old.region
	if !old.leased() {
		b.idle.remove(old)
	}
	old.registrar = nil
	p.account.mu.Lock()
	defer p.account.mu.Unlock()
	if err := old.registration.Close(); err != nil {
		p.logger.Warn("deregistering failed, so the memory is set aside", "size", size(old.size), "error", err)
		old.leases = 1
		return false
	}
	r.pins = slices.DeleteFunc(r.pins, func(q *pin) bool { return q == old })
	b.pins--
	b.count(-old.size, r.tier == reserveTier)
	return true
}

// A pinList is in order of last use.
type pinList struct {
	first, last *pin
	bytes       int64
}

func (l *pinList) push(p *pin) {
	p.prev, p.next = l.last, nil
	if l.last == nil {
		l.first = p
	} else {
		l.last.next = p
	}
	l.last = p
	l.bytes += p.size
}

func (l *pinList) remove(p *pin) {
	if p.prev == nil {
		l.first = p.next
	} else {
		p.prev.next = p.next
	}
	if p.next == nil {
		l.last = p.prev
	} else {
		p.next.prev = p.prev
	}
	p.prev, p.next = nil, nil
	l.bytes -= p.size
}
