package apitest

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/providers/all"
)

// checkPaths moves tensors on both sides of each size at which the way changes,
// between each kind of memory.
func checkPaths(j *job) {
	for _, length := range []int{0, 1, 512, 513, 2 << 10, 2<<10 + 1, 8 << 10, 8<<10 + 1, 600_001} {
		// The bits say whether the first worker's input, its output and the others' tensors are in the pool.
		for memory := range 8 {
			var in, out [][]kv.Tensor
			for rank := range j.workers {
				in = append(in, j.ramp(rank, rank == 0 && memory&1 != 0 || rank > 0 && memory&4 != 0, length, 1<<rank))
			}
			out = append(append(out, j.ramp(0, memory&2 != 0, length, 0)), in[1:]...)
			j.round(in, out)
			sum := 1<<len(j.workers) - 1
			for _, got := range out {
				j.requireRamp(got, sum)
			}
			require.NoError(j.t, j.workers[0].Push(j.ctx, kv.Set, in[0]...))
			require.NoError(j.t, j.workers[1].Push(j.ctx, kv.Add, in[1]...))
			require.NoError(j.t, j.workers[0].Pull(j.ctx, out[0]...))
			j.requireRamp(out[0], sum+1)
		}
	}
}

func TestPaths(t *testing.T) {
	for _, providers := range [][]string{{"shm", "shm"}, {"tcp", "tcp"}, {"shm", "tcp"}, {"tcp", "shm", "shm"}} {
		t.Run(strings.Join(providers, ","), func(t *testing.T) { checkPaths(start(t, kv.Config{}, 2, providers...)) })
	}
}

func TestARoundOverShmTouchesEachBufferOnceWhereItLies(t *testing.T) {
	const length = 3 << 20
	j := start(t, kv.Config{}, 1, "shm", "shm")
	tensors := [][]kv.Tensor{j.ramp(0, true, length, 1), j.ramp(1, true, length, 2)}
	j.round(tensors, tensors)
	j.requireRamp(tensors[0], 3)
	server := j.server()
	require.Equal(t, fabric.Stats{Borrowed: 4 * 4 * length}, server.Transport)
	require.Zero(t, server.Pool.Slabs.Held+server.Pool.Extents.Held)
	require.Zero(t, j.workers[0].Stats().Transport)
}

// unmapping is a provider whose links cannot map their peer's pool.
type unmapping struct{ core.Provider }

type unmappingEndpoint struct{ core.Endpoint }

type mappingLink interface {
	core.Link
	core.Polled
	core.Mapper
}

type unmappingLink struct{ mappingLink }

func (p unmapping) Open(env core.Env) (core.Endpoint, error) {
	e, err := p.Provider.Open(env)
	return unmappingEndpoint{e}, err
}

func (e unmappingEndpoint) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	link, err := e.Endpoint.Connect(ctx, m)
	if err != nil {
		return nil, err
	}
	return unmappingLink{link.(mappingLink)}, nil
}

func (unmappingLink) Map(core.Place, int) ([]byte, error) { return nil, errors.New("no address space") }

func TestAPullOverShmIsCopiedOnceUnlessThePoolCannotBeMapped(t *testing.T) {
	const length = 1 << 20
	j := start(t, kv.Config{}, 1, "shm")
	require.NoError(t, j.workers[0].Push(j.ctx, kv.Set, j.ramp(0, true, length, 3)...))
	shm := all.Providers()[0]
	for provider, want := range map[core.Provider]fabric.Stats{shm: {Mapped: 4 * length}, unmapping{shm}: {Streamed: 4 * length}} {
		cfg, got := j.cfg, j.ramp(0, false, length, 0)
		cfg.Providers = []core.Provider{provider}
		c, err := kv.Visit(j.ctx, cfg)
		require.NoError(t, err)
		require.NoError(t, c.Pull(j.ctx, got...))
		j.requireRamp(got, 3)
		stats := c.Stats().Transport
		require.Equal(t, want, fabric.Stats{Mapped: stats.Mapped, Streamed: stats.Streamed})
		require.NoError(t, c.Close())
	}
}

// checkCancel cancels a round that cannot finish, and has the server carry on.
func checkCancel(t *testing.T, provider string, pooled, quarantined bool) {
	const length = 100_000
	j := start(t, kv.Config{}, 1, provider, provider)
	given := j.ramp(0, pooled, length, 1)
	h, err := j.workers[0].StartPushPull(j.ctx, kv.Sum, given, given)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(j.ctx)
	cancel()
	err = h.Wait(ctx)
	require.ErrorIs(t, err, context.Canceled)
	require.Equal(t, quarantined, errors.Is(err, core.ErrQuarantined))

	_, err = j.workers[0].List(j.ctx) // Its answer follows the cancellation.
	require.NoError(t, err)
	late := j.ramp(1, pooled, length, 2)
	require.ErrorIs(t, j.workers[1].PushPull(j.ctx, kv.Sum, late, late), kv.ErrAbandoned)
	tensors := [][]kv.Tensor{j.ramp(0, pooled, length, 4), late}
	j.round(tensors, tensors)
	j.requireRamp(late, 6)
	j.requireRamp(given, 1)
}

func TestOnlyMappedMemoryIsQuarantined(t *testing.T) {
	checkCancel(t, "shm", true, true)
	checkCancel(t, "shm", false, false)
	checkCancel(t, "tcp", true, false)
}

func TestARoundInOrdinaryMemoryIsCopiedOnceEachWayUnlessThePoolCannotBeMapped(t *testing.T) {
	const length = 1 << 20
	shm := all.Providers()[0]
	for provider, want := range map[core.Provider]fabric.Stats{shm: {Mapped: 8 * length}, unmapping{shm}: {Streamed: 8 * length}} {
		j := start(t, kv.Config{}, 2, "shm")
		cfg, tensors := j.cfg, j.ramp(0, false, length, 3)
		require.NoError(t, j.workers[0].Close())
		cfg.Providers = []core.Provider{provider}
		w, err := kv.Join(j.ctx, cfg)
		require.NoError(t, err)
		require.NoError(t, w.PushPull(j.ctx, kv.Sum, tensors, tensors))
		j.requireRamp(tensors, 3)
		stats := w.Stats().Transport
		require.Equal(t, want, fabric.Stats{Mapped: stats.Mapped, Streamed: stats.Streamed &^ 3}) // A server may fetch one byte to confirm the result.
		require.NoError(t, w.Close())
	}
}
