package mempool

import (
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

const (
	// spanSize is how much of a long extent one registration covers, which bounds
	// the time that it takes. Spans overlap by core.MaxPin, so that no piece of a
	// transfer straddles two.
	spanSize = 64 << 20

	// coldTicks is how long a pin must be idle before data may evict it. A working
	// set above the budget is then partly staged, which costs a copy, where plain
	// LRU would register all of it anew on every pass.
	coldTicks = 2
)

// A pin is one registration. It implements [core.Lease].
type pin struct {
	region       *region
	registrar    core.Registrar
	span         int
	size         int64
	keys         core.Keys
	registration core.Registration

	// These are guarded by the pool's mutex. A pin with no lease is on the idle list.
	leases     int
	idleSince  int64
	prev, next *pin
}

func (p *pin) Keys() core.Keys { return p.keys }

func (p *pin) leased() bool { return p.leases > 0 }

func (p *pin) Release() {
	pool := p.region.pool
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if p.leases--; p.leases > 0 {
		return
	}
	p.idleSince = pool.budget.ticks
	pool.budget.idle.push(p)
	if p.region.tier == reserveTier || pool.closed.Load() {
		pool.retire(p.region)
	}
}

func (b *block) Pin(r core.Registrar, mem []byte) core.Lease { return b.region.lease(r, mem, true) }

func (b *block) Pinned(r core.Registrar, mem []byte) core.Lease { return b.region.lease(r, mem, false) }

func (r *region) lease(registrar core.Registrar, mem []byte, register bool) core.Lease {
	offset := int(memfd.Address(mem) - memfd.Address(r.mem))
	// A tail shorter than the overlap belongs to the span before it.
	span := min(offset, max(len(r.mem)-core.MaxPin-1, 0)) / spanSize
	end := min((span+1)*spanSize+core.MaxPin, len(r.mem))
	if offset < 0 || offset+len(mem) > end {
		return nil
	}
	p := r.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	b := &p.budget
	for _, pin := range r.pins {
		if pin.span != span || pin.registrar != registrar {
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
	// After a refusal the budget is lower, so the second try evicts first.
	for range 2 {
		if !p.makeRoom(int64(end-span*spanSize), coldTicks) {
			break
		}
		if pin, err := p.pin(r, registrar, span, r.mem[span*spanSize:end]); err == nil {
			return pin
		}
	}
	return nil
}

// Reserve implements [core.Allocator]. Data can never evict a reserve.
func (p *Pool) Reserve(registrar core.Registrar, n int) ([]byte, core.Lease, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed.Load():
		return nil, nil, errClosed
	case n <= 0 || n > maxSegment:
		return nil, nil, core.Errorf(core.ErrInvalid, "cannot reserve %d bytes", n)
	}
	r, err := p.addRegion(reserveTier, n, 1)
	if err != nil {
		return nil, nil, err
	}
	b := &p.budget
	b.measure()
	// A provider asks again for less, and must not be turned down unheard.
	b.retry = 0
	for range 2 {
		if !p.makeRoom(int64(len(r.mem)), 0) {
			break
		}
		var pin *pin
		if pin, err = p.pin(r, registrar, 0, r.mem); err == nil {
			return r.mem[:n], pin, nil
		}
	}
	p.retire(r)
	return nil, nil, b.explain(int64(len(r.mem)), registrar.Name(), err)
}

// PinBudget implements [core.Allocator].
func (p *Pool) PinBudget() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.budget.measure()
	return p.budget.allowed
}

// Unpin implements [core.Allocator].
func (p *Pool) Unpin(registrar core.Registrar) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for pin := p.budget.idle.first; pin != nil; {
		next := pin.next
		if pin.registrar == registrar {
			p.unpin(pin)
		}
		pin = next
	}
}

// Everything below is called with the pool's mutex held.

// makeRoom evicts pins that have been idle for the given ticks, if that makes n
// bytes fit, and reports whether they do.
func (p *Pool) makeRoom(n int64, ticks int64) bool {
	b := &p.budget
	over, victims := b.pinned+n-b.current(), 0
	for pin := b.idle.first; over > 0 || b.pins-victims >= maxPins; pin = pin.next {
		if pin == nil || b.ticks-pin.idleSince < ticks || over > b.idle.bytes {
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

// pin registers mem, and returns it with one lease.
func (p *Pool) pin(r *region, registrar core.Registrar, span int, mem []byte) (*pin, error) {
	b := &p.budget
	registration, err := registrar.Register(mem)
	if err != nil {
		if b.refused(); b.refusals == 1 {
			p.logger.Info("a registration was refused, so the pin budget is lower for a while",
				"device", registrar.Name(), "size", size(int64(len(mem))), "pinned", size(b.pinned), "cause", err)
		}
		return nil, err
	}
	added := &pin{
		region: r, registrar: registrar, span: span, size: int64(len(mem)),
		keys: registration.Keys(), registration: registration, leases: 1,
	}
	r.pins = append(r.pins, added)
	b.pins++
	b.registrations++
	b.pinned += added.size
	b.peak = max(b.peak, b.pinned)
	return added, nil
}

// unpin deregisters an idle pin. If the device refuses, the pin and its region are kept for good.
func (p *Pool) unpin(idle *pin) bool {
	b := &p.budget
	b.idle.remove(idle)
	if err := idle.registration.Close(); err != nil {
		p.logger.Warn("deregistering failed, so the memory is set aside", "size", size(idle.size), "error", err)
		idle.leases, idle.registrar = 1, nil
		return false
	}
	r := idle.region
	r.pins = slices.DeleteFunc(r.pins, func(q *pin) bool { return q == idle })
	b.pins--
	b.pinned -= idle.size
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
