package mempool

import (
	"cmp"
	"os"
	"slices"
)

// Everything here is called with the pool's mutex held.

var pageSize = os.Getpagesize()

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// takeExtent reuses a freed extent that wastes at most an eighth.
func (p *Pool) takeExtent(n int) (*block, uint32, error) {
	if int64(n) > p.limit {
		return nil, 0, p.errLimit(n)
	}
	for i := p.idleIndex(n); i < len(p.idle) && len(p.idle[i].mem)-n <= n/8; i++ {
		b := &p.idle[i].blocks[0]
		if generation, ok := b.claim(); ok {
			p.idle = slices.Delete(p.idle, i, i+1)
			return b, generation, nil
		}
	}
	r, err := p.addRegion(extentTier, roundUp(n, pageSize), 1)
	if err != nil {
		return nil, 0, err
	}
	generation, _ := r.blocks[0].claim()
	return &r.blocks[0], generation, nil
}

// idleIndex finds the first freed extent of at least n bytes.
func (p *Pool) idleIndex(n int) int {
	i, _ := slices.BinarySearchFunc(p.idle, n, func(r *region, n int) int { return cmp.Compare(len(r.mem), n) })
	return i
}

func (p *Pool) listExtent(r *region) { p.idle = slices.Insert(p.idle, p.idleIndex(len(r.mem)), r) }

func (p *Pool) unlistExtent(r *region) {
	if i := slices.Index(p.idle, r); i >= 0 {
		p.idle = slices.Delete(p.idle, i, i+1)
	}
}
