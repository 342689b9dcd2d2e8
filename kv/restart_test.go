package kv_test

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
)

func (j *job) regroup(ws []*kv.Worker, want ...int) {
	j.t.Helper()
	allSucceed(j.t, len(ws), func(i int) error {
		ranks, err := ws[i].Regroup(j.ctx)
		assert.Equal(j.t, want, ranks)
		return err
	})
}

// requireMean averages a multiple of each rank.
func (j *job) requireMean(ws ...*kv.Worker) {
	j.t.Helper()
	var sum float32
	tensors := make([]kv.Tensor, len(ws))
	for i, w := range ws {
		tensors[i], sum = ramp("round", 100_000, float32(6*(w.Rank()+1))), sum+float32(6*(w.Rank()+1))
	}
	allSucceed(j.t, len(ws), func(i int) error {
		return errors.Join(ws[i].PushPull(j.ctx, kv.Mean, tensors[i:i+1], tensors[i:i+1]), ws[i].Barrier(j.ctx))
	})
	for _, got := range tensors {
		requireSame(j.t, ramp("round", 100_000, sum/float32(len(ws))), got)
	}
}

func (j *job) joinAs(cfg kv.Config) *kv.Worker {
	j.t.Helper()
	w, err := kv.Join(j.ctx, cfg)
	require.NoError(j.t, err)
	closeAtEnd(j.t, w)
	return w
}

func TestARestartedWorkerTakesItsRankAgain(t *testing.T) {
	t.Parallel()
	j := startJob(t, 3, 2, kv.Config{})
	ws := j.join()
	j.requireMean(ws...)
	x := one(ramp("round", 100_000, 1))
	h, err := ws[0].StartPushPull(j.ctx, kv.Sum, x, x)
	require.NoError(t, errors.Join(err, ws[1].Close()))
	requireFailure(t, h.Wait(j.ctx), core.ErrPeerLeft, "worker 1")
	requireFailure(t, ws[2].Barrier(j.ctx), core.ErrPeerLeft, "worker 1")

	ws[1] = j.joinAs(j.cfg)
	assert.Equal(t, 1, ws[1].Rank())
	assert.Empty(t, ws[1].Members())
	require.NoError(t, ws[1].Push(j.ctx, kv.Set, ramp("the store works at once", 1, 1)))
	allSucceed(t, 3, func(rank int) (err error) {
		if rank != 1 {
			_, err = ws[rank].Regroup(j.ctx)
		}
		return errors.Join(err, ws[rank].Barrier(j.ctx))
	})
	j.requireMean(ws...)
}

func TestWorkersComeAndGoBetweenRounds(t *testing.T) {
	t.Parallel()
	j := startJob(t, 3, 2, kv.Config{MinWorkers: 1})
	ws := []*kv.Worker{j.joinAs(j.as(2))}
	j.requireMean(ws...)
	for _, rank := range []int{0, 1} {
		joiner := j.joinAs(j.as(rank))
		j.requireMean(ws...)
		_, err := joiner.Regroup(j.moment())
		require.ErrorIs(t, err, context.DeadlineExceeded)
		ws = slices.Insert(ws, rank, joiner)
		_, err = kv.Status(j.ctx, j.cfg) // The scheduler has now read the joiner's wish.
		require.NoError(t, err)
		j.regroup(ws, [][]int{{0, 2}, {0, 1, 2}}[rank]...)
		j.requireMean(ws...)
	}
	require.NoError(t, ws[0].Close())
	j.regroup(ws[1:], 1, 2)
	j.requireMean(ws[1:]...)
	requireFailure(t, ws[1].Exchange(j.ctx, kv.Exchange{Send: one(ramp("x", 1, 1))}), core.ErrInvalid, "needs all 3 workers")
}

func TestRegroupingEndsTheOthersWaits(t *testing.T) {
	t.Parallel()
	j, ws, rs := startExchanges(t, 2, 1, kv.Config{})
	x := one(ramp("x", 3, 1))
	exchange := j.begin(ws[0], x, one(blank(x[0])))
	var regrouping sync.WaitGroup
	regrouping.Go(func() { j.regroup(ws[1:], 0, 1) })
	requireFailure(t, ws[0].PushPull(j.ctx, kv.Sum, x, one(blank(x[0]))), kv.ErrRegrouping, "worker 1 is regrouping")
	requireFailure(t, ws[0].Barrier(j.ctx), kv.ErrRegrouping, "worker 1 is regrouping")
	j.regroup(ws[:1], 0, 1)
	regrouping.Wait()
	j.requireMean(ws...)

	allSucceed(t, 2, func(rank int) error { return ws[rank].Exchange(j.ctx, kv.Exchange{Send: one(ramp("new", 1, 1))}) })
	for _, q := range j.batch(rs[0]) {
		assert.Equal(t, "new", q.Tensors[0].Key)
		require.NoError(t, q.Respond(j.ctx))
	}
	requireFailure(t, exchange.Wait(j.ctx), kv.ErrRegrouping)
}

func TestRegroupingGivesUpOnAWorkerThatHasFinished(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 1, kv.Config{})
	j.cfg.JoinTimeout = 2 * time.Second
	ws := j.join()
	require.NoError(t, ws[1].Close())
	_, err := ws[0].Regroup(j.ctx)
	requireFailure(t, err, kv.ErrJoinTimeout, "worker 1")
}

