// Package apitest tests package kv's Go API over each provider, which kv itself may not import.
package apitest

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/providers/all"
)

// A job has all its roles in this process.
type job struct {
	t       testing.TB
	ctx     context.Context
	cfg     kv.Config
	workers []*kv.Worker

	responder *kv.Responder // one of the servers
}

// start makes a job with one worker for each provider named.
func start(t testing.TB, cfg kv.Config, servers int, providers ...string) *job {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	cfg.Token, cfg.Providers = "test", all.Providers()
	closeAtEnd := func(role interface{ Close() error }, err error) error {
		if err == nil {
			t.Cleanup(func() { require.NoError(t, role.Close()) })
		}
		return err
	}
	scheduler, err := kv.StartScheduler(ctx, cfg, len(providers), servers)
	require.NoError(t, closeAtEnd(scheduler, err))
	cfg.Scheduler = scheduler.Addr()
	j := &job{t: t, ctx: ctx, cfg: cfg, workers: make([]*kv.Worker, len(providers))}
	var roles errgroup.Group
	roles.Go(func() (err error) {
		j.responder, err = kv.StartResponder(ctx, cfg)
		return closeAtEnd(j.responder, err)
	})
	for range servers - 1 {
		roles.Go(func() error { return closeAtEnd(kv.StartServer(ctx, cfg)) })
	}
	for rank, name := range providers {
		own := cfg
		own.Rank, own.Providers = &rank, slices.DeleteFunc(all.Providers(), func(p core.Provider) bool { return p.Name() != name })
		roles.Go(func() (err error) {
			j.workers[rank], err = kv.Join(ctx, own)
			return closeAtEnd(j.workers[rank], err)
		})
	}
	require.NoError(t, roles.Wait())
	for rank, name := range providers {
		require.Equal(t, []string{name}, j.workers[rank].Stats().Providers)
	}
	return j
}

// ramp is a multiple of a vector in which no two nearby parts are alike.
func (j *job) ramp(rank int, pooled bool, length, scale int) []kv.Tensor {
	tensor := kv.Wrap(fmt.Sprint("w", length), make([]int32, length))
	if pooled {
		var err error
		tensor, err = j.workers[rank].Alloc(tensor.Key, dtype.Int32, int64(length))
		require.NoError(j.t, err)
		j.t.Cleanup(func() { require.NoError(j.t, tensor.Free()) })
	}
	values := kv.Values[int32](tensor)
	for i := range values {
		values[i] = int32((i + 1) * scale)
	}
	return []kv.Tensor{tensor}
}

func (j *job) requireRamp(got []kv.Tensor, scale int) {
	j.t.Helper()
	for i, value := range kv.Values[int32](got[0]) {
		if value != int32((i+1)*scale) {
			require.Failf(j.t, "wrong value", "%s has %d at %d, not %d", got[0].Key, value, i, (i+1)*scale)
		}
	}
}

// round allocates nothing, if the library does not.
func (j *job) round(in, out [][]kv.Tensor) {
	var handles [32]kv.Handle
	var err error
	for rank := 0; rank < len(j.workers) && err == nil; rank++ {
		handles[rank], err = j.workers[rank].StartPushPull(j.ctx, kv.Sum, in[rank], out[rank])
	}
	for rank := 0; rank < len(j.workers) && err == nil; rank++ {
		err = handles[rank].Wait(j.ctx)
	}
	if err != nil {
		require.NoError(j.t, err)
	}
}

func (j *job) server() kv.ServerStatus {
	status, err := kv.Status(j.ctx, j.cfg)
	require.NoError(j.t, err)
	require.NoError(j.t, status.Servers[0].Err)
	return status.Servers[0]
}
