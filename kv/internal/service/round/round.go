// Package round is the service that sums one tensor from every worker, and gives each the result.
//
// Each worker announces its tensor, and lends its input and its output. A worker's nth announcement of a
// key belongs to that key's nth round. When every worker of the generation has announced it, the round
// becomes a task of the pipeline. So nothing is held for a worker that is late, and keys may come in any order.
//
// A round outlives its server, though the server stores nothing of it. The workers announce their rounds again to the next
// server, and each says for which bytes its input has already been replaced by the result. The server copies those
// from that worker, and sums the rest. That works because, for every element, either all workers have their input or one has the result:
//
//   - A worker whose memory the server does not map writes its own output, in whole elements, and records which.
//   - For those that it maps, the server sums each block into one worker's ledger before it overwrites any, and marks it afterwards.
//   - Nobody is told that a round has finished until the result has landed in every output. A small round does not wait
//     to know that. Each worker keeps a copy of its result instead, until a later receipt says that all have theirs.
package round

import (
	"cmp"
	"fmt"
	"math"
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
	serial      uint64 // of the last receipt; it also counts the bytes that workers were told to keep
}

// New returns a service with no rounds.
func New(host *service.Host) *Service {
	return &Service{host: host, generations: map[wire.Epoch]*generation{}}
}

// Handlers implements [service.Service].
func (s *Service) Handlers() map[wire.Op]service.Handler {
	return map[wire.Op]service.Handler{
		wire.Round: s.announce, wire.Missing: s.missing, wire.Forget: s.forget, wire.Recall: s.recall, wire.Resumed: s.resumed, wire.Share: s.share,
	}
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
	members []member // by the workers' indexes
	missing int
	failure error

	finished bool             // some worker has had its result, from an earlier server
	landed   bool             // and so have all
	held     []fabric.Spans   // by index, where in the server's share a worker's input is the result; nil if none is
	keeper   *service.Request // whose ledger takes the blocks, or nil
	marks    []byte           // the keeper's
	receipt  wire.Receipt
	confirmation

	// It had got as far as moved when it was seen at movedAt, or has not been looked at.
	moved   int64
	movedAt time.Duration
}

// A member is one worker's part in a round.
type member struct {
	request *service.Request // nil if it takes no part, or has been answered
	stamp   wire.Stamp
	flags   wire.Flags
	arrived bool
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
	if err == nil && rd.members[index].arrived {
		err = core.Errorf(core.ErrInvalid, "worker %d joined a round of key %s twice", rank, wire.Quote(r.Key))
	}
	if err != nil {
		q.Answer(nil, err)
		return nil
	}
	rd.members[index], rd.Operands[index], q.Task = member{q, r.Stamp, r.Flags, true}, &q.Operand, rd
	if !q.InlineIn && len(d.Payload) > 0 {
		*container.At(&rd.held, index) = wire.ParseSpans(d.Payload)
	}
	rd.missing--
	rd.finished, rd.landed = rd.finished || r.Flags.Has(wire.FlagKept|wire.FlagLanded), rd.landed || r.Flags.Has(wire.FlagLanded)
	rd.receipt.Settled = min(rd.receipt.Settled, uint64(r.Stamp))
	switch {
	case rd.failure != nil:
		rd.end(rd.failure)
	case rd.landed:
		rd.proceed()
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
		rd.proceed()
	}
	if rd.missing > 0 {
		s.host.Watch()
	}
	return nil
}

// proceed starts a round, if it has all its workers and they have said what an earlier server left undone.
func (rd *round) proceed() {
	switch {
	case rd.missing > 0 || rd.key.generation.resumption != nil:
	case rd.landed:
		rd.succeed(false)
	default:
		rd.service.host.Pipeline.Start(&rd.Task)
	}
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
	rd := s.open(k, i, r, layout)
	rd.first, rd.began = c.Hello.Rank, now
	return rd, nil
}

// open makes the key's ith open round.
func (s *Service) open(k *key, i int, r *wire.Request, layout wire.Layout) *round {
	rd, g := s.rounds.Get(), k.generation
	s.host.Pipeline.Init(&rd.Task, r, layout, g.size)
	rd.Key, rd.Lane, rd.Work = k.name, &g.lane, rd
	rd.service, rd.key, rd.seq, rd.failure, rd.receipt = s, k, r.Seq, nil, wire.Receipt{Settled: math.MaxUint64}
	rd.finished, rd.landed, rd.held, rd.keeper, rd.movedAt = false, false, nil, nil, 0
	rd.spec = wire.Spec{DType: r.DType, Shape: append(rd.spec.Shape[:0], r.Shape...)}
	rd.members, rd.missing = container.Zeroed(rd.members, g.size), g.size
	k.open = slices.Insert(k.open, i, rd)
	return rd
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
