// Package server is one rank of a job's servers.
//
// It joins the job, accepts connections, and gives each request to the service that its operation belongs to:
//
//	service/store      pushes, pulls and optimiser steps on stored tensors
//	service/table      rows of embedding tables
//	service/version    published versions, and those who wait for them
//	service/round      sums over all workers
//	service/exchange   requests to the user's own code
//
// The first four move their bytes through package pipeline, which spreads the arithmetic over the
// event loops of package loop. The first three keep them in package storage, under the transactions of package commit. The server's own state
// belongs to the first loop, which is the fabric's driver, so it needs no lock.
package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/membership"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/service/exchange"
	"github.com/pinion-ps/pinion/kv/internal/service/round"
	"github.com/pinion-ps/pinion/kv/internal/service/store"
	"github.com/pinion-ps/pinion/kv/internal/service/table"
	"github.com/pinion-ps/pinion/kv/internal/service/version"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// defaultKeep is how many checkpoints stay on disk, unless Config says otherwise.
const defaultKeep = 2

// Config is what a server honours. Package kv documents the fields.
type Config struct {
	Threads  int
	Pace     pipeline.Pace
	Responds bool // it takes exchanges

	RoundTimeout time.Duration

	Data               string
	Logs               bool // each commit is synced to the data folder
	CheckpointInterval time.Duration
	KeepCheckpoints    int

	// Sweep removes what the dead drafts of a name have stored, as a client of the job.
	Sweep func(ctx context.Context, name string) error
}

// A Server is safe for concurrent use.
type Server struct {
	*process.Process

	// These are set once Join has succeeded. Exchanges is nil unless the server responds.
	Member    *control.Member
	Placement wire.Placement
	Exchanges *exchange.Service

	cfg     Config
	disk    *checkpoint.Dir
	serving chan struct{} // closed once all servers hold the same store

	due        chan uint64 // has the version of a checkpoint that this server's log calls for
	saveFailed atomic.Bool
	stopping   atomic.Bool // it takes no more clients

	// The rest belongs to the first loop, once the server has its rank.
	host       *service.Host
	handlers   [wire.Ops]service.Handler
	watchers   []service.Watcher
	waiters    []service.Waiter
	cancellers []service.Canceller
	rounds     *round.Service
	versions   *version.Service

	conns     map[*conn]struct{}
	clients   map[uint64]*conn // that have opened their sessions
	sessions  map[*adminSession]struct{}
	questions map[int][]question // for the other servers, by rank
	alarm     process.Alarm      // the store's
	entered   map[int]wire.Epoch // the last generation of each rank
	watch     watch
	used      bool
	leading   int          // checkpoints that clients have asked for
	request   wire.Request // the one being handled
}

// New returns a server that has yet to join. The caller closes it.
func New(p *process.Process, cfg Config) *Server {
	cfg.Logs = cfg.Logs && cfg.Data != ""
	return &Server{
		Process: p, cfg: cfg, serving: make(chan struct{}), due: make(chan uint64, 1), conns: map[*conn]struct{}{}, clients: map[uint64]*conn{},
		sessions: map[*adminSession]struct{}{}, questions: map[int][]question{}, entered: map[int]wire.Epoch{},
	}
}

// Join returns when all of the job's servers hold the same store. size is for a server that becomes the scheduler in etcd.
// listen is called once the way to the scheduler is known, and returns the address for clients; see [wire.ServerState].
func (s *Server) Join(ctx context.Context, job control.Config, size wire.Size, listen func(control.Transport) (string, error)) error {
	state, err := s.openDisk()
	if err != nil {
		return err
	}
	m, deadline := control.NewMember(s.Process, job, state), time.Now().Add(job.JoinTimeout)
	s.Member = m
	if err = m.Dial(ctx, deadline, &size); err != nil {
		return err
	}
	addr, err := listen(m.Transport)
	if err != nil {
		return err
	}
	m.Start(addr)
	if err = m.Join(ctx, deadline, func(m *membership.Member) bool { return m.Placement != nil }); err != nil {
		return err
	}
	if err = s.claim(ctx, *m.View().Placement); err != nil {
		return err
	}
	if err = s.awaitOthers(ctx); err != nil {
		return err
	}
	s.Placement = *m.View().Placement
	if s.Exchanges != nil {
		s.Exchanges.SetWorkers(s.Placement.Size.Workers)
	}
	close(s.serving)
	if s.disk != nil {
		s.Spawn(s.saveWhenDue)
	}
	return s.settle(ctx)
}

