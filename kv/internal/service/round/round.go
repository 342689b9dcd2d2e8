// Package round is the service that sums one tensor from every worker, and gives each the result.
//
// Each worker announces its tensor, and lends its input and its output. A worker's nth announcement of a
// key belongs to that key's nth round. When every worker of the generation has announced it, the round
// becomes a task of the pipeline. So nothing is held for a worker that is late, and keys may come in any order.
package round

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Service runs the rounds of one server.
type Service struct {
	// Lags says, by rank, how long rounds have waited for the worker that announced them last.
	Lags []wire.Lag

	host        *service.Host
	generations map[wire.Epoch]*generation
	ended       wire.Epoch // the last generation that all its workers have left
	endedBy     error
	rounds      container.FreeList[round]
}

// New returns a service with no rounds.
func New(host *service.Host) *Service {
	return &Service{host: host, generations: map[wire.Epoch]*generation{}}
}

// Handlers implements [service.Service].
func (s *Service) Handlers() map[wire.Op]service.Handler {
	return map[wire.Op]service.Handler{wire.Round: s.announce, wire.Missing: s.missing, wire.Forget: s.forget, wire.Recall: s.recall}
}

// A key is kept between its rounds, so that the next allocates nothing, unless the workers have used many.
type key struct {
	name       string
	generation *generation
	open       []*round // by seq
	counts     []count  // by the workers' indexes, once one of them has forgotten the key
}

func (k *key) search(seq uint64) (int, bool) {
	return slices.BinarySearchFunc(k.open, seq, func(r *round, seq uint64) int { return cmp.Compare(r.seq, seq) })
}

// A round collects the workers' announcements. If it fails, it stays until every worker has been told, so that they stay in step.
type round struct {
	pipeline.Task
	service *Service
	key     *key
	seq     uint64
	spec    wire.Spec
	first   int // the rank whose tensor the others are compared with
	began   time.Duration
	arrived []bool // by the workers' indexes
	missing int
	failure error
}

func (s *Service) announce(c *service.Conn, r *wire.Request, d *fabric.Delivery) error {
	if c.Hello.From != wire.Worker {
		return wire.Malformed("request")
	}
	layout := wire.NewLayout(r.Key, r.Size, s.host.Servers)
	q, err := c.Accept(r, d, layout)
	if err != nil {
		return err
	}
	if q.InlineIn {
		q.Keep(d.Payload)
	}
	rank, index := c.Hello.Rank, c.Membership.Index
	rd, err := s.find(c, r, layout, q.Arrived)
	if err == nil && rd.arrived[index] {
		err = core.Errorf(core.ErrInvalid, "worker %d joined a round of key %s twice", rank, wire.Quote(r.Key))
	}
	if err != nil {
		q.Answer(nil, err)
		return nil
	}
	rd.arrived[index], rd.Operands[index], q.Task = true, &q.Operand, rd
	rd.missing--
	switch {
	case rd.failure != nil:
		rd.end(rd.failure)
	case !rd.spec.Equal(r.Spec) || rd.Offset != r.Offset || rd.End != r.Offset+r.Length || (rd.Flags ^ r.Flags).Has(wire.FlagMean):
		rd.end(rd.mismatch(rank, r))
	case r.Flags.Has(wire.FlagGivenUp):
		rd.end(core.Errorf(wire.ErrAbandoned, "worker %d gave up the round while it waited for its GPU", rank))
	case rd.missing > 0:
	case !rd.spec.DType.Summable():
		rd.end(wire.NotSummable(rd.Key, rd.spec))
	default:
		lag := container.At(&s.Lags, rank)
		lag.Rank, lag.Rounds, lag.Time = rank, lag.Rounds+1, lag.Time+q.Arrived-rd.began
		s.host.Pipeline.Start(&rd.Task)
	}
	return nil
}

