package collective

import (
	"github.com/pinion-ps/pinion/kv/collective/internal/tree"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/container"
)

// collective runs a call of any kind but a send or a receive.
func (c *call) collective() (err error) {
	if err = c.ready(); err != nil {
		return err
	}
	if c.refusal != nil || c.kind == Barrier {
		return c.agree()
	}
	c.separate()
	switch c.kind {
	case AllReduce, Reduce:
		err = c.allReduce()
	case ReduceScatter:
		err = c.reduceScatter()
	case AllGather:
		err = c.allGather(c.out, c.in[0])
	case Broadcast:
		err = c.broadcast()
	case AllToAll:
		err = c.allToAll()
	default:
		err = c.deal()
	}
	if err == nil {
		err = c.agree() // A rank may have had nothing to move.
	}
	if err == nil {
		err = c.writeBack()
	}
	return err
}

// sumLevels gives the levels over which the call's terms are combined. A result that is rounded can be combined further only with a loss.
// So a mean of integers is always taken in one level, and so are narrow floats if no network is in the way.
func (c *call) sumLevels() []tree.Level {
	l, t := c.group.layout, c.dtype
	narrow := t == dtype.Float16 || t == dtype.BFloat16 || t.Summable() && !t.Addable()
	float := narrow || t == dtype.Float32 || t == dtype.Float64 || t == dtype.Complex64 || t == dtype.Complex128
	if c.op == Mean && !float || narrow && c.op <= Product && l.tree.Hosts() == 1 {
		return l.flat()
	}
	return l.levels
}

// cut returns the parts of a tensor, in storage that lasts as long as the call.
func (c *call) cut(storage *[][]byte, whole []byte) [][]byte {
	*storage = container.Zeroed(*storage, c.group.Size())
	c.group.layout.tree.Cut(*storage, whole)
	return *storage
}

func (c *call) moveIn(l *tree.Level) error { return c.move(l.OneHost && c.group.layout.shares) }

// allReduce is a reduce-scatter and then an all-gather. At the top of the tree they are one stage, in which a part's
// owner writes each piece of the result back as soon as it has it. A reduce takes only the routes that lead down to its root.
func (c *call) allReduce() error {
	g, in := c.group, c.in[0]
	if len(in) <= g.layout.small || g.Size() == 1 {
		return c.reduceSmall()
	}
	levels, ins, outs := c.sumLevels(), c.cut(&c.cuts[0], in), c.cut(&c.cuts[1], c.own(c.out))
	if len(c.out) == 0 {
		c.makeRoom(outs, ins, &levels[0])
	}
	if err := c.sumUp(levels, outs, ins); err != nil {
		return err
	}
	if c.kind == AllReduce {
		return c.spread(levels[:len(levels)-1], outs, everyChild)
	}
	return c.spread(levels, outs, func(l *tree.Level, child int) bool { return child == l.Child(c.peer) })
}

func (c *call) reduceSmall() error {
	if err := c.share(c.in[0]); err != nil || len(c.out) == 0 {
		return err
	}
	if !c.onGPU {
		return c.combine(c.out[0], c.tensors, nil)
	}
	result := c.alloc(len(c.out[0]))
	if err := c.combine(result, c.tensors, nil); err != nil {
		return err
	}
	return c.copy(c.out[0], result)
}

func (c *call) reduceScatter() error {
	if c.group.Size() == 1 {
		return c.reduceSmall()
	}
	levels, outs := c.sumLevels(), c.cut(&c.cuts[1], nil)
	outs[c.group.rank] = c.out[0]
	c.makeRoom(outs, c.in, &levels[0])
	return c.sumUp(levels, outs, c.in)
}

// makeRoom gives memory to the parts that this rank combines on the way, and has no output for.
func (c *call) makeRoom(outs, ins [][]byte, lowest *tree.Level) {
	for _, r := range lowest.Routes {
		if r.Owner == c.group.rank && len(outs[r.Part]) != len(ins[r.Part]) {
			outs[r.Part] = c.alloc(len(ins[r.Part]))
		}
	}
}

// sumUp takes the parts up the tree. Each ends in the outs of its own rank.
func (c *call) sumUp(levels []tree.Level, outs, ins [][]byte) error {
	for i := range levels {
		l := &levels[i]
		for _, r := range l.Routes {
			switch {
			case r.Owner == c.group.rank:
				c.sum(r.Ranks, l.Weights, ins[r.Part], outs[r.Part])
			case c.kind == AllReduce && i == len(levels)-1:
				c.lend(r.Owner, ins[r.Part], outs[r.Part])
			default:
				c.lend(r.Owner, ins[r.Part], nil)
			}
		}
		if err := c.moveIn(l); err != nil {
			return err
		}
		ins = outs
	}
	return nil
}
