package main

import (
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core/bulk"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/providers/all"
)

const stepBytes, roundBytes = 256 << 20, 64 << 20

// threadedWork starts a server with this --threads, and returns an Adam step and a round on it. Its two workers
// are in this process, on shm, and sleep while they wait. With threads empty, the server has its default.
func threadedWork(b *testing.B, threads string) (step, round func() error) {
	j, ctx := local.newJob(b, "PINION_TOKEN=test", "PINION_THREADS="+threads).up(2, 1), b.Context()
	var workers [2]*kv.Worker
	var joining errgroup.Group
	for i := range workers {
		joining.Go(func() (err error) {
			workers[i], err = kv.Join(ctx, kv.Config{Scheduler: j.addr, Token: "test", Providers: all.Providers()})
			return err
		})
	}
	require.NoError(b, joining.Wait())
	b.Cleanup(func() { require.NoError(b, errors.Join(workers[0].Close(), workers[1].Close())) })
	ones := func(w *kv.Worker, key string, size int64) []kv.Tensor {
		t, err := w.Alloc(key, dtype.Float32, size/4)
		require.NoError(b, err)
		copy(kv.Values[float32](t), slices.Repeat([]float32{1}, int(size/4)))
		return []kv.Tensor{t}
	}
	gradient := ones(workers[0], "weights", stepBytes)
	require.NoError(b, workers[0].Push(ctx, kv.Set, gradient...))
	var in, out [2][]kv.Tensor
	for i, w := range workers {
		in[i], out[i] = ones(w, "round", roundBytes), ones(w, "round", roundBytes)
	}
	step = func() error { return workers[0].Step(ctx, kv.Adam(0.001), gradient...) }
	return step, func() error {
		h, err := workers[1].StartPushPull(ctx, kv.Sum, in[1], out[1])
		return errors.Join(err, workers[0].PushPull(ctx, kv.Sum, in[0], out[0]), h.Wait(ctx))
	}
}

// bareCopy reads and writes as many bytes as the round does, around the cache, on so many goroutines.
func bareCopy(src, dst []byte, threads int) func() error {
	return func() error {
		var copying sync.WaitGroup
		for i, each := 0, len(src)/threads; i < threads; i++ {
			copying.Go(func() {
				bulk.Copy(dst[i*each:][:each], src[i*each:][:each], nil)
				bulk.Fence()
			})
		}
		copying.Wait()
		return nil
	}
}

// BenchmarkThreads times each kind of work on one thread, on two and by default, in turns.
func BenchmarkThreads(b *testing.B) {
	const turns = 31
	names := []string{"1 thread", "2 threads", "default"}
	var steps, rounds []func() error
	for _, threads := range []string{"1", "2", ""} {
		step, round := threadedWork(b, threads)
		steps, rounds = append(steps, step), append(rounds, round)
	}
	pool, err := kv.NewPool(kv.Config{})
	require.NoError(b, err)
	buffer, err := pool.Alloc(4 * roundBytes)
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, errors.Join(buffer.Free(), pool.Close())) })
	src, dst := buffer.Bytes()[:2*roundBytes], buffer.Bytes()[2*roundBytes:]
	clear(src)
	for _, work := range []struct {
		name string
		ways []func() error
	}{{"Adam on 256 MiB", steps}, {"round of 64 MiB", rounds}, {"copy of 128 MiB", []func() error{bareCopy(src, dst, 1), bareCopy(src, dst, 2)}}} {
		times, ratios := make([][]float64, len(work.ways)), make([][]float64, len(work.ways))
		for turn := range turns {
			for i, way := range work.ways {
				start := time.Now()
				require.NoError(b, way())
				times[i] = append(times[i], time.Since(start).Seconds()*1000)
				ratios[i] = append(ratios[i], times[0][turn]/times[i][turn])
			}
		}
		for i := range work.ways {
			slices.Sort(ratios[i])
			b.Logf("%-16s %-10s %6.2f ms, %.2f times as fast as 1 thread (quartiles %.2f and %.2f)",
				work.name, names[i], median(times[i]), median(ratios[i]), ratios[i][turns/4], ratios[i][3*turns/4])
		}
	}
}
