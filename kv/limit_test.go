package kv_test

import (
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

// startLimited limits the servers' pools, and not the clients'.
func startLimited(t *testing.T, workers, servers int, limit int64, cfg kv.Config) *job {
	cfg.PoolLimit = limit
	j := startJob(t, workers, servers, cfg)
	j.cfg.PoolLimit = 0
	return j
}

// fill pushes keys until one is refused, a few to a call if they are small.
func (j *job) fill(c *kv.Client, prefix string, length int) (keys []string) {
	j.t.Helper()
	values := kv.Values[float32](ramp("", length, 1))
	for each := max(min(64<<10/length, 256), 1); each > 0; {
		var tensors []kv.Tensor
		for i := range each {
			tensors = append(tensors, kv.Wrap(fmt.Sprint(prefix, len(keys)+i), values))
		}
		if err := c.Push(j.ctx, kv.Add, tensors...); err != nil {
			requireFailure(j.t, err, core.ErrPoolLimit, "--pool-limit", "nothing was applied")
			each /= 16
			continue
		}
		for _, t := range tensors {
			keys = append(keys, t.Key)
		}
	}
	return keys
}

func TestAFullServerServesAndLoadsWhatItSaved(t *testing.T) {
	t.Parallel()
	const limit = 32 << 20
	for _, length := range []int{16, 1100, 70_000, 3 << 18} {
		cfg := kv.Config{Data: t.TempDir()}
		j := startLimited(t, 1, 1, limit, cfg)
		w := j.join()[0]
		keys := j.fill(w.Client, "k", length)
		if length > 1000 {
			assert.Greater(t, 4*length*len(keys), limit*6/10)
		}
		keys = append(keys, j.fill(w.Client, "crumb", 300)...)
		for life, stop := range []func(*job){(*job).crash, (*job).shutDown, (*job).crash} {
			sum := one(ramp("round", 1<<20, 1))
			require.NoError(t, errors.Join(w.Push(j.ctx, kv.Add, ramp("k0", length, 1)), w.PushPull(j.ctx, kv.Sum, sum, sum)))
			j.requireStored(w.Client, ramp("k0", length, float32(2+life)))
			stop(j)
			j = startLimited(t, 1, 1, limit, cfg)
			w = j.join()[0]
		}
		infos, err := w.List(j.ctx)
		require.NoError(t, err)
		require.Len(t, infos, len(keys))
		require.NoError(t, w.Delete(j.ctx, keys...))
	}
}

func TestDeletesMakeRoomForALargeKey(t *testing.T) {
	t.Parallel()
	j := startLimited(t, 1, 1, 32<<20, kv.Config{DebugPool: true})
	c := j.visit()
	var kept, deleted []string
	for i, key := range j.fill(c, "k", 1024) {
		if i%10 == 0 {
			kept = append(kept, key)
		} else {
			deleted = append(deleted, key)
		}
	}
	require.NoError(t, errors.Join(c.Delete(j.ctx, deleted...), c.Push(j.ctx, kv.Set, ramp("large", 3<<20, 1))))
	for _, key := range kept {
		j.requireStored(c, ramp(key, 1024, 1))
	}
}

func TestAPushThatDoesNotFitChangesNothing(t *testing.T) {
	t.Parallel()
	j := startLimited(t, 1, 2, 16<<20, kv.Config{})
	c := j.visit()
	require.NoError(t, c.Push(j.ctx, kv.Add, ramp("first", 300_001, 1)))
	err := c.Push(j.ctx, kv.Add, ramp("first", 300_001, 1), ramp("second", 10<<20, 1))
	requireFailure(t, err, core.ErrPoolLimit, `"second"`, "needs at least 21 MiB", "limit of 16 MiB", "nothing was applied")
	assert.NotErrorIs(t, err, kv.ErrAgain)
	requireAllSame(t, one(ramp("first", 300_001, 1)), j.tensors(c))
}

// There is room to stage one of these pushes, and not two. Each client names the keys in another order.
func TestWritersWaitForRoomWithNoDeadlock(t *testing.T) {
	t.Parallel()
	const clients, pushes = 5, 6
	j := startLimited(t, clients, 3, 6<<20, kv.Config{DebugPool: true})
	ws := j.join()
	tensors := func(scale float32) []kv.Tensor {
		return []kv.Tensor{ramp("a", 500_000, scale), ramp("b", 500_000, scale), ramp("c", 500_000, scale)}
	}
	require.NoError(t, ws[0].Push(j.ctx, kv.Set, tensors(0)...))
	allSucceed(t, clients, func(rank int) (err error) {
		own := tensors(1)
		own = slices.Concat(own[rank%3:], own[:rank%3])
		for i := 0; i < pushes && err == nil; i++ {
			err = ws[rank].Push(j.ctx, kv.Add, own...)
		}
		return err
	})
	requireAllSame(t, tensors(clients*pushes), j.tensors(ws[0].Client))
}

func TestAnIdleReaderOrWriterHoldsNobodyUpForEver(t *testing.T) {
	t.Parallel()
	j := startLimited(t, 1, 1, 16<<20, kv.Config{PeerTimeout: 2 * time.Second})
	idle, c, x := j.visit(), j.visit(), ramp("x", 3<<19, 1)
	require.NoError(t, c.Push(j.ctx, kv.Set, x))
	snapshot, err := idle.Snapshot(j.ctx)
	require.NoError(t, err)
	for range 3 {
		require.NoError(t, c.Push(j.ctx, kv.Add, x))
	}
	requireFailure(t, snapshot.Pull(j.ctx, blank(x)), core.ErrPeerLost, "needed the memory")

	tx := idle.Begin()
	require.NoError(t, tx.Push(j.ctx, kv.Add, x))
	requireFailure(t, c.Push(j.ctx, kv.Add, x), core.ErrPoolLimit, "other calls and readers hold")
	waiting, err := c.StartPush(j.ctx, kv.Add, x)
	require.NoError(t, errors.Join(err, tx.Commit(j.ctx), waiting.Wait(j.ctx)))
	j.requireStored(c, ramp("x", 3<<19, 6))
}
