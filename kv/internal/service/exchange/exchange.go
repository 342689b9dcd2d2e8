// Package exchange is the service that hands the workers' tensors to the user's own code, a batch at a time.
//
// A worker announces the tensors that it sends, and lends those that it receives into. That is one request,
// and it joins the worker's queue. Requests are fetched in order, as far ahead as memory allows. When the first
// request of every queue has landed, they are a batch. The user's code responds to each, into the worker's own memory.
//
// That code runs on goroutines of its own, so unlike the other services this one has a mutex. It guards
// everything here, and is taken before a peer's. Exported methods take it, and the others need it held.
package exchange

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// maxAhead limits the bytes that land for later batches than the next, as does a
// quarter of the pool. Requests beyond it stay with their workers.
const maxAhead = 1 << 30

// A Service lines the workers' requests up into batches.
type Service struct {
	traffic map[string]*wire.Traffic // by provider
	process *process.Process

	mu          sync.Mutex
	workers     int
	conns       map[*service.Conn]*conn
	generations []*generation // oldest first
	ended       wire.Epoch    // the last that was dropped
	targets     map[targetKey]*target
	ahead       int64 // bytes that may still land early
	fenced      tensor.FenceQueue
	signal      fabric.Signal
	waiting     bool // a goroutine is in NextBatch
	closed      bool
	fixes       bool // see FixAddresses

	requests       container.FreeList[request]
	header, staged []byte
}

// A target is memory that the user has named for one worker's key, or that is fixed for it.
type target struct {
	mem     []byte // nil if it is fixed
	gpu     core.GPU
	buffers []*fixed
	owned   []core.Buffer // the registration of mem, or shares of buffers
	user    *request
}

func (t *target) free() (err error) {
	for _, b := range t.owned {
		err = errors.Join(err, b.Free())
	}
	return err
}

type targetKey struct {
	worker int
	key    string
}

// New returns a service, which the caller closes after the process's node.
func New(p *process.Process) *Service {
	s := &Service{process: p, traffic: map[string]*wire.Traffic{}, conns: map[*service.Conn]*conn{}, targets: map[targetKey]*target{}, ahead: min(maxAhead, p.Pool.Stats().Limit/4)}
	s.fenced.Mutex = &s.mu
	return s
}

// SetWorkers gives the size of a batch. It comes before the first worker, and the number does not change.
func (s *Service) SetWorkers(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.workers = n
}

// Handlers implements [service.Service].
func (s *Service) Handlers() map[wire.Op]service.Handler {
	return map[wire.Op]service.Handler{wire.Send: s.announce, wire.Receive: s.announce}
}

// A Refuser stands in for a Service on a server that runs no code of the user's.
type Refuser struct{}

// Handlers implements [service.Service].
func (Refuser) Handlers() map[wire.Op]service.Handler {
	refuse := func(c *service.Conn, r *wire.Request, d *fabric.Delivery) error {
		for _, w := range d.Windows {
			w.Release()
		}
		c.Reply(r.ID, nil, core.Errorf(core.ErrRefused, "server %d stores and sums, and runs no code that could answer an exchange", c.Host.Rank).
			Fix("start it from your own program, with kv.StartResponder or pinion.Responder"))
		return nil
	}
	return map[wire.Op]service.Handler{wire.Send: refuse, wire.Receive: refuse}
}

// A conn is one worker's connection.
type conn struct {
	*service.Conn
	building *request   // its last tensor has not been announced
	open     []*request // by the ID of each tensor that has not been answered
}

// announce takes one tensor of an exchange. It takes the mutex.
func (s *Service) announce(from *service.Conn, r *wire.Request, d *fabric.Delivery) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if from.Hello.From != wire.Worker || from.Hello.Rank >= s.workers {
		return wire.Malformed("exchange")
	}
	c := s.conns[from]
	if c == nil {
		c = &conn{Conn: from}
		s.conns[from] = c
	}
	if c.building == nil {
		c.building = s.newRequest(c)
	}
	q, slot := c.building, container.At(&c.open, int(r.ID))
	if *slot != nil || !q.add(r, d) {
		return wire.Malformed("exchange")
	}
	*slot = q
	if r.Flags.Has(wire.FlagGivenUp) {
		q.err = core.Errorf(wire.ErrAbandoned, "worker %d gave up the exchange while it waited for its GPU", q.worker)
	}
	if r.Flags.Has(wire.FlagLast) {
		s.enqueue(c)
	}
	return nil
}

