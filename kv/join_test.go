package kv_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
)

func freeAddr(t *testing.T) string {
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, l.Close())
	return l.Addr().String()
}

func TestRolesStartInAnyOrder(t *testing.T) {
	t.Parallel()
	for _, order := range []string{"wsS", "wSs", "swS", "sSw", "Sws", "Ssw"} {
		addr := freeAddr(t)
		cfg := kv.Config{Scheduler: addr, Token: "test"}
		started := make([]closer, len(order))
		allSucceed(t, len(order), func(i int) (err error) {
			time.Sleep(time.Duration(i) * 30 * time.Millisecond)
			switch order[i] {
			case 'S':
				started[i], err = kv.StartScheduler(t.Context(), kv.Config{Listen: addr, Token: "test"}, 1, 1)
			case 's':
				started[i], err = kv.StartServer(t.Context(), cfg)
			default:
				var w *kv.Worker
				if w, err = kv.Join(t.Context(), cfg); err == nil {
					started[i], err = w, w.PushPull(t.Context(), kv.Sum, one(ramp("w", 1, 1)), one(ramp("w", 1, 1)))
				}
			}
			return err
		})
		for _, process := range started {
			require.NoError(t, process.Close())
		}
	}
}

func TestASchedulerThatHangsUpIsTriedAgain(t *testing.T) {
	t.Parallel()
	proxy, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	addr, started := proxy.Addr().String(), make([]closer, 2)
	allSucceed(t, 2, func(i int) (err error) {
		if i == 0 {
			started[i], err = kv.Visit(t.Context(), kv.Config{Scheduler: addr, Token: "test"})
			return err
		}
		for range 3 {
			if conn, err := proxy.Accept(); err == nil {
				_ = conn.Close()
			}
		}
		_ = proxy.Close()
		started[i], err = kv.Serve(t.Context(), kv.Config{Listen: addr, Token: "test"}, 1)
		return err
	})
	for _, process := range started {
		require.NoError(t, process.Close())
	}
}

func TestFreeRanksAreHandedOut(t *testing.T) {
	t.Parallel()
	j := startJob(t, 3, 1, kv.Config{})
	ranks := make([]int, 3)
	for i, w := range startRanks(j, 3, func(ctx context.Context, cfg kv.Config) (*kv.Worker, error) {
		if *cfg.Rank != 1 {
			cfg.Rank = nil
		}
		return kv.Join(ctx, cfg)
	}) {
		ranks[i] = w.Rank()
		require.Equal(t, 3, w.Workers())
	}
	require.Equal(t, 1, ranks[1])
	require.ElementsMatch(t, []int{0, 1, 2}, ranks)
}

func TestRanksThatAreNotFree(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 1, kv.Config{})
	workers := j.join()
	_, err := kv.Join(j.ctx, j.as(1))
	requireFailure(t, err, core.ErrRefused, "worker rank 1 is already taken", "--rank")
	_, err = kv.Join(j.ctx, j.as(2))
	requireFailure(t, err, core.ErrInvalid, "ranks 0 to 1")
	_, err = kv.StartServer(j.ctx, j.as(0))
	requireFailure(t, err, core.ErrRefused, "server rank 0 is already taken")
	_, err = kv.StartServer(j.ctx, j.cfg)
	requireFailure(t, err, core.ErrRefused, "already has all of its 1 servers")
	j.requireRound(workers, kv.Sum, ramp("w", 9, 2), ramp("w", 9, 1), ramp("w", 9, 1))
}

func TestOneSetOfWorkersFollowsAnother(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 2, kv.Config{})
	for set := range 20 {
		workers := j.join()
		j.requireRound(workers, kv.Sum, ramp("w", 70_000+set, 2), ramp("w", 70_000+set, 1), ramp("w", 70_000+set, 1))
		require.NoError(t, workers[0].Push(j.ctx, kv.Add, ramp("kept", 2, 1)))
		allSucceed(t, 2, func(rank int) error { return workers[rank].Close() })
	}
	j.requireStored(j.visit(), ramp("kept", 2, 20))
}

