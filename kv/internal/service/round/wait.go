package round

import (
	"context"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Waits implements [service.Waiter]. It gives each key's oldest round.
func (s *Service) Waits(list []wire.Wait, now time.Duration) []wire.Wait {
	for _, g := range s.generations {
		for _, k := range g.keys {
			for _, rd := range k.open {
				if rd.failure == nil && (rd.missing > 0 || rd.stalled(now)) {
					list = append(list, rd.wait(now))
					break
				}
			}
		}
	}
	return list
}

// stallTime is how long a round that is under way may go without a further step before it counts as waiting.
const stallTime = 500 * time.Millisecond

// stalled looks at a round that all workers have joined.
func (rd *round) stalled(now time.Duration) bool {
	if rd.movedAt == 0 || rd.Next() != rd.moved {
		rd.moved, rd.movedAt = rd.Next(), now
	}
	for index := range rd.members {
		if now-rd.movedAt >= stallTime && rd.awaits(index) {
			return true
		}
	}
	return false
}

// awaits reports whether a transfer with a worker is under way.
func (rd *round) awaits(index int) bool {
	return rd.Moves(index) || rd.pending > 0 && rd.probes[index].Active()
}

// Busy reports whether any round is open, and has not failed.
func (s *Service) Busy() bool {
	for _, g := range s.generations {
		for rd := range g.rounds() {
			if rd.failure == nil {
				return true
			}
		}
	}
	return false
}

func (rd *round) wait(now time.Duration) wire.Wait {
	w, ranks, rank := wire.Wait{Kind: "round", Key: []byte(rd.Key), Home: rd.Layout.Home == rd.service.host.Rank, Age: now - rd.began}, rd.key.generation.ranks, -1
	for index, m := range rd.members {
		if rank++; ranks[index] > 0 { // Otherwise it has not reached this server, and is taken to be the next.
			rank = ranks[index] - 1
		}
		if !m.arrived || rd.missing == 0 && rd.awaits(index) {
			w.Lacks(rank)
		}
	}
	return w
}

// Expire fails the rounds that have waited for a worker for longer than limit.
func (s *Service) Expire(limit time.Duration) {
	now := wire.Clock()
	for _, g := range s.generations {
		for rd := range g.rounds() {
			if rd.failure == nil && now-rd.began >= limit && (rd.missing > 0 || rd.stalled(now)) {
				w := rd.wait(now)
				rd.end(core.Errorf(context.DeadlineExceeded, "waiting on key %s for %s: the round timeout of %v has passed on server %d", wire.Quote(rd.Key), w.Ranks(), limit, s.host.Rank))
			}
		}
	}
}

// missing answers with a byte for each worker, which is 1 if it has yet to announce a round.
func (s *Service) missing(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	var workers []byte
	if g := s.generations[c.Membership.Generation]; g != nil && g.keys[string(r.Key)] != nil {
		k := g.keys[string(r.Key)]
		if i, found := k.search(r.Seq); found {
			workers = make([]byte, g.size)
			for index, m := range k.open[i].members {
				if !m.arrived {
					workers[index] = 1
				}
			}
		}
	}
	c.Reply(r.ID, workers, nil)
	return nil
}
