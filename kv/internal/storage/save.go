package storage

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// This is a server's side of the steps that a [checkpoint.Leader] orders.

// maxLeaders limits the checkpoints that wait for their turn.
const maxLeaders = 2 * wire.MaxServers

// A Reply answers an order.
type Reply func(wire.Outcome, error)

type saving struct {
	leaders []leader // the first has the lock, if locked
	locked  bool
	working bool   // a goroutine has the disk, and the lock cannot pass on
	then    func() // follows that

	snapshot     *checkpoint.Snapshot
	frozen       []*Entry
	taken, saved uint64 // the store's changes at the last snapshot, and at the last that was committed
}

type leader struct {
	client *Client
	reply  Reply
}

// CheckOrders says why the server can take no step of a checkpoint now, or returns nil.
func (s *Storage) CheckOrders() error {
	switch {
	case s.Disk == nil:
		return core.Errorf(wire.ErrCheckpoint, "server %d keeps no checkpoints", s.Rank).Fix("start the servers with --data")
	case s.Store == nil:
		return core.Errorf(wire.ErrCheckpoint, "server %d is loading a checkpoint", s.Rank)
	}
	return nil
}

// Order takes one step of a checkpoint for the leader on a connection. An error is a breach of the protocol.
func (s *Storage) Order(c *Client, order wire.Order, reply Reply) error {
	switch step := order.Step; {
	case step == wire.StepLock && len(s.leaders) >= maxLeaders:
		reply(wire.Outcome{}, TooManyCheckpoints(s.Rank))
	case step == wire.StepLock:
		s.leaders = append(s.leaders, leader{c, reply})
		s.passLock()
	case !s.locked || s.leaders[0].client != c || s.working:
		return wire.Malformed("order")
	case step == wire.StepArm:
		reply(wire.Outcome{Busy: s.arm(order.Snapshot)}, nil)
	case step == wire.StepMark:
		s.askForMarks(func(o wire.Outcome) { reply(o, nil) })
	case step == wire.StepClose && s.armed != 0 && s.stage == cutMarked:
		reply(wire.Outcome{Busy: s.closeCut()}, nil)
	case step == wire.StepWrite && s.stage == cutClosed && s.writes == 0:
		s.write(order, reply)
	case step == wire.StepDrop:
		s.withDisk(func() error { s.Disk.Drop(order.Checkpoint.Version); return nil }, func(error) { reply(wire.Outcome{}, nil) })
	case step == wire.StepCommit:
		s.commit(order, reply)
	case step == wire.StepEnd:
		s.disarm()
		s.withDisk(func() error { return s.Disk.Prune(order.Checkpoint.Version) }, func(err error) {
			if err != nil {
				s.Logger.Warn("an old checkpoint could not be removed", "cause", err)
			}
			reply(wire.Outcome{}, nil)
			if s.locked {
				s.unlock()
			}
		})
	default:
		return wire.Malformed("order")
	}
	return nil
}

// TooManyCheckpoints is the error for one more than may wait.
func TooManyCheckpoints(rank int) error {
	return core.Errorf(core.ErrLimit, "too many checkpoints are already waiting for their turn on server %d", rank)
}

func (s *Storage) passLock() {
	if !s.locked && !s.working && len(s.leaders) > 0 && s.Store != nil {
		s.locked = true
		s.leaders[0].reply(wire.Outcome{
			Origin: s.State.Origin, Snapshot: max(s.asked, s.marked), Checkpoint: s.State.Latest, Changed: s.Unsaved(), Sealed: s.State.Sealed,
		}, nil)
	}
}

func (s *Storage) unlock() {
	s.leaders, s.locked = s.leaders[1:], false
	s.endSnapshot()
	s.disarm()
	s.passLock()
}

func (s *Storage) forgetLeader(c *Client) {
	had := s.locked && s.leaders[0].client == c
	first := 0
	if s.locked {
		first = 1
	}
	s.leaders = append(s.leaders[:first], slices.DeleteFunc(s.leaders[first:], func(l leader) bool { return l.client == c })...)
	if had {
		s.unlock()
	}
}

func (s *Storage) failed(version uint64, err error) error {
	s.Saves.Failed++
	full := errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || errors.Is(err, unix.EFBIG)
	if e, ok := errors.AsType[*core.Error](err); ok && e.Remedy != "" {
		err = e.Cause
	}
	e := core.Errorf(wire.ErrCheckpoint, "server %d could not write checkpoint %d: %s", s.Rank, version, err)
	if full {
		return e.Fix("make room for one more checkpoint than are kept; checkpoint %d is still whole", s.State.Latest.Version)
	}
	return e.Fix("checkpoint %d is still whole", s.State.Latest.Version)
}

func (s *Storage) write(order wire.Order, reply Reply) {
	snapshot := s.freeze(order.Checkpoint)
	var o wire.Outcome
	s.withDisk(func() (err error) {
		if err = snapshot.Create(); err != nil {
			return err
		}
		s.Host.Call(func() {
			if !order.Final && s.snapshot == snapshot {
				s.disarm()
			}
		})
		o.Digest, o.Bytes, err = snapshot.Write(s.Host.Call)
		return err
	}, func(err error) {
		s.endSnapshot()
		if err != nil {
			err = s.failed(order.Checkpoint.Version, err)
		}
		reply(o, err)
	})
}

// commit writes the manifest, if the order has digests. Without them nothing had changed, and the last checkpoint stands.
func (s *Storage) commit(order wire.Order, reply Reply) {
	seal, written := checkpoint.Seal{Origin: s.State.Origin, Checkpoint: order.Checkpoint, Snapshot: order.Snapshot}, len(order.Digests) > 0
	// It is sealed before the disk says so. Otherwise writes would go on if the leader were lost now, and the seal would be false.
	s.State.Sealed = order.Final
	if !written {
		s.taken = s.saved
	}
	s.withDisk(func() (err error) {
		if written {
			err = s.Disk.Commit(order.Checkpoint, order.Time, order.Digests)
		}
		if err == nil && order.Final {
			if err := s.Disk.Seal(seal); err != nil {
				s.Logger.Warn("clients will be told that this server went back, although it lost nothing", "cause", err)
			}
		}
		return err
	}, func(err error) {
		if err != nil {
			s.State.Sealed, err = false, s.failed(order.Checkpoint.Version, err)
			s.disarm()
		} else {
			s.State.Latest, s.saved = order.Checkpoint, s.taken
		}
		if err == nil && written {
			s.Saves.Written, s.Saves.Last = s.Saves.Written+1, time.Now()
		}
		s.Host.Changed()
		reply(wire.Outcome{}, err)
	})
}
