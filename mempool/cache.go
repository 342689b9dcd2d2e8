package mempool

import (
	"runtime"
	_ "unsafe" // for go:linkname
)

// cacheDepth is how many blocks of one class a processor keeps.
const cacheDepth = 15

// A cache holds the blocks last freed on one processor. It is touched only by a
// goroutine that is pinned to that processor, which the race detector cannot know.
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
