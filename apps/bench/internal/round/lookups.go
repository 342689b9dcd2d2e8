package round

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

const (
	tableRows, rowWidth = 1 << 20, 64
	idsPerLookup        = 4096

	// zipfExponent gives a hundredth of the rows three quarters of the look-ups.
	zipfExponent = 1.05

	// lookupLists is how many lists of ids are drawn for a batch, which takes them in turn.
	lookupLists = 8
)

var lookupRows = kv.Info{Key: "rows", DType: dtype.Float32, Shape: []int64{idsPerLookup, rowWidth}}

// lookups is the load of an embedding table.
type lookups struct {
	*worker
	table kv.Table
	zipf  *rand.Zipf
	ids   [lookupLists][idsPerLookup]uint64
	rows  [lookupLists][]float32
}

func newZipf(rank int) *rand.Zipf {
	return rand.NewZipf(rand.New(rand.NewPCG(uint64(rank), 0)), zipfExponent, 1, tableRows-1)
}

func (w *worker) startLookups() (load, error) {
	// The key is new, so that no table of a running job is touched.
	names, err := w.share(rand.Int64())
	if err != nil {
		return nil, err
	}
	l := &lookups{worker: w, table: kv.Table{Key: fmt.Sprintf("bench table %x", names[0][0]), Width: rowWidth}, zipf: newZipf(w.rank)}
	rows, err := w.alloc(slices.Repeat([]kv.Info{lookupRows}, lookupLists)...)
	for i, t := range rows.list {
		l.rows[i] = kv.Values[float32](t)
	}
	return l, err
}

// value differs between any two rows, and is exact in float32.
func (l *lookups) value(list, element int) float32 {
	return float32(int(l.ids[list][element/rowWidth]) + (l.batches+element%rowWidth)%period + 1)
}

// refresh sets the rows that the batch will read. Workers that draw the same id set the same row.
func (l *lookups) refresh(count int) error {
	for list, rows := range l.rows[:min(count, lookupLists)] {
		for i := range l.ids[list] {
			l.ids[list][i] = l.zipf.Uint64()
		}
		for i := range rows {
			rows[i] = l.value(list, i)
		}
		if err := l.PushRows(l.ctx, l.table, kv.Set, l.ids[list][:], rows); err != nil {
			return err
		}
		clear(rows)
	}
	return nil
}

func (l *lookups) run(count int, clock *measure.Clock) error {
	for i := range count {
		if err := l.PullRows(l.ctx, l.table, l.ids[i%lookupLists][:], l.rows[i%lookupLists]); err != nil {
			return err
		}
		clock.Lap(1)
	}
	return nil
}

func (l *lookups) right(count int) (bool, error) {
	for list, rows := range l.rows[:min(count, lookupLists)] {
		for i, got := range rows {
			if got != l.value(list, i) {
				return false, nil
			}
		}
	}
	return true, nil
}

// end is tried by every worker, so that the table goes even if one was killed.
func (l *lookups) end() error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(l.ctx), cmp.Or(l.cfg.PeerTimeout, fabric.DefaultPeerTimeout))
	defer cancel()
	if err := l.Delete(ctx, l.table.Key); err != nil {
		return fmt.Errorf("delete %q from the servers: %w", l.table.Key, err)
	}
	return nil
}
