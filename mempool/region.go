package mempool

import (
	"container/list"
	"slices"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

type tier uint8

const (
	reserveTier tier = iota
	slabTier
	extentTier
	ownTier // a caller's memory, which lies in no segment
	tierCount
)

type region struct {
	pool      *Pool
	tier      tier
	class     int
	segment   *segment
	offset    int    // in the segment
	mem       []byte // whole pages, unless it is a caller's; nil if it is watched
	start     uintptr
	size      int
	watch     core.Watch  // or nil
	reused    atomic.Bool // it is watched, and a second call has used it
	blockSize int
	blocks    []block
	listed    atomic.Bool // it is among the pool's idle extents

	// These are guarded by the pool's mutex.
	pins   []*pin
	free   []uint16      // hints: the indexes of a slab's blocks that were freed
	entry  *list.Element // a slab's place in its class
	faulty bool          // a device cannot pin such memory
	filled bool          // it was given huge pages, or refused them
	placed bool          // it has a NUMA node of its own
	rhythm
	idleTicks int
	uses      uint64 // the sum of the blocks' generations at the last tick
}

// Everything below is called with the pool's mutex held.

func (p *Pool) addRegion(t tier, blockSize, count int) (*region, error) {
	n := roundUp(blockSize*count, p.account.page)
	if t != reserveTier && int64(n) > p.room() {
		return nil, p.errLimit(int64(n))
	}
	s, offset, err := p.takeSpace(roundUp(n, granule))
	if err != nil {
		return nil, err
	}
	r := &region{pool: p, tier: t, segment: s, offset: offset, mem: s.mem[offset:][:n:n], blockSize: blockSize}
	if t != reserveTier {
		r.blocks = make([]block, count)
		for i := range r.blocks {
			r.blocks[i].region, r.blocks[i].index = r, uint16(i)
		}
	}
	r.start, r.size = memfd.Address(r.mem), n
	s.mark(r, r)
	p.regions[r] = struct{}{}
	p.bytes[t] += int64(n)
	return r, nil
}

// trim gives up the regions that it has found unused this many times in a row.
func (p *Pool) trim(ticks int) {
	spare := p.spare
	for r := range p.regions {
		if uses, unused := r.unused(); !unused || uses != r.uses {
			r.uses, r.idleTicks = uses, 0
			if !unused {
				continue
			}
		}
		r.idleTicks++
		switch size := int64(len(r.mem)); {
		case r.idleTicks <= ticks:
		case r.idleTicks <= pinnedTicks && ticks > 0 && len(r.pins) > 0 && r.pins[0].size > 0:
		case r.idleTicks <= spareTicks && size <= spare:
			spare -= size
		default:
			p.retire(r)
		}
	}
	p.forgetDead()
	p.unmapIfDone()
}

func (r *region) unused() (uses uint64, ok bool) {
	for i := range r.blocks {
		s := r.blocks[i].state.Load()
		if uint32(s) != 0 {
			return 0, false
		}
		uses += s >> 32
	}
	return uses, true
}

// retire gives up a region, unless a block or a pin of it is in use.
func (p *Pool) retire(r *region) {
	if _, listed := p.regions[r]; !listed || slices.ContainsFunc(r.pins, (*pin).leased) || !p.kill(r) {
		return
	}
	// Pages that a device can still reach must not go to anyone else.
	for len(r.pins) > 0 {
		if !p.unpin(r.pins[0]) {
			return
		}
	}
	switch r.tier {
	case slabTier:
		p.unlistSlab(r)
	case extentTier:
		p.unlistExtent(r)
	}
	if r.segment != nil {
		p.vacate(r)
	}
	if r.watch != nil {
		r.watch.Release()
	}
	p.bytes[r.tier] -= int64(r.size)
	delete(p.regions, r)
	delete(p.freed, r)
	p.unmapIfDone()
}

// vacate gives a region's pages to the kernel, and its space to its segment.
func (p *Pool) vacate(r *region) {
	r.segment.mark(r, nil)
	if err := memfd.Discard(r.mem); err != nil {
		p.logger.Warn("the kernel did not take unused pool memory back", "error", err)
	}
	if r.placed {
		p.hint("a NUMA node", memfd.PreferNode(r.mem, p.node))
	}
	r.segment.putSpace(r.offset, roundUp(len(r.mem), granule))
	for i := range r.blocks {
		delete(p.traces, &r.blocks[i])
	}
}

// kill marks every block dead, or none. An allocation can win the race for one.
func (p *Pool) kill(r *region) bool {
	if _, ok := r.unused(); !ok {
		return false
	}
	for i := range r.blocks {
		s := r.blocks[i].state.Load()
		if uint32(s) == 0 && r.blocks[i].state.CompareAndSwap(s, s|dead) {
			continue
		}
		for j := range i {
			// Its hint may have been dropped while it looked dead.
			r.blocks[j].state.And(^uint64(dead))
			p.listBlock(&r.blocks[j])
		}
		return false
	}
	return true
}
