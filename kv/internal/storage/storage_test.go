package storage

import (
	"context"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// inlineHost does everything at once, on the test's goroutine.
type inlineHost struct {
	testing.TB
	drops int
}

func (*inlineHost) Run(f func())                                             { f() }
func (*inlineHost) Call(f func()) bool                                       { f(); return true }
func (*inlineHost) Spawn(f func()) bool                                      { f(); return true }
func (*inlineHost) Changed()                                                 {}
func (*inlineHost) Reschedule()                                              {}
func (*inlineHost) WantCheckpoint() bool                                     { return false }
func (*inlineHost) Ask(context.Context, int, wire.Order, func(wire.Outcome)) {}
func (h *inlineHost) Each(int, int, func(int))                               { h.Fatal("it has one loop") }
func (h *inlineHost) Fail(err error)                                         { h.Fatal(err) }
func (h *inlineHost) DropClients(error)                                      { h.drops++ }

func start(t *testing.T) (*Storage, *inlineHost) {
	pool, err := mempool.New(mempool.Config{Limit: 16 << 20, Debug: true})
	require.NoError(t, err)
	host := &inlineHost{TB: t}
	s, err := New(Config{Host: host, Life: t.Context(), Pool: pool, Logger: slog.New(slog.DiscardHandler), Servers: 1})
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, s.Close())
		require.Zero(t, pool.Stats().Heap)
		require.NoError(t, pool.Close())
	})
	return s, host
}

func TestOnlyANewOriginLosesWrites(t *testing.T) {
	s, host := start(t)
	first := wire.Origin{ID: "first"}
	s.Assign(wire.Assignment{Epoch: 1, Origin: first})
	_, err := s.Store.declare("k", wire.Spec{DType: dtype.Int32}, 4, optimize.SGD)
	require.NoError(t, err)

	s.Assign(wire.Assignment{Epoch: 2, Origin: first, Lossless: true})
	require.Len(t, s.Store.entries, 1)
	require.Zero(t, host.drops)

	s.Assign(wire.Assignment{Epoch: 3, Origin: wire.Origin{ID: "second"}})
	require.Empty(t, s.Store.entries)
	require.Equal(t, 1, host.drops)
}

// A log and a checkpoint of a few records. These bytes are the stored format, so they must always give this store.
const (
	tx          = "\x07\x00\x01\x01"
	logged      = "c" + tx + "\x00a\x01w\x07float32\x01\x01\x00\x04\x00"
	loggedPiece = "p" + tx + "\x00\x00\x00\x00\x80\x3f"
	committed   = "+" + tx + "\x01"
	savedTensor = "T\x01w\x07float32\x01\x01\x08momentum"
	savedValues = "V\x00\x03\x00\x00\x00\x40"
	savedState  = "S\x00\x00\x00\x00\x00"
	zeros       = "\x00\x00\x00\x00\x00\x00\x00"
	savedHead   = "H\x01t\x01\x00\x00\x00\x07float32\x0a\x00\x03\x07\x06\x00\x01\x02" + "\x08" + zeros + "\x04" + zeros
	savedRows   = "R\x01t\x00\x03sgd\x00\x01" + "\x09" + zeros + "\x05" + zeros + "\x00\x00\x80\x3f"
)

func TestTheStoredRecordsKeepTheirMeaning(t *testing.T) {
	s, _ := start(t)
	s.loading = newStore(&s.Config, 0, 1)
	l, r := &loader{Store: s.loading}, &replayer{Store: s.loading, open: map[wire.TxID]*Batch{}}
	for _, record := range []string{savedTensor, savedValues, savedState, savedHead, savedRows} {
		require.NoError(t, l.take([]byte(record)))
	}
	for _, record := range []string{logged, loggedPiece, committed} {
		require.NoError(t, r.take(1, []byte(record)))
	}
	w, table := l.entries["w"], l.entries["t"].table
	require.Equal(t, []float32{3}, optimize.Floats(w.parts[0].data.Bytes()))
	require.Equal(t, []any{optimize.Momentum, uint64(3)}, []any{w.kind, w.parts[0].steps})
	require.Equal(t, []any{rows.Label{ID: 9, Written: 5}, []float32{1}}, []any{table.Label(0), optimize.Floats(table.Values.Cell(0))})
	require.Equal(t, tableHead{"t", 1, rows.Init{}, 7, rows.Policy{MaxRows: 10, AdmitAfter: 3}, 6}, table.head("t"))
	require.Equal(t, []rows.Label{{ID: 8, Written: 4}}, table.Gone.After(0))
	require.EqualValues(t, 1, r.Commits.Receipt(wire.TxID{Client: 7, Seq: 1}))
}

// FuzzRecords gives any records to a checkpoint's loader, and then to the log's. The store's count of its memory must hold.
func FuzzRecords(f *testing.F) {
	f.Add([]byte(savedTensor), []byte(savedValues), []byte(logged), []byte(loggedPiece), []byte(committed))
	f.Add([]byte(savedHead), []byte(savedRows), []byte("e\x01t\x00\x09\x05\x07"), []byte("c"+tx+"\x00x\x01t\x07float32\x02\x01\x01\x00\x04\x01\x00\x00\x00\x07float32\x01\x01\x02\x01"), []byte(committed+"\x09"))
	f.Add([]byte(savedHead), []byte("D\x01t"), []byte("s\x07\x01"), []byte("c"+tx+"\x00d\x01t"), []byte(committed))
	f.Add([]byte(savedTensor), []byte(savedState), []byte("c"+tx+"\x00g\x01t\x07float32\x02\x01\x01\x00\x04\x01\x00\x00\x00\x07float32\x00\x00\x02\x01\x04adam\x00\x00\x00\x01\x00"), []byte("|\x02"), []byte(committed))
	f.Fuzz(func(t *testing.T, a, b, c, d, e []byte) {
		s, _ := start(t)
		store := newStore(&s.Config, 0, 1)
		l, r := &loader{Store: store}, &replayer{Store: store, open: map[wire.TxID]*Batch{}}
		_ = l.take(a) == nil && l.take(b) == nil && r.take(1, c) == nil && r.take(1, d) == nil && r.take(1, e) == nil
		store.free()
		require.Equal(t, []int64{0, 0, 0}, []int64{store.used, store.stored, store.payload})
	})
}
