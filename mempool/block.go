package mempool

import (
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
)

// A block implements [core.Block] and [core.Hold].
//
// Its state word alone says who has it. The caches and lists hold only hints, so
// a block can be taken, or its region given up, without finding it in them.
type block struct {
	state  atomic.Uint64 // the generation, then the bits below
	region *region
	index  uint16 // in its region
	listed bool   // its slab has a hint for it; guarded by the pool's mutex
}

// A block is free when the low half of its state is zero.
const (
	owned = 1 << 31
	dead  = 1 << 30 // its region is gone
	holds = dead - 1

	nextGeneration = 1 << 32
)

func (b *block) isFree() bool { return uint32(b.state.Load()) == 0 }

// claim takes the block if it is free.
func (b *block) claim() (generation uint32, ok bool) {
	s := b.state.Load()
	return uint32(s >> 32), uint32(s) == 0 && b.state.CompareAndSwap(s, s|owned)
}

func (b *block) Memory(generation uint32) []byte {
	if uint32(b.state.Load()>>32) != generation {
		return nil
	}
	return b.region.mem[int(b.index)*b.region.blockSize:][:b.region.blockSize]
}

func (b *block) Free(generation uint32) error {
	for {
		s := b.state.Load()
		if uint32(s>>32) != generation || s&owned == 0 {
			return core.ErrFreed
		}
		if b.state.CompareAndSwap(s, s+nextGeneration-owned) {
			// With holds left it is in quarantine, and the last of them recycles it.
			if s&holds == 0 {
				b.recycle()
			}
			return nil
		}
	}
}

func (b *block) hold() bool {
	for {
		s := b.state.Load()
		if s&owned == 0 {
			return false
		}
		if b.state.CompareAndSwap(s, s+1) {
			return true
		}
	}
}

func (b *block) Release() {
	if uint32(b.state.Add(^uint64(0))) == 0 {
		b.recycle()
	}
}

func (b *block) recycle() {
	r, p := b.region, b.region.pool
	findable := r.listed.Load()
	if r.tier == slabTier {
		findable = p.pushCached(procPin(), r.class, b)
		procUnpin()
	}
	// Pairs with AllocWait and tighten: either it finds the block free, or this finds its flag.
	if !findable || p.detour.Load() != 0 {
		p.recycle(b)
	}
}

func (p *Pool) recycle(b *block) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch r := b.region; {
	case b.state.Load()&dead != 0:
	case p.isClosed() || r.tier == ownTier:
		p.retire(r)
	case r.tier == slabTier:
		p.listBlock(b)
		p.noteFreed(r)
	default:
		p.listExtent(r)
		p.noteFreed(r)
	}
	p.serveWaiters()
}

func (b *block) Pooled() bool { return b.region.tier != ownTier }

func (b *block) Place(mem []byte) core.Place {
	return b.region.segment.place(mem)
}
