package round

import (
	"errors"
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
}

// generation makes one that has already ended anew, as broken, for a worker that comes late.
func (s *Service) generation(epoch wire.Epoch) *generation {
	g := s.generations[epoch]
	if g == nil {
		g = &generation{keys: map[string]*key{}}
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
	return nil
}

// Left implements [service.Watcher]. It fails the rounds that need the worker.
func (s *Service) Left(c *service.Conn, epoch wire.Epoch, _ int, why error) {
	g := s.generation(epoch)
	if errors.Is(why, core.ErrClosed) {
		why = core.Errorf(core.ErrPeerLeft, "server %d is shutting down", s.host.Rank)
	}
	// A broken generation opens no round, and those that it still has were announced by every worker.
	if g.broken == nil {
		g.broken = why
		for _, k := range g.keys {
			for _, rd := range slices.Clone(k.open) {
				if rd.failure == nil && (rd.missing > 0 || rd.uses(c) && !errors.Is(why, wire.ErrRegrouping)) {
					rd.end(cannotFinish(k.name, why))
				}
			}
		}
	}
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

// uses is false for a worker that has left with its result, while the others' are still on their way.
func (rd *round) uses(c *service.Conn) bool {
	return c != nil && c.Membership.Index < len(rd.Operands) && rd.Operands[c.Membership.Index] != nil
}
