//go:build gpu && standin

package gputest

import (
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
)

func TestGPUStandInFaultsWhenTouched(t *testing.T) {
	tensor, free := newTensor(nil, ownGPU, "t", 1)
	defer free()
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	require.Panics(t, func() { tensor.Data[0] = 1 })
}

func TestGPUWithoutIPCIsStaged(t *testing.T) {
	if rerun(t, "STANDIN_NO_IPC=1") {
		return
	}
	// The first to find that out is a fetch in one job, and a write in the other.
	for _, from := range []place{ownGPU, pool} {
		j := start(t, "shm", 1, new(0))
		tensor, into := j.tensor(0, from, "t", several), j.tensor(0, ownGPU, "t", several)
		fill(tensor, 1)
		j.sum([]kv.Tensor{tensor, tensor}, ownGPU, into)
		requireRamp(t, into, 2)
		assert.Zero(t, j.workers[0].Stats().Transport.Shared+j.server().Transport.Shared)
	}
}

func TestGPUMemoryFreedInFlightFailsTheCall(t *testing.T) {
	j := start(t, "tcp", 2, nil)
	doomed, free := newTensor(nil, ownGPU, "k", 8192)
	h, err := j.workers[0].StartPushPull(j.ctx, kv.Sum, []kv.Tensor{doomed}, []kv.Tensor{doomed})
	require.NoError(t, err)
	free()
	host := []kv.Tensor{j.tensor(1, heap, "k", 8192)}
	require.Error(t, j.workers[1].PushPull(j.ctx, kv.Sum, host, host))
	require.ErrorIs(t, h.Wait(j.ctx), core.ErrGPU)
	require.NoError(t, j.workers[1].Close())
}

func TestGPUVisibleDevices(t *testing.T) {
	out, err := command(t, []string{"CUDA_VISIBLE_DEVICES=1"}, "kvserver doctor")
	require.NoError(t, err, out)
	assert.Regexp(t, `(?m)^GPU 0 +Stand-in at 00f0:a1:00.0; NUMA node 1; 1.0 GiB of BAR1 free$`, out)
	assert.NotContains(t, out, "GPU 1")
	out, err = command(t, []string{"CUDA_VISIBLE_DEVICES=1"}, "bench exchange --memory cuda --gpu 1")
	require.Error(t, err)
	assert.Contains(t, out, "there is no GPU 1")
}

// With LD_BIND_NOW, the loader refuses a program that leaves any function undefined.
func TestGPUProgramsStartWhenBoundAtOnce(t *testing.T) {
	for _, driver := range []string{"LD_LIBRARY_PATH=", standIns("gpu")} {
		for _, line := range []string{"kvserver doctor --provider shm", "bench latency --size 8 --duration 10ms"} {
			out, err := command(t, []string{"LD_BIND_NOW=1", driver}, line)
			require.NoError(t, err, out)
		}
	}
	out, err := command(t, []string{"LD_BIND_NOW=1"}, "kvserver doctor --provider gdr")
	require.NoError(t, err, out)
	assert.Regexp(t, `(?m)^GPU 1 .*NUMA node 1; 1.0 GiB of BAR1 free$`, out, "what only NVML knows")
}

func TestGPUOldDriverCostsOnlyGDR(t *testing.T) {
	old := standIns("old-cuda", "gpu")
	if !rerun(t, old) {
		w := start(t, "tcp", 1, nil).workers[0]
		tensor, _ := newTensor(nil, ownGPU, "t", 1)
		require.ErrorContains(t, w.Push(t.Context(), kv.Set, tensor), "is on a GPU: load the CUDA driver: libcuda.so.1 lacks cuIpcOpenMemHandle_v2")
		require.NoError(t, w.Push(t.Context(), kv.Set, kv.Wrap("t", []int32{1})))
		return
	}
	out, err := command(t, []string{old}, "kvserver doctor --provider shm,tcp --json")
	require.NoError(t, err, out)
	assert.Contains(t, out, "lacks cuIpcOpenMemHandle_v2")
	assert.Contains(t, out, `"working_providers":["shm","tcp"],"failed_providers":["gdr"]`)
	out, err = command(t, []string{old}, "bench pushpull --memory heap --size 64k --duration 10ms")
	require.NoError(t, err, out)

	out, err = command(t, []string{standIns("old-nvml", "gpu")}, "kvserver doctor --provider gdr")
	require.NoError(t, err, out)
	assert.Regexp(t, `(?m)^NVML +libnvidia-ml.so.1 lacks nvmlDeviceGetMemoryAffinity`, out)
}