func (s *Server) openDisk() (state wire.MemberState, err error) {
	state.Server = wire.ServerState{Responds: s.cfg.Responds, Durable: s.cfg.Data != "", Logs: s.cfg.Logs}
	switch {
	case s.cfg.Data == "":
		return state, nil
	case s.cfg.KeepCheckpoints < 0:
		return state, core.Errorf(core.ErrInvalid, "a server cannot keep %d checkpoints", s.cfg.KeepCheckpoints)
	}
	if s.disk, err = checkpoint.Open(s.cfg.Data, cmp.Or(s.cfg.KeepCheckpoints, defaultKeep)); err == nil {
		state.Server.Latest, state.Stored, err = s.disk.Latest(s.Logger)
	}
	if err == nil && state.Server.Latest.Version == 0 {
		_, state.Stored, err = s.disk.FindLogs(state.Server.Latest)
	}
	return state, err
}

// claim takes the rank's files, builds the services, and tells the scheduler what the files say, which it needs for its assignment.
func (s *Server) claim(ctx context.Context, at wire.Placement) error {
	rank, servers := at.GroupRank(), at.Size.Servers
	if s.disk != nil {
		if err := s.disk.Claim(ctx, rank, servers); err != nil {
			return err
		}
	}
	stored, err := storage.New(storage.Config{
		Host: storageHost{s}, Life: s.Life, Pool: s.Pool, Logger: s.Logger, Rank: rank, Servers: servers, PeerTimeout: s.PeerTimeout, Disk: s.disk, Logs: s.cfg.Logs,
	})
	if err != nil {
		return err
	}
	s.Node.Expect(at.Size.Workers)
	s.Node.SetProcesses(at.Size.Workers + servers)
	loops := loop.New(s.cfg.Threads, s.Node.Run)
	s.host = &service.Host{
		Rank: rank, Servers: servers, PeerTimeout: s.PeerTimeout, Run: s.Node.Run, Watch: s.startWatch, Pool: s.Pool, Loops: loops, Storage: stored,
		Pipeline: pipeline.New(rank, s.cfg.Pace, s.Pool, loops, s.Node.Run), Traffic: map[string]*wire.Traffic{},
	}
	s.alarm.Ring = func() { s.Node.Run(s.tick) }
	s.watch.alarm.Ring = func() { s.Node.Run(s.checkWaits) }
	s.rounds = round.New(s.host)
	var exchanges service.Service = exchange.Refuser{}
	if s.cfg.Responds {
		s.Exchanges = exchange.New(s.Process)
		exchanges = s.Exchanges
	}
	s.versions = version.New(s.host, s.sweep)
	stored.Follower = s.versions
	s.add(new(store.Service), new(table.Service), s.versions, s.rounds, exchanges)
	s.Member.OnUpdate(func(u wire.Update) { s.Node.Run(func() { s.update(u) }) })
	s.Node.Run(s.report)
	return nil
}

func (s *Server) add(services ...service.Service) {
	for _, each := range services {
		for op, handler := range each.Handlers() {
			s.handlers[op] = handler
		}
		if w, ok := each.(service.Watcher); ok {
			s.watchers = append(s.watchers, w)
		}
		if w, ok := each.(service.Waiter); ok {
			s.waiters = append(s.waiters, w)
		}
		if c, ok := each.(service.Canceller); ok {
			s.cancellers = append(s.cancellers, c)
		}
	}
}

// awaitOthers does not count the loading of this server's own checkpoint against the join timeout.
func (s *Server) awaitOthers(ctx context.Context) error {
	m := s.Member
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.Health, cancel)()
	err := m.Join(ctx, time.Now().Add(m.JoinTimeout), func(m *membership.Member) bool { return m.Assignment != nil })
	if err == nil {
		err = m.Until(ctx, func(m *membership.Member) bool { return m.State.Server.Assigned != 0 })
	}
	if err == nil {
		err = m.Join(ctx, time.Now().Add(m.JoinTimeout), func(m *membership.Member) bool {
			return m.Servers != nil && (!s.cfg.Responds || m.Placement.Size.Workers > 0)
		})
	}
	return cmp.Or(context.Cause(s.Health), err)
}

