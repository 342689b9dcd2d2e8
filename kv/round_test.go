package kv_test

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// round has each worker give a tensor, and puts the result in its place.
func (j *job) round(workers []*kv.Worker, r kv.Reduction, tensors ...kv.Tensor) []error {
	return atOnce(len(tensors), func(rank int) error {
		return workers[rank].PushPull(j.ctx, r, one(tensors[rank]), one(tensors[rank]))
	})
}

func (j *job) requireRound(workers []*kv.Worker, r kv.Reduction, want kv.Tensor, tensors ...kv.Tensor) {
	j.t.Helper()
	for rank, err := range j.round(workers, r, tensors...) {
		require.NoError(j.t, err)
		requireSame(j.t, want, tensors[rank])
	}
}

func TestRoundsSumInRankOrder(t *testing.T) {
	t.Parallel()
	for _, servers := range []int{1, 2, 3} {
		j := startJob(t, 4, servers, kv.Config{})
		workers := j.join()
		random := rand.New(rand.NewPCG(1, 2))
		for _, length := range lengths {
			want := make([]float32, length)
			var tensors []kv.Tensor
			for range workers {
				values := make([]float32, length)
				for i := range values {
					values[i] = float32(math.Ldexp(random.Float64()-0.5, random.IntN(30)))
					want[i] += values[i]
				}
				tensors = append(tensors, kv.Wrap("w", values))
			}
			j.requireRound(workers, kv.Sum, kv.Wrap("w", want), tensors...)
		}
	}
}

func TestRoundsOfHalvesAreRoundedOnce(t *testing.T) {
	t.Parallel()
	j := startJob(t, 9, 1, kv.Config{})
	tensors := []kv.Tensor{halves("b", dtype.BFloat16, 0x4380)} // 256
	for range 8 {
		tensors = append(tensors, halves("b", dtype.BFloat16, 0x3F80)) // 1
	}
	j.requireRound(j.join(), kv.Sum, halves("b", dtype.BFloat16, 0x4384), tensors...) // 264
}

func TestMeansDoNotOverflow(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 1, kv.Config{})
	workers := j.join()
	large := func() kv.Tensor { return halves("h", dtype.Float16, 0x78E2) } // 40000
	j.requireRound(workers, kv.Mean, large(), large(), large())
	j.requireRound(workers, kv.Mean, kv.Wrap("i", []int64{math.MaxInt64, -1}),
		kv.Wrap("i", []int64{math.MaxInt64, -3}), kv.Wrap("i", []int64{math.MaxInt64, 0}))
}

func TestKeysInAnyOrderAndGrouping(t *testing.T) {
	t.Parallel()
	j := startJob(t, 3, 2, kv.Config{PoolLimit: 8 << 20})
	workers := j.join()
	tensors := make([][]kv.Tensor, len(workers))
	allSucceed(t, len(workers), func(rank int) error {
		for i := range 40 {
			tensors[rank] = append(tensors[rank], ramp(fmt.Sprint(i), i*i*i*4, float32(rank+1)))
		}
		order := slices.Clone(tensors[rank])
		rand.New(rand.NewPCG(uint64(rank), 0)).Shuffle(len(order), func(a, b int) { order[a], order[b] = order[b], order[a] })
		var handles []kv.Handle
		for group := range slices.Chunk(order, 1+7*rank) {
			h, err := workers[rank].StartPushPull(j.ctx, kv.Sum, group, group)
			if err != nil {
				return err
			}
			handles = append(handles, h)
		}
		for _, h := range handles {
			if err := h.Wait(j.ctx); err != nil {
				return err
			}
		}
		return nil
	})
	for _, got := range slices.Concat(tensors...) {
		requireSame(t, ramp(got.Key, len(got.Data)/4, 6), got)
	}
}

func TestRoundsOfOneKeyOverlap(t *testing.T) {
	t.Parallel()
	const rounds, length = 6, 100_000
	j := startJob(t, 2, 2, kv.Config{})
	var handles []kv.Handle
	var results []kv.Tensor
	for _, w := range j.join() {
		for n := range rounds {
			results = append(results, ramp("w", length, 0))
			h, err := w.StartPushPull(j.ctx, kv.Sum, one(ramp("w", length, float32(n))), results[len(results)-1:])
			require.NoError(t, err)
			handles = append(handles, h)
		}
	}
	for i, h := range handles {
		require.NoError(t, h.Wait(j.ctx))
		requireSame(t, ramp("w", length, float32(i%rounds*2)), results[i])
	}
}

