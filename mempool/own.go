package mempool

import (
	"cmp"
	"maps"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

// maxRegistered limits the ranges of callers' memory that one pool knows.
const maxRegistered = 1 << 16

// Register lets devices use the caller's own memory where it lies. Without it such
// memory is copied, unless a device can see when it is unmapped: see [Pool.Notice].
//
// mem is pinned now on every open device, or if one of them has no room, on none.
// From then on it is treated as an extent is: pinned when used, as the budget
// allows, and otherwise copied.
//
// The buffer's Free ends the registration, and leaves the memory to the caller.
// Call it before unmapping mem. Registered ranges must not overlap.
// Pool memory and GPU memory need no registering, and give the zero Buffer.
func (p *Pool) Register(mem []byte) (core.Buffer, error) {
	if hold, err := p.gpus.hold(mem); hold != nil || err != nil {
		if hold != nil {
			hold.Release()
		}
		return core.Buffer{}, err
	}
	p.dropWatched(func(r *region) bool { return r.overlaps(mem) })
	defer p.lockToPin()()
	own := *p.own.Load()
	i := ownIndex(own, mem)
	switch s, _ := p.segmentOf(mem); {
	case p.isClosed():
		return core.Buffer{}, errClosed
	case len(mem) == 0 || s != nil:
		return core.Buffer{}, nil
	case i < len(own) && own[i].overlaps(mem):
		return core.Buffer{}, core.Errorf(core.ErrInvalid, "register %s at %#x: it overlaps %s at %#x, which is still registered",
			size(int64(len(mem))), memfd.Address(mem), size(int64(own[i].size)), own[i].start).
			Fix("free a registration before its memory is unmapped or registered again")
	case len(own) == maxRegistered:
		return core.Buffer{}, core.Errorf(core.ErrLimit, "%d ranges are registered, which is the limit", maxRegistered).
			Fix("register fewer and longer ones, or allocate from the pool")
	}
	r := &region{mem: mem}
	buffer := p.addOwn(r, mem)
	p.record(&r.blocks[0], 0, len(mem), p.trace())
	p.pinEverywhere(r)
	return buffer, nil
}

// addOwn completes and lists the region for mem, which overlaps no other. The mutex is held.
func (p *Pool) addOwn(r *region, mem []byte) core.Buffer {
	r.pool, r.tier, r.start, r.size, r.blockSize = p, ownTier, memfd.Address(mem), len(mem), len(mem)
	r.blocks = []block{{region: r}}
	generation, _ := r.blocks[0].claim()
	p.regions[r] = struct{}{}
	p.bytes[ownTier] += int64(len(mem))
	own := *p.own.Load()
	p.own.Store(new(slices.Insert(slices.Clone(own), ownIndex(own, mem), r)))
	return core.NewBuffer(registered{&r.blocks[0]}, generation, len(mem))
}

func (r *region) overlaps(mem []byte) bool {
	return r.start < memfd.Address(mem)+uintptr(len(mem)) && memfd.Address(mem) < r.start+uintptr(r.size)
}

// pinEverywhere pins all of a new region on all devices, or none of it on any.
func (p *Pool) pinEverywhere(r *region) {
	for _, registrar := range slices.Collect(maps.Keys(p.devices)) {
		for s := (span{}); s.end < r.size && r.reachedBy(registrar) && p.devices[registrar] > 0; {
			s = r.spanFor(s.end, registrar.Device())
			if p.account.draining.Load() || p.pinData(r, registrar, s) == nil {
				for _, pin := range slices.Clone(r.pins) {
					p.unpin(pin)
				}
				return
			}
		}
	}
	for _, pin := range r.pins {
		pin.release()
	}
}

// A registered is the block of a caller's memory, as its buffer sees it.
type registered struct{ *block }

// Free forgets the range at once, so that whatever is mapped there next is not
// taken for it. Its pins go when the last transfer has let go of them.
func (b registered) Free(generation uint32) error {
	p := b.region.pool
	p.mu.Lock()
	p.own.Store(new(slices.DeleteFunc(slices.Clone(*p.own.Load()), func(r *region) bool { return r == b.region })))
	delete(p.traces, b.block)
	p.mu.Unlock()
	return b.block.Free(generation)
}

// ownIndex finds the first region that ends after mem starts.
func ownIndex(own []*region, mem []byte) int {
	i, _ := slices.BinarySearchFunc(own, memfd.Address(mem), func(r *region, at uintptr) int {
		return cmp.Compare(r.start+uintptr(r.size-1), at)
	})
	return i
}

// ownAround returns the region in which all of mem lies, or nil.
func (p *Pool) ownAround(mem []byte) *region {
	own := *p.own.Load()
	if i := ownIndex(own, mem); i < len(own) {
		if offset := memfd.Address(mem) - own[i].start; offset < uintptr(own[i].size) && len(mem) <= own[i].size-int(offset) {
			return own[i]
		}
	}
	return nil
}

// holdOwn returns nil unless mem is registered, or has kept its pages since an earlier call.
func (p *Pool) holdOwn(mem []byte) core.Hold {
	r := p.ownAround(mem)
	if r == nil || r.watch != nil && !r.reused.Load() || !r.blocks[0].hold() {
		return nil
	}
	if r.watch != nil && !r.watch.Intact() {
		r.blocks[0].Release()
		return nil
	}
	return &r.blocks[0]
}
