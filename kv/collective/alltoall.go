package collective

import (
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
)

// deal runs a gather, a scatter or an all-to-all, in which each part goes straight to where it belongs.
func (c *call) deal() error {
	g := c.group
	self, root := g.rank, c.peer
	for step := 1; step < g.Size(); step++ { // Each rank starts with another, so that none is asked by all at once.
		to, from := (self+step)%g.Size(), (self+g.Size()-step)%g.Size()
		switch {
		case len(c.in) > 1:
			c.lend(to, c.in[to], nil)
		case c.kind == Gather && to == root:
			c.lend(to, c.in[0], nil)
		}
		switch {
		case len(c.out) > 1:
			c.fetch(from, c.out[from])
		case c.kind == Scatter && from == root:
			c.fetch(from, c.out[0])
		}
	}
	if err := c.move(g.layout.mapped()); err != nil || len(c.in) == 0 || len(c.out) == 0 {
		return err
	}
	return c.copy(c.own(c.out), c.own(c.in))
}

// allToAll first gathers the sizes of all parts, so that every rank learns of any pair that disagrees.
func (c *call) allToAll() error {
	g := c.group
	ranks := g.Size()
	table, rows := c.alloc(ranks*ranks*16), c.cut(&c.cuts[1], nil)
	for rank := range rows {
		rows[rank] = table[rank*ranks*16:][:ranks*16]
	}
	for other := range ranks {
		le.PutUint64(rows[g.rank][16*other:], uint64(len(c.in[other])))
		le.PutUint64(rows[g.rank][16*other+8:], uint64(len(c.out[other])))
	}
	if err := c.allGather(rows, rows[g.rank]); err != nil {
		return err
	}
	for from := range ranks {
		for to := range ranks {
			if sent, taken := le.Uint64(rows[from][16*to:]), le.Uint64(rows[to][16*from+8:]); sent != taken {
				bits := uint64(c.dtype.Bits())
				c.state = rejected
				return core.Errorf(kv.ErrMismatch, "in an all-to-all, rank %d sends %v[%d] to rank %d, which expects %[2]v[%[5]d]",
					g.members[from], c.dtype, sent*8/bits, g.members[to], taken*8/bits).Fix("give each part the same size on its two ranks")
			}
		}
	}
	return c.deal()
}
