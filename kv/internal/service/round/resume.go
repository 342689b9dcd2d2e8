package round

import (
	"maps"
	"math"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A worker that enters a generation on a server first announces the rounds that it has under way, or has finished but not seen
// settled. It then tells how many rounds of each key it has started, and sends Resumed. At a generation's start there is nothing
// before that. When all have sent it, a round that a worker has started and not announced is one that it has finished or given up.

// A resumption is what the workers have said so far.
type resumption struct {
	workers   int
	started   map[*key][]uint64 // by index, each plus 1; 0 if the worker has not told it
	forgetful []bool            // by index
	flags     wire.Flags        // of them all
	recalls   []recall          // that wait for its end
}

// told does nothing to nil.
func (r *resumption) told(k *key, index int, rounds uint64) {
	if r == nil {
		return
	}
	if r.started == nil {
		r.started = map[*key][]uint64{}
	}
	if r.started[k] == nil {
		r.started[k] = make([]uint64, k.generation.size)
	}
	r.started[k][index] = rounds + 1
}

var errUncounted = core.Errorf(core.ErrPeerLost, "a server was lost with the counts of old keys, and rounds have failed, so the workers may be out of step").Fix("regroup")

func (s *Service) resumed(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	g := s.generations[c.Membership.Generation]
	if g == nil || g.resumption == nil || g.broken != nil {
		return nil
	}
	all := g.resumption
	*container.At(&all.forgetful, c.Membership.Index) = r.Flags.Has(wire.FlagForgetful)
	all.workers, all.flags = all.workers+1, all.flags|r.Flags
	if all.workers < g.size {
		return nil
	}
	if all.flags.Has(wire.FlagForgetful) && all.flags.Has(wire.FlagFailed) {
		s.breakUp(g, nil, errUncounted)
		return nil
	}
	for _, k := range slices.Collect(maps.Keys(all.started)) {
		if err := s.reconcile(k, all.started[k], all.forgetful); err != nil {
			return err
		}
	}
	s.answerRecalls(g)
	g.resumption = nil
	for rd := range g.rounds() {
		if rd.failure == nil {
			rd.proceed()
		}
	}
	return nil
}

func (s *Service) answerRecalls(g *generation) {
	if all := g.resumption; all != nil {
		for _, question := range all.recalls {
			question.answer(g)
		}
		all.recalls = nil
	}
}

// reconcile takes each worker out of the key's rounds that it has passed.
func (s *Service) reconcile(k *key, told []uint64, forgetful []bool) error {
	// A worker forgets a key only with no round of it under way. So it stands at the first round that has not finished.
	first := uint64(math.MaxUint64)
	for _, count := range told {
		first = min(first, count-1)
	}
	if i := slices.IndexFunc(k.open, func(rd *round) bool { return !rd.finished }); i >= 0 {
		first = min(first, k.open[i].seq)
	}
	started, home := make([]uint64, len(told)), wire.Home(k.name, s.host.Servers) == s.host.Rank
	for index, rounds := range told {
		switch {
		case rounds > 0:
			started[index] = rounds - 1
		case index < len(forgetful) && forgetful[index]:
			if started[index] = first; home && first > 0 {
				if k.counts == nil {
					k.counts = make([]count, len(told))
				}
				k.counts[index] = count{first, true}
			}
		}
	}
	low, high := slices.Min(started), slices.Max(started)
	if high-low > wire.MaxKeys {
		return wire.Malformed("count")
	}
	for seq := low; seq < high; seq++ { // Some workers have yet to come to these.
		if i, found := k.search(seq); !found {
			s.open(k, i, &wire.Request{Op: wire.Round, Seq: seq}, wire.NewLayout(k.name, 0, s.host.Servers))
		}
	}
	for _, rd := range slices.Clone(k.open) {
		rd.pass(started)
	}
	k.dropIfIdle()
	return nil
}

// absent stands for a worker that has finished a round, and has no more need of it.
var absent pipeline.Operand

func (rd *round) pass(started []uint64) {
	failure := rd.failure
	for index := range rd.members {
		if m := &rd.members[index]; !m.arrived && rd.seq < started[index] {
			m.arrived, rd.Operands[index], rd.receipt.Settled = true, &absent, 0
			rd.missing--
			if failure == nil && !rd.finished {
				failure = cannotFinish(rd.Key, core.Errorf(wire.ErrAbandoned, "worker %d has given it up", rd.key.generation.ranks[index]-1))
			}
		}
	}
	if failure != nil {
		rd.end(failure)
	}
}

// share takes the worker's ledger.
func (s *Service) share(c *service.Conn, _ *wire.Request, d *fabric.Delivery) error {
	size := wire.LedgerSize(s.host.Loops.Len())
	if len(d.Windows) != 1 || c.LedgerWindow.Len() > 0 || d.Windows[0].Len() != size || !d.Windows[0].Writable() {
		return wire.Malformed("ledger")
	}
	if c.LedgerWindow = d.Windows[0]; c.LedgerWindow.Hold() == nil { // Rounds say so if it is not mapped.
		c.Ledger, _ = c.LedgerWindow.Memory()
	}
	if tensor.Address(c.Ledger)%8 != 0 {
		return wire.Malformed("ledger")
	}
	return nil
}
