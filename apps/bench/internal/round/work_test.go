package round

import (
	"context"
	"log/slog"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
	"github.com/pinion-ps/pinion/kv/dtype"
)

func named(t *testing.T, name string) Work {
	w, err := Workload(name, nil)
	require.NoError(t, err)
	return w
}

func TestModelsHaveTheirPublishedSizes(t *testing.T) {
	for name, want := range map[string][]int64{"resnet50": {161, 25_557_032}, "transformer": {148, 124_439_808}} {
		w := named(t, name)
		require.Equal(t, want, []int64{int64(len(w.tensors)), w.bytes / 4}, name)
	}
}

func TestAFewRowsTakeMostLookups(t *testing.T) {
	const draws = 100_000
	zipf, popular := newZipf(0), 0
	for range draws {
		id := zipf.Uint64()
		require.Less(t, id, uint64(tableRows))
		if id < tableRows/100 {
			popular++
		}
	}
	require.InDelta(t, 0.75, float64(popular)/draws, 0.02)
}

// alone returns the only worker of a job whose server echoes.
func alone(t *testing.T) *worker {
	cfg := kv.Config{Token: "test", Logger: slog.New(slog.DiscardHandler)}
	scheduler, err := kv.StartScheduler(t.Context(), cfg, 1, 1)
	require.NoError(t, err)
	cfg.Scheduler = scheduler.Addr()
	ctx, stop := context.WithCancel(context.Background())
	var server errgroup.Group
	server.Go(func() error { return Echo(ctx, cfg) })
	w := &worker{ctx: ctx, cfg: cfg, workers: 1}
	w.cfg.Pool, err = kv.NewPool(cfg)
	require.NoError(t, err)
	w.Worker, err = kv.Join(ctx, w.cfg)
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, w.Close())
		stop()
		require.NoError(t, server.Wait())
		require.NoError(t, scheduler.Close())
		require.NoError(t, w.cfg.Pool.Close())
	})
	return w
}

func TestEveryLoadNoticesStaleAndWrongBytes(t *testing.T) {
	w := alone(t)
	halves := workload("halves", kv.Info{DType: dtype.Float16, Shape: []int64{3000}}, kv.Info{DType: dtype.BFloat16})
	for _, work := range []Work{PushPull(20_000, 2), Exchange(20_000, 3), halves, named(t, "afd"), named(t, "embedding")} {
		l, err := work.start(w)
		require.NoError(t, err)
		const count = lookupLists + 1
		expect := func(want bool, when string) {
			right, err := l.right(count)
			require.NoError(t, err)
			require.Equal(t, want, right, "%s %s %s", work.test, work.workload, when)
		}
		require.NoError(t, l.refresh(count))
		expect(false, "before the run")
		require.NoError(t, l.run(count, measure.NewClock()))
		expect(true, "after it")
		last := w.buffers[len(w.buffers)-1].Bytes
		last[len(last)-1]++
		expect(false, "with a wrong byte")
		last[len(last)-1]--
		w.batches++
		expect(false, "with the bytes of the batch before")
		require.NoError(t, l.end())
		require.NoError(t, w.free())
	}
}

func TestAllReduceNoticesAWrongByteAndAMissingTerm(t *testing.T) {
	g, err := collective.Join(t.Context(), kv.Config{Token: "test", Scheduler: "127.0.0.1:0", Rank: new(0), Workers: 1})
	require.NoError(t, err)
	defer func() { require.NoError(t, g.Close()) }()
	for _, c := range []struct {
		workers int
		last    byte
		right   bool
	}{{1, 0, true}, {1, 1, false}, {2, 0, false}} {
		w := &worker{group: g, workers: c.workers, ctx: t.Context(), opts: Options{Memory: measure.Heap}}
		l, err := AllReduce(20_000).start(w)
		require.NoError(t, err)
		require.NoError(t, l.refresh(2))
		require.NoError(t, l.run(2, measure.NewClock()))
		w.buffers[0].Bytes[19_999] += c.last
		right, err := l.right(2)
		require.NoError(t, err)
		require.Equal(t, c.right, right, c)
	}
}

func TestSixteenBitSumsStayExactInTheLargestJob(t *testing.T) {
	for _, workers := range []int{1, 2, 3, kv.MaxWorkers} {
		var sums []int
		for place := range period {
			sums = append(sums, expected(dtype.BFloat16, place, 7, workers))
		}
		require.Positive(t, slices.Min(sums))
		require.LessOrEqual(t, slices.Max(sums), 256)
		require.Less(t, expected(dtype.Float32, period-1, 7, workers), 1<<24)
	}
}

func TestGarbageIsCollectedAndLeftOutOfTheAllocations(t *testing.T) {
	g, clock := startGarbage(), measure.NewClock()
	defer g.close()
	g.startClock(clock)
	g.burst(4 * liveScraps)
	runtime.GC()
	b := g.stopClock(clock)
	require.GreaterOrEqual(t, b.Garbage, 4*liveScraps*scrapSize)
	require.Positive(t, b.Collections)
	require.Less(t, b.Allocs, int64(1000))
}
