//go:build gpu && standin

package gputest

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"syscall"
	"testing"
	"time"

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

func TestGPUMemoryFreedInFlightFailsTheOtherWorkersRound(t *testing.T) {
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

// The server is stopped until the memory has gone. It stays, so a call that was tried again would reach it.
func TestGPUMemoryFreedInFlightFailsTheCall(t *testing.T) {
	calls := map[string]func(context.Context, *kv.Worker, []kv.Tensor) (kv.Handle, error){
		"round": func(ctx context.Context, w *kv.Worker, x []kv.Tensor) (kv.Handle, error) {
			return w.StartPushPull(ctx, kv.Sum, x, x)
		},
		"push": func(ctx context.Context, w *kv.Worker, x []kv.Tensor) (kv.Handle, error) {
			return w.StartPush(ctx, kv.Set, x...)
		},
		"pull": func(ctx context.Context, w *kv.Worker, x []kv.Tensor) (kv.Handle, error) {
			return w.StartPull(ctx, x...)
		},
	}
	for name, call := range calls {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute) // That is less than the peer timeout.
			defer cancel()
			cfg := config("tcp")
			scheduler, err := kv.StartScheduler(ctx, cfg, 1, 1)
			require.NoError(t, err)
			defer func() { require.NoError(t, scheduler.Close()) }()
			cfg.Scheduler = scheduler.Addr()
			server := exec.CommandContext(ctx, filepath.Join(os.Getenv("PINION_TEST_BIN"), "kvserver"), "server", "--scheduler", cfg.Scheduler)
			server.Env = append(os.Environ(), "PINION_TOKEN="+cfg.Token, "PINION_PROVIDER=tcp")
			require.NoError(t, server.Start())
			defer func() { cancel(); _ = server.Wait() }()
			w, err := kv.Join(ctx, cfg)
			require.NoError(t, err)
			defer func() { require.NoError(t, w.Close()) }()
			host, _ := newTensor(nil, heap, "k", 8192)
			fill(host, 3)
			require.NoError(t, w.Push(ctx, kv.Set, host))

			require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
			_, err = syscall.Wait4(server.Process.Pid, nil, syscall.WUNTRACED, nil)
			require.NoError(t, err)
			doomed, free := newTensor(nil, ownGPU, "k", 8192)
			doomed.Ready = core.Ready{Now: true}
			h, err := call(ctx, w, []kv.Tensor{doomed})
			require.NoError(t, err)
			free()
			require.NoError(t, server.Process.Signal(syscall.SIGCONT))
			require.ErrorIs(t, h.Wait(ctx), core.ErrGPU)
			require.NoError(t, ctx.Err())

			clear(host.Data)
			require.NoError(t, w.Pull(ctx, host))
			requireRamp(t, host, 3)
		})
	}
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
