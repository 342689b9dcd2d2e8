//go:build gpu

package gputest

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/providers/gdr"
)

// several has three pieces, of which the last is ragged.
const several = 600_001

func TestGPURoundsInPlace(t *testing.T) {
	eachProvider(t, func(t *testing.T, provider string) { start(t, provider, 2, nil).checkRoundsInPlace(several) })
}

func TestGPUAndHostMix(t *testing.T) {
	eachProvider(t, func(t *testing.T, provider string) {
		for _, landing := range []*int{nil, new(0)} {
			j := start(t, provider, 1, landing)
			j.checkMixes(8192, 3)
			j.checkMixes(1, 37)
			j.checkMixes(several, 341)
			j.checkReuse()
		}
	})
}

func TestGPUStoreAndRound(t *testing.T) {
	eachProvider(t, func(t *testing.T, provider string) {
		j := start(t, provider, 2, nil)
		for _, length := range []int{1, 8192, several} {
			j.checkStoreAndRound(length)
		}
	})
}

func TestGPUToGPUOnOneHostStaysOnTheGPUs(t *testing.T) {
	j := start(t, "shm", 1, new(0))
	tensor := j.tensor(0, ownGPU, "t", several)
	fill(tensor, 1)
	j.sum([]kv.Tensor{tensor, tensor}, ownGPU, tensor)
	requireRamp(t, tensor, 2)
	worker, server := j.workers[0].Stats().Transport, j.server().Transport
	assert.Equal(t, [2]int64{4 * several, 8 * several}, [2]int64{worker.Shared, server.Shared})
	assert.Zero(t, worker.Staged+server.Staged+worker.Streamed+server.Streamed)

	// CUDA IPC would not take this kind as it is.
	tensor = j.tensor(0, managed, "t", 8192)
	fill(tensor, 1)
	j.sum([]kv.Tensor{tensor, tensor}, managed, tensor)
	requireRamp(t, tensor, 2)
	assert.Zero(t, j.workers[0].Stats().Transport.Staged)
}

// The stand-in ends a process that frees what its peer has open.
func TestGPUMemoryMayBeFreedAsSoonAsItsCallHasEnded(t *testing.T) {
	if !rerun(t) {
		start(t, "shm", 1, new(0)).checkReuse()
	}
}

// Nothing has been allocated, locked or exported when the stream is held, and only the exchange's end lets it go.
func TestGPUAFirstExchangeEndsWhileAStreamWaitsForIt(t *testing.T) {
	eachProvider(t, func(t *testing.T, provider string) {
		if rerun(t) {
			return
		}
		j := start(t, provider, 1, new(0))
		tensor, into := j.tensor(0, ownGPU, "t", several), j.tensor(0, ownGPU, "t", several)
		fill(tensor, 1)
		b := holdStream(t, newStream())
		giveUp := time.AfterFunc(20*time.Second, b.letGo)
		j.sum([]kv.Tensor{tensor, tensor}, poolGPU, into)
		pooled := j.tensor(0, poolGPU, "t", several)
		j.sum([]kv.Tensor{into}, pool, pooled)
		require.True(t, giveUp.Stop(), "it waited for the stream")
		b.letGo()
		requireRamp(t, pooled, 2)
	})
}

func TestGPUACallOnACapturingStreamIsRefused(t *testing.T) {
	j, stream := start(t, "tcp", 1, nil), newStream()
	tensor := j.tensor(0, ownGPU, "t", 8)
	tensor.Ready.Stream = stream
	const relaxed = 2
	graph := lockedHost(8)
	cu("cuStreamBeginCapture_v2", stream, relaxed)
	require.ErrorContains(t, j.workers[0].Push(j.ctx, kv.Set, tensor), "capturing a graph")
	cu("cuStreamEndCapture", stream, address(graph))
}

