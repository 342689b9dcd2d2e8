package mempool

import (
	"math/bits"
	"slices"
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

	// searchFrom is the block size from which looking through a class costs less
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
	free  []*block // hints
	slabs []*region
	next  int // the size of the next slab
}

// Everything below is called with the pool's mutex held.

func (p *Pool) takeBlock(n int) (*block, uint32, error) {
	index := classOf(n)
	c := &p.classes[index]
	for {
		for last := len(c.free) - 1; last >= 0; last-- {
			b := c.free[last]
			c.free[last], c.free = nil, c.free[:last]
			if generation, ok := b.claim(); ok {
				return b, generation, nil
			}
		}
		if classSize(index) >= searchFrom {
			if b, generation := c.search(); b != nil {
				return b, generation, nil
			}
		}
		if err := p.addSlab(index); err != nil {
			if b, generation := c.search(); b != nil {
				return b, generation, nil
			}
			return nil, 0, err
		}
	}
}

// search finds a free block that lies in some processor's cache.
func (c *class) search() (*block, uint32) {
	for _, r := range c.slabs {
		for i := range r.blocks {
			if generation, ok := r.blocks[i].claim(); ok {
				return &r.blocks[i], generation
			}
		}
	}
	return nil, 0
}

func (p *Pool) addSlab(index int) error {
	c, blockSize := &p.classes[index], classSize(index)
	most := int(min(maxSlabSize, int64(blockSize)*maxSlabBlocks, p.budget.share()/slabsInBudget, p.room()/4))
	count := max(1, max(granule, min(c.next, most))/blockSize)
	r, err := p.addRegion(slabTier, blockSize, count)
	if err != nil {
		return err
	}
	r.class = index
	c.slabs, c.next = append(c.slabs, r), 2*max(granule, len(r.mem))
	for i := range slices.Backward(r.blocks) {
		c.free = append(c.free, &r.blocks[i])
	}
	return nil
}

func (p *Pool) listBlock(b *block) {
	c := &p.classes[b.region.class]
	c.free = append(c.free, b)
}

func (p *Pool) unlistSlab(r *region) {
	c := &p.classes[r.class]
	c.slabs = slices.DeleteFunc(c.slabs, func(s *region) bool { return s == r })
	c.free = slices.DeleteFunc(c.free, func(b *block) bool { return b.region == r })
	c.next /= 2
}
