package collective

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Calls read no clock. While there are any, the node counts ticks for them, and they look up when their count has changed.
const (
	tickTime = 50 * time.Millisecond

	// lookEvery is how many ticks pass between a call's looks at who is missing.
	lookEvery = 10

	// A rank may exit with no goodbye as soon as it has finished a call, while word that the ranks agree is still on its way
	// to others. So those who do not need it directly wait for up to this long before they take it for a failure.
	maxGrace = 2 * time.Second
)

// A poller is a context that has to be asked; see [Group.Do].
type poller interface{ Poll() }

// A watch is a call's record of its own waiting.
type watch struct {
	seen, looked, logged int64 // ticks
	grace                int64 // the ticks since a member was lost; the node's mutex guards it
}

func (n *node) startTicking() {
	if !n.ticking {
		n.ticking = true
		n.ticker.Set(time.Now().Add(tickTime))
	}
}

func (n *node) tick() {
	n.mu.Lock()
	defer n.mu.Unlock()
	grace := int64(min(maxGrace, n.mesh.PeerTimeout/8) / tickTime)
	for c := range n.calls.All() {
		_, polls := c.ctx.(poller)
		if c.queued && !polls { // Its wait counts from its turn.
			continue
		}
		ticks := c.ticks.Add(1)
		if lost := n.mesh.Lost(c.group.members); lost != nil && c.needsAll() {
			if c.watch.grace++; c.watch.grace > grace {
				c.lost = lost
			}
		}
		if polls || ticks%lookEvery == 0 || c.lost != nil {
			c.wake()
		}
	}
	if n.ticking = false; n.calls.First() != nil {
		n.startTicking()
	}
}

// needsAll reports whether the call may be waiting for any member. The caller has the node's mutex.
func (c *call) needsAll() bool {
	if c.kind.collective() {
		return !c.queued && !c.decided.Load()
	}
	return c.kind == Receive && c.peer == AnySource && c.match == nil
}

func (c *call) onTick(ticks int64, queued bool) error {
	w := &c.watch
	w.seen = ticks
	if p, ok := c.ctx.(poller); ok {
		p.Poll()
	}
	if c.ctx.Err() != nil {
		return c.gaveUp(context.Cause(c.ctx))
	}
	if queued || ticks-w.looked < lookEvery {
		return nil
	}
	w.looked = ticks
	m, waited := c.node.mesh, time.Duration(ticks)*tickTime
	if missing := c.missing(); missing != "" && waited >= wire.Patience(m.PeerTimeout) && ticks >= 2*w.logged {
		w.logged = ticks
		m.Logger.Warn("a call waits", "call", c.describe(c.group.members), "for", waited, "missing", missing)
	}
	return nil
}

// missing names the ranks that have not come to the call, if it is waiting for that.
func (c *call) missing() string {
	n, g := c.node, c.group
	var come []int
	if c.kind.collective() && c.state == voting && !g.layout.direct {
		come = n.mesh.Waiting(g.id, c.number)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	var ranks []int
	switch {
	case c.queued || c.match != nil || c.kind.collective() && c.state != voting:
	case c.kind == Receive && c.peer == AnySource:
		return "any rank"
	case !c.kind.collective():
		ranks = []int{g.members[c.peer]}
	case len(come) > 1:
		slices.Sort(come)
		ranks = slices.DeleteFunc(slices.Clone(g.members), func(rank int) bool { _, found := slices.BinarySearch(come, rank); return found })
	default:
		for _, rank := range c.awaited {
			if member := g.members[rank]; g.peer(member).votes.First() == nil {
				ranks = append(ranks, member)
			}
		}
	}
	names := make([]string, len(ranks))
	for i, rank := range ranks {
		names[i] = fmt.Sprint("rank ", rank)
	}
	return wire.Some(names)
}

// gaveUp adds to the end of a wait who was missing.
func (c *call) gaveUp(why error) error {
	if missing := c.missing(); missing != "" {
		what := why.Error()
		if errors.Is(why, context.DeadlineExceeded) {
			what = "its time ran out"
		}
		return core.Errorf(why, "%s while it waited for %s", what, missing).Fix("see why they have not made this call; if they are only slow, allow more time")
	}
	return why
}
