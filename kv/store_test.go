package kv_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

func TestPushAddsAndSets(t *testing.T) {
	t.Parallel()
	for _, servers := range []int{1, 3} {
		j := startJob(t, 1, servers, kv.Config{})
		writer, reader := j.visit(), j.visit()
		for _, length := range lengths {
			key := fmt.Sprint("w", length)
			require.NoError(t, writer.Push(j.ctx, kv.Add, ramp(key, length, 1)))
			require.NoError(t, reader.Push(j.ctx, kv.Add, ramp(key, length, 2)))
			j.requireStored(reader, ramp(key, length, 3))
			require.NoError(t, writer.Push(j.ctx, kv.Set, ramp(key, length, 7)))
			j.requireStored(reader, ramp(key, length, 7))
		}
	}
}

func TestConcurrentPushesAllCount(t *testing.T) {
	t.Parallel()
	const clients, pushes, length = 4, 10, 200_000
	j := startJob(t, clients, 2, kv.Config{})
	workers := j.join()
	allSucceed(t, 2*clients, func(i int) (err error) {
		for n := 0; n < pushes && err == nil; n++ {
			err = workers[i/2].Push(j.ctx, kv.Add, ramp("large", length, 1), ramp("small", 3, 1))
		}
		return err
	})
	j.requireStored(workers[0].Client, ramp("large", length, 2*clients*pushes))
	j.requireStored(workers[0].Client, ramp("small", 3, 2*clients*pushes))
}

func TestCallsOnAKeyKeepTheirOrder(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{})
	c := j.visit()
	for _, length := range []int{4, 500_000} {
		key := fmt.Sprint(length)
		var handles []kv.Handle
		var seen []kv.Tensor
		for range 5 {
			push, err := c.StartPush(j.ctx, kv.Add, ramp(key, length, 1))
			require.NoError(t, err)
			seen = append(seen, ramp(key, length, 0))
			pull, err := c.StartPull(j.ctx, seen[len(seen)-1])
			require.NoError(t, err)
			handles = append(handles, pull, push)
		}
		for _, h := range handles {
			require.NoError(t, h.Wait(j.ctx))
		}
		for i, got := range seen {
			requireSame(t, ramp(key, length, float32(i+1)), got)
		}
		requireFailure(t, handles[0].Wait(j.ctx), core.ErrInvalid, "already been waited for")
	}
	require.ErrorIs(t, kv.Handle{}.Wait(j.ctx), core.ErrInvalid)
}

func TestStoredHalvesAreRoundedOnce(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 1, kv.Config{})
	c := j.visit()
	require.NoError(t, c.Push(j.ctx, kv.Add, halves("b", dtype.BFloat16, 0x4380))) // 256
	for range 8 {
		require.NoError(t, c.Push(j.ctx, kv.Add, halves("b", dtype.BFloat16, 0x3F80))) // 1
	}
	j.requireStored(c, halves("b", dtype.BFloat16, 0x4384)) // 264

	require.NoError(t, c.Push(j.ctx, kv.Set, halves("b", dtype.BFloat16, 0x3F80)))
	require.NoError(t, c.Push(j.ctx, kv.Add, halves("b", dtype.BFloat16, 0x3F80)))
	j.requireStored(c, halves("b", dtype.BFloat16, 0x4000)) // 2
}

func TestAMismatchChangesNoKey(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 3, kv.Config{})
	const large = 400_000
	require.NoError(t, j.visit().Push(j.ctx, kv.Add, ramp("a", large, 1), ramp("b", 6, 1)))
	for other, text := range map[*kv.Tensor]string{
		new(ramp("b", large, 1)):                    "float32[400000]",
		new(kv.Wrap("b", make([]float32, 6), 2, 3)): "float32[2, 3]",
		new(kv.Wrap("b", make([]int32, 6))):         "int32[6]",
	} {
		c := j.visit()
		for _, mode := range []kv.PushMode{kv.Add, kv.Set} {
			err := c.Push(j.ctx, mode, ramp("a", large, 5), ramp("new", large, 1), *other)
			requireFailure(t, err, kv.ErrMismatch, `"b"`, "float32[6]", text)
			require.NotErrorIs(t, err, kv.ErrPartial)
			requireFailure(t, c.CheckPush(j.ctx, mode, other.Info), kv.ErrMismatch, text)
		}
		requireFailure(t, c.Pull(j.ctx, *other), kv.ErrMismatch, text)
		j.requireStored(c, ramp("a", large, 1))
		j.requireStored(c, ramp("b", 6, 1))
		infos, err := c.List(j.ctx)
		require.NoError(t, err)
		require.Len(t, infos, 2)
	}
}

func TestUnknownKey(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{})
	c := j.visit()
	for _, length := range lengths {
		requireFailure(t, c.Pull(j.ctx, ramp("no\nsuch", length, 1)), kv.ErrUnknownKey, `"no\nsuch"`)
	}
	_, err := c.Stat(j.ctx, "no\nsuch")
	require.ErrorIs(t, err, kv.ErrUnknownKey)
}

