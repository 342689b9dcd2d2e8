package mempool

import (
	"cmp"
	"container/list"
	"math"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

// A window is the part of one GPU's BAR1 space that the pool has pinned.
type window struct {
	most, pinned int64
	ceiling      int64 // what was pinned at the last refusal
	retryAt      int64 // the tick at which the ceiling is lifted
	pins         list.List
	logged       []string
}

// A gpuPin is one registration. It implements [core.Lease].
type gpuPin struct {
	block        *gpuBlock
	span         span
	size         int64
	keys         core.Keys
	registration core.Registration

	// These are guarded by the tier's mutex.
	registrar core.Registrar // nil once the pin is void, or set aside
	leases    int
	lastUsed  int64
	place     *list.Element // in its window, whose pins are in order of last use
}

func (pin *gpuPin) Keys() core.Keys { return pin.keys }

func (pin *gpuPin) Release() {
	b, t := pin.block, pin.block.tier
	t.mu.Lock()
	defer t.mu.Unlock()
	if pin.registrar == nil {
		return
	}
	pin.leases--
	pin.lastUsed = t.ticks
	t.windowOf(b.GPU()).pins.MoveToBack(pin.place)
	if t.blocks[b.allocation.ID] != b {
		t.forget(b)
	}
}

func (b *gpuBlock) Pin(r core.Registrar, mem []byte) core.Lease {
	t := b.tier
	t.pinning.Lock()
	defer t.pinning.Unlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	found, s, pinnable := b.find(r, mem)
	if found == nil && pinnable {
		found = t.pin(b, r, s)
	}
	return found.lease()
}

func (b *gpuBlock) Lease(r core.Registrar, mem []byte) (core.Lease, bool) {
	b.tier.mu.Lock()
	defer b.tier.mu.Unlock()
	found, _, pinnable := b.find(r, mem)
	return found.lease(), pinnable
}

func (b *gpuBlock) Pinned(r core.Registrar, mem []byte) core.Lease {
	b.tier.mu.Lock()
	defer b.tier.mu.Unlock()
	if w := b.tier.windowOf(b.GPU()); w.pinned > w.most/2 {
		return nil
	}
	found, _, _ := b.find(r, mem)
	return found.lease()
}

// unpinAll drops the registrations made through r.
func (t *deviceTier) unpinAll(r core.Registrar) {
	t.pinning.Lock()
	defer t.pinning.Unlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, w := range t.windows {
		for e := w.pins.Front(); e != nil; {
			pin := e.Value.(*gpuPin)
			if e = e.Next(); pin.registrar == r {
				t.unpin(pin)
			}
		}
		w.retryAt = 0
	}
}

// Everything below is called with the tier's mutex held.

func (t *deviceTier) windowOf(gpu core.GPU) *window {
	w := t.windows[gpu]
	if w == nil {
		// A quarter is left to the driver and to other libraries.
		w = &window{most: cmp.Or(gpu.Info().Window/4*3, math.MaxInt64)}
		t.windows[gpu] = w
	}
	return w
}

// find is as for a region.
func (b *gpuBlock) find(r core.Registrar, mem []byte) (_ *gpuPin, s span, pinnable bool) {
	t, whole := b.tier, b.allocation.Memory
	offset := int(memfd.Address(mem) - memfd.Address(whole))
	if !b.allocation.Direct || offset < 0 || offset+len(mem) > len(whole) || t.blocks[b.allocation.ID] != b {
		return nil, s, false
	}
	b.ask(t.ticks)
	for _, pin := range b.pins {
		if pin.registrar == r && offset >= pin.span.start && offset+len(mem) <= pin.span.end {
			return pin, s, true
		}
	}
	device, w := r.Device(), t.windowOf(b.GPU())
	if s = spanAt(len(whole), offset, device, w.most/2-w.pinned); device.Process == 0 && offset+len(mem) <= s.end {
		_, pinnable = t.victims(b, b.cost(s))
	}
	return nil, s, pinnable
}

func (b *gpuBlock) cost(s span) int64 {
	return int64(roundUp(int(memfd.Address(b.allocation.Memory[s.start:])%granule)+s.end-s.start, granule))
}

// lease gives nil for nil.
func (pin *gpuPin) lease() core.Lease {
	if pin == nil {
		return nil
	}
	pin.leases++
	return pin
}

// pin returns a new pin, or nil. The caller holds pinning too, and the mutex is dropped meanwhile.
func (t *deviceTier) pin(b *gpuBlock, r core.Registrar, s span) *gpuPin {
	w, cost := t.windowOf(b.GPU()), b.cost(s)
	victims, _ := t.victims(b, cost)
	for _, pin := range victims {
		if t.evictions++; !t.unpin(pin) {
			return nil
		}
	}
	t.mu.Unlock()
	registration, path, err := b.GPU().Register(r, b.allocation.Memory[s.start:s.end])
	t.mu.Lock()
	if outcome := r.Device().Name + " " + path; !slices.Contains(w.logged, outcome) {
		w.logged = append(w.logged, outcome)
		if gpu, device := b.GPU().Info().Index, r.Device().Name; err == nil {
			t.logger.Info("GPU memory is pinned where it lies", "gpu", gpu, "device", device, "path", path)
		} else {
			t.logger.Warn("GPU memory was not pinned, so it is staged through host memory", "gpu", gpu, "device", device, "pinned", size(w.pinned), "cause", err)
		}
	}
	if err != nil {
		t.refusals++
		w.ceiling, w.retryAt = w.pinned, t.ticks+retryTicks
		return nil
	}
	pin := &gpuPin{block: b, span: s, size: cost, keys: registration.Keys(), registration: registration, registrar: r}
	pin.place, b.pins = w.pins.PushBack(pin), append(b.pins, pin)
	w.pinned += cost
	t.registrations++
	t.path = path
	return pin
}

// victims is as for a region.
func (t *deviceTier) victims(b *gpuBlock, n int64) (victims []*gpuPin, enough bool) {
	w := t.windowOf(b.GPU())
	limit := w.most
	if t.ticks < w.retryAt {
		limit = w.ceiling
	}
	for e, over := w.pins.Front(), w.pinned+n-limit; over > 0 || w.pins.Len()-len(victims) >= maxPins; e = e.Next() {
		if e == nil {
			return nil, false
		}
		pin := e.Value.(*gpuPin)
		if pin.leases > 0 {
			continue
		}
		if t.ticks-pin.lastUsed < b.coldAfter() {
			return nil, false
		}
		over, victims = over-pin.size, append(victims, pin)
	}
	return victims, true
}

func (t *deviceTier) unpinIf(b *gpuBlock, match func(*gpuPin) bool) {
	for _, pin := range slices.Clone(b.pins) {
		if match(pin) {
			t.unpin(pin)
		}
	}
}

// unpin deregisters a pin. If the device refuses, the pin and its memory are kept for good.
func (t *deviceTier) unpin(old *gpuPin) bool {
	b, w := old.block, t.windowOf(old.block.GPU())
	old.registrar = nil
	if err := old.registration.Close(); err != nil {
		t.logger.Warn("deregistering failed, so the memory is set aside", "size", size(old.size), "error", err)
		old.leases = 1
		return false
	}
	b.pins = slices.DeleteFunc(b.pins, func(pin *gpuPin) bool { return pin == old })
	w.pins.Remove(old.place)
	w.pinned -= old.size
	return true
}
