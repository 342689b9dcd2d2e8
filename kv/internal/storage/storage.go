// Package storage keeps one server's tensors and tables, its log and its checkpoints. It knows no network.
//
//	Storage  sees a store through its life: it loads the one that the scheduler assigns, and takes the steps of a checkpoint
//	Store    has the keys, counts their memory, and has the [commit.Participant] that orders the transactions on them
//	Entry    one key: its parts, each in a Block of its own, or its table
//	Batch    one transaction's Changes, which lie in blocks beside the stored values
//	Hold     a snapshot
//
// To follow a push: the server gives a batch a change, and fetches each part into a new block, which the log then writes. With the keys
// locked, Check walks through the batch and takes all further memory, so that nothing can fail later. Apply logs the commit. For a set it
// then swaps the blocks in, and for an add it sums in place. A pull shares the blocks that it reads, and a write copies a block only
// while it is shared. A checkpoint is a snapshot that saves the parts and rows whose stamps are newer than the last checkpoint's.
//
// All of it belongs to the server's first loop, and the disk is used on other goroutines.
package storage

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// A Host is the server around a Storage.
type Host interface {
	// Run has the first loop call f soon. Call waits for that too, and reports false if the server has closed first.
	Run(f func())
	Call(f func()) bool

	// Spawn calls f on a goroutine of its own, unless the server is closing.
	Spawn(f func()) bool

	// Each calls work for every i below count, on this loop and up to so many others.
	Each(count, others int, work func(i int))

	// Changed is called when the State has, and Reschedule when the store's Deadline may have.
	Changed()
	Reschedule()

	// Fail stops the server. Any goroutine may call it.
	Fail(error)

	// DropClients ends every connection, before the store is replaced.
	DropClients(why error)

	// Ask gives another server an order until it has answered or ctx has ended. answered is called on the first loop.
	Ask(ctx context.Context, rank int, order wire.Order, answered func(wire.Outcome))

	// WantCheckpoint has one written soon. It reports false if the last attempt failed.
	WantCheckpoint() bool
}

// Config places a Storage in its server.
type Config struct {
	Host          Host
	Life          context.Context // ends when the server begins to close
	Pool          *mempool.Pool
	Logger        *slog.Logger
	Rank, Servers int
	PeerTimeout   time.Duration

	// Disk is nil for a server with no data folder. Its rank has been claimed. With Logs, each commit is synced to it.
	Disk *checkpoint.Dir
	Logs bool
}

// State is what the scheduler must know of a Storage; see [wire.ServerState].
type State struct {
	Assigned  wire.Epoch
	Origin    wire.Origin
	Latest    wire.CheckpointID
	Log       wire.LogID
	Sealed    bool
	Unsettled bool
	Blind     bool
}

// A Storage has no Store until it has carried out an assignment, nor while it loads one.
type Storage struct {
	Config
	State State
	Store *Store
	Saves wire.Saves

	// Follower is set before the first assignment.
	Follower Follower

	loading *Store // on its way to the first loop
	checkpoints
}

// New reads what the disk says of the server's last run.
func New(cfg Config) (_ *Storage, err error) {
	s := &Storage{Config: cfg}
	if s.Disk == nil {
		return s, nil
	}
	// The last holder of the rank may have written more since this process first looked.
	if s.State.Latest, _, err = s.Disk.Latest(slog.New(slog.DiscardHandler)); err != nil {
		return nil, err
	}
	if s.State.Log, _, err = s.Disk.FindLogs(s.State.Latest); err != nil {
		return nil, err
	}
	if seal, ok := s.Disk.Sealed(s.State.Latest); ok {
		s.State.Origin, s.State.Sealed = seal.Origin, true
	}
	return s, nil
}

// Close syncs the log, and gives the stored keys back to the pool. The first loop, and the goroutines of Spawn, have ended.
func (s *Storage) Close() error {
	if s.pass != nil {
		s.pass.store.loading = true
		s.pass.bundle.release(s.pass.store)
	}
	return errors.Join(s.Store.close(), s.loading.close())
}

func (s *Store) close() (err error) {
	if s != nil && s.log != nil && !s.freedAll {
		err = s.log.Close()
	}
	s.free()
	return err
}

// Opened follows when a client has opened its session, of which the log now has a record.
func (s *Storage) Opened() {
	if id := (wire.LogID{Origin: s.State.Origin, Servers: s.Servers}); s.Store.log != nil && s.State.Log != id {
		s.State.Log = id
		s.Host.Changed()
	}
}

// Settled follows when a server that replaces another has been told what that held.
func (s *Storage) Settled() {
	s.State.Unsettled = false
	s.Store.follow(s.Follower)
	s.Host.Changed()
}

// Assign carries out the scheduler's assignment, and then calls Host.Changed or Host.Fail.
func (s *Storage) Assign(a wire.Assignment) {
	if a.Epoch == s.State.Assigned {
		return
	}
	keep := s.Store != nil && a.Keeps(s.State.Origin)
	if !keep && s.Store != nil {
		s.Host.DropClients(core.Errorf(core.ErrPeerLost, "the servers are going back to checkpoint %d", a.Checkpoint.Version))
	}
	if s.working {
		s.then = func() { s.Assign(a) }
		return
	}
	var err error
	if !keep {
		s.Store, s.pass, err = nil, nil, s.Store.close()
	}
	var l loaded
	s.withDisk(func() error {
		if !keep && err == nil {
			l, err = s.load(a)
			s.loading = l.Store
		}
		if err == nil && s.Disk != nil {
			err = s.Disk.Unseal()
		}
		return cmp.Or(err, s.Life.Err())
	}, func(err error) {
		if err != nil {
			s.Host.Fail(err)
			return
		}
		if !keep {
			s.install(a, l)
		}
		if s.State.Unsettled && a.Blind {
			s.Store.blind, s.Store.cleared = true, map[string]struct{}{}
		}
		s.State.Assigned, s.State.Sealed, s.State.Blind, s.Store.sealed = a.Epoch, false, a.Blind, nil
		s.Host.Changed()
	})
}

func (s *Storage) install(a wire.Assignment, l loaded) {
	if a.Checkpoint.Version > 0 || l.log.Servers > 0 {
		s.Logger.Info("loaded the store", "checkpoint", a.Checkpoint.Version, "log", l.log.Servers > 0, "keys", len(l.entries))
	}
	s.Store, s.loading, l.loading = l.Store, nil, false
	s.State = State{Origin: a.Origin, Latest: a.Checkpoint, Log: l.log, Unsettled: l.unsettled || a.Replaces}
	l.account()
	l.sweep()
	l.follow(s.Follower)
	now := time.Now()
	l.Commits.Restarted(now)
	for _, b := range l.undecided {
		l.Commits.Recover(now, &b.Tx)
	}
	s.Host.Reschedule()
}

// withDisk runs work on a goroutine, and then done on the first loop.
func (s *Storage) withDisk(work func() error, done func(error)) {
	s.working = true
	s.Host.Spawn(func() {
		err := work()
		s.Host.Call(func() {
			s.working = false
			done(err)
			if then := s.then; then != nil && !s.working {
				s.then = nil
				then()
			}
			s.passLock()
		})
	})
}
