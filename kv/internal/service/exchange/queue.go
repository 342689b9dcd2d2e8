package exchange

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// maxGenerations limits those whose requests wait to be taken. The oldest is dropped.
const maxGenerations = 64

// A generation is the requests of the workers that started together. It outlasts them until its batches are used up.
type generation struct {
	epoch  wire.Epoch
	queues []queue // by rank
	ready  int     // queues whose first request can be taken
	left   bool    // some worker has
	broken error   // why it was dropped
}

// A queue is one worker's requests that have not been taken.
type queue struct {
	requests []*request
	started  int // of them, those that have begun to land, or have failed
	ready    bool
	left     error
}

// Entered implements [service.Watcher].
func (s *Service) Entered(*service.Conn) error { return nil }

// Left implements [service.Watcher]. What has landed can still be taken.
func (s *Service) Left(_ *service.Conn, epoch wire.Epoch, rank int, why error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if g := s.generation(epoch); g != nil && rank >= 0 && rank < len(g.queues) {
		g.queues[rank].left, g.left = cmp.Or(g.queues[rank].left, why), true
		s.signal.Fire()
	}
}

// generation returns nil for one that has been dropped.
func (s *Service) generation(epoch wire.Epoch) *generation {
	if epoch <= s.ended {
		return nil
	}
	i, found := slices.BinarySearchFunc(s.generations, epoch, func(g *generation, e wire.Epoch) int { return cmp.Compare(g.epoch, e) })
	if found {
		return s.generations[i]
	}
	g := &generation{epoch: epoch, queues: make([]queue, s.workers)}
	s.generations = slices.Insert(s.generations, i, g)
	if len(s.generations) > maxGenerations {
		s.dropOldest(core.Errorf(core.ErrLimit, "the server has not taken the requests of %d generations of workers", maxGenerations))
	}
	return g
}

func (s *Service) dropOldest(why error) {
	g := s.generations[0]
	s.generations, s.ended, g.broken = slices.Delete(s.generations, 0, 1), g.epoch, why
	for _, queue := range g.queues {
		for _, q := range queue.requests {
			q.fail(why)
			q.state = dropped
			q.settle()
		}
	}
	clear(g.queues)
}

// enqueue puts the request that a worker was announcing in its queue.
func (s *Service) enqueue(c *conn) {
	q := c.building
	c.building, q.generation = nil, s.generation(c.Membership.Generation)
	q.mark(arrived)
	q.arrived = wire.Clock()
	c.Host.Watch()
	if q.generation == nil || q.generation.broken != nil {
		q.fail(core.Errorf(core.ErrPeerLeft, "the batch cannot be completed: another worker has left"))
		q.recycle()
		return
	}
	if q.err != nil {
		q.fail(q.err)
	}
	queue := &q.generation.queues[q.worker]
	queue.requests = append(queue.requests, q)
	s.advance(q.generation, q.worker)
}

// advance starts to land a worker's requests, in order and as far as there is room.
func (s *Service) advance(g *generation, rank int) {
	queue := &g.queues[rank]
	for queue.started < len(queue.requests) && queue.requests[queue.started].land(queue.started > 0) {
		queue.started++
	}
	if !queue.ready && queue.started > 0 && queue.requests[0].pending == 0 {
		queue.ready = true
		g.ready++
		if g.ready == s.workers {
			s.signal.Fire()
		}
	}
}

// end says why no further batch can come, or returns nil.
func (g *generation) end() error {
	for i := 0; g.left && i < len(g.queues); i++ {
		if queue := &g.queues[i]; queue.left != nil && (len(queue.requests) == 0 || queue.requests[0].err != nil) {
			return queue.left
		}
	}
	return nil
}

// Waits implements [service.Waiter]. It names a batch by the first tensor of its oldest request.
func (s *Service) Waits(list []wire.Wait, now time.Duration) []wire.Wait {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, g := range s.generations {
		w := wire.Wait{Kind: "exchange"}
		for rank, queue := range g.queues {
			if len(queue.requests) == 0 {
				w.Lacks(rank)
			} else if q := queue.requests[0]; q.err == nil && now-q.arrived > w.Age {
				w.Key, w.Age, w.Home = []byte(q.parts[0].Key), now-q.arrived, q.conn.Host.Rank == 0
			}
		}
		if w.Age > 0 { // With no rank missing, it waits for the server's own code.
			list = append(list, w)
		}
	}
	return list
}

// AddTraffic adds that of the exchanges to a report's.
func (s *Service) AddTraffic(all map[string]wire.Traffic) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for provider, t := range s.traffic {
		all[provider] = t.Plus(all[provider])
	}
}

// lacking names what keeps the next batch from being complete.
func (s *Service) lacking() string {
	if len(s.generations) > 0 {
		for rank, queue := range s.generations[0].queues {
			if len(queue.requests) > 0 && queue.started == 0 {
				return fmt.Sprintf("a response to worker %d, whose next request needs the memory that an earlier one has", rank)
			} else if !queue.ready {
				return fmt.Sprint("the next request of worker ", rank)
			}
		}
	}
	return "the workers' next requests"
}
