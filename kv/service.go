package kv

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/membership"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/server"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Service is a running scheduler, server, or both. It serves one generation of workers
// after another, and plain clients at any time, until it is closed.
type Service struct {
	memory
	cfg     Config
	process *process.Process
	addr    netip.AddrPort
	closing sync.Once

	scheduler *control.Scheduler // or nil
	greeting  wire.Greeting
	server    *server.Server // or nil
}

// StartScheduler starts the scheduler of a job of the given size, at cfg.Listen. A count
// of 0 is that which a launcher gives the first to join, or else 1.
// ctx covers only the start.
func StartScheduler(ctx context.Context, cfg Config, workers, servers int) (*Service, error) {
	cfg.Providers, cfg.GPU, cfg.Rank, cfg.PinBudget = nil, nil, new(0), noPins
	return startService(ctx, cfg, wire.Scheduler, false, func(s *Service) error { return s.schedule(ctx, workers, servers) })
}

// StartServer starts a server, and returns when all of the job's servers have
// joined. ctx covers only the start.
func StartServer(ctx context.Context, cfg Config) (*Service, error) {
	return startServer(ctx, cfg, false)
}

func startServer(ctx context.Context, cfg Config, responds bool) (*Service, error) {
	return startService(ctx, cfg, wire.Server, responds, func(s *Service) error {
		return s.serve(ctx, func(scheduler control.Transport) (advertised string, err error) {
			s.addr, advertised, err = s.server.Listen(ctx, s.addresses(), scheduler, s.accept)
			return advertised, err
		})
	})
}

// Serve starts a scheduler and server 0, both at cfg.Listen. That is the job's one server,
// unless cfg.Servers says otherwise. ctx covers only the start.
func Serve(ctx context.Context, cfg Config, workers int) (*Service, error) {
	cfg.Rank = new(0)
	return startService(ctx, cfg, wire.Server, false, func(s *Service) error {
		if err := s.schedule(ctx, workers, max(cfg.Servers, 1)); err != nil {
			return err
		}
		own := s.addr
		if s.greeting.Everywhere {
			own = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), own.Port())
		}
		s.cfg.Scheduler = own.String()
		return s.serve(ctx, func(control.Transport) (string, error) { return s.addresses().Shared(s.addr) })
	})
}

