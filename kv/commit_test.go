package kv_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
)

// filled gives tensors on one server and on all, with one value throughout.
func filled(value int32) (tensors []kv.Tensor) {
	for i, length := range []int{1, 1, 1, 20_000, 300_001} {
		tensors = append(tensors, kv.Wrap(fmt.Sprint("k", i), slices.Repeat([]int32{value}, length)))
	}
	return tensors
}

// uniform returns the one value that all of some tensors have, or an error.
func uniform(tensors []kv.Tensor) (int32, error) {
	first := kv.Values[int32](tensors[0])[0]
	for _, t := range tensors {
		if values := kv.Values[int32](t); slices.Min(values) != first || slices.Max(values) != first {
			return 0, fmt.Errorf("key %s has %d to %d, and the first has %d", t.Key, slices.Min(values), slices.Max(values), first)
		}
	}
	return first, nil
}

func TestAPullSeesOneCommit(t *testing.T) {
	t.Parallel()
	for _, mode := range []kv.PushMode{kv.Set, kv.Add} {
		j := startJob(t, 5, 3, kv.Config{DebugPool: true})
		ws := j.join()
		require.NoError(t, ws[0].Push(j.ctx, kv.Set, filled(0)...))
		allSucceed(t, len(ws), func(rank int) (err error) {
			w, tensors := ws[rank], filled(int32(rank+1))
			for i := 0; i < 30 && err == nil; i++ {
				switch rank {
				case 3:
					err = w.Pull(j.ctx, tensors...)
				case 4:
					err = pullOneByOne(j.ctx, w.Client, tensors)
				default:
					err = w.Push(j.ctx, mode, tensors...)
				}
				if err == nil {
					_, err = uniform(tensors)
				}
			}
			return err
		})
		value, err := uniform(j.tensors(ws[0].Client))
		require.NoError(t, err)
		require.True(t, mode == kv.Set || value == 30*(1+2+3), value)
	}
}

func pullOneByOne(ctx context.Context, c *kv.Client, tensors []kv.Tensor) error {
	snapshot, err := c.Snapshot(ctx)
	if err != nil {
		return err
	}
	defer snapshot.Release()
	for _, t := range tensors {
		err = errors.Join(err, snapshot.Pull(ctx, t))
	}
	return err
}

func TestADeleteAndAnAddDoNotMix(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 2, kv.Config{})
	ws := j.join()
	for range 40 {
		require.NoError(t, ws[0].Push(j.ctx, kv.Set, filled(100)...))
		allSucceed(t, 2, func(rank int) error {
			if rank == 0 {
				return ws[0].Delete(j.ctx, "k0", "k1", "k2", "k3", "k4")
			}
			return ws[1].Push(j.ctx, kv.Add, filled(1)...)
		})
		require.NoError(t, ws[0].Push(j.ctx, kv.Add, filled(10)...))
		value, err := uniform(j.tensors(ws[1].Client))
		require.NoError(t, err)
		require.Contains(t, []int32{10, 11}, value)
	}
}

func TestACancelledPushSaysWhatItDid(t *testing.T) {
	t.Parallel()
	for _, servers := range []int{1, 2} {
		j := startJob(t, 1, servers, kv.Config{})
		c, want, cancelled := j.visit(), int32(1), 0
		require.NoError(t, c.Push(j.ctx, kv.Set, filled(want)...))
		for limit := 20 * time.Microsecond; limit < 20*time.Millisecond; limit += limit / 4 {
			ones := filled(1)
			ctx, cancel := context.WithTimeout(j.ctx, limit)
			failure := c.Push(ctx, kv.Add, ones...)
			cancel()
			for _, t := range ones {
				clear(t.Data)
			}
			got, err := uniform(j.tensors(c))
			require.NoError(t, err)
			switch {
			case failure == nil:
				want++
			case errors.Is(failure, kv.ErrPartial):
				want = min(max(got, want), want+1)
			default:
				require.ErrorIs(t, failure, context.DeadlineExceeded)
				cancelled++
			}
			require.Equal(t, want, got, failure)
		}
		assert.Positive(t, cancelled)
	}
}

func TestATransactionIsOneCommit(t *testing.T) {
	t.Parallel()
	for _, servers := range []int{1, 3} {
		j := startJob(t, 1, servers, kv.Config{DebugPool: true})
		c, other, table := j.visit(), j.visit(), kv.Table{Key: "t", Width: 1}
		require.NoError(t, c.Push(j.ctx, kv.Set, ramp("old", 5, 1), ramp("reshaped", 5, 1)))
		before := j.tensors(c)
		begin := func() *kv.Transaction {
			tx := c.Begin()
			h, err := tx.StartPush(j.ctx, kv.Add, ramp("new", 300_001, 1))
			require.NoError(t, errors.Join(err, tx.Delete(j.ctx, "old", "reshaped"), tx.Push(j.ctx, kv.Add, ramp("reshaped", 70_000, 1)),
				tx.Step(j.ctx, kv.SGD(1), ramp("new", 300_001, -2)), tx.PushRows(j.ctx, table, kv.Add, []uint64{7}, []float32{1}), h.Wait(j.ctx)))
			requireFailure(t, tx.Pull(j.ctx, ramp("old", 5, 0)), core.ErrInvalid, "after the commit")
			requireAllSame(t, before, j.tensors(other))
			return tx
		}
		tx := begin()
		tx.Abort()
		requireFailure(t, tx.Commit(j.ctx), core.ErrInvalid, "aborted", "nothing was applied")

		tx = begin()
		require.NoError(t, tx.Push(j.ctx, kv.Add, ramp("new", 4, 1)))
		requireFailure(t, tx.Commit(j.ctx), kv.ErrMismatch, `"new"`, "nothing was applied")

		tx = begin()
		require.Error(t, tx.Push(j.ctx, kv.Add, kv.Wrap("short", []float32{1}, 2)))
		requireFailure(t, tx.Commit(j.ctx), core.ErrInvalid, `"short"`)

		tx = begin()
		assert.Equal(t, []float32{0}, j.rows(other, table, 7))
		require.NoError(t, tx.Commit(j.ctx))
		requireAllSame(t, []kv.Tensor{ramp("new", 300_001, 3), ramp("reshaped", 70_000, 1)}, j.tensors(other))
		assert.Equal(t, []float32{1}, j.rows(other, table, 7))
		requireFailure(t, tx.Push(j.ctx, kv.Add, ramp("late", 1, 1)), core.ErrInvalid, "already been committed")
	}
}

