package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A replayer applies a log to the checkpoint that it goes on from.
type replayer struct {
	*Store

	// Until the record of the checkpoint's cut, only the transactions that it has carried over count. The others are in it, or were dropped.
	cut     wire.Stamp // 0 once that has come
	carried []wire.TxID

	open   map[wire.TxID]*Batch
	weight int64

	// receiptsOnly is for a first pass over the logs of other servers, which finds what any of them has committed.
	receiptsOnly bool
}

func (r *replayer) replay(ctx context.Context, dir string, from uint64) error {
	r.open = map[wire.TxID]*Batch{}
	err := journal.Replay(ctx, dir, from, r.take)
	if err == nil && r.cut != 0 && !r.receiptsOnly {
		err = fmt.Errorf("%w: it ends before the checkpoint that it follows", errRecord)
	}
	if errors.Is(err, errRecord) {
		return core.Errorf(wire.ErrCheckpoint, "the log in %q is damaged: %w", dir, err).Fix("restore the folder from a copy")
	}
	return err
}

func (r *replayer) take(segment uint64, record []byte) error {
	if len(record) == 0 {
		return errRecord
	}
	r.weight += int64(len(record)) + recordWeight
	d := &decoder{rest: record[1:]}
	var err error
	switch kind := record[0]; kind {
	case recordSession:
		if s := (commit.Session{Client: d.number(), Name: d.number()}); s.Name == 0 {
			r.forget(s.Client)
		} else {
			r.Commits.Restore(time.Time{}, s)
		}
	case recordCut:
		stamp := wire.Stamp(d.number())
		r.Commits.Raise(stamp)
		if stamp == r.cut {
			r.cut = 0
		}
	case recordEvicted:
		r.takeEviction(d)
	case recordChange, recordPiece, recordCommit, recordDrop:
		err = r.takeTx(segment, kind, d)
	default:
		return errRecord
	}
	if err == nil && d.bad {
		return errRecord
	}
	return err
}

func (r *replayer) takeEviction(d *decoder) {
	e, number, last, at := r.entries[string(d.text())], d.below(sheetCount), rows.Label{ID: d.number(), Written: d.number()}, d.number()
	if d.bad || e == nil || e.table == nil {
		return
	}
	if last.ID++; last.ID == 0 {
		last.Written++
	}
	for err := errTurn; err != nil; { // With no checkpoint under way, it can only run out of its turn.
		err = r.evict(e, e.table.sheets()[number], last, math.MaxInt64, max(at, 1))
	}
	r.rest(e.table)
}

// forget keeps the receipts in a first pass, where they come from several servers.
func (r *replayer) forget(client uint64) {
	if !r.receiptsOnly {
		r.Commits.Erase(client)
	}
}

func (r *replayer) takeTx(segment uint64, kind byte, d *decoder) error {
	id, solo := d.tx()
	b := r.open[id]
	switch {
	case d.bad:
	case kind == recordCommit:
		stamp := wire.Stamp(d.number())
		if b != nil && len(d.rest) > 0 {
			b.time = d.number()
		}
		r.Commits.Restore(time.Time{}, commit.Session{Client: id.Client})
		r.Commits.Committed(id, stamp, solo)
		d.require(b != nil || r.cut != 0 || r.receiptsOnly)
		return r.end(b, stamp)
	case kind == recordDrop:
		return r.end(b, 0)
	case r.receiptsOnly || r.cut != 0 && !slices.Contains(r.carried, id):
	case kind == recordChange:
		return r.takeChange(segment, id, solo, d)
	case b != nil:
		r.takePiece(b, d)
	}
	return nil
}

func (r *replayer) takeChange(segment uint64, id wire.TxID, solo bool, d *decoder) error {
	index := int(d.below(math.MaxInt32))
	request, payload := d.change()
	b := r.open[id]
	if d.bad {
		return nil
	}
	if b == nil {
		b = &Batch{Tx: commit.Tx{Holder: commit.Holder{Writes: true}, ID: id, Solo: solo}}
		r.Begin(b)
		b.Work, b.segment, b.recovered, r.open[id] = b, segment, true, b
	}
	if index != len(b.changes) {
		return errRecord
	}
	return b.Stage(b.NewChange(&request, payload))
}

func (r *replayer) takePiece(b *Batch, d *decoder) {
	c := b.changes[d.below(int64(len(b.changes)))]
	i := int(d.below(int64(len(c.pieces))))
	if d.bad || c.pieces[i].data == nil {
		return
	}
	d.require(len(d.rest) == len(c.Piece(i)))
	copy(c.Piece(i), d.rest)
}

// end applies a batch, which may be nil, or with the stamp 0 drops it.
func (r *replayer) end(b *Batch, stamp wire.Stamp) error {
	if b == nil {
		return nil
	}
	delete(r.open, b.ID)
	defer b.free()
	if stamp == 0 {
		return nil
	}
	if b.time == 0 {
		b.time = r.now()
	}
	err := b.Check()
	if err != nil {
		return err
	}
	b.Stamp, r.latest = stamp, max(r.latest, stamp)
	for err = errTurn; errors.Is(err, errTurn); {
		err = b.turn()
	}
	return err
}

// undecided returns the batches that the log leaves open, in a fixed order.
func (r *replayer) undecided() []*Batch {
	return slices.SortedFunc(maps.Values(r.open), func(a, b *Batch) int {
		return cmp.Or(cmp.Compare(a.ID.Client, b.ID.Client), cmp.Compare(a.ID.Seq, b.ID.Seq))
	})
}
