package kv_test

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A follower is a copy of the first value of each row.
type follower struct {
	rows          map[uint64]float32
	cursor        string
	resets, moved int
}

func (j *job) follow(c *kv.Client, t kv.Table, f *follower) map[uint64]float32 {
	j.t.Helper()
	seen := map[uint64]bool{}
	for b, err := range c.ScanRows(j.ctx, t, f.cursor) {
		require.NoError(j.t, err)
		if b.Reset {
			f.rows, f.resets, seen = map[uint64]float32{}, f.resets+1, map[uint64]bool{}
		}
		for _, id := range b.Gone {
			delete(f.rows, id)
		}
		for i, id := range b.IDs {
			require.False(j.t, seen[id], "id %d came twice", id)
			f.rows[id], seen[id] = b.Rows[i*t.Width], true
		}
		f.cursor, f.moved = b.Cursor, f.moved+len(b.IDs)
	}
	return f.rows
}

func (j *job) table(c *kv.Client) kv.TableInfo {
	j.t.Helper()
	tables, err := c.Tables(j.ctx)
	require.NoError(j.t, err)
	require.Len(j.t, tables, 1)
	return tables[0]
}

func ones(n int) []float32 { return slices.Repeat([]float32{1}, n) }

type modelRow struct {
	value, momentum float32
	written         int
}

// A tableModel has rows of one value.
type tableModel struct {
	kv.Table
	rows   map[uint64]modelRow
	counts map[uint64]int
	clock  int
}

var halving = kv.Optimizer{LearningRate: 1, Momentum: 0.5}

func (m *tableModel) write(j *job, c *kv.Client, kind string, ids []uint64) (err error) {
	switch kind {
	case "delete":
		err = c.DeleteRows(j.ctx, m.Table, ids)
	case "step":
		err = c.StepRows(j.ctx, m.Table, halving, ids, ones(len(ids)))
	default:
		err = c.PushRows(j.ctx, m.Table, map[string]kv.PushMode{"add": kv.Add, "set": kv.Set, "reset": kv.Reset}[kind], ids, ones(len(ids)))
	}
	for _, id := range ids {
		row, stored := m.rows[id]
		if m.counts[id]++; !stored && (kind == "add" || kind == "step") && m.counts[id] < m.AdmitAfter {
			continue
		}
		delete(m.counts, id)
		switch kind {
		case "add":
			row.value++
		case "step":
			row.momentum = row.momentum/2 + 1
			row.value -= row.momentum
		case "set":
			row.value = 1
		default:
			row = modelRow{value: 1}
		}
		m.clock++
		if m.rows[id] = (modelRow{row.value, row.momentum, m.clock}); kind == "delete" {
			delete(m.rows, id)
		}
	}
	return err
}

func (m *tableModel) commit(servers int) {
	if m.AdmitAfter <= 1 {
		clear(m.counts)
	}
	kept := make([]int64, servers)
	for _, id := range slices.SortedFunc(maps.Keys(m.rows), func(a, b uint64) int { return cmp.Compare(m.rows[b].written, m.rows[a].written) }) {
		home := wire.RowHome(id, servers)
		if kept[home]++; m.MaxRows > 0 && kept[home] > (m.MaxRows+int64(servers-1-home))/int64(servers) {
			delete(m.rows, id)
		}
	}
}

func (m *tableModel) values() map[uint64]float32 {
	values := map[uint64]float32{}
	for id, row := range m.rows {
		values[id] = row.value
	}
	return values
}

