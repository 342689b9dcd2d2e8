package kv_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
)

func (j *job) rows(c *kv.Client, t kv.Table, ids ...uint64) []float32 {
	j.t.Helper()
	rows := make([]float32, len(ids)*t.Width)
	require.NoError(j.t, c.PullRows(j.ctx, t, ids, rows))
	return rows
}

func upTo(n int) (ids []uint64) {
	for i := range uint64(n) {
		ids = append(ids, i*0x9E3779B97F4A7C15)
	}
	return ids
}

func TestRowsFollowAModel(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ servers, width, ids, batch int }{{1, 1, 20_000, 10_000}, {3, 5, 300, 100}, {2, 64, 9000, 9000}, {2, kv.MaxWidth, 4, 3}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			j := startJob(t, 1, c.servers, kv.Config{DebugPool: true})
			client, table, all := j.visit(), kv.Table{Key: "t", Width: c.width}, upTo(c.ids)
			random, model := rand.New(rand.NewPCG(1, 2)), map[uint64][]float32{}
			for step := range 12 {
				var ids []uint64
				var rows []float32
				for range random.IntN(c.batch + 1) {
					id, row := all[random.IntN(len(all))], kv.Values[float32](ramp("", c.width, float32(random.IntN(9))))
					ids, rows = append(ids, id), append(rows, row...)
					if model[id] == nil || step%3 == 0 {
						model[id] = make([]float32, c.width)
					}
					for i := range row {
						model[id][i] += row[i] * []float32{1, 1, -2}[step%3]
					}
				}
				if step%3 == 2 {
					require.NoError(t, client.StepRows(j.ctx, table, kv.SGD(2), ids, rows))
				} else {
					require.NoError(t, client.PushRows(j.ctx, table, []kv.PushMode{kv.Set, kv.Add}[step%3], ids, rows))
				}
				for i, row := range slices.Collect(slices.Chunk(j.rows(client, table, ids...), c.width)) {
					require.True(t, slices.Equal(model[ids[i]], row), "step %d, id %d", step, ids[i])
				}
			}
			tables, err := client.Tables(j.ctx)
			require.NoError(t, err)
			assert.Equal(t, []kv.TableInfo{{Table: table, Rows: int64(len(model)), Admissions: int64(len(model)), Bytes: tables[0].Bytes, Misses: tables[0].Misses}}, tables)
		})
	}
}

func TestNewRowsDependOnlyOnTheirTableAndID(t *testing.T) {
	t.Parallel()
	one, three := startJob(t, 1, 1, kv.Config{}), startJob(t, 1, 3, kv.Config{})
	a, b, ids := one.visit(), three.visit(), upTo(2000)
	for init, deviation := range map[kv.Init]float64{kv.Uniform: 2 / math.Sqrt(3), kv.Normal: 2} {
		table := kv.Table{Key: fmt.Sprint(init), Width: 33, Init: init, Scale: 2, Seed: 7}
		three.rows(b, table, ids[1000:]...)
		rows := one.rows(a, table, ids...)
		require.True(t, slices.Equal(rows, three.rows(b, table, ids...)))
		var sum, squares float64
		for _, value := range rows {
			sum, squares = sum+float64(value), squares+float64(value*value)
		}
		assert.InDelta(t, 0, sum/float64(len(rows)), 0.03)
		assert.InDelta(t, deviation, math.Sqrt(squares/float64(len(rows))), 0.03)
		table.Key, table.Seed = table.Key+" reseeded", 8
		assert.NotEqual(t, rows[:33], one.rows(a, table, ids[0]))
	}
}

