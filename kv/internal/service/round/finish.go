package round

import (
	"errors"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

const (
	// keepLimit is the most of a round's result that workers copy, to spare it a round trip at its end. On TCP the two cost the same at about this size.
	keepLimit = 256 << 10

	// keptBytes is how much of such copies a worker holds for one server. With that much under way, the round trip is hidden.
	keptBytes = 1 << 20
)

// A confirmation fetches a byte from each worker whose result may still lie in its link. That byte comes after the result has landed.
type confirmation struct {
	probes  []fabric.Transfer
	bytes   []byte
	pending int
}

// Finish implements [pipeline.Work].
func (rd *round) Finish(err error) {
	inline, unconfirmed := false, false
	for i := range rd.members {
		if m := &rd.members[i]; m.request != nil && err == nil {
			inline, unconfirmed = inline || m.request.InlineOut, unconfirmed || m.request.Unconfirmed
			err = m.check() // If it has taken its memory back, it may have changed its input while that was read.
		}
	}
	switch share := uint64(rd.share()); {
	case err != nil:
		rd.fail(err)
	case share == 0 || !inline && !unconfirmed:
		rd.succeed(false)
	case inline || share <= keepLimit && rd.service.serial+share <= rd.receipt.Settled+keptBytes:
		rd.service.serial += share
		rd.succeed(true)
	default:
		rd.confirm()
	}
}

// share is how many of the round's bytes are this server's.
func (rd *round) share() int64 { return rd.Layout.ShareOf(rd.service.host.Rank, rd.Offset, rd.End) }

// check fails if the worker has withdrawn, or that cannot be seen.
func (m *member) check() error {
	if !m.flags.Has(wire.FlagWatched) {
		return nil
	}
	c, id := m.request.Conn, m.request.ID
	if c.Ledger == nil || m.request.Progress.Len() > 0 && !m.request.Progress.Mapped() {
		return core.Errorf(core.ErrLimit, "server %d cannot map the memory of worker %d", c.Host.Rank, c.Hello.Rank).Fix("see the server's log for why, or leave shm out of --provider")
	}
	if c.Ledger.Withdrawn(id) {
		return core.Errorf(core.ErrRevoked, "worker %d gave up the round", c.Hello.Rank)
	}
	return nil
}

func (rd *round) confirm() {
	if len(rd.probes) < len(rd.members) {
		rd.probes, rd.bytes = make([]fabric.Transfer, len(rd.members)), make([]byte, len(rd.members))
		for i := range rd.probes {
			rd.probes[i].Done = rd.confirmed
		}
	}
	for i, m := range rd.members {
		if m.request == nil || !m.request.Unconfirmed {
			continue
		}
		if err := m.request.Src.Fetch(&rd.probes[i], rd.bytes[i:][:1], 0); err != nil {
			rd.fail(err)
			return
		}
		rd.pending++
	}
}

func (rd *round) confirmed(err error) {
	if rd.pending--; err != nil {
		rd.fail(err)
	} else if rd.pending == 0 {
		rd.succeed(false)
	}
}

func (rd *round) succeed(keep bool) {
	rd.service.serial++
	rd.receipt.Serial, rd.receipt.Keep = rd.service.serial, keep
	rd.end(nil)
}

func (rd *round) fail(err error) {
	switch {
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

// end answers the workers that have announced the round, and forgets it once none is left to tell.
func (rd *round) end(err error) {
	rd.service.host.Pipeline.Stop(&rd.Task)
	for i := 0; rd.pending > 0 && i < len(rd.probes); i++ {
		rd.probes[i].Cancel()
	}
	rd.pending = 0
	for i := range rd.members {
		m := &rd.members[i]
		if q := m.request; q != nil && err != nil {
			q.Answer(nil, err)
		} else if q != nil {
			var result []byte
			if q.Receipt = &rd.receipt; q.InlineOut {
				result = rd.Result
			}
			q.Answer(result, nil)
		}
		m.request = nil
	}
	clear(rd.Operands)
	rd.failure, rd.Result = err, nil
	if rd.missing > 0 {
		return
	}
	if i, found := rd.key.search(rd.seq); found {
		rd.key.open = slices.Delete(rd.key.open, i, i+1)
		rd.key.dropIfIdle()
	}
	rd.service.rounds.Put(rd)
}