// Cancel implements [service.Canceller].
func (s *Service) Cancel(from *service.Conn, id uint32, why error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.conns[from]; c != nil && int(id) < len(c.open) {
		s.abandon(c.open[id], why)
	}
}

// Disconnected implements [service.Canceller].
func (s *Service) Disconnected(from *service.Conn, why error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.conns[from]
	delete(s.conns, from)
	for id := 0; c != nil && id < len(c.open); id++ {
		s.abandon(c.open[id], why)
	}
}

// abandon fails a request, if there is one, that its worker no longer waits for. It keeps its place in the queue.
func (s *Service) abandon(q *request, why error) {
	if q == nil {
		return
	}
	q.fail(why)
	if q == q.conn.building {
		s.enqueue(q.conn)
	} else {
		q.settle()
	}
}

// ReceiveInto has what a worker sends under a key land in mem or, with nil, in pool memory again.
func (s *Service) ReceiveInto(worker int, key string, mem []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	at := targetKey{worker, key}
	old := s.targets[at]
	gpu, _, err := tensor.Find(s.process.Pool, key, mem)
	switch {
	case worker < 0 || worker >= s.workers:
		return core.Errorf(core.ErrInvalid, "there is no worker %d: the job has ranks 0 to %d", worker, s.workers-1)
	case err != nil:
		return err
	case s.closed:
		return wire.ErrClosed
	case old != nil && old.user != nil:
		return core.Errorf(core.ErrInvalid, "a request of worker %d is using the memory for key %s", worker, wire.Quote(key)).
			Fix("respond to it first")
	case old != nil:
		err = old.free()
		delete(s.targets, at)
	case len(s.targets) == wire.MaxKeys:
		return core.Errorf(core.ErrLimit, "memory is named for %d keys, which is the limit", wire.MaxKeys)
	}
	if mem != nil {
		// Memory that the user has registered already, or that is one range too many, works without this.
		registration, _ := s.process.Pool.Register(mem)
		s.targets[at] = &target{mem: mem, gpu: gpu, owned: []core.Buffer{registration}}
	}
	return err
}

// NextBatch waits until each worker's next request has landed, and appends them to batch in rank order.
func (s *Service) NextBatch(ctx context.Context, batch []Request) ([]Request, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting {
		return batch, core.Errorf(core.ErrInvalid, "another call is already waiting for the next batch")
	}
	s.waiting = true
	defer func() { s.waiting = false }()
	for {
		if taken, done, err := s.take(batch); done {
			s.process.Node.Prompt() // Later requests land while the caller computes.
			return taken, err
		}
		s.mu.Unlock()
		err := s.process.Node.Wait(ctx, &s.signal)
		s.mu.Lock()
		if err != nil {
			return batch, fmt.Errorf("waiting for %s: %w", s.lacking(), err)
		}
	}
}

// take reports whether it has a batch or an error.
func (s *Service) take(batch []Request) (_ []Request, done bool, err error) {
	if s.closed {
		return batch, true, wire.ErrClosed
	}
	if len(s.generations) == 0 {
		return batch, false, nil
	}
	g := s.generations[0]
	if g.ready < s.workers {
		if err = g.end(); err == nil {
			return batch, false, nil
		}
		err = fmt.Errorf("the batch cannot be completed: %w", err)
		s.dropOldest(err)
		if errors.Is(err, wire.ErrRegrouping) {
			return s.take(batch)
		}
		return batch, true, err
	}
	g.ready = 0
	for rank := range g.queues {
		queue := &g.queues[rank]
		q := queue.requests[0]
		// Moving the rest up keeps the storage, which matters more than the time unless there are thousands.
		if len(queue.requests) < 1<<10 {
			queue.requests = slices.Delete(queue.requests, 0, 1)
		} else {
			queue.requests = queue.requests[1:]
		}
		queue.started, queue.ready = queue.started-1, false
		batch = append(batch, q.take())
		s.advance(g, rank)
	}
	return batch, true, nil
}

// Close fails all that is left. The node is closed, so no transfer is under way.
func (s *Service) Close() (err error) {
	s.fenced.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for len(s.generations) > 0 {
		s.dropOldest(wire.ErrClosed)
	}
	for _, t := range s.targets {
		err = errors.Join(err, t.free())
	}
	clear(s.targets)
	return err
}