// Checkpoints run all the while, and each life ends in a crash.
func TestTheLivesOfRowsFollowAModel(t *testing.T) {
	for seed := range uint64(3) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			cfg, random, before := durable(t), rand.New(rand.NewPCG(seed, 0)), 0
			m, f := &tableModel{Table: kv.Table{Key: "t", Width: 1}, rows: map[uint64]modelRow{}, counts: map[uint64]int{}}, &follower{}
			for _, servers := range []int{2, 2, 3, 3, 1, 2} {
				j := startJob(t, 1, servers, cfg)
				c, resets := j.visit(), f.resets
				require.True(t, maps.Equal(m.values(), j.follow(c, m.Table, f)), "after a crash")
				require.True(t, maps.Equal(m.values(), j.follow(c, m.Table, &follower{})))
				require.Equal(t, servers != before, f.resets > resets)
				if before = servers; f.resets > resets { // The model does not know which server's clock was ahead.
					require.NoError(t, m.write(j, c, "add", slices.Sorted(maps.Keys(m.rows))))
					m.commit(servers)
				}
				var saving atomic.Bool
				saving.Store(true)
				allSucceed(t, 2, func(role int) (err error) {
					for role == 0 && saving.Load() && err == nil {
						_, err = c.Checkpoint(j.ctx)
					}
					for step := 0; role == 1 && step < 40 && err == nil; step++ {
						saving.Store(step < 30)
						if random.IntN(8) == 0 {
							m.MaxRows, m.AdmitAfter = []int64{0, 1, 700, 5000}[random.IntN(4)], random.IntN(4)
						}
						tx := c.Begin()
						for range 1 + random.IntN(3) {
							var ids []uint64
							for _, id := range random.Perm(10_000)[:random.IntN(1<<random.IntN(14))] {
								ids = append(ids, uint64(id))
							}
							err = errors.Join(err, m.write(j, tx.Client, []string{"add", "step", "step", "set", "reset", "delete"}[random.IntN(6)], ids))
						}
						err = errors.Join(err, tx.Commit(j.ctx))
						if m.commit(servers); step%5 == 0 && !maps.Equal(m.values(), j.follow(c, m.Table, f)) {
							err = fmt.Errorf("the copy differs at step %d", step)
						}
					}
					saving.Store(false)
					return err
				})
				info := j.table(c)
				require.Equal(t, []any{m.Table, int64(len(m.rows)), int64(len(m.counts))}, []any{info.Table, info.Rows, info.Waiting})
				j.crash()
			}
		})
	}
}

func TestAStreamOfNewIDsIsFlatInACappedTableAndOnDisk(t *testing.T) {
	t.Parallel()
	const batch, most = 10_000, 30_000
	cfg, table, f := durable(t), kv.Table{Key: "t", Width: 2, MaxRows: most}, &follower{}
	cfg.PoolLimit = 32 << 20
	j := startJob(t, 1, 1, cfg)
	c, ids := j.visit(), make([]uint64, batch)
	var early int64
	for step := range 60 {
		for i := range ids {
			ids[i] = uint64(step*batch + i)
		}
		require.NoError(t, c.PushRows(j.ctx, table, kv.Add, ids, ones(2*batch)))
		if step == 20 {
			early = j.table(c).Bytes
		}
		if step%14 == 0 || step == 57 { // More have gone in between than there are graves, and then fewer.
			j.checkpoint(c)
			require.Len(t, j.follow(c, table, f), min(most, batch*(step+1)))
		}
	}
	info := j.table(c)
	assert.Equal(t, []int64{most, 60 * batch, 60*batch - most}, []int64{info.Rows, info.Admissions, info.Evictions})
	assert.InEpsilon(t, early, info.Bytes, 0.05)
	j.crash()
	j = startJob(t, 1, 1, cfg)
	got := slices.Sorted(maps.Keys(j.follow(j.visit(), table, f)))
	assert.Equal(t, []any{5, most, ids[batch-1] - most + 1}, []any{f.resets, len(got), got[0]})
}

// Each life has only its one checkpoint to go by, which is taken amid commits that evict.
func TestACheckpointHasACappedTableAsOfOneCommit(t *testing.T) {
	t.Parallel()
	const batch = 2000
	cfg, table, step := unlogged(t), kv.Table{Key: "t", Width: 32, MaxRows: 10 * batch}, []int64{0}
	m := &tableModel{Table: table, rows: map[uint64]modelRow{}}
	idsOf := func(step int64) (ids []uint64) {
		for i := range int64(batch) {
			ids = append(ids, uint64(step*batch+i))
		}
		return ids
	}
	for life := range 12 {
		j, before := startJob(t, 1, 2, cfg), step[0]
		c := j.visit()
		if life > 0 {
			require.NoError(t, c.Pull(j.ctx, kv.Wrap("step", step)))
		}
		for ; before < step[0]; before++ {
			for _, id := range idsOf(before) {
				m.rows[id] = modelRow{value: 1, written: int(id)}
			}
		}
		m.commit(2)
		require.True(t, maps.Equal(m.values(), j.follow(c, table, &follower{})), "life %d, step %d", life, step[0])
		var done atomic.Bool
		warm := make(chan struct{})
		allSucceed(t, 2, func(role int) (err error) {
			if role == 0 {
				defer done.Store(true)
				<-warm
				time.Sleep(time.Duration(life) * 300 * time.Microsecond)
				_, err = c.Checkpoint(j.ctx)
			}
			for next := step[0]; role == 1 && err == nil && !done.Load(); next++ {
				tx := c.Begin()
				err = errors.Join(tx.PushRows(j.ctx, table, kv.Add, idsOf(next), ones(32*batch)), tx.Push(j.ctx, kv.Set, kv.Wrap("step", []int64{next + 1})), tx.Commit(j.ctx))
				if next == step[0]+3 || err != nil && next < step[0]+3 {
					close(warm)
				}
			}
			return err
		})
		j.crash()
	}
}

