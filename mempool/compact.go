package mempool

import (
	"cmp"
	"slices"

	"github.com/pinion-ps/pinion/core"
)

// Compact lets the owner of many small buffers empty sparse slabs. Of each size class it keeps
// the fullest slabs that together can hold all blocks in use. It calls each without the
// pool's mutex, and then gives up the other slabs if they have become unused.
//
// each should call move for all its buffers, one at a time. move does nothing unless the buffer
// lies in a slab that is to be emptied, and no transfer holds it. Otherwise it copies the buffer
// to a kept slab, frees it, and replaces *buffer. Nobody else may use the buffer meanwhile,
// and afterwards any copy of the old handle is freed, and any slice of its bytes is invalid.
//
// Compact needs no room in the pool, and takes time in proportion to the pool's blocks.
func (p *Pool) Compact(each func(move func(*core.Buffer))) {
	c := compaction{pool: p, sparse: map[*region]bool{}}
	for class := range classCount {
		c.plan(class)
	}
	each(c.move)
	p.mu.Lock()
	defer p.mu.Unlock()
	for r := range c.sparse {
		p.retire(r)
	}
	p.forgetDead()
	p.serveWaiters()
}

type compaction struct {
	pool   *Pool
	sparse map[*region]bool      // the slabs to empty
	kept   [classCount][][]block // for each kept slab, the blocks that have not been tried
}

func (c *compaction) plan(class int) {
	type slab struct {
		*region
		used int
	}
	var slabs []slab
	c.pool.mu.Lock()
	for e := c.pool.classes[class].slabs.Front(); e != nil; e = e.Next() {
		slabs = append(slabs, slab{region: e.Value.(*region)})
	}
	c.pool.mu.Unlock()
	need := 0
	for i, s := range slabs {
		for j := range s.blocks {
			if s.blocks[j].state.Load()&(owned|holds) != 0 {
				slabs[i].used++
			}
		}
		need += slabs[i].used
	}
	slices.SortFunc(slabs, func(a, b slab) int { return cmp.Compare(b.used*len(a.blocks), a.used*len(b.blocks)) })
	for _, s := range slabs {
		if need > 0 {
			c.kept[class] = append(c.kept[class], s.blocks)
		} else {
			c.sparse[s.region] = true
		}
		need -= len(s.blocks)
	}
}

func (c *compaction) move(buffer *core.Buffer) {
	p, mem := c.pool, buffer.Bytes()
	s, offset := p.segmentOf(mem)
	if s == nil {
		return
	}
	r := s.regions[offset/granule].Load()
	if !c.sparse[r] {
		return
	}
	from := &r.blocks[(offset-r.offset)/r.blockSize]
	if from.state.Load()&holds != 0 {
		return
	}
	to, generation := c.claim(r.class)
	if to == nil {
		return
	}
	if p.traces != nil {
		p.mu.Lock()
		p.record(to, generation, len(mem), p.traces[from])
		p.mu.Unlock()
	}
	moved := core.NewBuffer(to, generation, len(mem))
	copy(moved.Bytes(), mem)
	_ = buffer.Free() // Its bytes were there, so it had not been freed.
	*buffer = moved
}

// claim takes a free block of a kept slab. It finds none if allocations have taken them since the plan.
func (c *compaction) claim(class int) (*block, uint32) {
	for kept := c.kept[class]; len(kept) > 0; kept = c.kept[class] {
		b := &kept[0][0]
		if kept[0] = kept[0][1:]; len(kept[0]) == 0 {
			c.kept[class] = kept[1:]
		}
		if generation, ok := b.claim(); ok {
			return b, generation
		}
	}
	return nil, 0
}
