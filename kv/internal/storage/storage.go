// Package storage keeps one server's tensors and tables, and its checkpoints. It knows no network.
//
// A [Store] holds the keys, and changes their parts in place. A [Storage] sees a store through its life: it loads the one
// that the scheduler assigns, and takes the steps of a checkpoint that a [checkpoint.Leader] orders.
// Both belong to the server's first loop, and the disk is used on other goroutines.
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

	// Changed is called when the State has.
	Changed()

	// DropClients ends every connection and session, before the store is replaced.
	DropClients(why error)

	// ForgetLostClients ends the sessions that have no connection. It reports false, and does nothing, if one was lost within grace.
	ForgetLostClients(grace time.Duration) bool
}

// Config places a Storage in its server.
type Config struct {
	Host          Host
	Life          context.Context // ends when the server begins to close
	Pool          *mempool.Pool
	Logger        *slog.Logger
	Rank, Servers int
	PeerTimeout   time.Duration

	// Disk is nil for a server that keeps no checkpoints. Its rank has been claimed.
	Disk *checkpoint.Dir
}

// State is what the scheduler must know of a Storage.
type State struct {
	Assigned wire.Epoch
	Origin   wire.Origin
	Latest   wire.CheckpointID
	Sealed   bool // nothing has changed since Latest, and writes wait until every server is back
}

// A Storage has no Store until it has carried out an assignment, nor while it loads a checkpoint.
type Storage struct {
	Config
	State State
	Store *Store
	Saves wire.Saves

	loaded *Store // on its way to the first loop
	cut
	saving
}

// New reads what the disk says of the server's last run.
func New(cfg Config) (_ *Storage, err error) {
	s := &Storage{Config: cfg}
	s.clients = map[*Client]struct{}{}
	if s.Disk == nil {
		return s, nil
	}
	// The last holder of the rank may have written another checkpoint since this process first looked.
	if s.State.Latest, _, err = s.Disk.Latest(slog.New(slog.DiscardHandler)); err != nil {
		return nil, err
	}
	if seal, ok := s.Disk.Sealed(s.State.Latest); ok {
		s.State.Origin, s.State.Sealed, s.asked = seal.Origin, true, seal.Snapshot
	}
	return s, nil
}

// Free gives the stored keys back to the pool. The first loop, and the goroutines of Spawn, have ended.
func (s *Storage) Free() {
	s.endSnapshot()
	s.Store.free()
	if s.loaded != s.Store {
		s.loaded.free()
	}
}

// Unsaved reports whether the store has changed since the last checkpoint.
func (s *Storage) Unsaved() bool { return s.Store != nil && s.Store.changes != s.saved }

// Assign carries out the scheduler's assignment, and then calls Host.Changed or fail.
func (s *Storage) Assign(a wire.Assignment, fail func(error)) {
	if a.Epoch == s.State.Assigned {
		return
	}
	keep := s.Store != nil && a.Keeps(s.State.Origin)
	if !keep {
		s.Host.DropClients(core.Errorf(core.ErrPeerLost, "the servers are going back to checkpoint %d", a.Checkpoint.Version))
	}
	if s.working {
		s.then = func() { s.Assign(a, fail) }
		return
	}
	store := s.Store
	if !keep {
		s.Store.free()
		s.Store, store = nil, &Store{pool: s.Pool, rank: s.Rank, servers: s.Servers, entries: map[string]*Entry{}}
	}
	s.withDisk(func() (err error) {
		if s.Disk == nil {
			return nil
		}
		if !keep {
			l := loader{Store: store, ctx: s.Life, filling: map[*Entry]*filling{}}
			err = errors.Join(s.Disk.Load(s.Life, a.Checkpoint, l.take), l.finish())
		}
		if err == nil {
			err = s.Disk.Unseal()
		}
		if !keep && (err != nil || s.Life.Err() != nil) {
			store.free()
			return cmp.Or(err, s.Life.Err())
		}
		s.loaded = store
		return err
	}, func(err error) {
		s.loaded = nil
		if err != nil {
			fail(err)
			return
		}
		if !keep && a.Checkpoint.Version > 0 {
			s.Logger.Info("loaded a checkpoint", "version", a.Checkpoint.Version, "keys", len(store.entries))
		}
		if !keep {
			s.Store, s.saved = store, store.changes
		}
		s.State = State{Assigned: a.Epoch, Origin: a.Origin, Latest: a.Checkpoint}
		s.disarm()
		s.Host.Changed()
	})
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

// after has the first loop call f then.
func (s *Storage) after(d time.Duration, f func()) { time.AfterFunc(d, func() { s.Host.Run(f) }) }
