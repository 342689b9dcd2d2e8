package round

import (
	"errors"
	"iter"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A generation is the rounds of the workers that started together.
type generation struct {
	size    int
	present int // workers that have entered it here, and not left
	keys    map[string]*key
	lane    pipeline.Lane
	broken  error // why the first worker left
	ranks   []int // by index, each plus 1; 0 for a worker that has not entered

	resumption *resumption // nil once every worker has sent Resumed
}

// generation makes one that has already ended anew, as broken, for a worker that comes late.
func (s *Service) generation(epoch wire.Epoch) *generation {
	g := s.generations[epoch]
	if g == nil {
		g = &generation{keys: map[string]*key{}, resumption: new(resumption)}
		s.generations[epoch] = g
		if epoch <= s.ended {
			g.broken = s.endedBy
		}
	}
	return g
}

// Entered implements [service.Watcher].
func (s *Service) Entered(c *service.Conn) error {
	m := c.Membership
	g := s.generation(m.Generation)
	g.present++
	if g.size != 0 && g.size != m.Size {
		return wire.Malformed("membership")
	}
	g.size, s.host.Pipeline.Workers = m.Size, max(s.host.Pipeline.Workers, m.Size)
	if g.ranks == nil {
		g.ranks = make([]int, g.size)
	}
	g.ranks[m.Index] = c.Hello.Rank + 1
	return nil
}

// Left implements [service.Watcher]. It fails the rounds that need the worker.
func (s *Service) Left(c *service.Conn, epoch wire.Epoch, _ int, why error) {
	g := s.generation(epoch)
	if errors.Is(why, core.ErrClosed) {
		why = core.Errorf(core.ErrPeerLeft, "server %d is shutting down", s.host.Rank)
	}
	s.breakUp(g, c, why)
	if c != nil {
		g.present--
	}
	if g.present == 0 {
		delete(s.generations, epoch)
		if epoch > s.ended {
			s.ended, s.endedBy = epoch, g.broken
		}
	}
}

// breakUp ends a generation, of which c, or nil, has left. It then opens no round, and those that it still has were announced by every worker.
func (s *Service) breakUp(g *generation, c *service.Conn, why error) {
	if g.broken != nil {
		return
	}
	g.broken = why
	for rd := range g.rounds() {
		if rd.failure == nil && (rd.missing > 0 || g.resumption != nil || rd.uses(c) && !errors.Is(why, wire.ErrRegrouping)) {
			rd.end(cannotFinish(rd.Key, why))
		}
	}
	s.answerRecalls(g)
}

// rounds gives the open ones. Each may be ended meanwhile.
func (g *generation) rounds() iter.Seq[*round] {
	var all []*round
	for _, k := range g.keys {
		all = append(all, k.open...)
	}
	return slices.Values(all)
}

// Interrupt calls drop, which ends every worker's connection. The workers may then go on with their generation, as on a new server.
func (s *Service) Interrupt(drop func()) {
	ended, endedBy := s.ended, s.endedBy
	for epoch, g := range s.generations {
		// Nothing may be written to a worker's memory once it has seen its connection end.
		for rd := range g.rounds() {
			s.host.Pipeline.Stop(&rd.Task)
		}
		if g.broken != nil && epoch > ended {
			ended, endedBy = epoch, g.broken
		}
	}
	drop()
	s.ended, s.endedBy = ended, endedBy
}

// uses is false for a worker that has left with its result, while the others' are still on their way.
func (rd *round) uses(c *service.Conn) bool {
	return c != nil && c.Membership.Index < len(rd.Operands) && rd.Operands[c.Membership.Index] != nil
}
