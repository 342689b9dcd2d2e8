package kv_test

import (
	"context"
	"encoding/binary"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// This package names no provider, so its tests go over TCP. Those of apps/kvserver cover the others.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A job is a scheduler and its servers, in this process.
type job struct {
	t         testing.TB
	ctx       context.Context
	cfg       kv.Config
	workers   int
	scheduler *kv.Service
	servers   []*kv.Service
}

func startScheduler(t testing.TB, workers, servers int, cfg kv.Config) *job {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	t.Cleanup(cancel)
	cfg.Token = "test"
	scheduler, err := kv.StartScheduler(ctx, cfg, workers, servers)
	require.NoError(t, err)
	closeAtEnd(t, scheduler)
	cfg.Scheduler = scheduler.Addr()
	return &job{t: t, ctx: ctx, cfg: cfg, workers: workers, scheduler: scheduler}
}

func startJob(t testing.TB, workers, servers int, cfg kv.Config) *job {
	j := startScheduler(t, workers, servers, cfg)
	j.servers = startRanks(j, servers, kv.StartServer)
	return j
}

type closer interface{ Close() error }

func closeAtEnd(t testing.TB, c closer) { t.Cleanup(func() { require.NoError(t, c.Close()) }) }

func startRanks[P closer](j *job, count int, start func(context.Context, kv.Config) (P, error)) []P {
	started := make([]P, count)
	for rank, err := range atOnce(count, func(rank int) (err error) {
		started[rank], err = start(j.ctx, j.as(rank))
		return err
	}) {
		require.NoError(j.t, err)
		closeAtEnd(j.t, started[rank])
	}
	return started
}

func (j *job) as(rank int) kv.Config {
	cfg := j.cfg
	cfg.Rank = &rank
	return cfg
}

func (j *job) join() []*kv.Worker { return startRanks(j, j.workers, kv.Join) }

func (j *job) visit() *kv.Client { return startRanks(j, 1, kv.Visit)[0] }

// atOnce calls f for each rank, each on its own goroutine.
func atOnce(count int, f func(rank int) error) []error {
	errs := make([]error, count)
	var group sync.WaitGroup
	for rank := range count {
		group.Go(func() { errs[rank] = f(rank) })
	}
	group.Wait()
	return errs
}

func allSucceed(t testing.TB, count int, f func(rank int) error) {
	t.Helper()
	for rank, err := range atOnce(count, f) {
		require.NoError(t, err, "rank %d", rank)
	}
}

// ramp is a vector whose sums are exact, and in which no two nearby parts are alike.
func ramp(key string, length int, scale float32) kv.Tensor {
	values := make([]float32, length)
	for i := range values {
		values[i] = float32(i%1009+1) * scale
	}
	return kv.Wrap(key, values)
}

func halves(key string, t dtype.Type, bits ...uint16) kv.Tensor {
	data, _ := binary.Append(nil, binary.LittleEndian, bits)
	return kv.Tensor{Info: kv.Info{Key: key, DType: t, Shape: []int64{int64(len(bits))}}, Data: data}
}

func blank(like kv.Tensor) kv.Tensor {
	return kv.Tensor{Info: like.Info, Data: make([]byte, len(like.Data))}
}

// requireStored compares without printing megabytes.
func (j *job) requireStored(c *kv.Client, want kv.Tensor) {
	j.t.Helper()
	got := blank(want)
	require.NoError(j.t, c.Pull(j.ctx, got))
	requireSame(j.t, want, got)
}

func requireSame(t testing.TB, want, got kv.Tensor) {
	t.Helper()
	require.True(t, string(want.Data) == string(got.Data), "key %q of %d bytes has other values", want.Key, len(want.Data))
}

func requireFailure(t testing.TB, err, kind error, texts ...string) {
	t.Helper()
	require.ErrorIs(t, err, kind)
	for _, text := range texts {
		require.ErrorContains(t, err, text)
	}
}

func one(t kv.Tensor) []kv.Tensor { return []kv.Tensor{t} }

// lengths are in float32: empty, inline, one part, and several with a ragged end.
var lengths = []int{0, 1, 8 << 10, 8<<10 + 1, 16<<10 + 1, 300_001, 3<<20 + 5}
