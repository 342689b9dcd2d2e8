package collective

import (
	"errors"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A send is an offer, with the tensor in it or lent. The receiver answers with a receipt, so both learn the outcome,
// and a rank holds no more of its peers' tensors than they have sends under way.

func errLeft(rank int) error {
	return core.Errorf(core.ErrPeerLeft, "rank %d has closed the group", rank)
}

// gone says why nothing more will come from a rank of the job. The caller has the node's mutex.
func (g *Group) gone(member int) error {
	if err := g.node.mesh.Gone(member); err != nil {
		return err
	}
	return g.peer(member).left
}

func (c *call) send() (err error) {
	n, g := c.node, c.group
	member, posted := g.members[c.peer], false
	var peer *fabric.Peer
	if err = c.ready(); err == nil {
		peer, err = c.reach(c.peer)
	}
	n.mu.Lock()
	n.lastSend++
	c.number, n.sends[n.lastSend] = n.lastSend, c
	n.mu.Unlock()
	if err == nil {
		err = c.offer(peer)
		posted = err == nil
	}
	n.mu.Lock()
	c.leave(&g.peer(member).sends)
	n.mu.Unlock()
	if posted {
		err = c.await(func() (bool, error) {
			if c.match != nil {
				return true, nil
			}
			return false, g.gone(member)
		})
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.sends, c.number)
	switch {
	case c.match != nil && len(c.match.payload) > 0:
		return wire.ParseCause(c.match.payload)
	case c.match != nil:
		c.rows[0].revoke()
		return nil
	case posted:
		n.post(member, header{what: withdraw, group: g.id, number: c.number}, nil)
	}
	return err
}

func (c *call) offer(peer *fabric.Peer) error {
	if len(c.in[0]) <= peer.InlineLimit() && !c.onGPU {
		return c.post(c.peer, offer, c.in[0], nil)
	}
	r := &c.rows[0]
	l := next(&r.loans, &r.used)
	l.src.Memory, l.grants[0], l.staged = c.in[0], &l.src, false
	return c.post(c.peer, offer, nil, l.grants[:1])
}

func (c *call) takes(m *message) bool {
	return m.extra == c.extra && (c.peer == AnySource || m.from == c.group.members[c.peer])
}

// claim gives a receive the oldest offer that it takes, or else has it wait for one. The caller has the node's mutex.
func (c *call) claim() {
	g := c.group
	for m := range g.unclaimed.All() {
		if c.takes(m) {
			c.match = c.hold(m)
			return
		}
	}
	g.receives.Push(&c.inLine, c)
}

// deliver takes a message about a send. The caller has the node's mutex.
func (g *Group) deliver(m *message) {
	n := g.node
	var to *call
	switch {
	case m.what == receipt:
		to = n.sends[m.number]
	case m.what == withdraw:
		for old := range g.unclaimed.All() {
			if old.from == m.from && old.number == m.number {
				n.recycle(old)
			}
		}
		for c := range n.calls.All() {
			if c.match != nil && c.kind == Receive && c.match.from == m.from && c.match.number == m.number {
				c.lost = core.Errorf(kv.ErrAbandoned, "rank %d has given up its send", m.from)
			}
		}
	case !g.closed:
		for c := range g.receives.All() {
			if c.takes(m) {
				to = c
				c.inLine.Remove()
				break
			}
		}
		if to == nil {
			g.unclaimed.Push(&m.node, m)
			return
		}
	}
	if to == nil {
		n.recycle(m)
		return
	}
	to.match = to.hold(m)
	to.signal.Fire()
}

func (c *call) receive() error {
	n, g := c.node, c.group
	if c.peer != AnySource {
		n.mesh.Connect(g.members[c.peer]) // That is how a rank which has gone is noticed, if rank 0 has too.
	}
	err := c.ready()
	if err == nil {
		err = c.await(func() (bool, error) {
			if c.match != nil {
				return true, nil
			}
			return false, c.noSender()
		})
	}
	n.mu.Lock()
	c.inLine.Remove()
	m := c.match
	n.mu.Unlock()
	if m == nil {
		return err
	}
	if err == nil {
		err = c.take(m)
	}
	var cause []byte
	switch {
	case errors.Is(err, kv.ErrMismatch):
		cause = wire.Fail(err).AppendCause(nil)
	case err != nil:
		cause = wire.Fail(core.Errorf(kv.ErrAbandoned, "rank %d has given up its receive: %v", n.mesh.Self, err)).AppendCause(nil)
	case c.source != nil:
		*c.source = slices.Index(g.members, m.from)
	}
	n.post(m.from, header{what: receipt, group: g.id, number: m.number}, cause)
	return err
}

// noSender says why no offer can come, or is nil.
func (c *call) noSender() error {
	g := c.group
	if c.peer != AnySource {
		return g.gone(g.members[c.peer])
	}
	var last error = invalid("the group has no other rank")
	for rank, member := range g.members {
		if rank == g.rank {
			continue
		}
		if last = g.gone(member); last == nil {
			break
		}
	}
	return last
}

func (c *call) take(m *message) error {
	members, out := c.group.members, c.out[0]
	switch {
	case m.dtype != c.dtype || m.size != c.size:
		return core.Errorf(kv.ErrMismatch, "rank %d has called %s, and rank %d %s", m.from, m.describe(members), c.node.mesh.Self, c.describe(members)).
			Fix("receive into a tensor of the type and size that is sent")
	case len(m.payload) == len(out):
		return c.copy(out, m.payload)
	case m.windows[0].Len() != len(out):
		return errMalformed
	}
	j := c.newJob(nil, nil, out)
	j.loans, j.err, j.result = append(j.loans[:0], m), nil, out
	if err := j.startFetch(); err != nil {
		return err
	}
	err := c.await(func() (bool, error) { return c.pending.Load() == 0, j.err })
	if err == nil {
		err = c.catchUp()
	}
	if err == nil {
		c.node.mu.Lock()
		err = c.lost
		c.node.mu.Unlock()
	}
	if err == nil {
		c.emptyStage()
	}
	return err
}