func TestTablesAndTensorsKeepTheirKeys(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 3, kv.Config{})
	c, table := j.visit(), kv.Table{Key: "t", Width: 2}
	require.NoError(t, c.PushRows(j.ctx, table, kv.Add, []uint64{1}, []float32{1, 2}))
	j.rows(c, table, 2, 3)
	require.NoError(t, c.Push(j.ctx, kv.Set, ramp("w", 2, 1)))
	requireFailure(t, c.Push(j.ctx, kv.Set, ramp("t", 2, 1)), kv.ErrMismatch, "is a table")
	requireFailure(t, c.PullRows(j.ctx, kv.Table{Key: "w", Width: 2}, nil, nil), kv.ErrMismatch, "not as a table")
	requireFailure(t, c.PullRows(j.ctx, kv.Table{Key: "t", Width: 2, Init: kv.Normal}, nil, nil), kv.ErrMismatch, "rows of 2 float32 from zeros")
	requireFailure(t, c.PullRows(j.ctx, table, []uint64{1}, make([]float32, 3)), core.ErrInvalid, "gives 3")
	requireFailure(t, c.PullRows(j.ctx, kv.Table{Key: "u"}, nil, nil), core.ErrInvalid, "rows of 0")
	requireFailure(t, c.PullRows(j.ctx, table, make([]uint64, kv.MaxIDs+1), nil), core.ErrLimit, "ids")
	requireFailure(t, c.Step(j.ctx, kv.SGD(1), ramp("w", 2, 1), ramp("absent", 2, 1)), kv.ErrUnknownKey, "absent")
	j.requireStored(c, ramp("w", 2, 1))
	require.NoError(t, c.Step(j.ctx, kv.Adam(1), ramp("w", 2, 1)))
	requireFailure(t, c.Step(j.ctx, kv.Adagrad(1), ramp("w", 2, 1)), kv.ErrMismatch, "optimiser adam")
	_, err := kv.Info{DType: ramp("", 0, 0).DType, Shape: []int64{kv.MaxTensorSize}}.Size()
	requireFailure(t, err, core.ErrLimit, "limit")
	tables, err := c.Tables(j.ctx)
	require.NoError(t, err)
	assert.Equal(t, []kv.TableInfo{{Table: table, Rows: 1, Admissions: 1, Bytes: tables[0].Bytes, Misses: tables[0].Misses}}, tables)
}

func TestDeletedKeysAreGoneForEveryClient(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{})
	c, other := j.visit(), j.visit()
	var keys []string
	var tensors []kv.Tensor
	for i := range 5000 {
		keys, tensors = append(keys, fmt.Sprintf("key %030d", i)), append(tensors, ramp(fmt.Sprintf("key %030d", i), 1, 1))
	}
	require.NoError(t, other.Push(j.ctx, kv.Set, append(tensors, ramp("large", 300_001, 1))...))
	j.requireStored(other, ramp("large", 300_001, 1))
	require.NoError(t, other.PushRows(j.ctx, kv.Table{Key: "t", Width: 64}, kv.Set, upTo(5000), make([]float32, 64*5000)))

	require.NoError(t, c.Delete(j.ctx, append(keys[1:], "large", "t", "never stored")...))
	infos, err := other.List(j.ctx)
	require.NoError(t, err)
	assert.Equal(t, []kv.Info{tensors[0].Info}, infos)
	_, err = other.Stat(j.ctx, "large")
	requireFailure(t, err, kv.ErrUnknownKey)
	requireFailure(t, other.Pull(j.ctx, tensors[7]), kv.ErrUnknownKey)
	for _, s := range j.servers {
		assert.Less(t, s.Stats().Pool.Slabs.InUse+s.Stats().Pool.Extents.InUse, int64(4096))
	}
	require.NoError(t, other.Push(j.ctx, kv.Add, ramp(keys[8], 9, 2), ramp("t", 200_000, 2)))
	j.requireStored(c, ramp(keys[8], 9, 2))
	j.requireStored(c, ramp("t", 200_000, 2))
}

func TestAFullServerRefusesNewRowsAndGoesOn(t *testing.T) {
	t.Parallel()
	j := startScheduler(t, 1, 1, kv.Config{})
	j.cfg.PoolLimit = 8 << 20
	startRanks(j, 1, kv.StartServer)
	j.cfg.PoolLimit = 0
	w, table, ids := j.join()[0], kv.Table{Key: "t", Width: 64, Init: kv.Uniform, Scale: 1}, upTo(50_000)
	fresh, ones := j.rows(w.Client, table, ids[49_000:]...), slices.Repeat([]float32{1}, 64*500)
	var err error
	stored := 0
	for ; err == nil; stored += 500 {
		err = w.PushRows(j.ctx, table, kv.Set, ids[stored:][:500], ones)
	}
	requireFailure(t, err, core.ErrPoolLimit, `no room for key "t"`, "--pool-limit")
	assert.NotErrorIs(t, err, kv.ErrPartial)
	assert.NotContains(t, j.rows(w.Client, table, ids[stored-500:][:500]...), float32(1))

	require.NoError(t, w.PushRows(j.ctx, table, kv.Add, ids[:500], ones))
	assert.Equal(t, float32(2), j.rows(w.Client, table, ids[499])[63])
	assert.Equal(t, fresh, j.rows(w.Client, table, ids[48_000:]...)[64_000:])
	sum := one(ramp("x", 300_001, 1))
	require.NoError(t, w.PushPull(j.ctx, kv.Sum, sum, sum))
	require.NoError(t, w.Delete(j.ctx, "t"))
	require.NoError(t, w.Push(j.ctx, kv.Set, sum...))
}