func TestOtherTypesAreStoredButNotSummed(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 2, kv.Config{})
	c := j.visit()
	mask := kv.Tensor{Info: kv.Info{Key: "mask", DType: dtype.Float8E5M2, Shape: []int64{3}}, Data: []byte{1, 2, 3}}
	require.NoError(t, c.Push(j.ctx, kv.Add, mask))
	requireFailure(t, c.Push(j.ctx, kv.Add, mask), core.ErrInvalid, "cannot be summed", "--set")
	j.requireStored(c, mask)
	mask.Data[0] = 9
	require.NoError(t, c.Push(j.ctx, kv.Set, mask))
	j.requireStored(c, mask)
}

func TestManyKeysInOneCall(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 3, kv.Config{})
	c := j.visit()
	var tensors, pulled []kv.Tensor
	var want []kv.Info
	for i := range 10_000 {
		tensor := ramp(fmt.Sprintf("layer %05d/é\x00", i), i%300, float32(i%7))
		tensors, pulled, want = append(tensors, tensor), append(pulled, blank(tensor)), append(want, tensor.Info)
	}
	require.NoError(t, c.Push(j.ctx, kv.Add, tensors...))
	c = j.visit()
	require.NoError(t, c.Pull(j.ctx, pulled...))
	for i := range tensors {
		requireSame(t, tensors[i], pulled[i])
	}
	infos, err := c.List(j.ctx)
	require.NoError(t, err)
	require.Equal(t, want, infos)

	status, err := kv.Status(j.ctx, j.cfg)
	require.NoError(t, err)
	for _, s := range status.Servers {
		require.InEpsilon(t, len(tensors)/3, s.Keys, 0.1)
	}
}

func TestALargeKeyIsSpreadEvenly(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 4, kv.Config{})
	require.NoError(t, j.visit().Push(j.ctx, kv.Set, ramp("w", 1<<20, 1)))
	status, err := kv.Status(j.ctx, j.cfg)
	require.NoError(t, err)
	require.Len(t, status.Servers, 4)
	for _, s := range status.Servers {
		require.EqualValues(t, 1<<20, s.Bytes)
	}
}

func TestRanges(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 3, kv.Config{})
	c := j.visit()
	whole := ramp("w", kv.RangeAlign/2+5, 1)
	piece := func(of kv.Tensor, from, to int) kv.Tensor {
		return kv.Tensor{Info: of.Info, Data: of.Data[from:min(to, len(of.Data))]}.Range(int64(from))
	}
	require.NoError(t, c.Push(j.ctx, kv.Add, piece(whole, kv.RangeAlign, 3*kv.RangeAlign)))
	requireFailure(t, c.Pull(j.ctx, blank(whole)), kv.ErrIncomplete, `"w"`)
	require.NoError(t, c.Push(j.ctx, kv.Add, piece(whole, 0, kv.RangeAlign)))
	got := blank(whole)
	require.NoError(t, c.Pull(j.ctx, piece(got, 2*kv.RangeAlign, 3*kv.RangeAlign), piece(got, 0, 2*kv.RangeAlign)))
	requireSame(t, whole, got)
	requireFailure(t, c.Pull(j.ctx, piece(got, 4, kv.RangeAlign)), core.ErrInvalid, "RangeAlign")
}

func TestAFullServerRefusesAndKeepsServing(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 1, kv.Config{PoolLimit: 16 << 20})
	c := j.visit()
	require.NoError(t, c.Push(j.ctx, kv.Add, ramp("fits", 1<<20, 1)))
	requireFailure(t, c.Push(j.ctx, kv.Add, ramp("too large", 5<<20, 1)), core.ErrPoolLimit, "server 0", `"too large"`, "--pool-limit")
	_, err := c.Stat(j.ctx, "too large")
	require.ErrorIs(t, err, kv.ErrUnknownKey)
	require.NoError(t, c.Push(j.ctx, kv.Add, ramp("fits", 1<<20, 1)))
	j.requireStored(c, ramp("fits", 1<<20, 2))
}

func TestBadCallsSendNothing(t *testing.T) {
	t.Parallel()
	j := startJob(t, 1, 1, kv.Config{})
	c := j.visit()
	freed, err := c.Alloc("freed", dtype.Float32, 1000)
	require.NoError(t, err)
	require.NoError(t, freed.Free())
	for _, bad := range []struct {
		tensor kv.Tensor
		kind   error
	}{
		{kv.Wrap("short", []float32{1, 2}, 3), core.ErrInvalid},
		{kv.Wrap("negative", []float32{1}, -1, -1), core.ErrInvalid},
		{kv.Wrap("overflow", []float32{}, 1<<40, 1<<40), core.ErrInvalid},
		{kv.Tensor{Info: kv.Info{Key: "no type"}}, core.ErrInvalid},
		{ramp(strings.Repeat("k", kv.MaxKeyLength+1), 1, 1), core.ErrLimit},
		{freed, core.ErrFreed},
	} {
		require.ErrorIs(t, c.Push(j.ctx, kv.Add, ramp("good", 1, 1), bad.tensor), bad.kind)
		require.ErrorIs(t, c.Pull(j.ctx, bad.tensor), bad.kind)
	}
	cancelled, cancel := context.WithCancel(j.ctx)
	cancel()
	require.ErrorIs(t, c.Push(cancelled, kv.Add, ramp("good", 1, 1)), context.Canceled)
	infos, err := c.List(j.ctx)
	require.NoError(t, err)
	require.Empty(t, infos)

	require.NoError(t, c.Close())
	require.ErrorIs(t, c.Push(j.ctx, kv.Add, ramp("good", 1, 1)), core.ErrClosed)
}