func TestAJoinTimeoutSaysWhoIsMissing(t *testing.T) {
	t.Parallel()
	const timeout = 500 * time.Millisecond
	j := startJob(t, 3, 1, kv.Config{})
	j.cfg.JoinTimeout = timeout
	_, err := kv.Join(j.ctx, j.as(1))
	requireFailure(t, err, kv.ErrJoinTimeout, "2 of 3 workers never joined: worker 0, worker 2")

	j = startScheduler(t, 1, 2, kv.Config{JoinTimeout: 2 * timeout})
	j.cfg.JoinTimeout = time.Minute
	_, err = kv.StartServer(j.ctx, j.as(0))
	requireFailure(t, err, kv.ErrJoinTimeout, "1 of 2 servers never joined: server 1")
	requireFailure(t, j.scheduler.Wait(j.ctx), kv.ErrJoinTimeout, "server 1")

	addr := freeAddr(t)
	_, err = kv.Visit(j.ctx, kv.Config{Scheduler: addr, Token: "test", JoinTimeout: timeout})
	requireFailure(t, err, kv.ErrJoinTimeout, "the scheduler", addr, "connection refused")
}

func TestBadSettings(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 1, kv.Config{})
	for text, change := range map[string]func(*kv.Config){
		"HOST:PORT":                 func(c *kv.Config) { c.Scheduler = "node0" },
		"not the scheduler":         func(c *kv.Config) { c.Scheduler = j.servers[0].Addr() },
		`belongs to job "default"`:  func(c *kv.Config) { c.Job = "other" },
		"token differs":             func(c *kv.Config) { c.Token = "other" },
		"give --interface one of: ": func(c *kv.Config) { c.Interface = "nosuch0" },
	} {
		cfg := j.cfg
		change(&cfg)
		_, err := kv.Join(j.ctx, cfg)
		require.ErrorContains(t, err, text)
	}
	_, err := kv.StartScheduler(j.ctx, j.cfg, -1, 1)
	require.ErrorIs(t, err, core.ErrInvalid)
}

func TestNobodyPassesABarrierEarly(t *testing.T) {
	t.Parallel()
	j := startJob(t, 4, 1, kv.Config{})
	workers := j.join()
	var arrived, early atomic.Int32
	allSucceed(t, len(workers), func(rank int) error {
		for n := range int32(50) {
			arrived.Add(1)
			if err := workers[rank].Barrier(j.ctx); err != nil {
				return err
			}
			if arrived.Load() < 4*(n+1) {
				early.Add(1)
			}
		}
		return nil
	})
	require.Zero(t, early.Load())
}

func TestCompareKeys(t *testing.T) {
	t.Parallel()
	j := startJob(t, 2, 1, kv.Config{})
	workers := j.join()
	compare := func(lists ...[]kv.Info) []error {
		return atOnce(2, func(rank int) error { return workers[rank].CompareKeys(j.ctx, lists[rank]...) })
	}
	a, b, c := ramp("a", 1, 1).Info, ramp("b", 1, 1).Info, ramp("c", 1, 1).Info
	for text, errs := range map[string][]error{
		`worker 0 has key "b" as float32[1], where worker 1 has key "b" as float32[2]`: compare([]kv.Info{a, b, c}, []kv.Info{c, ramp("b", 2, 1).Info, a}),
		`worker 0 has key "b" as float32[1], where worker 1 has key "c"`:               compare([]kv.Info{a, b, c}, []kv.Info{a, c}),
		`worker 0 has no further key, where worker 1 has key "b"`:                      compare([]kv.Info{a}, []kv.Info{a, b}),
		`worker 0 has key "a" as float32[1], where worker 1 has no further key`:        compare([]kv.Info{a}, nil),
	} {
		for _, err := range errs {
			requireFailure(t, err, kv.ErrMismatch, text)
		}
	}
	require.Equal(t, []error{nil, nil}, compare([]kv.Info{a, b, c}, []kv.Info{c, a, b}))
}
