//go:build verbs && !race

package apitest

import (
	"errors"
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

func vmPin(t testing.TB) int64 { return procField(t, "status", "VmPin") }

func (j *job) requireCountIsTheKernels(others int64) {
	j.t.Helper()
	counted := others + j.server().Pool.Pinned
	for _, w := range j.workers {
		counted += w.Stats().Pool.Pinned
	}
	require.Equal(j.t, vmPin(j.t), counted)
}

// repeat returns the counts of the second of two rounds of 64 MiB, for the worker and the server.
func repeat(t *testing.T) (second [2]kv.Stats) {
	j := start(t, kv.Config{}, 1, "ibverbs")
	in, out := [][]kv.Tensor{j.ramp(0, true, 16<<20, 1)}, [][]kv.Tensor{j.ramp(0, true, 16<<20, 0)}
	both := func() [2]kv.Stats {
		server := j.server()
		return [2]kv.Stats{j.workers[0].Stats(), {Pool: server.Pool, Transport: server.Transport}}
	}
	j.round(in, out)
	first := both()
	j.round(in, out)
	second = both()
	j.requireRamp(out[0], 1)
	j.requireCountIsTheKernels(0)
	for i := range second {
		assert.Equal(t, first[i].Pool.Registrations, second[i].Pool.Registrations)
		assert.Zero(t, second[i].Transport.Recopied)
		second[i].Transport.Streamed -= first[i].Transport.Streamed
	}
	return second
}

func TestVerbsAsRootARepeatedTransferIsNotCopied(t *testing.T) {
	for _, side := range repeat(t) {
		assert.Zero(t, side.Transport.Streamed)
	}
}

func TestVerbsAsRootARoundInPlaceCopiesOnlyItsResult(t *testing.T) {
	const size = 16 << 20
	j := start(t, kv.Config{}, 1, "ibverbs")
	tensors := [][]kv.Tensor{j.ramp(0, true, size/4, 1)}
	j.round(tensors, tensors)
	j.requireRamp(tensors[0], 1)
	assert.Equal(t, int64(size), j.workers[0].Stats().Transport.Recopied)
	assert.Zero(t, j.server().Transport.Recopied)
}

func TestVerbsARepeatedTransferUnderALimitIsCopiedOnce(t *testing.T) {
	for _, side := range repeat(t) {
		assert.Equal(t, int64(2*64<<20), side.Transport.Streamed, "once on its way there, and once on its way back")
	}
}

func TestVerbsTheCountFollowsACardsQueues(t *testing.T) {
	if !onCard(t, "CARD_PAGE=4096") {
		return
	}
	j := start(t, kv.Config{}, 1, "ibverbs", "ibverbs")
	for _, length := range []int{3000, 100_000, 1 << 20} {
		tensors := [][]kv.Tensor{j.ramp(0, true, length, 1), j.ramp(1, true, length, 2)}
		j.round(tensors, tensors)
		j.requireCountIsTheKernels(0)
	}
	assert.Positive(t, j.server().Pool.Queues)
}

func TestVerbsAnotherLibraryTakesTheRestOfTheLimit(t *testing.T) {
	j := start(t, kv.Config{}, 1, "ibverbs")
	taken := 8<<20 - vmPin(t)
	release := pinElsewhere(t, taken)
	tensors := [][]kv.Tensor{j.ramp(0, true, 100_000, 1)}
	j.round(tensors, tensors)
	j.requireRamp(tensors[0], 1)
	assert.Positive(t, j.server().Pool.Refusals)
	assert.Zero(t, j.server().Transport.Direct)
	j.requireCountIsTheKernels(taken)

	release()
	require.Eventually(t, func() bool {
		j.round(tensors, tensors)
		return j.server().Transport.Direct > 0
	}, patience, patience/600, "the pool tries for more later")
}

// pinElsewhere has the kernel count memory in VmPin, as a registration by another library
// does. It gives the memory to io_uring, which needs no cgo.
func pinElsewhere(t *testing.T, size int64) (release func()) {
	const registerBuffers, unregisterBuffers = 0, 1
	var params [120]byte
	ring, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, uintptr(unsafe.Pointer(&params)), 0)
	require.Zero(t, errno)
	mem, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(unix.Close(int(ring)), unix.Munmap(mem))) })
	buffer := unix.Iovec{Base: &mem[0], Len: uint64(size)}
	_, _, errno = unix.Syscall6(unix.SYS_IO_URING_REGISTER, ring, registerBuffers, uintptr(unsafe.Pointer(&buffer)), 1, 0, 0)
	require.Zero(t, errno)
	return func() {
		_, _, errno = unix.Syscall6(unix.SYS_IO_URING_REGISTER, ring, unregisterBuffers, 0, 0, 0, 0)
		require.Zero(t, errno)
	}
}