// update takes one from the scheduler.
func (s *Server) update(u wire.Update) {
	if u.Refusal != nil {
		s.Fail(u.Refusal.Err())
	}
	if u.Assignment != nil {
		s.host.Storage.Assign(*u.Assignment)
	}
	if u.Servers != nil && s.host.Storage.State.Unsettled && s.Serving() { // Before that, Join settles.
		s.Spawn(func() {
			if err := s.settle(s.Life); err != nil && s.Life.Err() == nil {
				s.Fail(err)
			}
		})
	}
	// A worker that has entered here leaves through its own connection, after its last request.
	if d := u.Departure; d != nil && s.entered[d.Rank] < d.Generation {
		if s.Exchanges != nil {
			s.Exchanges.SetWorkers(s.Member.View().Placement.Size.Workers) // Join may not have got that far.
		}
		for _, w := range s.watchers {
			w.Left(nil, d.Generation, d.Rank, d.Why.Err())
		}
	}
}

// report tells the scheduler the server's state.
func (s *Server) report() {
	stored := s.host.Storage.State
	s.Member.Apply(func(m *membership.Member) membership.MemberActions {
		state := m.State.Server
		state.Claimed, state.Used, state.Assigned, state.Latest, state.Sealed = true, s.used, stored.Assigned, stored.Latest, stored.Sealed
		state.Log, state.Unsettled, state.Blind = stored.Log, stored.Unsettled || s.stopping.Load(), stored.Blind
		return m.Serve(state, stored.Origin)
	})
}

// Serving reports whether Join has succeeded.
func (s *Server) Serving() bool {
	select {
	case <-s.serving:
		return true
	default:
		return false
	}
}

// Accept decides on a caller, once the server serves.
func (s *Server) Accept(hello wire.Hello) (fabric.Welcome, error) {
	select {
	case <-s.serving:
	case <-s.Life.Done():
		return fabric.Welcome{}, wire.ErrStopping
	}
	name := "a client"
	switch {
	case hello.Server != s.Node.Identity():
		return fabric.Welcome{}, fmt.Errorf("this is server %d, and not the process that the scheduler named: it has restarted, or --advertise is wrong", s.host.Rank)
	case s.stopping.Load() && hello.From != wire.Server:
		return fabric.Welcome{}, wire.ErrStopping
	case hello.From == wire.Server:
		name = "a server"
	case hello.From != wire.Worker:
	case hello.Rank < 0 || hello.Rank >= wire.MaxWorkers || s.cfg.Responds && hello.Rank >= s.Placement.Size.Workers:
		return fabric.Welcome{}, fmt.Errorf("the job has no worker %d", hello.Rank)
	default:
		name = fmt.Sprint("worker ", hello.Rank)
	}
	return fabric.Welcome{Handler: &conn{server: s, Conn: service.Conn{Host: s.host, Hello: hello}}, Name: name}, nil
}

// Close stops the process, syncs the log, and frees what the server stored. The caller then closes the pool.
func (s *Server) Close() error {
	if s.host != nil {
		s.Call(func() {
			s.stopping.Store(true)
			s.leave(func(c *conn) bool { return c.Hello.From == wire.Worker })
			s.host.Loops.Close() // The other loops let go of the clients' memory before the node does.
		})
	}
	err := s.Stop()
	if s.Member != nil {
		s.Member.Close()
	}
	if s.host != nil {
		s.alarm.Set(time.Time{})
		s.watch.alarm.Set(time.Time{})
		s.host.Close()
		s.host.Pipeline.Close()
		err = errors.Join(err, s.host.Storage.Close())
	}
	if s.disk != nil {
		err = errors.Join(err, s.disk.Close())
	}
	if s.Exchanges != nil {
		err = errors.Join(err, s.Exchanges.Close())
	}
	return err
}