// startService closes the service again if start fails.
func startService(ctx context.Context, cfg Config, role wire.Role, responds bool, start func(*Service) error) (*Service, error) {
	p, err := cfg.newProcess(ctx, role)
	if err != nil {
		return nil, err
	}
	s, sample := &Service{memory: memory{p.Pool}, cfg: cfg, process: p}, func(context.Context, *process.Sample) {}
	if role == wire.Server {
		s.server = server.New(p, server.Config{
			Threads: cfg.Threads, Pace: cfg.pace(), Responds: responds, RoundTimeout: cfg.RoundTimeout,
			Data: cfg.Data, Logs: cfg.Durability == DurabilityLog, CheckpointInterval: cfg.CheckpointInterval, KeepCheckpoints: cfg.KeepCheckpoints, Sweep: s.sweep,
		})
		sample = s.server.Sample
	}
	if err = cfg.watch(p, sample); err == nil {
		err = start(s)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Service) addresses() server.Addresses {
	return server.Addresses{Listen: s.cfg.Listen, Advertise: s.cfg.Advertise, Interface: s.cfg.Interface}
}

func (s *Service) schedule(ctx context.Context, workers, servers int) error {
	size, err := s.cfg.size(workers, servers)
	if err != nil {
		return err
	}
	s.scheduler = control.NewScheduler(s.process, membership.SchedulerConfig{Size: size, JoinTimeout: s.cfg.JoinTimeout})
	listen := s.process.Reachable(ctx, cmp.Or(s.cfg.Listen, "127.0.0.1:0"))
	host, _, _ := net.SplitHostPort(listen)
	s.greeting.Everywhere = host == "" || net.ParseIP(host).IsUnspecified()
	if s.addr, err = s.process.Node.Listen(ctx, listen, s.accept); err == nil {
		s.process.Logger.Info("listening", "addr", s.Addr(), "workers", workers, "servers", servers)
	}
	return err
}

func (s *Service) serve(ctx context.Context, listen func(control.Transport) (string, error)) error {
	size, err := s.cfg.size(s.cfg.Workers, s.cfg.Servers)
	if err != nil && s.cfg.InEtcd() {
		return err
	}
	if err = s.server.Join(ctx, s.cfg.job(), size, listen); err == nil {
		s.process.Logger.Info("serving", "addr", s.Addr())
	}
	return err
}

// accept sends a caller to the scheduler or the server.
func (s *Service) accept(caller fabric.Caller) (fabric.Welcome, error) {
	var hello wire.Hello
	scheduler := s.scheduler
	if scheduler == nil {
		scheduler = s.server.Member.Leading()
	}
	switch err := json.Unmarshal(caller.Info, &hello); {
	case err != nil:
		return fabric.Welcome{}, wire.Malformed("hello")
	case hello.To == wire.Scheduler && scheduler != nil:
		return fabric.Welcome{Handler: scheduler, Name: "a process", Info: wire.JSON(s.greeting)}, nil
	case hello.To == wire.Scheduler:
		return fabric.Welcome{}, errors.New("this is a server, not the scheduler: check --scheduler")
	case s.server == nil:
		return fabric.Welcome{}, errors.New("this is the scheduler, not a server: check the server's --advertise")
	}
	return s.server.Accept(hello)
}

// Addr is the address at which the service listens.
func (s *Service) Addr() string { return s.addr.String() }

// Stats returns the service's present state. Providers and Rails are left empty.
func (s *Service) Stats() Stats {
	return Stats{Pool: s.pool.Stats(), Transport: s.process.Node.Stats()}
}

// Wait returns nil when ctx ends or the service is closed. It returns an error if
// this is a scheduler whose servers have not all joined within the join timeout,
// or a server that has lost its rank or cannot load its store or write its log.
func (s *Service) Wait(ctx context.Context) error {
	select {
	case <-s.process.Health.Done():
		return context.Cause(s.process.Health)
	case <-ctx.Done():
	case <-s.process.Life.Done():
	}
	return nil
}

var errNoScheduler = core.Errorf(core.ErrInvalid, "this service is a server, and only a scheduler can follow its job")

// AwaitStart returns when a scheduler's servers and first workers have all joined.
// After the join timeout it says who is missing.
func (s *Service) AwaitStart(ctx context.Context) error {
	if s.scheduler == nil {
		return errNoScheduler
	}
	select {
	case <-s.scheduler.Started:
		return nil
	case <-time.After(s.cfg.JoinTimeout):
		return s.scheduler.Missing(s.cfg.JoinTimeout)
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-s.process.Life.Done():
		return wire.ErrClosed
	}
}

// AwaitEnd returns, once, when a scheduler's job has started and no worker or server is left.
// It fails if one of them was lost.
func (s *Service) AwaitEnd(ctx context.Context) error {
	if s.scheduler == nil {
		return errNoScheduler
	}
	select {
	case err := <-s.scheduler.Ended:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-s.process.Life.Done():
		return wire.ErrClosed
	}
}

// Shutdown is Close that first has all servers write a checkpoint, if they have [Config.Data] and anything has changed.
// With [DurabilityCheckpoint] that is what loses nothing, and they then take no write until this one is back.
func (s *Service) Shutdown(ctx context.Context) (err error) {
	if s.server != nil {
		err = s.server.Save(ctx)
	}
	return errors.Join(err, s.Close())
}

// Close stops the service. A server with a log loses nothing. For any other, see [Service.Shutdown].
func (s *Service) Close() (err error) {
	s.closing.Do(func() {
		if s.scheduler != nil {
			s.scheduler.Close()
		}
		if s.server != nil {
			err = s.server.Close()
		} else {
			err = s.process.Stop()
		}
		err = errors.Join(err, s.process.ClosePool())
	})
	return err
}
