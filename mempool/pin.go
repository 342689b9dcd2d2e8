package mempool

import (
	"errors"
	"slices"
	"syscall"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

const (
	// spanSize is how much of a long region one registration covers when the budget is short.
	spanSize = 64 << 20

	// wholeSize bounds one registration otherwise, and so the time that a first transfer waits for it.
	wholeSize = 1 << 30

	// coldTicks is how long a pin must be idle before data may evict it. A working
	// set above the budget is then partly copied through the reserve, where plain
	// LRU would register all of it anew on every pass.
	coldTicks = 2
)

// A span is the part of a region that one registration covers.
type span struct{ start, end int }

// spanAt returns the span of a region of the given size for a piece that starts at offset.
// That is all of it if so many bytes are to spare, and any grant on it can then carry one key. Otherwise spans overlap by
// core.MaxPin if the device allows, so that no piece of a transfer straddles two.
func spanAt(size, offset int, device core.Device, spare int64) span {
	length := spanSize + core.MaxPin
	if int64(size) <= min(spare, wholeSize) && (device.MaxRegion == 0 || int64(size) <= device.MaxRegion) {
		return span{0, size}
	}
	if device.MaxRegion > 0 {
		length = int(min(device.MaxRegion, int64(length)))
	}
	overlap := min(core.MaxPin, length/2)
	// A tail shorter than the overlap belongs to the span before it.
	offset = min(offset, max(size-overlap-1, 0))
	start := offset - offset%(length-overlap)
	return span{start, min(start+length, size)}
}

func (r *region) spanFor(offset int, device core.Device) span {
	b := &r.pool.budget
	return spanAt(r.size, offset, device, b.current()/2-b.pinned)
}

// A rhythm is how often some memory is wanted pinned.
type rhythm struct {
	asked   bool
	askedAt int64 // the last tick at which it was
	pause   int64 // the ticks between its last two spells of use
}

func (r *rhythm) ask(now int64) {
	if r.asked && now-r.askedAt >= coldTicks {
		r.pause = min(now-r.askedAt, pinnedTicks)
	}
	r.asked, r.askedAt = true, now
}

// coldAfter is how long a pin must be idle before this memory may evict it. One that was
// used during the last pause belongs to the same training step, however long that is.
func (r *rhythm) coldAfter() int64 { return max(coldTicks, 2*r.pause) }

func (r *region) cost(s span, device core.Device) int64 {
	if device.Free {
		return 0
	}
	return r.pool.account.cost(r.start+uintptr(s.start), s.end-s.start)
}

// reachedBy is false for a caller's own memory and a device that cannot take it.
func (r *region) reachedBy(registrar core.Registrar) bool {
	_, watches := registrar.(core.Watcher)
	device := registrar.Device()
	return !r.faulty && (r.tier != ownTier || device.Process == 0 && !device.PoolOnly && (watches || r.watch == nil))
}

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

func (b *block) Pin(registrar core.Registrar, mem []byte) core.Lease {
	r, p := b.region, b.region.pool
	defer p.lockToPin()()
	found, s, pinnable := r.find(registrar, mem)
	if found != nil {
		return found.lease()
	}
	if pinnable {
		if added := p.pinData(r, registrar, s); added != nil {
			return added
		}
	}
	return nil
}

func (b *block) Lease(registrar core.Registrar, mem []byte) (core.Lease, bool) {
	r, p := b.region, b.region.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	found, _, pinnable := r.find(registrar, mem)
	if found == nil {
		return nil, pinnable
	}
	return found.lease(), true
}

func (b *block) Pinned(registrar core.Registrar, mem []byte) core.Lease {
	r, budget := b.region, &b.region.pool.budget
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()
	found, _, _ := r.find(registrar, mem)
	if found == nil {
		return nil
	}
	leased := budget.pinned - budget.idle.bytes
	if !found.leased() {
		leased += found.size
	}
	if leased > budget.current()/2 {
		return nil
	}
	return found.lease()
}

// lockToPin takes the locks that pin needs.
func (p *Pool) lockToPin() (unlock func()) {
	p.account.kernel.Lock()
	p.mu.Lock()
	return func() {
		p.mu.Unlock()
		p.account.kernel.Unlock()
	}
}

// Unpin implements [core.Allocator].
func (p *Pool) Unpin(registrar core.Registrar) {
	p.gpus.unpinAll(registrar)
	defer p.lockToPin()()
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

// find returns the pin that covers mem. If there is none, it gives the span to pin, and whether there is room for that.
func (r *region) find(registrar core.Registrar, mem []byte) (_ *pin, s span, pinnable bool) {
	p, offset := r.pool, int(memfd.Address(mem)-r.start)
	if offset < 0 || offset+len(mem) > r.size || p.account.draining.Load() {
		return nil, s, false
	}
	r.ask(p.budget.ticks)
	for _, pin := range r.pins {
		if pin.registrar == registrar && offset >= pin.span.start && offset+len(mem) <= pin.span.end {
			return pin, s, true
		}
	}
	device := registrar.Device()
	if s = r.spanFor(offset, device); offset+len(mem) <= s.end && r.reachedBy(registrar) {
		_, pinnable = p.victims(r, r.cost(s, device))
	}
	return nil, s, pinnable
}

func (p *pin) lease() *pin {
	if p.leases++; p.leases == 1 {
		p.region.pool.budget.idle.remove(p)
	}
	return p
}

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
		pool.countReserve(p.registrar, -1)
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
	cost := r.cost(s, device)
	// After a refusal the budget is lower, so the second try evicts first.
	for range 2 {
		if !r.reachedBy(registrar) || !p.makeRoom(r, cost) {
			break
		}
		switch pin, err := p.pin(r, registrar, s); {
		case err == nil:
			return pin
		case errors.Is(err, errNoRoom):
		case r.tier == ownTier && errors.Is(err, syscall.EFAULT):
			r.faulty = true
			p.logger.Info("a caller's memory cannot be pinned, so it is copied: it may be read-only, or a file's", "cause", err)
		default:
			if p.budget.refused(cost); p.budget.refusals == 1 {
				p.logger.Info("a registration was refused, so the pin budget is lower for a while",
					"device", device.Name, "size", size(cost), "pinned", size(p.budget.pinned), "cause", err)
			}
		}
	}
	return nil
}

// victims counts the cold pins that must go for n bytes of a region to fit, and reports whether that is enough.
func (p *Pool) victims(r *region, n int64) (count int, enough bool) {
	b := &p.budget
	over := b.pinned + n - b.current()
	for pin := b.idle.first; over > 0 || b.pins-count >= maxPins; pin = pin.next {
		if pin == nil || b.ticks-pin.idleSince < r.coldAfter() || over > b.idle.bytes {
			return 0, false
		}
		over, count = over-pin.size, count+1
	}
	return count, true
}

// makeRoom evicts those, and reports whether the bytes then fit.
func (p *Pool) makeRoom(r *region, n int64) bool {
	count, enough := p.victims(r, n)
	for ; count > 0 && enough; count-- {
		p.budget.evictions++
		enough = p.unpin(p.budget.idle.first)
	}
	return enough
}

// evict frees up to n bytes, however warm their pins are.
func (p *Pool) evict(n int64) {
	for b := &p.budget; n > 0 && b.idle.first != nil; b.evictions++ {
		n -= b.idle.first.size
		p.unpin(b.idle.first)
	}
}

// pin registers a span, and returns it with one lease. The caller has used lockToPin, and the pool's mutex is dropped meanwhile.
func (p *Pool) pin(r *region, registrar core.Registrar, s span) (*pin, error) {
	a, b, fixed, device := p.account, &p.budget, r.tier == reserveTier, registrar.Device()
	added := &pin{region: r, span: s, size: r.cost(s, device), leases: 1}
	a.mu.Lock()
	if a.registering = b.pinned+added.size <= b.allowed(!fixed); !a.registering {
		a.mu.Unlock()
		return nil, errNoRoom
	}
	peak := b.peak
	b.count(added.size, fixed)
	b.peak = peak
	a.mu.Unlock()

	// With no registrar it serves nobody, and with its lease it keeps the region.
	r.pins = append(r.pins, added)
	p.mu.Unlock()
	var refusal error
	if device.HugePages && r.tier != ownTier {
		refusal = memfd.Collapse(r.mem[s.start:s.end])
	}
	registration, err := r.register(registrar, s)
	p.mu.Lock()
	p.hint("huge pages", refusal)

	a.mu.Lock()
	defer a.mu.Unlock()
	if a.registering = false; err != nil {
		r.pins = slices.DeleteFunc(r.pins, func(q *pin) bool { return q == added })
		b.count(-added.size, fixed)
		return nil, err
	}
	added.registrar, added.registration, added.keys = registrar, registration, registration.Keys()
	b.pins, b.registrations, b.peak = b.pins+1, b.registrations+1, max(b.peak, b.pinned)
	return added, nil
}

func (r *region) register(registrar core.Registrar, s span) (core.Registration, error) {
	if r.watch != nil {
		return registrar.(core.Watcher).RegisterWatched(r.start+uintptr(s.start), s.end-s.start)
	}
	return registrar.Register(r.mem[s.start:s.end])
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
