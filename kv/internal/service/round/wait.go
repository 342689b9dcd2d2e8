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
				if rd.failure == nil && rd.missing > 0 {
					list = append(list, rd.wait(now))
					break
				}
			}
		}
	}
	return list
}

func (rd *round) wait(now time.Duration) wire.Wait {
	w, ranks, rank := wire.Wait{Key: []byte(rd.Key), Home: rd.Layout.Home == rd.service.host.Rank, Age: now - rd.began}, rd.key.generation.ranks, -1
	for index, m := range rd.members {
		if rank++; ranks[index] > 0 { // Otherwise it has not reached this server, and is taken to be the next.
			rank = ranks[index] - 1
		}
		if !m.arrived {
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
			if rd.failure == nil && rd.missing > 0 && now-rd.began >= limit {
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
