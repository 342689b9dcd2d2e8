package rows

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/mempool"
)

func start(t testing.TB, width int, limit int64) *Table {
	pool, err := mempool.New(mempool.Config{Limit: limit, Debug: true})
	require.NoError(t, err)
	table, err := New(pool, width, Init{Kind: Uniform, Scale: 1})
	require.NoError(t, err)
	t.Cleanup(func() {
		table.Free()
		require.NoError(t, pool.Close())
	})
	return table
}

func idsOf(count int, id func(int) uint64) (ids []byte) {
	for i := range count {
		ids = le.AppendUint64(ids, id(i))
	}
	return ids
}

// find returns each id's row, and makes those that are new.
func (t *Table) find(ids []byte) ([]uint32, error) {
	rows := make([]uint32, len(ids)/8)
	t.LookUp(rows, ids)
	var absent []uint64
	for i, row := range rows {
		if row == Absent {
			absent = append(absent, le.Uint64(ids[8*i:]))
		}
	}
	err := t.Reserve(absent, t.Kind)
	if err == nil {
		t.AddAbsent(rows, ids)
	}
	return rows, err
}

// So many ids split the index, and some of them share a hash.
func TestEachIDKeepsItsRow(t *testing.T) {
	const count = 1_000_000
	table, ids := start(t, 1, 0), idsOf(count, func(i int) uint64 { return uint64(i) << 32 })
	for range 2 {
		rows, err := table.find(ids)
		require.NoError(t, err)
		require.True(t, slices.IsSorted(rows) && len(slices.Compact(rows)) == count && table.Rows() == count)
	}
	assert.Greater(t, len(table.index.directory), 2)
	assert.Less(t, table.Bytes(), int64(count*(4+8+20)+3*blockSize))
}

func TestAFullTableKeepsWhatItHas(t *testing.T) {
	table, ids := start(t, 3, 2<<20), idsOf(100_000, func(i int) uint64 { return uint64(i) })
	_, err := table.find(ids[:8*30_000])
	require.NoError(t, err)
	_, err = table.find(ids)
	require.ErrorIs(t, err, core.ErrPoolLimit)
	require.ErrorIs(t, table.Reserve(nil, optimize.Adam), core.ErrPoolLimit)
	table.Trim()
	assert.Empty(t, table.State)
	got, want, found := make([]byte, 12*100_000), make([]float32, 3*100_000), make([]uint32, 100_000)
	table.Read(got, found, ids)
	assert.Equal(t, int(table.Rows()), slices.Index(found, Absent))
	for id := range found {
		table.Init.Fill(want[3*id:][:3], uint64(id))
	}
	assert.True(t, slices.Equal(want, optimize.Floats(got)))
}

// A stored table makes its missing rows with these, so they can never change.
func TestFirstValuesAreFixed(t *testing.T) {
	for kind, want := range map[InitKind][]float32{Zeros: {0, 0, 0}, Uniform: {-1.1555955, 1.3713361, 0.5351435}, Normal: {1.9428682, -2.9442499, -1.5329791}} {
		row := []float32{9, 9, 9}
		Init{Kind: kind, Scale: 2, Seed: 7}.Fill(row, 1<<63+5)
		assert.Equal(t, want, row)
	}
}

func BenchmarkPull(b *testing.B) {
	const count, batch = 10_000_000, 2048
	table := start(b, 64, 0)
	_, err := table.find(idsOf(count, func(i int) uint64 { return uint64(i) }))
	require.NoError(b, err)
	out, all := make([]byte, 256*batch), idsOf(1000*batch, func(int) uint64 { return rand.Uint64N(count) })
	for i := 0; b.Loop(); i++ {
		found := make([]uint32, len(all[i%1000*8*batch:][:8*batch])/8)
		table.Read(out, found, all[i%1000*8*batch:][:8*batch])
	}
	b.ReportMetric(float64(b.Elapsed())/float64(b.N*batch), "ns/row")
}
