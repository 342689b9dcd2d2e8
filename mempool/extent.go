package mempool

import (
	"cmp"
	"slices"
)

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// fits is true for an extent that holds n bytes and wastes at most an eighth.
func (r *region) fits(n int) bool { return n <= len(r.mem) && len(r.mem)-n <= n/8 }

// Everything below is called with the pool's mutex held.

func (p *Pool) takeExtent(n int) (*block, uint32, error) {
	if int64(n) > p.limit {
		return nil, 0, p.errLimit(int64(n))
	}
	for i := p.idleIndex(n); i < len(p.idle) && p.idle[i].fits(n); {
		r := p.idle[i]
		// Pairs with recycle: either this claims the block, or its Free lists it again.
		p.unlistExtent(r)
		if generation, ok := r.blocks[0].claim(); ok {
			return &r.blocks[0], generation, nil
		}
	}
	r, err := p.addRegion(extentTier, roundUp(n, p.account.page), 1)
	if err != nil {
		return nil, 0, err
	}
	generation, _ := r.blocks[0].claim()
	return &r.blocks[0], generation, nil
}

// idleIndex finds the first listed extent of at least n bytes.
func (p *Pool) idleIndex(n int) int {
	i, _ := slices.BinarySearchFunc(p.idle, n, func(r *region, n int) int { return cmp.Compare(len(r.mem), n) })
	return i
}

func (p *Pool) listExtent(r *region) {
	if !r.listed.Swap(true) {
		p.idle = slices.Insert(p.idle, p.idleIndex(len(r.mem)), r)
	}
	p.lastExtent.Store(&r.blocks[0])
}

func (p *Pool) unlistExtent(r *region) {
	if r.listed.Swap(false) {
		i := p.idleIndex(len(r.mem))
		i += slices.Index(p.idle[i:], r)
		p.idle = slices.Delete(p.idle, i, i+1)
	}
}