func TestRowsExpireForGood(t *testing.T) { eachDurability(t, rowsExpireForGood) }

func rowsExpireForGood(t *testing.T, cfg kv.Config) {
	j, f := startJob(t, 1, 2, cfg), &follower{}
	c, table := j.visit(), kv.Table{Key: "t", Width: 64, ExpireAfter: time.Hour}
	require.NoError(t, c.StepRows(j.ctx, table, halving, upTo(50_000), ones(64*50_000)))
	require.Len(t, j.follow(c, table, f), 50_000)
	j.checkpoint(c)
	full := j.table(c).Bytes

	table.ExpireAfter = 300 * time.Millisecond
	require.NoError(t, c.StepRows(j.ctx, table, halving, []uint64{7}, ones(64)))
	time.Sleep(table.ExpireAfter)
	assert.Equal(t, make([]float32, 128), j.rows(c, table, 7, 8))
	table.ExpireAfter = 0
	require.NoError(t, c.StepRows(j.ctx, table, halving, []uint64{8}, ones(64)))
	want := map[uint64]float32{8: -1}
	assert.Equal(t, want, j.follow(c, table, f))
	info := j.table(c)
	assert.Equal(t, []int64{1, 1, 2}, []int64{int64(f.resets), info.Rows, info.Misses})
	assert.GreaterOrEqual(t, info.Expirations, int64(50_000))
	assert.Less(t, info.Bytes, full/2)
	j.shutDown()
	j = startJob(t, 1, 3, cfg)
	c = j.visit()
	assert.Equal(t, want, j.follow(c, table, f))

	table.ExpireAfter = 50 * time.Millisecond
	require.NoError(t, c.PushRows(j.ctx, table, kv.Set, upTo(20_000), ones(64*20_000)))
	j.eventuallyStores(0)
	j.shutDown()
	j = startJob(t, 1, 3, cfg)
	assert.Empty(t, j.follow(j.visit(), table, f))
}

func TestAScanGoesOnWhileRowsComeAndGo(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{})
	c, trainer, table, f := j.visit(), j.visit(), kv.Table{Key: "t", Width: 3}, &follower{}
	require.NoError(t, c.PushRows(j.ctx, table, kv.Set, upTo(60_000), ones(3*60_000)))
	var scanning atomic.Bool
	scanning.Store(true)
	allSucceed(t, 2, func(role int) (err error) {
		for step := 0; role == 0 && scanning.Load() && err == nil; step++ {
			err = errors.Join(trainer.DeleteRows(j.ctx, table, upTo(300)), trainer.PushRows(j.ctx, table, kv.Add, upTo(200+step%200), ones(3*(200+step%200))))
		}
		if role == 1 {
			defer scanning.Store(false)
			for id, value := range j.follow(c, table, f) {
				assert.NotZero(t, value, id)
			}
			assert.Greater(t, len(f.rows), 60_000-301)
		}
		return err
	})
	assert.True(t, maps.Equal(j.follow(c, table, &follower{}), j.follow(c, table, f)))

	late := &follower{rows: map[uint64]float32{}, cursor: kv.Now}
	assert.Empty(t, j.follow(c, table, late))
	require.NoError(t, c.PushRows(j.ctx, table, kv.Set, []uint64{5}, []float32{9, 9, 9}))
	assert.Equal(t, map[uint64]float32{5: 9}, j.follow(c, table, late))
	require.NoError(t, c.Delete(j.ctx, "t"))
	assert.Empty(t, j.follow(c, table, late))
	_, err := c.NextRows(j.ctx, table, "nonsense")
	requireFailure(t, err, core.ErrInvalid, "is not a cursor")
}

