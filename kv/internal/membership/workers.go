package membership

import (
	"cmp"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// returnTime is how long a scheduler that finds its servers at work waits for workers to
// come back, before it lets fewer than all start a generation.
const returnTime = 2 * time.Second

type workerSide struct {
	workers     []*member   // by rank
	generation  *generation // the latest, or nil
	generations uint64      // how many this scheduler has known

	// A new scheduler waits until graceDeadline for the workers that an earlier one had.
	graceDeadline time.Time
	graceOver     bool
}

type generation struct {
	wire.NewGeneration
	members   []*member // by rank; nil for one that is not in it, or has not come back to this scheduler
	inherited bool      // an earlier scheduler started it
}

// absent reports whether a rank is in the generation, and has yet to come back to this scheduler.
func (g *generation) absent(rank int) bool {
	return g != nil && rank < len(g.members) && g.Has(rank) && g.members[rank] == nil
}

// inGeneration reports whether a member has been put in the latest generation. It may not have heard of that yet.
func (s *Scheduler) inGeneration(m *member) bool {
	g := s.generation
	return g != nil && m.Role == wire.Worker && m.rank >= 0 && m.rank < len(g.members) && g.members[m.rank] == m
}

// wantsNext reports whether a worker waits for the next generation.
func (s *Scheduler) wantsNext(m *member) bool {
	return m.rank < 0 || m.Regroups && (!s.inGeneration(m) || m.Generation.Epoch == s.generation.Epoch)
}

// rejoin takes a worker that had its rank before this connection. A new scheduler learns the generation this way.
func (s *Scheduler) rejoin(m *member) {
	g := s.generation
	if m.Generation.Epoch != 0 && (g == nil || g.inherited && m.Generation.Epoch > g.Epoch) {
		g = &generation{NewGeneration: wire.NewGeneration{Generation: m.Generation}, members: make([]*member, len(s.workers)), inherited: true}
		s.start(g)
		s.graceDeadline = s.now.Add(s.cfg.Grace)
	}
	if g == nil || !g.Has(m.rank) || m.rank >= len(g.members) {
		return
	}
	old := g.members[m.rank]
	switch {
	case old != nil && old.ID == m.ID:
		g.members[m.rank] = m
		if m.Generation.Epoch != g.Epoch { // The update was lost with its last connection.
			s.send(m, wire.Update{Generation: &g.NewGeneration})
		}
	case g.inherited && m.Generation.Epoch == g.Epoch:
		g.members[m.rank] = m
	}
}

// endGrace counts the workers that have not come back as lost.
func (s *Scheduler) endGrace() {
	s.graceDeadline, s.graceOver = time.Time{}, true
	for rank := range s.workers {
		if s.generation.absent(rank) {
			s.generation.members[rank] = &member{rank: rank, gone: core.Errorf(core.ErrPeerLost, "worker %d has not come back to the scheduler", rank)}
			s.tellDeparture(s.generation.members[rank], s.serversOf(s.generation.members[rank])...)
		}
	}
}

func (s *Scheduler) start(g *generation) {
	s.generation = g
	s.generations++
	s.out.Started = s.out.Started || s.generations == 1
}

// gatherWorkers starts a generation if the last has ended, and enough workers want one.
func (s *Scheduler) gatherWorkers() {
	// A job that is at work gives its free ranks away at once, so that newcomers can use the store.
	if len(s.waiting[wire.Worker]) > 0 && slices.ContainsFunc(s.workers, func(m *member) bool { return m != nil && !s.wantsNext(m) }) {
		s.placeAll(wire.Worker, s.arrange(wire.Worker))
	}
	ranks, least := s.arrange(wire.Worker), len(s.workers)
	if s.size.Groups == 1 {
		least = min(least, cmp.Or(s.size.MinWorkers, least))
	}
	for rank, m := range ranks {
		switch {
		case m == nil && s.generation.absent(rank):
			return
		case m == nil || s.wantsNext(m):
		case s.inGeneration(m):
			return
		default:
			ranks[rank] = nil
		}
	}
	switch n := count(ranks); {
	case n < max(least, 1):
	case n == len(ranks) || s.generation != nil || s.graceOver || !s.servers[0].Server.Used:
		s.placeAll(wire.Worker, ranks)
		s.startGeneration(ranks)
	case s.graceDeadline.IsZero():
		s.graceDeadline = s.now.Add(returnTime)
	}
}

func (s *Scheduler) startGeneration(ranks []*member) {
	s.epoch++
	g := &generation{members: ranks}
	g.Epoch, g.Ranks = s.epoch, make([]byte, (len(ranks)+7)/8)
	for _, m := range s.servers {
		for _, scope := range []wire.Scope{wire.BothRoles, wire.Scopes} {
			g.Base[scope] = max(g.Base[scope], s.ended(m, scope))
		}
	}
	for rank, m := range ranks {
		if m != nil {
			g.Ranks[rank/8] |= 1 << (rank % 8)
			m.toldBarriers = g.Base
			// They come together, so a worker that has a rank and no generation knows that none is coming.
			s.send(m, wire.Update{Placement: s.placement(m), Generation: &g.NewGeneration})
		}
	}
	changed := s.generation == nil || !slices.Equal(s.generation.members, ranks)
	s.start(g)
	if n := count(ranks); changed && n == len(ranks) {
		s.log(slog.LevelInfo, "all workers have joined", "workers", n, "generation", s.generations)
	} else if changed {
		s.log(slog.LevelInfo, "a generation of workers has started", "workers", n, "of", len(ranks), "generation", s.generations)
	}
}

func (s *Scheduler) tellDeparture(worker *member, servers ...*member) {
	for _, server := range servers {
		s.send(server, wire.Update{Departure: &wire.Departure{Generation: s.generation.Epoch, Rank: worker.rank / s.size.Groups, Why: wire.Fail(worker.gone)}})
	}
}

// recallDeparture tells a server that may be new if the generation has lost a worker, since the others would wait for it there.
func (s *Scheduler) recallDeparture(server *member) {
	for rank := server.rank % s.size.Groups; s.generation != nil && rank < len(s.generation.members); rank += s.size.Groups {
		if m := s.generation.members[rank]; m != nil && m.gone != nil && !errors.Is(m.gone, errReplaced) {
			s.tellDeparture(m, server)
			return
		}
	}
}

func (s *Scheduler) workerLeft(m *member, why error) {
	s.workers[m.rank] = nil
	if errors.Is(why, errReplaced) {
		return
	}
	if !errors.Is(why, core.ErrPeerLeft) {
		s.log(slog.LevelWarn, "a worker was lost", "cause", why)
	}
	if s.inGeneration(m) {
		s.tellDeparture(m, s.serversOf(m)...)
	}
	if count(s.workers) == 0 {
		s.log(slog.LevelInfo, "all workers have left", "generation", s.generations)
	}
}