func TestARoundThatTimesOutNamesWhoIsMissing(t *testing.T) {
	t.Parallel()
	j := startJob(t, 4, 2, kv.Config{RoundTimeout: 200 * time.Millisecond})
	ws := j.join()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		x := one(ramp(time.Now().String(), 300_001, 1))
		h, err := ws[2].StartPushPull(j.ctx, kv.Sum, x, one(blank(x[0])))
		require.NoError(t, err)
		err = ws[0].PushPull(j.ctx, kv.Sum, x, one(blank(x[0])))
		for _, err := range []error{err, h.Wait(j.ctx)} {
			assert.ErrorContains(t, err, `on key "`+x[0].Key+`" for worker 1, worker 3: the round timeout of 200ms`)
		}
		assert.ErrorIs(t, err, context.DeadlineExceeded)
	}, time.Minute, time.Millisecond) // A busy machine may not answer in time.
}

func TestTheSchedulerCanRestart(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 2, kv.Config{})
	ws, x := j.join(), ramp("x", 300_001, 1)
	j.requireMean(ws...)
	restart := func() {
		cfg := j.cfg
		cfg.Listen = cfg.Scheduler
		var err error
		j.scheduler, err = kv.StartScheduler(j.ctx, cfg, 2, 2)
		require.NoError(t, err)
		closeAtEnd(t, j.scheduler)
	}
	require.ErrorIs(t, ws[0].Barrier(j.moment()), context.DeadlineExceeded)
	require.NoError(t, j.scheduler.Close())

	allSucceed(t, 2, func(rank int) error {
		return errors.Join(ws[rank].Push(j.ctx, kv.Add, x), ws[rank].PushPull(j.ctx, kv.Sum, one(x), one(blank(x))))
	})
	var waiting sync.WaitGroup
	waiting.Go(func() { assert.NoError(t, ws[1].Barrier(j.ctx)) })
	restart()
	waiting.Wait()
	j.requireMean(ws...)
	j.requireStored(j.visit(), ramp("x", 300_001, 2))

	require.NoError(t, errors.Join(j.scheduler.Close(), ws[1].Close()))
	restart()
	require.Eventually(t, func() bool { s, err := kv.Status(j.ctx, j.cfg); return err == nil && s.WorkersPresent == 1 }, time.Minute, time.Millisecond)
	ws[1] = j.joinAs(j.cfg)
	j.regroup(ws, 0, 1)
	j.requireMean(ws...)
}

// A breaker passes connections on, and breaks each after a random number of bytes while it is on.
type breaker struct {
	on     atomic.Bool
	breaks atomic.Int64
}

func (b *breaker) start(t *testing.T, target func() string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var running sync.WaitGroup
	t.Cleanup(func() { _ = listener.Close(); running.Wait() })
	random := rand.New(rand.NewPCG(1, 2))
	running.Go(func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far, err := net.Dial("tcp", target())
			if !assert.NoError(t, err) {
				return
			}
			for pair, limit := range map[[2]net.Conn]int64{{far, near}: 200_000 + random.Int64N(3<<20), {near, far}: 2000 + random.Int64N(3000)} {
				running.Go(func() {
					if _, err := io.CopyN(pair[0], pair[1], limit); err == nil && b.on.Load() {
						b.breaks.Add(1)
					} else if err == nil {
						_, _ = io.Copy(pair[0], pair[1])
					}
					_, _ = near.Close(), far.Close()
				})
			}
		}
	})
	return listener.Addr().String()
}

func TestAPushOverBreakingConnectionsIsAppliedOnce(t *testing.T) {
	t.Parallel()
	var b breaker
	var server atomic.Pointer[kv.Service]
	through := b.start(t, func() string { return server.Load().Addr() })
	j := startScheduler(t, 1, 1, kv.Config{})
	cfg := j.cfg
	cfg.Advertise, cfg.Listen = through, "127.0.0.1:0"
	s, err := kv.StartServer(j.ctx, cfg)
	require.NoError(t, err)
	closeAtEnd(t, s)
	server.Store(s)

	const pushes = 100
	c, table, ones := j.visit(), kv.Table{Key: "t", Width: 4}, slices.Repeat([]float32{1}, 300_000)
	b.on.Store(true)
	for range pushes {
		large, err := c.StartPush(j.ctx, kv.Add, kv.Wrap("large", ones), kv.Wrap("small", ones[:2]))
		require.NoError(t, errors.Join(err, c.StepRows(j.ctx, table, kv.SGD(1), []uint64{5}, ones[:4]), large.Wait(j.ctx)))
	}
	b.on.Store(false)
	assert.Greater(t, b.breaks.Load(), int64(20))
	j.requireStored(c, kv.Wrap("large", slices.Repeat([]float32{pushes}, len(ones))))
	j.requireStored(c, kv.Wrap("small", []float32{pushes, pushes}))
	assert.Equal(t, []float32{-pushes, -pushes, -pushes, -pushes}, j.rows(c, table, 5))
}

func TestLaunchersGiveRanksAndSizes(t *testing.T) {
	t.Parallel()
	j := startScheduler(t, 0, 0, kv.Config{})
	launched := func(count int) func(kv.Config) kv.Config {
		return func(cfg kv.Config) kv.Config {
			cfg.Launch, cfg.Rank = &kv.Launch{Rank: *cfg.Rank, Count: count}, nil
			return cfg
		}
	}
	startRanks(j, 2, func(ctx context.Context, cfg kv.Config) (*kv.Service, error) {
		return kv.StartServer(ctx, launched(2)(cfg))
	})
	for _, count := range []int{3, 2} {
		ws := startRanks(j, count, func(ctx context.Context, cfg kv.Config) (*kv.Worker, error) {
			return kv.Join(ctx, launched(count)(cfg))
		})
		j.requireMean(ws...)
		_, err := kv.Join(j.ctx, launched(4)(j.as(3)))
		requireFailure(t, err, core.ErrRefused, "the launcher started 4 workers")
		for rank, w := range ws {
			assert.Equal(t, []int{rank, count, 2}, []int{w.Rank(), w.Workers(), w.Servers()})
			require.NoError(t, w.Close())
		}
	}
}
