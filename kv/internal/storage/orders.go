package storage

import (
	"errors"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// This is a server's side of the steps that a [checkpoint.Leader] orders, and of the other servers' questions.

const (
	// maxLeaders limits the checkpoints that wait for their turn, and maxHolds the snapshots of one connection.
	maxLeaders = 2 * wire.MaxServers
	maxHolds   = 64

	// maxPause limits what a leader may ask for.
	maxPause = 10 * time.Second

	// maxDoubts is how many clients fit in a reply.
	maxDoubts = 2048
)

// A Reply answers an order.
type Reply func(wire.Outcome, error)

// A Caller is the storage's record of one that gives it orders. The zero Caller is ready to use.
type Caller struct {
	holds map[uint64]*Hold // a checkpoint's is at 0
}

// Hold returns the caller's snapshot with this name, or nil.
func (c *Caller) Hold(name uint64) *Hold {
	if name == 0 {
		return nil
	}
	return c.holds[name]
}

// Release ends one of a caller's snapshots.
func (s *Storage) Release(c *Caller, name uint64) {
	if h := c.Hold(name); h != nil {
		s.Store.EndHold(h)
		delete(c.holds, name)
	}
}

type checkpoints struct {
	leaders []leader // the first has the lock, if locked
	locked  bool
	working bool   // a goroutine has the disk, and the lock cannot pass on
	then    func() // follows that

	pass    *saving           // the last
	written *checkpoint.Shard // that awaits its manifest
}

type leader struct {
	caller *Caller
	reply  Reply
}

// CheckOrder says why the server cannot take a step now, or returns nil.
func (s *Storage) CheckOrder(order wire.Order) error {
	switch {
	case s.Store == nil:
		return core.Errorf(core.ErrPeerLost, "server %d is loading a checkpoint", s.Rank)
	case s.Disk == nil && (order.Step == wire.StepLock || order.Step == wire.StepTake):
		return core.Errorf(wire.ErrCheckpoint, "server %d keeps no checkpoints", s.Rank).Fix("start the servers with --data")
	}
	return nil
}

// Order takes one step. An error is a breach of the protocol.
func (s *Storage) Order(c *Caller, order wire.Order, reply Reply) error {
	store := s.Store
	answer := func(o wire.Outcome) { store.WhenSynced(store.Appended(), func() { reply(o, nil) }) }
	switch step := order.Step; {
	case step == wire.StepInquire && order.Tx.Slot < wire.MaxRequests:
		answer(wire.Outcome{Stamp: store.Commits.Inquire(order.Tx)})
	case step == wire.StepDoubts && len(store.Commits.Doubts()) > maxDoubts:
		reply(wire.Outcome{}, core.Errorf(core.ErrLimit, "server %d has too many writes under way to list them", s.Rank))
	case step == wire.StepDoubts:
		answer(wire.Outcome{Clients: store.Commits.Doubts()})
	case order.Hold != 0:
		return s.snapshotStep(c, order, reply)
	case step == wire.StepLock && len(s.leaders) >= maxLeaders:
		reply(wire.Outcome{}, TooManyCheckpoints(s.Rank))
	case step == wire.StepLock:
		s.leaders = append(s.leaders, leader{c, reply})
		s.passLock()
	case !s.locked || s.leaders[0].caller != c || s.working:
		return wire.Malformed("order")
	default:
		return s.checkpointStep(c, order, reply)
	}
	return nil
}

func (s *Storage) snapshotStep(c *Caller, order wire.Order, reply Reply) error {
	store, h := s.Store, c.holds[order.Hold]
	switch {
	case order.Step == wire.StepCut:
		store.Cut(h, order.Stamp, func(ready bool) { reply(wire.Outcome{Late: !ready, Changed: store.Unsaved()}, nil) })
	case order.Step != wire.StepPause && (order.Step != wire.StepKeep || order.Hold == 0 || len(order.Prefixes) == 0):
		return wire.Malformed("order")
	case h == nil && len(c.holds) == maxHolds:
		reply(wire.Outcome{}, core.Errorf(core.ErrLimit, "this client has %d snapshots and open versions, which is the limit", maxHolds).Fix("release some"))
	default:
		store.EndHold(h)
		if c.holds == nil {
			c.holds = map[uint64]*Hold{}
		}
		if order.Step == wire.StepKeep {
			c.holds[order.Hold] = store.holdVersions(order.Prefixes, func(err error) { reply(wire.Outcome{}, err) })
			return nil
		}
		h = store.Pause(min(order.Patience, maxPause))
		c.holds[order.Hold] = h
		if order.Hold == 0 {
			store.beginSaving(h)
		}
		reply(wire.Outcome{Stamp: h.Stamp}, nil)
	}
	return nil
}

func (s *Storage) checkpointStep(c *Caller, order wire.Order, reply Reply) error {
	switch h := c.holds[0]; {
	case order.Step == wire.StepWrite && s.Store.CheckHold(h) == nil:
		s.write(h, order.Checkpoint, reply)
	case order.Step == wire.StepDrop:
		s.withDisk(func() error { s.Disk.Drop(order.Checkpoint.Version); return nil }, func(error) { reply(wire.Outcome{}, nil) })
	case order.Step == wire.StepCommit && (s.written != nil || len(order.Digests) == 0):
		s.commit(order, reply)
	case order.Step == wire.StepEnd:
		s.end(order.Checkpoint, reply)
	default:
		if order.Final {
			s.seal()
		}
		return s.snapshotStep(c, order, reply)
	}
	return nil
}

// seal has writes refused, which clients try again for a while.
func (s *Storage) seal() {
	s.Store.sealed = wire.Again(core.Errorf(core.ErrPeerLeft, "a server has stopped at a checkpoint, and the job takes no write until it is back").
		Fix("start that server again with its --data; \"kvserver status\" shows which it is"))
}

// TooManyCheckpoints is the error for one more than may wait.
func TooManyCheckpoints(rank int) error {
	return core.Errorf(core.ErrLimit, "too many checkpoints are already waiting for their turn on server %d", rank)
}

func (s *Storage) passLock() {
	if !s.locked && !s.working && len(s.leaders) > 0 && s.Store != nil {
		s.locked, s.written, s.Store.checkpointing = true, nil, false
		s.leaders[0].reply(wire.Outcome{Origin: s.State.Origin, Checkpoint: s.State.Latest, Changed: s.Store.Unsaved(), Sealed: s.State.Sealed}, nil)
	}
}

func (s *Storage) unlock() {
	s.Store.EndHold(s.leaders[0].caller.holds[0])
	s.leaders, s.locked = s.leaders[1:], false
	s.Store.checkpointing = s.Store.checkpointing && s.working
	if !s.State.Sealed {
		s.Store.sealed = nil
	}
	s.passLock()
}

// Forget ends all that a caller has: its snapshots, and its turn at a checkpoint.
func (s *Storage) Forget(c *Caller) {
	first := 0
	if s.locked {
		first = 1
	}
	s.leaders = append(s.leaders[:first], slices.DeleteFunc(s.leaders[first:], func(l leader) bool { return l.caller == c })...)
	if s.locked && s.leaders[0].caller == c {
		s.unlock()
	}
	for _, h := range c.holds {
		s.Store.EndHold(h)
	}
	c.holds = nil
}

func (s *Storage) failed(version uint64, err error) error {
	s.Saves.Failed++
	full := errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || errors.Is(err, unix.EFBIG) || errors.Is(err, journal.ErrFull)
	if e, ok := errors.AsType[*core.Error](err); ok && e.Remedy != "" {
		err = e.Cause
	}
	kind := wire.ErrUnwritten
	if errors.Is(err, errGivenUp) {
		kind = wire.ErrCheckpoint
	}
	e := core.Errorf(kind, "server %d could not write checkpoint %d: %s", s.Rank, version, err)
	if full {
		return e.Fix("make room for one more checkpoint, or delete keys; checkpoint %d is still whole", s.State.Latest.Version)
	}
	return e.Fix("checkpoint %d is still whole", s.State.Latest.Version)
}

func (s *Storage) write(h *Hold, id wire.CheckpointID, reply Reply) {
	store, v := s.Store, h.saving
	if s.pass = v; store.log != nil {
		v.log.Origin = s.State.Origin
	}
	var o wire.Outcome
	var shard *checkpoint.Shard
	s.withDisk(func() (err error) {
		if !v.marked {
			return journal.ErrFull
		}
		if shard, o.Bytes, err = s.Disk.Write(id, v.base, v.write); err != nil {
			return err
		}
		// The receipts must not say more than the log does.
		synced := make(chan struct{})
		s.Host.Call(func() {
			store.EndHold(h)
			shard.Stamp, shard.Log, shard.Sessions = h.Stamp, v.log, store.Commits.Sessions()
			store.WhenSynced(store.Appended(), func() { close(synced) })
		})
		select {
		case <-synced:
		case <-store.life.Done():
			return errGivenUp
		}
		var size int64
		o.Digest, size, err = s.Disk.Finish(shard)
		o.Bytes += size
		return err
	}, func(err error) {
		store.EndHold(h)
		if errors.Is(err, os.ErrNotExist) {
			store.base = nil // Its files have been taken away.
		}
		if err == nil {
			s.written = shard
		} else {
			err = s.failed(id.Version, err)
		}
		reply(o, err)
	})
}

// commit writes the manifest, if the order has digests. Without them nothing had changed, and the last checkpoint stands.
func (s *Storage) commit(order wire.Order, reply Reply) {
	seal, written := checkpoint.Seal{Origin: s.State.Origin, Checkpoint: order.Checkpoint, Sessions: s.Store.Commits.Sessions()}, s.written
	// It is sealed before the disk says so. Otherwise writes would go on if the leader were lost now, and the seal would be false.
	s.State.Sealed = order.Final
	s.withDisk(func() (err error) {
		if written != nil {
			err = s.Disk.Commit(order.Checkpoint, order.Time, order.Digests, written.Log.Origin)
		}
		if err == nil && order.Final {
			if err := s.Disk.Seal(seal); err != nil {
				s.Logger.Warn("clients will be told that this server went back, although it lost nothing", "cause", err)
			}
		}
		return err
	}, func(err error) {
		if err != nil {
			s.State.Sealed, s.Store.sealed, err = false, nil, s.failed(order.Checkpoint.Version, err)
		} else if written != nil {
			s.Store.savedAs(written)
			s.State.Latest, s.State.Unsettled, s.Saves.Written, s.Saves.Last = order.Checkpoint, false, s.Saves.Written+1, time.Now()
			if s.Store.log == nil || s.State.Log.Origin != s.State.Origin {
				s.State.Log = wire.LogID{}
			}
		}
		s.Host.Changed()
		reply(wire.Outcome{}, err)
	})
}

// end prunes what a checkpoint has made needless, if every server has committed one.
func (s *Storage) end(whole wire.CheckpointID, reply Reply) {
	base, logs, size, latest := s.written, s.Store.log != nil, s.Store.size(), s.State.Latest.Version
	s.withDisk(func() (err error) {
		if whole.Version == 0 {
			return s.Disk.MakeRoom(latest, size)
		}
		if logs && base != nil && base.CheckpointID == whole {
			err = journal.Prune(s.Disk.LogPath(), base.Log.Segment)
		}
		return errors.Join(err, s.Disk.Prune(whole.Version), s.Disk.MakeRoom(whole.Version, size))
	}, func(err error) {
		if err != nil {
			s.Logger.Warn("an old checkpoint could not be removed", "cause", err)
		}
		reply(wire.Outcome{}, nil)
		if s.locked {
			s.unlock()
		}
	})
}
