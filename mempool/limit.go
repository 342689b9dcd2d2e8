package mempool

import (
	"math"
	"os"

	"github.com/pinion-ps/pinion/core"
)

// Limit is the most that the slabs, the extents and what [Pool.Account] counts may take together.
func (p *Pool) Limit() int64 { return p.limit }

// Cost is what a buffer of n bytes takes from the limit: its size class, or whole pages.
func Cost(n int) int64 {
	switch page := os.Getpagesize(); {
	case n <= 0:
		return 0
	case n <= maxClassSize:
		return int64(classSize(classOf(n)))
	default:
		return int64(roundUp(min(n, math.MaxInt-page), page))
	}
}

// Account counts n bytes of memory outside the pool, such as Go's heap, against its limit.
// A negative n gives them back. If there is no room even after giving up unused regions,
// it counts nothing, and the error matches [core.ErrPoolLimit].
func (p *Pool) Account(n int64) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n < -p.heap {
		return core.Errorf(core.ErrInvalid, "account for %d bytes: only %d are counted", n, p.heap)
	}
	if n > p.room() {
		p.tighten()
		p.reclaim()
	}
	if n > p.room() {
		return p.errLimit(n)
	}
	p.heap += n
	if n < 0 {
		p.serveWaiters()
	}
	return nil
}

// Everything below is called with the pool's mutex held.

// room is how much of the limit is left.
func (p *Pool) room() int64 { return p.limit - p.bytes[slabTier] - p.bytes[extentTier] - p.heap }

func (p *Pool) errLimit(n int64) error {
	return core.Errorf(core.ErrPoolLimit, "allocate %s: the pool holds %s, and its limit is %s", size(n), size(p.limit-p.room()), size(p.limit)).
		Fix("raise --pool-limit, or keep fewer tensors in this process")
}

// tighten is called whenever room is short, and reports whether that is news.
//
// Most frees take no lock, so only a look at every block can find all that is free. That
// is too slow to repeat for each refusal. A tight pool has looked once, and from then on
// every free takes the mutex, so the hints stay complete and p.freed says where to look.
func (p *Pool) tighten() bool {
	p.tightTicks = idleTicks
	if p.detour.Or(tight)&tight != 0 {
		return false
	}
	for r := range p.regions {
		if r.tier == slabTier {
			p.listFree(r)
		}
		p.noteFreed(r)
	}
	return true
}

// relax is for each tick. It lets frees go without the mutex once room has not been short for a while.
func (p *Pool) relax() {
	p.tightTicks = max(p.tightTicks-1, 0)
	if p.tightTicks == 0 {
		p.detour.And(^uint32(tight))
		p.freed = nil
	}
}

// noteFreed records that a region may have become unused.
func (p *Pool) noteFreed(r *region) {
	if _, live := p.regions[r]; !live || p.tightTicks == 0 {
		return
	}
	if p.freed == nil {
		p.freed = map[*region]struct{}{}
	}
	p.freed[r] = struct{}{}
}

// reclaim gives up the unused regions of a tight pool, and reports whether there were any.
func (p *Pool) reclaim() bool {
	before := len(p.regions)
	for r := range p.freed {
		p.retire(r)
	}
	p.freed = nil
	return len(p.regions) < before
}
