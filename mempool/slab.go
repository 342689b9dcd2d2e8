package mempool

import (
	"container/list"
	"math/bits"
)

// Size classes are multiples of 64 up to 256, and then four to each doubling, so
// that at most a fifth of a larger block is wasted.
const (
	maxClassSize = 1 << 20
	classCount   = 52

	// A slab is pinned whole. These keep one from taking much of a small budget,
	// and bound the time to look through its blocks.
	maxSlabSize   = 8 << 20
	slabsInBudget = 16
	maxSlabBlocks = 4096

	// slabsInLimit keeps a partly filled slab of every class to a twentieth of the limit.
	slabsInLimit = 1024

	// searchFrom is the block size from which looking through all caches costs less
	// than pinning a slab that it does not need.
	searchFrom = 64 << 10
)

func classOf(n int) int {
	last := uint(n - 1)
	shift := bits.Len(last|256) - 3
	return (shift-6)*4 + int(last>>shift)
}

func classSize(class int) int {
	if class < 4 {
		return (class + 1) * 64
	}
	return (class%4 + 5) << (class/4 + 5)
}

type class struct {
	slabs list.List // of *region; those that have hints come first
	next  int       // the size of the next slab
}

// Everything below is called with the pool's mutex held.

func (p *Pool) takeBlock(n int) (*block, uint32, error) {
	index := classOf(n)
	for {
		if b, generation := p.classes[index].claimListed(); b != nil {
			return b, generation, nil
		}
		if classSize(index) >= searchFrom {
			if b, generation := p.claimCached(index); b != nil {
				return b, generation, nil
			}
		}
		if err := p.addSlab(index); err != nil {
			return nil, 0, err
		}
	}
}

// claimListed follows the class's hints until one leads to a free block.
func (c *class) claimListed() (*block, uint32) {
	for c.slabs.Len() > 0 {
		r := c.slabs.Front().Value.(*region)
		last := len(r.free) - 1
		if last < 0 {
			break
		}
		b := &r.blocks[r.free[last]]
		b.listed, r.free = false, r.free[:last]
		if last == 0 {
			c.slabs.MoveToBack(r.entry)
		}
		if generation, ok := b.claim(); ok {
			return b, generation
		}
	}
	return nil, 0
}

// addSlab takes no account of the room that is left, so what a set of buffers
// takes from a fresh pool does not depend on their order.
func (p *Pool) addSlab(index int) error {
	c, blockSize := &p.classes[index], classSize(index)
	most := int(min(maxSlabSize, int64(blockSize)*maxSlabBlocks, p.budget.share()/slabsInBudget, p.slabLimit))
	count := max(1, max(granule, min(c.next, most))/blockSize)
	r, err := p.addRegion(slabTier, blockSize, count)
	if err != nil {
		return err
	}
	r.class, r.free, r.entry = index, make([]uint16, 0, count), c.slabs.PushFront(r)
	c.next = 2 * max(granule, len(r.mem))
	p.listFree(r)
	return nil
}

// listFree gives every free block of a slab a hint.
func (p *Pool) listFree(r *region) {
	for i := len(r.blocks) - 1; i >= 0; i-- {
		if b := &r.blocks[i]; b.isFree() {
			p.listBlock(b)
		}
	}
}

func (p *Pool) listBlock(b *block) {
	if r := b.region; !b.listed {
		b.listed, r.free = true, append(r.free, b.index)
		p.classes[r.class].slabs.MoveToFront(r.entry)
	}
}

func (p *Pool) unlistSlab(r *region) {
	c := &p.classes[r.class]
	c.slabs.Remove(r.entry)
	c.next /= 2
}