func TestVerbsCallersOwnMemory(t *testing.T) {
	const size = 256 << 10
	j := start(t, kv.Config{}, 1, "ibverbs")
	w := j.workers[0]
	var at unsafe.Pointer
	for i, registered := range []bool{false, false, true, true, false} {
		// Each mapping replaces the last, at the same address.
		flags := unix.MAP_PRIVATE | unix.MAP_ANON
		if at != nil {
			flags |= unix.MAP_FIXED
		}
		var err error
		at, err = unix.MmapPtr(-1, 0, at, size, unix.PROT_READ|unix.PROT_WRITE, flags)
		require.NoError(t, err)
		tensor := kv.Tensor{Info: kv.Info{Key: "w", DType: dtype.Int32, Shape: []int64{size / 4}}, Data: unsafe.Slice((*byte)(at), size)}
		copy(tensor.Data, j.ramp(0, false, size/4, i+1)[0].Data)
		before := w.Stats()
		if registered {
			tensor, err = w.Register(tensor)
			require.NoError(t, err)
		}
		for range 3 {
			require.NoError(t, w.Push(j.ctx, kv.Set, tensor))
		}
		after := w.Stats()
		assert.Equal(t, registered, after.Transport.Streamed == before.Transport.Streamed, "no copy")
		assert.LessOrEqual(t, after.Pool.Registrations-before.Pool.Registrations, int64(after.Pool.Reserve.Regions))
		got := []kv.Tensor{kv.Wrap("w", make([]int32, size/4))}
		require.NoError(t, w.Pull(j.ctx, got...))
		j.requireRamp(got, i+1)
		require.NoError(t, tensor.Free())
		j.requireCountIsTheKernels(0)
	}
	require.NoError(t, unix.MunmapPtr(at, size))
}

func TestVerbsAsRootMemoryThatComesAgainIsNotCopied(t *testing.T) {
	const size = 4 << 20
	j := start(t, kv.Config{}, 1, "ibverbs")
	w := j.workers[0]
	at, err := unix.MmapPtr(-1, 0, nil, 2*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	mem := unsafe.Slice((*byte)(at), 2*size)
	tensors := [2][]kv.Tensor{}
	for i := range tensors {
		tensors[i] = []kv.Tensor{{Info: kv.Info{Key: "w", DType: dtype.Int32, Shape: []int64{size / 4}}, Data: mem[i*size:][:size]}}
	}
	for life, lose := range []func() error{
		func() error {
			_, err := unix.MmapPtr(-1, 0, at, 2*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_FIXED)
			return err
		},
		func() error { return unix.Madvise(mem[size-8192:][:16384], unix.MADV_DONTNEED) },
		func() error { return unix.MunmapPtr(at, 2*size) },
	} {
		for call := range 3 {
			scale, before := 1+3*life+call, w.Stats().Transport.Streamed
			copy(mem, j.ramp(0, false, size/4, scale)[0].Data)
			require.NoError(t, w.PushPull(j.ctx, kv.Sum, tensors[0], tensors[1]))
			j.requireRamp(tensors[1], scale)
			assert.Equal(t, call > 0, w.Stats().Transport.Streamed == before, "no copy, in call %d of life %d", call, life)
		}
		require.NoError(t, lose())
	}
	require.Eventually(t, func() bool { return w.Stats().Pool.Registered.Pinned == 0 }, patience, patience/1000)
}

// A child would lack the pages that are pinned.
func TestVerbsOnAnOldKernelOnlyThePoolIsPinned(t *testing.T) {
	if !onCard(t, "CARD_OLD_KERNEL=1") {
		return
	}
	j := start(t, kv.Config{}, 1, "ibverbs")
	pooled, own := [][]kv.Tensor{j.ramp(0, true, 100_000, 1)}, j.ramp(0, false, 100_000, 0)
	_, err := j.workers[0].Register(own[0])
	require.NoError(t, err)
	for range 3 {
		j.round(pooled, [][]kv.Tensor{own})
		j.requireRamp(own, 1)
	}
	assert.Positive(t, j.server().Transport.Direct)
	maps, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	assert.NotRegexp(t, `(?m)^VmFlags: rd wr (sh )?mr mw me (ms )?dc (sd|ac) `, string(maps))
}
