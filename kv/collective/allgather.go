package collective

import (
	"slices"

	"github.com/pinion-ps/pinion/kv/collective/internal/tree"
)

func everyChild(*tree.Level, int) bool { return true }

// spread takes the parts down the tree from their owners, into those children of each node that want them.
func (c *call) spread(levels []tree.Level, parts [][]byte, wants func(l *tree.Level, child int) bool) error {
	self := c.group.rank
	for i := len(levels) - 1; i >= 0; i-- {
		l := &levels[i]
		for _, r := range l.Routes {
			if r.Owner != self {
				if wants(l, l.Child(self)) {
					c.fetch(r.Owner, parts[r.Part])
				}
				continue
			}
			for child, rank := range r.Ranks {
				if rank != self && wants(l, child) {
					c.lend(rank, parts[r.Part], nil)
				}
			}
		}
		if err := c.moveIn(l); err != nil {
			return err
		}
	}
	return nil
}

func (c *call) allGather(outs [][]byte, in []byte) (err error) {
	g := c.group
	if !slices.ContainsFunc(outs, func(out []byte) bool { return len(out) > g.layout.small }) {
		err = c.share(in)
		for rank := 0; rank < len(outs) && err == nil; rank++ {
			err = c.place(outs[rank], rank)
		}
		return err
	}
	parts := c.cut(&c.cuts[0], nil)
	copy(parts, outs)
	parts[g.rank] = in
	if err = c.spread(g.layout.levels, parts, everyChild); err == nil {
		err = c.agree()
	}
	if err != nil {
		return err
	}
	return c.copy(outs[g.rank], in)
}

// lendWhole is the size up to which the sockets of one host spend more on further messages than the root does on copies.
const lendWhole = 4 << 20

// broadcast has the root lend to all ranks if they are few and on its host. Otherwise the parts go up the tree
// from the root and down to all others, so that no rank and no host sends much more than the tensor.
func (c *call) broadcast() error {
	g, l, whole, root := c.group, c.group.layout, c.out[0], c.peer
	switch small := len(whole) <= l.small; {
	case small && g.rank == root:
		return c.share(whole)
	case small:
		if err := c.share(nil); err != nil {
			return err
		}
		return c.place(whole, root)
	case l.direct && (l.mapped() || l.tree.Hosts() == 1 && len(whole) <= lendWhole) || g.Size() == 2:
		if g.rank != root {
			c.fetch(root, whole)
		}
		for i := 0; i < len(l.children) && g.rank == root; i++ {
			c.lend(l.children[i], whole, nil)
		}
		return c.move(l.mapped())
	}
	parts := c.cut(&c.cuts[0], whole)
	for i := range l.levels {
		level := &l.levels[i]
		child := level.Child(root)
		if child < 0 {
			continue
		}
		for _, r := range level.Routes {
			switch holder := r.Ranks[child]; {
			case holder == r.Owner:
			case holder == g.rank:
				c.lend(r.Owner, parts[r.Part], nil)
			case r.Owner == g.rank:
				c.fetch(holder, parts[r.Part])
			}
		}
		if err := c.moveIn(level); err != nil {
			return err
		}
	}
	return c.spread(l.levels, parts, func(l *tree.Level, child int) bool { return child != l.Child(root) })
}
