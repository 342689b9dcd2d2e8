package mempool

import (
	"runtime"
	_ "unsafe" // for go:linkname
)

// cacheDepth is how many blocks of one class a processor keeps.
const cacheDepth = 15

// A cache holds the blocks last freed on one processor. It is filled and emptied only
// by a goroutine that is pinned to that processor, which the race detector cannot know.
type cache [classCount]struct {
	count  int
	blocks [cacheDepth]*block
}

func newCaches() []cache { return make([]cache, max(runtime.GOMAXPROCS(0), runtime.NumCPU())) }

// These are what sync.Pool uses. The runtime keeps them for outside callers.

//go:linkname procPin runtime.procPin
func procPin() int

//go:linkname procUnpin runtime.procUnpin
func procUnpin()

// Callers pin and unpin, which leaves these small enough to inline.

//go:norace
func (p *Pool) popCached(processor, class int) *block {
	if processor < len(p.caches) {
		if c := &p.caches[processor][class]; c.count > 0 {
			c.count--
			return c.blocks[c.count]
		}
	}
	return nil
}

//go:norace
func (p *Pool) pushCached(processor, class int, b *block) bool {
	if processor < len(p.caches) {
		if c := &p.caches[processor][class]; c.count < cacheDepth {
			c.blocks[c.count] = b
			c.count++
			return true
		}
	}
	return false
}

// The two functions below look into the caches of other processors, with the pool's mutex held.
// A race with the owner can only miss or lose a hint, which tighten makes up for.

// claimCached takes a free block of a class from any processor's cache.
//
//go:norace
func (p *Pool) claimCached(class int) (*block, uint32) {
	for i := range p.caches {
		for _, b := range &p.caches[i][class].blocks {
			if b == nil {
				continue
			}
			if generation, ok := b.claim(); ok {
				return b, generation
			}
		}
	}
	return nil, 0
}

// forgetDead clears the hints that would keep the records of retired slabs on Go's heap.
//
//go:norace
func (p *Pool) forgetDead() {
	for i := range p.caches {
		for class := range classCount {
			blocks := &p.caches[i][class].blocks
			for j, b := range blocks {
				if b != nil && b.state.Load()&dead != 0 {
					blocks[j] = nil
				}
			}
		}
	}
}
