package kv_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

func TestAllocWaitsForRoom(t *testing.T) {
	j := startJob(t, 1, 1, kv.Config{PoolLimit: 4 << 20})
	c := j.visit()
	first, err := c.Alloc("a", dtype.Uint8, 3<<20)
	require.NoError(t, err)
	_, err = c.Alloc("b", dtype.Uint8, 3<<20)
	requireFailure(t, err, core.ErrPoolLimit, `"b"`)

	brief, cancel := context.WithTimeout(j.ctx, time.Millisecond)
	defer cancel()
	_, err = c.AllocWait(brief, "b", dtype.Uint8, 3<<20)
	require.ErrorIs(t, err, context.DeadlineExceeded)

	waits := c.Stats().Pool.Waits
	allSucceed(t, 2, func(rank int) error {
		if rank == 0 {
			assert.Eventually(t, func() bool { return c.Stats().Pool.Waits > waits }, time.Minute, time.Millisecond)
			return first.Free()
		}
		second, err := c.AllocWait(j.ctx, "b", dtype.Uint8, 3<<20)
		if err != nil {
			return err
		}
		return second.Free()
	})
}

func TestRegisteredMemory(t *testing.T) {
	j := startJob(t, 1, 1, kv.Config{})
	c, want := j.visit(), ramp("w", 1<<18, 1)
	mem, err := unix.Mmap(-1, 0, len(want.Data), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	copy(mem, want.Data)
	own, err := c.Register(kv.Tensor{Info: want.Info, Data: mem})
	require.NoError(t, err)
	_, err = c.Register(own)
	requireFailure(t, err, core.ErrInvalid, "needs no registering")
	require.NoError(t, c.Push(j.ctx, kv.Set, own))
	j.requireStored(c, want)

	require.NoError(t, own.Free())
	require.NoError(t, unix.Munmap(mem))
	require.ErrorIs(t, c.Push(j.ctx, kv.Set, own), core.ErrFreed)
	require.ErrorIs(t, own.Free(), core.ErrFreed)
}

func TestDebugModeNamesALeak(t *testing.T) {
	j := startJob(t, 1, 1, kv.Config{DebugPool: true})
	c, err := kv.Visit(j.ctx, j.cfg)
	require.NoError(t, err)
	require.NoError(t, c.Push(j.ctx, kv.Set, ramp("w", 1<<18, 1)), "what a server stores is no leak")
	leaked, err := c.Alloc("leaked", dtype.Uint8, 100)
	require.NoError(t, err)
	requireFailure(t, c.Close(), core.ErrLeak, "never freed: 1, of 100 B", "TestDebugModeNamesALeak")
	require.NoError(t, leaked.Free())
}
