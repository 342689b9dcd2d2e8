package collective

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Group is some ranks that make calls together. Its methods are safe for concurrent use.
// Errors and logs name a rank by its number in the group of all ranks.
type Group struct {
	node *node
	id   uint64

	// These are set when this rank makes the group. Messages for it may come earlier.
	rank    int
	members []int // each one's rank in the job
	layout  *layout

	// The node's mutex guards the rest.
	next, turn uint64                // the number that the next collective gets, and that of the one which may run
	line       container.Queue[call] // the collectives that have not finished
	peers      map[int]*peer         // by rank in the job
	subgroups  map[uint64]uint64     // how many have been made of each list of ranks
	closed     bool

	// Collectives from the number brokenFrom on fail with broken. cause is what the other ranks are told.
	brokenFrom    uint64
	broken, cause error

	receives  container.Queue[call]    // that have no message yet
	unclaimed container.Queue[message] // sends that have no receive yet
}

// A peer is what a group has of one other rank.
type peer struct {
	votes, loans container.Queue[message]
	sends        container.Queue[call] // that have not been posted yet
	left         error                 // set if it has closed the group
}

const (
	worldID = 0
	never   = math.MaxUint64
)

// peer takes a rank in the job.
func (g *Group) peer(rank int) *peer {
	p := g.peers[rank]
	if p == nil {
		p = new(peer)
		g.peers[rank] = p
	}
	return p
}

// Rank is this process's place in the group, from 0.
func (g *Group) Rank() int { return g.rank }

// Size is how many ranks the group has.
func (g *Group) Size() int { return len(g.members) }

// Stats gives this rank's use of memory and of its providers, in all of its groups.
func (g *Group) Stats() kv.Stats {
	m := g.node.mesh
	stats := kv.Stats{Pool: m.Pool.Stats(), Transport: m.Node.Stats()}
	stats.Providers, stats.Rails = m.Providers()
	return stats
}

// Sub returns the group of some of this one's ranks, in the order given. It shares the connections, and sends nothing.
// Only those ranks call it, and each one's nth group of the same list is the same group. The caller may close it.
func (g *Group) Sub(ranks []int) (*Group, error) {
	sorted := slices.Compact(slices.Sorted(slices.Values(ranks)))
	if !slices.Contains(ranks, g.rank) || len(sorted) != len(ranks) || sorted[0] < 0 || sorted[len(sorted)-1] >= g.Size() {
		return nil, core.Errorf(core.ErrInvalid, "rank %d of %d cannot make a group of the ranks %.200s", g.rank, g.Size(), fmt.Sprint(ranks)).
			Fix("list each rank once, and this one among them")
	}
	n := g.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := g.usable(); err != nil {
		return nil, err
	}
	list := digest(g.id, ranks)
	g.subgroups[list]++
	sub := n.group(digest(list, g.subgroups[list]))
	sub.rank = slices.Index(ranks, g.rank)
	for _, rank := range ranks {
		sub.members = append(sub.members, g.members[rank])
	}
	sub.layout = newLayout(n.mesh.Cards, sub.members, sub.rank)
	return sub, nil
}

func digest[T any](seed uint64, value T) uint64 {
	sum := sha256.Sum256(fmt.Append(nil, seed, value))
	return le.Uint64(sum[:])
}

var errClosed = core.Errorf(core.ErrClosed, "the group is closed")

func (g *Group) usable() error {
	switch {
	case g.closed || g.node.closed:
		return errClosed
	case g.layout == nil:
		return core.Errorf(core.ErrInvalid, "the group has not started").Fix("wait for the other ranks to join first")
	}
	return nil
}

// Close leaves the group, and its calls that have not finished fail. Closing the group of all ranks closes every other.
func (g *Group) Close() error {
	n := g.node
	n.mu.Lock()
	first := !g.closed && !n.closed
	g.closed = true
	if g.id == worldID {
		n.closed = true
	} else if first {
		g.breakFrom(g.turn, errClosed, errLeft(n.mesh.Self))
		g.tellAll()
		for m := range g.unclaimed.All() {
			n.recycle(m)
		}
	}
	n.wakeAll()
	for g.id == worldID && n.calls.First() != nil {
		n.drained.Wait()
	}
	n.mu.Unlock()
	if g.id != worldID {
		return nil
	}
	err := n.mesh.Stop()
	if first {
		n.pipeline.Close()
		err = errors.Join(err, n.mesh.ClosePool())
	}
	return err
}

// breakFrom fails the collectives from a number on. A peer takes the release of its loan to mean that the work on it
// was done, so it is told of the failure before any is released.
func (g *Group) breakFrom(number uint64, err, cause error) {
	if number >= g.brokenFrom {
		return
	}
	g.brokenFrom, g.broken, g.cause = number, err, cause
	g.tellAll()
	g.dropUnwanted()
	for c := range g.line.All() {
		c.wake()
	}
}

func (g *Group) tellAll() {
	for _, rank := range g.members {
		g.tell(rank)
	}
	for rank := range g.peers {
		if g.members == nil {
			g.tell(rank)
		}
	}
}

// tell says to a rank of the job that the group is broken, if there is a connection. Otherwise that is done when there is one.
func (g *Group) tell(rank int) {
	h := header{what: abort, group: g.id, number: g.brokenFrom}
	if g.closed {
		h.what = leave
	}
	g.node.post(rank, h, wire.Fail(g.cause).AppendCause(nil))
}

func (g *Group) wants(number uint64) bool { return number >= g.turn && number < g.brokenFrom }

// dropUnwanted lets go of the messages for collectives that have ended, or never will run.
func (g *Group) dropUnwanted() {
	for _, p := range g.peers {
		for _, q := range [...]*container.Queue[message]{&p.votes, &p.loans} {
			for m := range q.All() {
				if !g.wants(m.number) {
					g.node.recycle(m)
				}
			}
		}
	}
}