func moment(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestGPUCallsWaitForTheirStream(t *testing.T) {
	eachProvider(t, func(t *testing.T, provider string) {
		j := start(t, provider, 1, nil)
		w, own := j.workers[0], newStream()
		tensor, host := j.tensor(0, ownGPU, "t", 8192), j.tensor(0, heap, "t", 8192)
		for scale, stream := range []uintptr{0, own, own} {
			fill(tensor, 100)
			b := fillLate(t, tensor, scale+1, stream)
			if tensor.Ready = (core.Ready{Stream: stream}); scale == 2 {
				tensor.Ready = core.Ready{Event: uintptr(cuMake("cuEventCreate", 2))}
				cu("cuEventRecord", tensor.Ready.Event, stream)
			}
			push, err := w.StartPush(j.ctx, kv.Set, tensor)
			require.NoError(t, err)
			pull, err := w.StartPull(j.ctx, host) // It keeps its place behind the push.
			require.NoError(t, err)
			require.False(t, push.Await(moment(t)))
			b.letGo()
			require.NoError(t, push.Wait(j.ctx))
			require.NoError(t, pull.Wait(j.ctx))
			requireRamp(t, host, scale+1)
		}

		// A destination waits too, or earlier work would overwrite it.
		tensor.Ready = core.Ready{Stream: own}
		b := fillLate(t, tensor, 100, own)
		pull, err := w.StartPull(j.ctx, tensor)
		require.NoError(t, err)
		require.False(t, pull.Await(moment(t)))
		b.letGo()
		require.NoError(t, pull.Wait(j.ctx))
		cu("cuStreamSynchronize", own)
		requireRamp(t, tensor, 3)

		// This shows that the stream is late enough for the checks above to fail.
		fillLate(t, tensor, 100, own)
		tensor.Ready.Now = true
		j.sum([]kv.Tensor{tensor}, heap, host)
		requireRamp(t, host, 3)
	})
}

func TestGPUResponseWaitsForItsStream(t *testing.T) {
	cfg := config("shm")
	scheduler, err := kv.StartScheduler(t.Context(), cfg, 1, 1)
	require.NoError(t, err)
	defer scheduler.Close()
	cfg.Scheduler = scheduler.Addr()
	r, err := kv.StartResponder(t.Context(), cfg)
	require.NoError(t, err)
	defer r.Close()
	w, err := kv.Join(t.Context(), cfg)
	require.NoError(t, err)
	defer w.Close()
	for _, length := range []int{1, 8192} {
		named, free := newTensor(r, ownGPU, "t", length)
		t.Cleanup(free)
		require.NoError(t, r.ReceiveInto(0, "t", named.Data))
		for _, cancelled := range []bool{true, false} {
			host, _ := newTensor(w, heap, "t", length)
			fill(host, 5)
			call, err := w.StartExchange(t.Context(), kv.Exchange{Send: []kv.Tensor{host}, Receive: []kv.Tensor{host}})
			require.NoError(t, err)
			batch, err := r.NextBatch(t.Context(), nil)
			require.NoError(t, err)
			requireRamp(t, named, 5)
			b := fillLate(t, named, 7, 0)
			response, err := batch[0].StartRespond(named)
			require.NoError(t, err)
			require.False(t, call.Await(moment(t)))
			if cancelled {
				require.ErrorIs(t, response.Wait(moment(t)), context.DeadlineExceeded)
				require.ErrorContains(t, call.Wait(t.Context()), "responding to worker 0")
				b.letGo()
				cu("cuStreamSynchronize", 0)
				continue
			}
			b.letGo()
			require.NoError(t, call.Wait(t.Context()))
			require.NoError(t, response.Wait(t.Context()))
			requireRamp(t, host, 7)
		}
	}
}

func TestGPUCallCancelledAtItsStreamStillCounts(t *testing.T) {
	j := start(t, "shm", 2, nil)
	tensors := [][]kv.Tensor{{j.tensor(0, poolGPU, "k1", 1)}, {j.tensor(1, heap, "k1", 1)}}
	b := holdStream(t, 0)
	err := j.workers[0].PushPull(moment(t), kv.Sum, tensors[0], tensors[0])
	require.ErrorContains(t, err, "waiting for a GPU stream")
	require.ErrorIs(t, j.workers[1].PushPull(j.ctx, kv.Sum, tensors[1], tensors[1]), kv.ErrAbandoned)

	tensors[1][0].Key = string(heap)
	fill(tensors[1][0], 1)
	require.ErrorIs(t, j.workers[0].Exchange(moment(t), kv.Exchange{Send: tensors[0], Receive: tensors[0]}), context.DeadlineExceeded)
	require.NoError(t, j.workers[1].Exchange(j.ctx, kv.Exchange{Send: []kv.Tensor{tensors[1][0], tensors[1][0]}, Receive: tensors[1]}))
	requireRamp(t, tensors[1][0], 2)
	b.letGo()
	j.checkStoreAndRound(1)

	b = holdStream(t, 0)
	h, err := j.workers[0].StartPushPull(j.ctx, kv.Sum, tensors[0], tensors[0])
	require.NoError(t, err)
	time.AfterFunc(100*time.Millisecond, b.letGo) // Closing may free memory, which waits for the GPU.
	require.NoError(t, j.workers[0].Close())
	require.ErrorIs(t, h.Wait(j.ctx), core.ErrClosed)
}

func TestGPUMistakesAreErrors(t *testing.T) {
	j := start(t, "tcp", 1, nil)
	w := j.workers[0]
	inner := j.tensor(0, ownGPU, "t", 8192)
	long, err := kv.WrapPointer("t", unsafe.Pointer(unsafe.SliceData(inner.Data)), dtype.Float32, 1<<24)
	require.NoError(t, err)
	require.ErrorContains(t, w.Push(j.ctx, kv.Set, long), "run past the end of their allocation")

	freed, err := w.AllocGPU(0, "t", dtype.Float32, 4)
	require.NoError(t, err)
	assert.Nil(t, kv.Values[float32](freed))
	require.NoError(t, freed.Free())
	require.ErrorIs(t, w.Push(j.ctx, kv.Set, kv.Tensor{Info: freed.Info, Data: freed.Data}), core.ErrFreed)

	_, err = w.AllocGPU(99, "t", dtype.Float32, 4)
	require.ErrorContains(t, err, "there is no GPU 99")
	_, err = w.AllocGPU(0, "t", dtype.Uint8, 1<<42)
	require.ErrorIs(t, err, core.ErrPoolLimit)
}

func TestGPUFlags(t *testing.T) {
	mem, stream := lockedHost(8), newStream()
	flag, err := gdr.MapFlag(firstGPU(), address(mem))
	require.NoError(t, err)
	count := unsafe.Slice((*byte)(cuMake("cuMemAlloc_v2", 8)), 8)
	move(count, kv.Wrap("", []int64{40}).Data)
	for _, op := range []gdr.FlagOp{gdr.AdvanceCount, gdr.AdvanceCount, gdr.WriteFlag, gdr.WaitFlag} {
		require.NoError(t, gdr.QueueFlag(firstGPU(), stream, op, flag, address(count)))
	}
	cu("cuStreamSynchronize", stream)
	assert.EqualValues(t, 42, mem[0])
	_, err = gdr.MapFlag(firstGPU(), address(make([]byte, 1<<20)))
	require.ErrorContains(t, err, "page-locked")
}

func TestGPUBench(t *testing.T) {
	eachProvider(t, func(t *testing.T, provider string) {
		for _, test := range []string{"latency", "bandwidth", "pushpull", "allreduce", "exchange"} {
			out, err := command(t, nil, fmt.Sprintf("bench %s --memory cuda --provider %s --size 8,1200k --duration 20ms --json", test, provider))
			require.NoError(t, err, out)
			assert.Equal(t, 2, strings.Count(out, `"verified":true`), out)
		}
	})
}

func TestGPUDoctor(t *testing.T) {
	out, err := command(t, nil, "kvserver doctor --provider gdr")
	require.NoError(t, err, out)
	assert.Regexp(t, `(?m)^GPU 0 +.* at [0-9a-f:.]+;.* of BAR1 free`, out)
	assert.Regexp(t, `(?m)^GPU 0 +a trial transfer over tcp worked, by staging`, out)

	out, err = command(t, []string{"CUDA_VISIBLE_DEVICES="}, "kvserver doctor")
	require.NoError(t, err, out)
	assert.Regexp(t, `(?m)^gdr +unavailable: .*CUDA_ERROR_NO_DEVICE`, out)
}
