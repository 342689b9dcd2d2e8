package client

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/membership"
	"github.com/pinion-ps/pinion/kv/internal/session"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// missingTime is how long a round that has timed out may take to learn whom it was waiting for.
const missingTime = 100 * time.Millisecond

// A generation is a worker's place among those with which it runs rounds. It is zero until the worker is in one.
type generation struct {
	wire.Membership
	ranks  []int
	broken error // why the worker has left it
	counts *counts

	failed    bool // some round has
	exchanges bool // it has had one, and so ends with the loss of a server
}

// Members gives the ranks of the worker's generation.
func (c *Client) Members() []int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.generation.ranks)
}

// Regroup leaves the worker's generation, and waits for the next.
func (c *Client) Regroup(ctx context.Context) ([]int, error) {
	c.mu.Lock()
	last := c.generation.Generation
	c.leaveGeneration(core.Errorf(wire.ErrRegrouping, "worker %d is regrouping", c.Placement.GroupRank()).Fix("regroup too"))
	c.mu.Unlock()
	c.Member.Apply(func(m *membership.Member) membership.MemberActions { return m.Regroup(last) })
	deadline := time.Now().Add(c.Member.JoinTimeout)
	if err := c.Member.Join(ctx, deadline, func(m *membership.Member) bool { return m.State.Generation.Epoch > last }); err != nil {
		return nil, err
	}
	// The servers are all there, but this worker may not have reached them again yet.
	for pauses := session.Redial(); !c.HasAllServers() && c.Life.Err() == nil && time.Now().Before(deadline); {
		if err := pauses.Sleep(ctx); err != nil {
			return nil, err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.enterGeneration()
	return slices.Clone(c.generation.ranks), nil
}

// awaitGeneration has a worker that has never been in a generation wait for the next. It takes the mutex.
func (c *Client) awaitGeneration(ctx context.Context) (err error) {
	c.mu.Lock()
	outside := c.generation.Generation == 0
	c.mu.Unlock()
	if outside {
		_, err = c.Regroup(ctx)
	}
	return err
}

// enterGeneration puts the worker in the generation that the scheduler has last named.
func (c *Client) enterGeneration() {
	named, size := c.Member.View().State.Generation, c.Placement.Size
	if named.Epoch <= c.generation.Generation {
		return
	}
	g := generation{counts: &counts{recent: map[string]*uint64{}}}
	for rank := range size.Workers {
		if named.Has(rank*size.Groups + c.Placement.Rank%size.Groups) {
			g.ranks = append(g.ranks, rank)
		}
	}
	g.Membership = wire.Membership{Generation: named.Epoch, Index: slices.Index(g.ranks, c.Placement.GroupRank()), Size: len(g.ranks)}
	c.generation = g
	for _, s := range c.servers {
		s.finished.log.Reset()
		s.resume()
	}
}

// leaveGeneration has the servers fail every round that this worker has not yet announced.
func (c *Client) leaveGeneration(why error) {
	g := &c.generation
	if g.Generation == 0 || g.broken != nil {
		return
	}
	g.broken, g.Left = why, wire.Fail(why)
	for _, s := range c.servers {
		s.sendMembership()
		s.failSuspended(why)
	}
}

func (s *connection) sendMembership() {
	if m := s.client.generation.Membership; m.Generation != 0 {
		s.queue(wire.Request{Op: wire.Enter}, "", wire.JSON(m))
		s.client.push()
	}
}

// missingWorkers names the workers that have not announced a round, or returns "". It drops the mutex while it asks.
func (c *Client) missingWorkers(r *request) string {
	ranks := c.generation.ranks
	ctx, cancel := context.WithTimeout(context.Background(), missingTime)
	defer cancel()
	k, _ := c.newCall(wire.Missing, 0) // It adds nothing to what is in flight, and so cannot fail.
	answers, err := k.ask(ctx, question{server: c.home(r.key), key: r.key, header: wire.Request{Seq: r.head.Seq}})
	if err != nil || len(answers[0]) != len(ranks) {
		return ""
	}
	var names []string
	for i, missing := range answers[0] {
		if missing != 0 {
			names = append(names, fmt.Sprint("worker ", ranks[i]))
		}
	}
	return wire.Some(names)
}
