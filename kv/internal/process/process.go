// Package process has what every role of a job needs: a pool, a node, a log, goroutines and metrics.
package process

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// CloseTimeout is how long closing waits for peers to acknowledge a goodbye.
const CloseTimeout = 2 * time.Second

// Config sets a process up.
type Config struct {
	Role wire.Role
	Rank *int
	GPU  *int

	// Fabric is completed with the pool, and its logger with the role and the rank.
	Fabric fabric.Config

	// Pool, if set, stays the caller's to close. Otherwise one is made from Memory.
	Pool   *mempool.Pool
	Memory mempool.Config
}

// A Process is one role's share of an operating system's process.
type Process struct {
	Role        wire.Role
	Node        *fabric.Node
	Pool        *mempool.Pool
	GPU         core.GPU // or nil
	Logger      *slog.Logger
	PeerTimeout time.Duration
	EagerLimit  int // 0 unless the user has set one

	// Rank is within the process's group, and -1 until it is known.
	Rank atomic.Int64

	// Life ends when closing begins.
	Life context.Context

	// Health ends with the cause that is given to Fail, when the role cannot go on.
	Health context.Context
	Fail   context.CancelCauseFunc

	end        context.CancelFunc
	stopped    chan struct{} // closed once the node is
	stop       func() error
	ownsPool   bool
	spawning   sync.Mutex
	background sync.WaitGroup
}

// New starts a process, unless none of its providers can work. The caller ends it with Stop and then ClosePool.
func New(ctx context.Context, cfg Config) (_ *Process, err error) {
	p := &Process{Role: cfg.Role, Pool: cfg.Pool, PeerTimeout: cfg.Fabric.PeerTimeout, stopped: make(chan struct{}), ownsPool: cfg.Pool == nil}
	p.Rank.Store(int64(*cmp.Or(cfg.Rank, new(-1))))
	p.Logger = slog.New(rankHandler{cmp.Or(cfg.Fabric.Logger, slog.New(slog.DiscardHandler)).Handler(), p})
	if p.ownsPool {
		cfg.Memory.Logger = p.Logger
		if p.Pool, err = mempool.New(cfg.Memory); err != nil {
			return nil, err
		}
	}
	if cfg.GPU != nil {
		if p.GPU, err = p.Pool.GPU(*cfg.GPU); err != nil {
			return nil, errors.Join(err, p.ClosePool())
		}
		cfg.Fabric.Near = cmp.Or(cfg.Fabric.Near, strings.Join(p.GPU.Info().NICs, ","))
	}
	cfg.Fabric.Allocator, cfg.Fabric.Logger = p.Pool, p.Logger
	if p.Node, err = fabric.New(cfg.Fabric); err != nil {
		return nil, errors.Join(err, p.ClosePool())
	}
	p.Life, p.end = context.WithCancel(context.Background())
	p.Health, p.Fail = context.WithCancelCause(context.Background())
	p.stop = sync.OnceValue(p.closeNode)
	if err = p.Node.Check(ctx); err != nil {
		return nil, errors.Join(err, p.Stop(), p.ClosePool())
	}
	return p, nil
}

// Spawn calls f on a goroutine that Stop waits for, and reports true. It does not once closing has begun.
func (p *Process) Spawn(f func()) bool {
	p.spawning.Lock()
	defer p.spawning.Unlock()
	if p.Life.Err() != nil {
		return false
	}
	p.background.Go(f)
	return true
}

// Call has the node's driver call f, and waits for that. It reports false if the node was closed first.
func (p *Process) Call(f func()) bool {
	var called bool
	done := make(chan struct{})
	p.Node.Run(func() { f(); called = true; close(done) })
	select {
	case <-done:
	case <-p.stopped:
	}
	return called
}

// Stop says goodbye to every peer, closes the node, and waits for the goroutines of Spawn.
func (p *Process) Stop() error { return p.stop() }

func (p *Process) closeNode() error {
	p.spawning.Lock()
	p.end()
	p.spawning.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), CloseTimeout)
	defer cancel()
	err := p.Node.Close(ctx)
	close(p.stopped)
	p.background.Wait()
	return err
}

// ClosePool closes the pool, unless it is the caller's.
func (p *Process) ClosePool() error {
	if !p.ownsPool {
		return nil
	}
	return p.Pool.Close()
}

// An Alarm calls a function at a deadline, which may change. It drives a state machine's Tick, and is guarded as that machine is.
type Alarm struct {
	Ring  func()
	timer *time.Timer
}

// Set replaces the deadline. The zero time turns the alarm off.
func (a *Alarm) Set(deadline time.Time) {
	switch {
	case !deadline.IsZero() && a.timer == nil:
		a.timer = time.AfterFunc(time.Until(deadline), a.Ring)
	case !deadline.IsZero():
		a.timer.Reset(time.Until(deadline))
	case a.timer != nil:
		a.timer.Stop()
	}
}

// rankHandler adds the role and the rank to each record. The rank is learnt after the logger is made.
type rankHandler struct {
	slog.Handler
	process *Process
}

func (h rankHandler) Handle(ctx context.Context, r slog.Record) error {
	rank := slog.String("rank", "-")
	if n := h.process.Rank.Load(); n >= 0 {
		rank = slog.Int64("rank", n)
	}
	labelled := slog.NewRecord(r.Time, r.Level, r.Message, r.PC)
	labelled.AddAttrs(slog.String("role", string(h.process.Role)), rank)
	r.Attrs(func(a slog.Attr) bool { labelled.AddAttrs(a); return true })
	return h.Handler.Handle(ctx, labelled)
}

func (h rankHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return rankHandler{h.Handler.WithAttrs(attrs), h.process}
}

func (h rankHandler) WithGroup(name string) slog.Handler {
	return rankHandler{h.Handler.WithGroup(name), h.process}
}
