package rows

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/mempool"
)

func start(t testing.TB, width int, limit int64) *Table {
	pool, err := mempool.New(mempool.Config{Limit: limit, Debug: true})
	require.NoError(t, err)
	table, err := New(pool, width, Init{Kind: Uniform, Scale: 1}, 1)
	require.NoError(t, err)
	t.Cleanup(func() {
		table.Free()
		require.NoError(t, pool.Close())
	})
	return table
}

var clock atomic.Uint64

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
	for i := 0; err == nil && i < len(rows); i++ {
		rows[i] = t.Add(le.Uint64(ids[8*i:]), true)
	}
	if err == nil {
		t.Touch(rows, clock.Add(Time(len(rows))))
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
	assert.Less(t, table.Bytes(), int64(count*(4+24+21)+3*blockSize))
}

func TestAFullTableKeepsWhatItHas(t *testing.T) {
	table, ids := start(t, 6, 4<<20), idsOf(100_000, func(i int) uint64 { return uint64(i) })
	_, err := table.find(ids[:8*30_000])
	require.NoError(t, err)
	_, err = table.find(ids)
	require.ErrorIs(t, err, core.ErrPoolLimit)
	require.ErrorIs(t, table.Reserve(nil, optimize.Adam), core.ErrPoolLimit)
	table.Trim()
	assert.Empty(t, table.State)
	got, want, found := make([]float32, 6*100_000), make([]float32, 6*100_000), make([]uint32, 100_000)
	(&View{table, 6, table.Init, 0}).Read(got, found, ids)
	assert.Equal(t, int(table.Rows()), slices.Index(found, Absent))
	for id := range found {
		table.Init.Fill(want[6*id:][:6], uint64(id))
	}
	assert.True(t, slices.Equal(want, got))
}

func (t *Table) scanAll(after Time, most int, meanwhile func()) (all []uint64) {
	for place, done := (Place{}), false; !done; meanwhile() {
		var ids []uint64
		ids, done = t.Scan(&place, after, most)
		all = append(all, ids...)
	}
	slices.Sort(all)
	return all
}

// The even ids stay, while odd ones come in their hundreds of thousands and go again.
func TestAScanMeetsAnIDOnceWhateverMoves(t *testing.T) {
	table, step := start(t, 1, 0), 0
	stay := idsOf(2000, func(i int) uint64 { return uint64(2 * i) })
	_, err := table.find(stay)
	require.NoError(t, err)
	got := table.scanAll(0, 256, func() {
		if step++; step <= 8 {
			_, err = table.find(idsOf(60_000, func(i int) uint64 { return uint64(2*(step*60_000+i) + 1) }))
		} else if step%50 == 0 {
			_, err = table.find(stay)
			victims := table.Oldest(nil, Label{}, 2000, 150_000)
			slices.Sort(victims)
			table.Remove(victims, clock.Add(150_000), func(uint32, uint32) {})
			table.Trim()
		}
		require.NoError(t, err)
	})
	require.EqualValues(t, 2000, table.Rows())
	assert.Len(t, slices.Compact(slices.Clone(got)), len(got))
	assert.Equal(t, table.scanAll(0, 16, func() {}), slices.DeleteFunc(got, func(id uint64) bool { return id%2 == 1 }))
	assert.Less(t, table.Bytes(), int64(6<<20))

	since := clock.Add(1 << 20)
	_, err = table.find(idsOf(3, func(i int) uint64 { return uint64(2 * i) }))
	require.NoError(t, err)
	assert.Equal(t, []uint64{0, 2, 4}, table.scanAll(since, 16, func() {}))
}

func TestOrderSortsByTimeAndThenByID(t *testing.T) {
	table, random := start(t, 1, 0), rand.New(rand.NewPCG(1, 1))
	rows, err := table.find(idsOf(5000, func(int) uint64 { return random.Uint64() }))
	require.NoError(t, err)
	for _, row := range rows {
		table.Restore(row, random.Uint64N(20)<<50+random.Uint64N(20))
	}
	table.Order()
	ordered := table.Oldest(nil, Label{}, 0, 1<<20)
	require.Len(t, ordered, len(rows))
	for i, row := range ordered[1:] {
		require.True(t, table.Label(ordered[i]).Before(table.Label(row)) && table.label(row).older == ordered[i])
	}
}

func TestDitherKeepsTheMeanAndGivesWhatTheTypeHas(t *testing.T) {
	for _, kind := range []dtype.Type{dtype.BFloat16, dtype.Float16} {
		for _, value := range []float32{1.0001, -3.14159, 1e-6, -4e-8, 0, 60000.5} {
			values := slices.Repeat([]float32{value}, 100_001)
			dither(kind, values, 7)
			rounded, sum := slices.Clone(values), 0.0
			round(kind, rounded)
			require.True(t, slices.Equal(values, rounded))
			for _, v := range values {
				sum += float64(v)
			}
			assert.InDelta(t, value, sum/float64(len(values)), float64(slices.Max(values)-slices.Min(values))/200, "%v %v", kind, value)
		}
	}
	large := []float32{1e6, -1e6}
	dither(dtype.Float16, large, 0)
	assert.Equal(t, []float32{65504, -65504}, large)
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
	out, all := make([]float32, 64*batch), idsOf(1000*batch, func(int) uint64 { return rand.Uint64N(count) })
	for i := 0; b.Loop(); i++ {
		found := make([]uint32, len(all[i%1000*8*batch:][:8*batch])/8)
		(&View{table, 64, table.Init, 0}).Read(out, found, all[i%1000*8*batch:][:8*batch])
	}
	b.ReportMetric(float64(b.Elapsed())/float64(b.N*batch), "ns/row")
}