func TestASnapshotKeepsWhatIsChangedAndDeleted(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{DebugPool: true})
	c := j.visit()
	require.NoError(t, c.Push(j.ctx, kv.Set, filled(1)...))
	snapshot, err := c.Snapshot(j.ctx)
	require.NoError(t, err)
	require.NoError(t, errors.Join(c.Push(j.ctx, kv.Add, filled(1)...), c.Delete(j.ctx, "k0", "k1", "k2", "k4"), c.Push(j.ctx, kv.Add, ramp("k4", 3, 1), ramp("new", 3, 1))))
	infos, err := snapshot.List(j.ctx)
	require.NoError(t, err)
	got := filled(0)
	require.Len(t, infos, len(got))
	require.NoError(t, snapshot.Pull(j.ctx, got...))
	requireAllSame(t, filled(1), got)
	_, err = snapshot.Stat(j.ctx, "new")
	requireFailure(t, err, kv.ErrUnknownKey)
	snapshot.Release()
	requireFailure(t, snapshot.Pull(j.ctx, got...), core.ErrPeerLost, "no longer has the snapshot")
}

func TestWhatAReplacedServerHeldIsLost(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 3, kv.Config{DebugPool: true})
	c, table, ids := j.visit(), kv.Table{Key: "t", Width: 1, Init: kv.Normal, Scale: 1}, upTo(100)
	var small []kv.Tensor
	for i := range 30 {
		small = append(small, ramp(fmt.Sprint("small ", i), 3, 1))
		require.NoError(t, c.Push(j.ctx, kv.Add, small[i]))
	}
	large, rows := ramp("large", 300_001, 1), make([]float32, len(ids))
	require.NoError(t, errors.Join(c.Push(j.ctx, kv.Add, large), c.PushRows(j.ctx, table, kv.Set, ids, rows)))
	replace := func(ranks ...int) {
		for _, rank := range ranks {
			require.NoError(t, j.servers[rank].Close())
		}
		allSucceed(t, len(ranks), func(i int) error { j.restart(ranks[i]); return nil })
	}
	countLost := func() (lost int) {
		for _, want := range small {
			got := blank(want)
			if err := c.Pull(j.ctx, got); err == nil {
				requireSame(t, want, got)
			} else {
				requireFailure(t, err, kv.ErrLost, want.Key)
				requireFailure(t, c.Push(j.ctx, kv.Add, want), kv.ErrLost, "nothing was applied")
				lost++
			}
		}
		return lost
	}
	replace(1)
	assert.InDelta(t, 10, countLost(), 7)
	for _, err := range []error{
		c.Pull(j.ctx, blank(large)), c.Push(j.ctx, kv.Add, large), c.Step(j.ctx, kv.SGD(1), large),
		c.PullRows(j.ctx, table, ids, slices.Clone(rows)), c.PushRows(j.ctx, table, kv.Add, ids, rows),
	} {
		requireFailure(t, err, kv.ErrLost, "server 1 was replaced")
	}
	// One after another, each server passes on what it knows, so a new key is never taken for a lost one.
	replace(2)
	replace(0)
	assert.Equal(t, len(small), countLost())
	for i := range 10 {
		require.NoError(t, c.Push(j.ctx, kv.Add, ramp(fmt.Sprint("new ", i), 3, 1)))
	}
	require.NoError(t, errors.Join(c.Push(j.ctx, kv.Set, small...), c.Delete(j.ctx, "large"), c.Push(j.ctx, kv.Add, large), c.PushRows(j.ctx, table, kv.Set, ids, rows)))
	assert.Zero(t, countLost())
	j.requireStored(c, large)
	assert.Equal(t, rows, j.rows(c, table, ids...))

	// With all gone at once, nobody knows which keys there were.
	replace(0, 1, 2)
	assert.Equal(t, len(small), countLost())
	requireFailure(t, c.PullRows(j.ctx, table, ids, rows), kv.ErrLost, "may have been lost")
	require.NoError(t, errors.Join(c.Push(j.ctx, kv.Set, small...), c.Delete(j.ctx, "t"), c.PushRows(j.ctx, table, kv.Add, ids, rows)))
	assert.Zero(t, countLost())
}