// find returns the round that a request announces, which it opens if this is the first announcement.
func (s *Service) find(c *service.Conn, r *wire.Request, layout wire.Layout, now time.Duration) (*round, error) {
	g := s.generations[c.Membership.Generation]
	if g == nil {
		return nil, core.Errorf(core.ErrInvalid, "worker %d is in no generation", c.Hello.Rank)
	}
	k := g.key(r.Key)
	if k == nil {
		return nil, core.Errorf(core.ErrLimit, "%d keys have rounds that some worker has yet to join, which is the limit", wire.MaxKeys)
	}
	i, found := k.search(r.Seq)
	if found {
		return k.open[i], nil
	}
	if g.broken != nil {
		k.dropIfIdle()
		return nil, cannotFinish(k.name, g.broken)
	}
	rd := s.rounds.Get()
	s.host.Pipeline.Init(&rd.Task, r, layout, g.size)
	rd.Key, rd.Lane, rd.Work = k.name, &g.lane, rd
	rd.service, rd.key, rd.seq, rd.first, rd.began, rd.failure = s, k, r.Seq, c.Hello.Rank, now, nil
	rd.spec = wire.Spec{DType: r.DType, Shape: append(rd.spec.Shape[:0], r.Shape...)}
	rd.arrived, rd.missing = container.Zeroed(rd.arrived, g.size), g.size
	k.open = slices.Insert(k.open, i, rd)
	return rd, nil
}

func cannotFinish(key string, why error) error {
	return fmt.Errorf("the round of key %s cannot finish: %w", wire.Quote(key), why)
}

func (rd *round) mismatch(rank int, r *wire.Request) error {
	describe := func(rank int, spec wire.Spec, flags wire.Flags, offset, end int64) string {
		text := fmt.Sprintf("worker %d gave %v", rank, spec)
		if rd.spec.Equal(r.Spec) && (rd.Offset != r.Offset || rd.End != r.Offset+r.Length) {
			text += fmt.Sprintf(", bytes %d to %d", offset, end)
		}
		if differ := (rd.Flags ^ r.Flags).Has(wire.FlagMean); differ && flags.Has(wire.FlagMean) {
			text += " for a mean"
		} else if differ {
			text += " for a sum"
		}
		return text
	}
	a, b := describe(rd.first, rd.spec, rd.Flags, rd.Offset, rd.End), describe(rank, r.Spec, r.Flags, r.Offset, r.Offset+r.Length)
	if rank < rd.first {
		a, b = b, a
	}
	return core.Errorf(wire.ErrMismatch, "the workers differ on key %s: %s, and %s", wire.Quote(rd.Key), a, b).
		Fix("every worker of a round must give the same type and shape, and ask for the same result")
}

// end answers the workers that have announced the round, and forgets it once none is left to tell.
func (rd *round) end(err error) {
	rd.service.host.Pipeline.Stop(&rd.Task)
	rd.Answer(err)
	clear(rd.Operands)
	rd.failure = err
	if rd.missing > 0 {
		return
	}
	if i, found := rd.key.search(rd.seq); found {
		rd.key.open = slices.Delete(rd.key.open, i, i+1)
		rd.key.dropIfIdle()
	}
	rd.service.rounds.Put(rd)
}

// Finish implements [pipeline.Work].
func (rd *round) Finish(err error) {
	switch {
	case err == nil:
	case errors.Is(err, core.ErrRevoked):
		err = cannotFinish(rd.Key, &core.Error{Kind: wire.ErrAbandoned, Cause: err})
	case errors.Is(err, core.ErrPeerLost) || errors.Is(err, core.ErrPeerLeft):
		err = cannotFinish(rd.Key, err)
	}
	rd.end(err)
}

// Abort fails the round for all, because one worker has given it up.
func (rd *round) Abort(why error) {
	// Workers whose tensors differ may not all come to this server. The key's home server tells every one of them.
	if rd.Layout.Home != rd.service.host.Rank && errors.Is(why, wire.ErrMismatch) {
		rd.missing = 0
	}
	rd.end(why)
}

// missing answers with a byte for each worker, which is 1 if it has yet to announce a round.
func (s *Service) missing(c *service.Conn, r *wire.Request, _ *fabric.Delivery) error {
	var workers []byte
	if g := s.generations[c.Membership.Generation]; g != nil && g.keys[string(r.Key)] != nil {
		k := g.keys[string(r.Key)]
		if i, found := k.search(r.Seq); found {
			workers = make([]byte, g.size)
			for index, arrived := range k.open[i].arrived {
				if !arrived {
					workers[index] = 1
				}
			}
		}
	}
	c.Reply(r.ID, workers, nil)
	return nil
}