func TestBagsAreSummedWhereThatMovesLess(t *testing.T) {
	t.Parallel()
	j, random := startJob(t, 1, 3, kv.Config{}), rand.New(rand.NewPCG(1, 2))
	c, table := j.visit(), kv.Table{Key: "t", Width: 64, Init: kv.Uniform, Scale: 1}
	require.NoError(t, c.PushRows(j.ctx, table, kv.Add, upTo(5000), ones(64*5000)))
	for _, shape := range []struct{ bags, longest, ids, rowsMoved int }{{0, 1, 1, 0}, {5, 1, 1, 0}, {9000, 4, 10, 10}, {3, 20_000, 9000, 20}, {3000, 50, 1 << 30, 9010}} {
		for _, weighted := range []bool{false, true} {
			var bags kv.Bags
			want := make([]float32, 64*shape.bags)
			for range shape.bags {
				bags.Offsets = append(bags.Offsets, int64(len(bags.IDs)))
				for range random.IntN(shape.longest) {
					if bags.IDs = append(bags.IDs, random.Uint64N(uint64(shape.ids))); weighted {
						bags.Weights = append(bags.Weights, random.Float32())
					}
				}
			}
			rows, weights := j.rows(c, table, bags.IDs...), slices.Concat(bags.Weights, ones(len(bags.IDs)))
			for i := range bags.IDs {
				bag, _ := slices.BinarySearch(bags.Offsets, int64(i+1))
				for k, value := range rows[64*i:][:64] {
					want[64*(bag-1)+k] += weights[i] * value
				}
			}
			got, before := ones(len(want)), j.sent()
			require.NoError(t, c.PullBags(j.ctx, table, bags, got))
			assert.LessOrEqual(t, j.sent()-before, int64(256*shape.rowsMoved))
			for i := range want {
				require.InDelta(t, want[i], got[i], 1e-5*float64(shape.longest))
			}
		}
	}
	for text, bags := range map[string]kv.Bags{
		"offset 1 is 3 after 0":  {IDs: upTo(2), Offsets: []int64{0, 3}},
		"offset 1 is -1 after 0": {IDs: upTo(2), Offsets: []int64{0, -1}},
		"must start with 0":      {IDs: upTo(2), Offsets: []int64{1, 2}},
		"2 ids, and 1 weights":   {IDs: upTo(2), Offsets: []int64{0, 1}, Weights: ones(1)},
	} {
		requireFailure(t, c.PullBags(j.ctx, table, bags, ones(128)), core.ErrInvalid, text)
	}
}

func TestRowsOf16BitsLearnFromSmallStepsAndAreReplayedToTheBit(t *testing.T) {
	for _, kind := range []dtype.Type{dtype.BFloat16, dtype.Float16} {
		t.Run(kind.String(), func(t *testing.T) {
			t.Parallel()
			cfg, table, ids := durable(t), kv.Table{Key: "t", Width: 300, Init: kv.Normal, Scale: 1, DType: kind}, upTo(20)
			j := startJob(t, 1, 2, cfg)
			c := j.visit()
			first := j.rows(c, table, ids...)
			require.NoError(t, c.PushRows(j.ctx, table, kv.Add, ids, make([]float32, 6000)))
			require.Equal(t, first, j.rows(c, table, ids...))
			require.NoError(t, c.PushRows(j.ctx, table, kv.Set, ids, ones(6000)))
			for step := range 100 {
				require.NoError(t, c.StepRows(j.ctx, table, kv.SGD(1e-4), ids, ones(6000)))
				if step == 50 {
					j.checkpoint(c)
				}
			}
			want, sum := j.rows(c, table, ids...), 0.0
			for _, value := range want {
				sum += float64(value)
			}
			assert.InDelta(t, 0.99, sum/6000, 5e-4)
			other := table
			other.DType = dtype.Float32
			requireFailure(t, c.PushRows(j.ctx, other, kv.Set, ids, ones(6000)), kv.ErrMismatch, "300 "+kind.String(), "300 float32")
			other.DType = dtype.Int8
			requireFailure(t, c.DeleteRows(j.ctx, other, ids), core.ErrInvalid, "rows of int8")
			j.crash()
			j = startJob(t, 1, 3, cfg)
			assert.Equal(t, want, j.rows(j.visit(), table, ids...))
		})
	}
}