func TestEveryWorkerIsToldOfAMismatch(t *testing.T) {
	t.Parallel()
	j := startJob(t, 3, 3, kv.Config{})
	workers := j.join()
	for _, c := range []struct {
		usual int
		odd   kv.Tensor
		text  string
	}{
		{6, ramp("w", 7, 1), "float32[7]"},
		{6, ramp("w", 0, 1), "float32[0]"},
		{6, ramp("w", 1<<20, 1), "float32[1048576]"},
		{1 << 20, ramp("w", 6, 1), "float32[6]"},
		{6, kv.Wrap("w", make([]float32, 6), 3, 2), "float32[3, 2]"},
		{1 << 20, kv.Wrap("w", make([]int32, 1<<20)), "int32[1048576]"},
	} {
		for _, err := range j.round(workers, kv.Sum, ramp("w", c.usual, 1), ramp("w", c.usual, 1), c.odd) {
			requireFailure(t, err, kv.ErrMismatch, `"w"`, fmt.Sprintf("float32[%d]", c.usual), "worker 2 gave "+c.text)
		}
		// They are still in step.
		j.requireRound(workers, kv.Sum, ramp("w", 1<<20, 6), ramp("w", 1<<20, 1), ramp("w", 1<<20, 2), ramp("w", 1<<20, 3))
	}
	for _, err := range atOnce(3, func(rank int) error {
		return workers[rank].PushPull(j.ctx, kv.Reduction(rank%2), one(ramp("w", 6, 1)), one(ramp("w", 6, 1)))
	}) {
		requireFailure(t, err, kv.ErrMismatch, "for a sum", "for a mean")
	}
}

func TestARoundRefusesWhatCannotBeSummed(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 1, kv.Config{})
	packed := kv.Tensor{Info: kv.Info{Key: "i", DType: dtype.Float4, Shape: []int64{2}}, Data: []byte{1}}
	for _, err := range j.round(j.join(), kv.Sum, packed, packed) {
		requireFailure(t, err, core.ErrInvalid, `"i"`, "float4[2]", "cannot be summed")
	}
}

func TestACancelledRoundFailsForAllAndKeepsThemInStep(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 2, kv.Config{})
	workers := j.join()
	for _, length := range []int{5, 1 << 20} {
		given := ramp("w", length, 1)
		h, err := workers[0].StartPushPull(j.ctx, kv.Sum, one(given), one(given))
		require.NoError(t, err)
		soon, cancel := context.WithTimeout(j.ctx, 20*time.Millisecond)
		requireFailure(t, h.Wait(soon), context.DeadlineExceeded, `"w"`)
		cancel()
		_, err = workers[0].List(j.ctx) // Its answers follow the cancellations.
		require.NoError(t, err)
		requireFailure(t, workers[1].PushPull(j.ctx, kv.Sum, one(ramp("w", length, 1)), one(ramp("w", length, 1))), kv.ErrAbandoned, "worker 0")
		j.requireRound(workers, kv.Sum, ramp("w", length, 5), ramp("w", length, 2), ramp("w", length, 3))
		requireSame(t, ramp("w", length, 1), given)
	}
}

func TestAWorkerThatLeavesFailsTheOthersByName(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 2, kv.Config{})
	workers := j.join()
	waiting, err := workers[0].StartPushPull(j.ctx, kv.Sum, one(ramp("w", 1<<20, 1)), one(ramp("w", 1<<20, 1)))
	require.NoError(t, err)
	require.NoError(t, workers[1].Close())
	requireFailure(t, waiting.Wait(j.ctx), core.ErrPeerLeft, `"w"`, "worker 1")
	requireFailure(t, j.round(workers, kv.Sum, ramp("later", 1, 1))[0], core.ErrPeerLeft, "worker 1")
	requireFailure(t, workers[0].Barrier(j.ctx), core.ErrPeerLeft, "worker 1")
	require.NoError(t, workers[0].Push(j.ctx, kv.Add, ramp("the store still works", 1, 1)))
}

func TestAServerThatLeavesFailsCallsByName(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 2, kv.Config{PeerTimeout: time.Second})
	workers := j.join()
	waiting, err := workers[0].StartPushPull(j.ctx, kv.Sum, one(ramp("w", 1<<20, 1)), one(ramp("w", 1<<20, 1)))
	require.NoError(t, err)
	require.NoError(t, j.servers[1].Close())
	requireFailure(t, waiting.Wait(j.ctx), core.ErrPeerLeft, "server 1")
	require.ErrorContains(t, j.round(workers[1:], kv.Sum, ramp("w", 1<<20, 1))[0], "server 1")
	j.restart(1)
	j.regroup(workers, 0, 1)
	j.requireMean(workers...)
}
