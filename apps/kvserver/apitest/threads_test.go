package apitest

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// noise is pool memory with floats whose sums depend on their order.
func (j *job) noise(rank int, key string, t dtype.Type, length int64, seed uint64) kv.Tensor {
	tensor, err := j.workers[rank].Alloc(key, t, length)
	require.NoError(j.t, err)
	j.t.Cleanup(func() { require.NoError(j.t, tensor.Free()) })
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(tensor.Data) // It cannot fail.
	for i := 1; i < len(tensor.Data); i += 2 {
		tensor.Data[i] = tensor.Data[i]&0x83 | 0x3c // Every exponent is then small.
	}
	return tensor
}

// everyResult makes each kind of call that a server spreads over its loops, and returns all that comes back.
func (j *job) everyResult() (results [][]byte) {
	const length = 1<<20 + 3
	var in, out [][]kv.Tensor
	for rank := range j.workers {
		in = append(in, []kv.Tensor{j.noise(rank, "round", dtype.Float32, length, uint64(rank))})
		out = append(out, []kv.Tensor{j.noise(rank, "round", dtype.Float32, length, 9)})
	}
	j.round(in, out)
	j.round(out, out)
	for _, each := range out {
		results = append(results, each[0].Data)
	}
	table, ids := kv.Table{Key: "table", Width: 16, Init: kv.Normal, Scale: 1}, make([]uint64, 8000)
	for i := range ids {
		ids[i] = uint64(i * i % 7001)
	}
	for rank, w := range j.workers {
		weights, half := j.noise(rank, "weights", dtype.Float32, length, 5), j.noise(rank, "half", dtype.BFloat16, 2*length, 6)
		rows := j.noise(rank, "", dtype.Float32, 16*8000, 7)
		require.NoError(j.t, errors.Join(
			w.Push(j.ctx, kv.Add, weights, half), w.Step(j.ctx, kv.Adam(0.1), weights), w.Pull(j.ctx, weights, half),
			w.StepRows(j.ctx, table, kv.Adam(0.1), ids[:100], kv.Values[float32](rows)[:1600]), w.PullRows(j.ctx, table, ids, kv.Values[float32](rows))))
		results = append(results, weights.Data, half.Data, rows.Data)
	}
	return results
}

func TestResultsKeepTheirBitsOnAnyNumberOfThreads(t *testing.T) {
	t.Parallel()
	want := start(t, kv.Config{Tuning: kv.Tuning{Threads: 1}}, 1, "tcp", "tcp", "tcp").everyResult()
	for threads, providers := range map[int][]string{0: {"shm", "tcp", "shm"}, 2: {"shm", "shm", "shm"}, 5: {"tcp", "tcp", "tcp"}} {
		for i, got := range start(t, kv.Config{Tuning: kv.Tuning{Threads: threads}}, 1+threads%2, providers...).everyResult() {
			require.True(t, bytes.Equal(want[i], got), "result %d differs on %d threads", i, threads)
		}
	}
}

// A loop other than the first may be reading a client's memory just as the client takes it back and unmaps it.
func TestClientsLeaveWhileOtherLoopsHaveTheirMemory(t *testing.T) {
	t.Parallel()
	j := start(t, kv.Config{Tuning: kv.Tuning{Threads: 4}}, 1, "shm")
	const length = 4 << 20
	stored := j.ramp(0, true, length, 1)
	require.NoError(t, j.workers[0].Push(j.ctx, kv.Set, stored...))
	for i := range 30 {
		c, err := kv.Visit(j.ctx, j.cfg)
		require.NoError(t, err)
		own, err := c.Alloc(stored[0].Key, dtype.Int32, length)
		require.NoError(t, err)
		h, err := c.StartPull(j.ctx, own)
		require.NoError(t, err)
		moment, cancel := context.WithTimeout(j.ctx, time.Duration(i)*100*time.Microsecond)
		if h.Await(moment); i%2 == 0 {
			require.NoError(t, c.Close())
		}
		err = h.Wait(moment)
		cancel()
		require.True(t, err == nil || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, core.ErrClosed), "%v", err)
		require.NoError(t, errors.Join(own.Free(), c.Close()))
	}
	require.NoError(t, j.workers[0].Push(j.ctx, kv.Add, stored...))
	require.NoError(t, j.workers[0].Pull(j.ctx, stored...))
	j.requireRamp(stored, 2)
}
