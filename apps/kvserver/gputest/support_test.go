//go:build gpu || verbs

package gputest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/providers/all"
	"github.com/pinion-ps/pinion/providers/gdr"
)

// serverVariable makes this program a server. CUDA IPC needs one in another process.
const serverVariable = "PINION_TEST_SERVER"

func TestMain(m *testing.M) {
	if settings := os.Getenv(serverVariable); settings != "" {
		must(serve(settings))
		return
	}
	os.Exit(m.Run())
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func config(provider string) kv.Config {
	return kv.Config{Token: "test", PeerTimeout: 2 * time.Minute, Providers: slices.DeleteFunc(all.Providers(), func(p core.Provider) bool {
		return p.Name() != provider && p.Name() != "gdr"
	})}
}

func eachProvider(t *testing.T, test func(t *testing.T, provider string)) {
	for provider := range strings.SplitSeq(os.Getenv("PINION_TEST_PROVIDERS"), ",") {
		require.NotEmpty(t, provider, "run these tests with \"make test-gpu\"")
		t.Run(provider, func(t *testing.T) { test(t, provider) })
	}
}

// A place is where a tensor lies.
type place string

const (
	heap    place = "heap"
	pool    place = "pool"
	poolGPU place = "pool on the GPU"
	ownGPU  place = "inside a caller's block"
	managed place = "managed"
)

var places = []place{heap, pool, poolGPU, ownGPU}

type allocator interface {
	Alloc(key string, t dtype.Type, shape ...int64) (kv.Tensor, error)
	AllocGPU(n int, key string, t dtype.Type, shape ...int64) (kv.Tensor, error)
}

// newTensor returns float32[1, length], and what frees it.
func newTensor(from allocator, at place, key string, length int) (t kv.Tensor, free func()) {
	var err error
	switch at {
	case heap:
		t = kv.Wrap(key, make([]float32, length), 1, int64(length))
	case pool:
		t, err = from.Alloc(key, dtype.Float32, 1, int64(length))
	case poolGPU:
		t, err = from.AllocGPU(0, key, dtype.Float32, 1, int64(length))
	default:
		// A caching allocator hands out such an inner part, on no page's edge.
		const before, after, attachGlobally = 70_144, 512, 1
		size, block := uintptr(before+4*length+after), unsafe.Pointer(nil)
		if at == managed {
			block = cuMake("cuMemAllocManaged", size, attachGlobally)
		} else {
			block = cuMake("cuMemAlloc_v2", size)
		}
		t, err = kv.WrapPointer(key, unsafe.Add(block, before), dtype.Float32, 1, int64(length))
		must(err)
		return t, func() { cu("cuMemFree_v2", uintptr(block)) }
	}
	must(err)
	return t, func() { must(t.Free()) }
}

// plain is a stream that waits for no other.
var plain = sync.OnceValue(newStream)

func newStream() uintptr { return uintptr(cuMake("cuStreamCreate", 1)) }

// move copies by the driver alone, wherever the two lie.
func move(dst, src []byte) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(unsafe.SliceData(dst))
	pinner.Pin(unsafe.SliceData(src))
	cu("cuMemcpyAsync", address(dst), address(src), uintptr(len(src)), plain())
	cu("cuStreamSynchronize", plain())
}

// ramp is a multiple of a vector in which no two nearby parts are alike.
func ramp(length, scale int) []byte {
	values := make([]float32, length)
	for i := range values {
		values[i] = float32((i%1009 + 1) * scale)
	}
	return kv.Wrap("", values).Data
}

func fill(t kv.Tensor, scale int) { move(t.Data, ramp(len(t.Data)/4, scale)) }

func requireRamp(t testing.TB, got kv.Tensor, scale int, about ...any) {
	t.Helper()
	host := make([]byte, len(got.Data))
	move(host, got.Data)
	require.True(t, bytes.Equal(ramp(len(host)/4, scale), host), "key %q has other values than %d times the ramp: %v", got.Key, scale, about)
}

// A brake holds a stream until it is let go.
type brake struct{ flag *atomic.Int64 }

func firstGPU() core.GPU {
	gpus, err := gdr.New().GPUs()
	must(err)
	return gpus[0]
}

func holdStream(t testing.TB, stream uintptr) brake {
	mem := lockedHost(16)
	mem[8] = 1
	flag, err := gdr.MapFlag(firstGPU(), address(mem))
	must(errors.Join(err, gdr.QueueFlag(firstGPU(), stream, gdr.WaitFlag, flag, flag+8)))
	b := brake{(*atomic.Int64)(unsafe.Pointer(&mem[0]))}
	t.Cleanup(b.letGo)
	return b
}

func (b brake) letGo() { b.flag.Store(1) }

// fillLate queues the filling of a tensor behind a brake.
func fillLate(t testing.TB, tensor kv.Tensor, scale int, stream uintptr) brake {
	source := lockedHost(len(tensor.Data))
	copy(source, ramp(len(source)/4, scale))
	b := holdStream(t, stream)
	cu("cuMemcpyAsync", address(tensor.Data), address(source), uintptr(len(source)), stream)
	return b
}

type serverSettings struct {
	Scheduler, Provider string
	GPU                 *int
}

// serve answers each request with the sum of its tensors, from the place that the wanted key names.
func serve(text string) error {
	var settings serverSettings
	must(json.Unmarshal([]byte(text), &settings))
	cfg, ctx := config(settings.Provider), context.Background()
	cfg.Scheduler, cfg.GPU = settings.Scheduler, settings.GPU
	r, err := kv.StartResponder(ctx, cfg)
	must(err)
	type slot struct {
		at     place
		length int
	}
	replies := map[slot]kv.Tensor{}
	for {
		batch, err := r.NextBatch(ctx, nil)
		if errors.Is(err, core.ErrPeerLeft) || errors.Is(err, core.ErrPeerLost) {
			return r.Close()
		}
		must(err)
		for _, q := range batch {
			if q.Err != nil {
				continue
			}
			sum, one := make([]float32, q.Wanted[0].Shape[1]), make([]float32, q.Wanted[0].Shape[1])
			for _, t := range q.Tensors {
				if _, onGPU := t.GPU(); onGPU != (cfg.GPU != nil) {
					return fmt.Errorf("key %q landed in the wrong memory", t.Key)
				}
				move(kv.Wrap("", one).Data, t.Data)
				for i := range sum {
					sum[i] += one[i]
				}
			}
			at := slot{place(q.Wanted[0].Key), len(sum)}
			if replies[at].Data == nil {
				replies[at], _ = newTensor(r, at.at, "", at.length)
			}
			move(replies[at].Data, kv.Wrap("", sum).Data)
			must(q.Respond(ctx, replies[at]))
		}
	}
}

// A job has its scheduler and workers in this process, and its server in another.
type job struct {
	t       testing.TB
	ctx     context.Context
	cfg     kv.Config
	workers []*kv.Worker
}

func start(t testing.TB, provider string, workers int, serverGPU *int, serverEnv ...string) *job {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	t.Cleanup(cancel)
	j := &job{t: t, ctx: ctx, cfg: config(provider), workers: make([]*kv.Worker, workers)}
	scheduler, err := kv.StartScheduler(ctx, j.cfg, workers, 1)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, scheduler.Close()) })
	j.cfg.Scheduler = scheduler.Addr()
	settings, _ := json.Marshal(serverSettings{j.cfg.Scheduler, provider, serverGPU})
	server := exec.CommandContext(ctx, os.Args[0])
	server.Env = slices.Concat(os.Environ(), serverEnv, []string{serverVariable + "=" + string(settings), "GORACE=atexit_sleep_ms=0"})
	server.Stderr, server.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	require.NoError(t, server.Start())
	t.Cleanup(func() { require.NoError(t, server.Wait()) })
	var joining errgroup.Group
	for rank := range workers {
		joining.Go(func() (err error) {
			cfg := j.cfg
			cfg.Rank = &rank
			if j.workers[rank], err = kv.Join(ctx, cfg); err == nil {
				t.Cleanup(func() { require.NoError(t, j.workers[rank].Close()) })
			}
			return err
		})
	}
	require.NoError(t, joining.Wait())
	require.Equal(t, []string{provider}, j.workers[0].Stats().Providers)
	return j
}

func (j *job) tensor(rank int, at place, key string, length int) kv.Tensor {
	t, free := newTensor(j.workers[rank], at, key, length)
	j.t.Cleanup(free)
	return t
}

// sum has the server add tensors, and reply from the given place.
func (j *job) sum(send []kv.Tensor, from place, into kv.Tensor) {
	j.t.Helper()
	into.Key = string(from)
	require.NoError(j.t, j.workers[0].Exchange(j.ctx, kv.Exchange{Send: send, Receive: []kv.Tensor{into}}))
}

func (j *job) server() kv.ServerStatus {
	status, err := kv.Status(j.ctx, j.cfg)
	require.NoError(j.t, errors.Join(err, status.Servers[0].Err))
	return status.Servers[0]
}

// checkMixes sends three tensors and takes their sum back, for every nth mix of places.
func (j *job) checkMixes(length, every int) {
	var send [3][]kv.Tensor
	var into []kv.Tensor
	for _, at := range places {
		into = append(into, j.tensor(0, at, "", length))
		for i := range send {
			send[i] = append(send[i], j.tensor(0, at, fmt.Sprint(i), length))
		}
	}
	for mix := 0; mix < 1<<10; mix += every {
		tensors := []kv.Tensor{send[0][mix&3], send[1][mix>>2&3], send[2][mix>>4&3]}
		for i, t := range tensors {
			fill(t, mix+i+1)
		}
		j.sum(tensors, places[mix>>6&3], into[mix>>8])
		requireRamp(j.t, into[mix>>8], 3*mix+6, "mix", mix)
	}
}

// checkReuse frees an allocation that has been used, and uses the next, which is likely to have its address.
func (j *job) checkReuse() {
	for scale := 1; scale <= 3; scale++ {
		t, free := newTensor(nil, ownGPU, "t", 50_000)
		fill(t, scale)
		j.sum([]kv.Tensor{t, t}, poolGPU, t)
		requireRamp(j.t, t, 2*scale)
		free()
	}
}

// checkStoreAndRound needs two workers.
func (j *job) checkStoreAndRound(length int) {
	key := fmt.Sprint("k", length)
	tensors := []kv.Tensor{j.tensor(0, ownGPU, key, length), j.tensor(1, pool, key, length)}
	results := []kv.Tensor{j.tensor(0, heap, key, length), j.tensor(1, poolGPU, key, length)}
	var handles []kv.Handle
	for rank, w := range j.workers {
		fill(tensors[rank], rank+1)
		h, err := w.StartPushPull(j.ctx, kv.Sum, tensors[rank:][:1], results[rank:][:1])
		require.NoError(j.t, err)
		handles = append(handles, h)
	}
	for rank, h := range handles {
		require.NoError(j.t, h.Wait(j.ctx))
		requireRamp(j.t, results[rank], 3)
	}
	require.NoError(j.t, j.workers[0].Push(j.ctx, kv.Set, tensors[0]))
	require.NoError(j.t, j.workers[1].Push(j.ctx, kv.Add, results[1]))
	require.NoError(j.t, j.workers[0].Pull(j.ctx, tensors[0]))
	requireRamp(j.t, tensors[0], 4)
}

// checkRoundsInPlace needs two workers. It sums tied tensors, and then has a call fail half-way and be repeated.
func (j *job) checkRoundsInPlace(length int) {
	tensors := []kv.Tensor{j.tensor(0, ownGPU, "t", length), j.tensor(1, poolGPU, "t", length)}
	sum := func(beside func(rank int) kv.Tensor) (errs []error) {
		var handles []kv.Handle
		for rank, w := range j.workers {
			both := []kv.Tensor{tensors[rank], beside(rank)}
			if h, err := w.StartPushPull(j.ctx, kv.Sum, both, both); err == nil {
				handles = append(handles, h)
			} else {
				errs = append(errs, err)
			}
		}
		for _, h := range handles {
			errs = append(errs, h.Wait(j.ctx))
		}
		return errs
	}
	fine := func(int) kv.Tensor { return kv.Wrap("other", []int32{1}) }
	tied := func(rank int) kv.Tensor { t := tensors[rank]; t.Key = "tied"; return t }
	for _, beside := range []func(int) kv.Tensor{fine, tied} {
		fill(tensors[0], 1)
		fill(tensors[1], 2)
		require.NoError(j.t, errors.Join(sum(beside)...))
		requireRamp(j.t, tensors[0], 3)
		requireRamp(j.t, tensors[1], 3)
	}
	for _, err := range sum(func(rank int) kv.Tensor { return kv.Wrap("other", make([]int32, 1+rank)) }) {
		require.ErrorIs(j.t, err, kv.ErrMismatch)
	}
	for _, err := range sum(fine) {
		require.ErrorContains(j.t, err, "compute the input again")
	}
	fill(tensors[0], 1)
	fill(tensors[1], 3)
	require.NoError(j.t, errors.Join(sum(fine)...))
	requireRamp(j.t, tensors[0], 4)
}

// command runs kvserver or bench, and returns all that it prints.
func command(t testing.TB, env []string, line string) (string, error) {
	words := strings.Fields(line)
	cmd := exec.CommandContext(t.Context(), filepath.Join(os.Getenv("PINION_TEST_BIN"), words[0]), words[1:]...)
	cmd.Env = slices.Concat(os.Environ(), env)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// rerun reports whether the test is over, having run in a process of its own with these variables.
func rerun(t *testing.T, env ...string) bool {
	if os.Getenv("PINION_TEST_RERUN") != "" {
		return false
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run", "^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	cmd.Env = slices.Concat(os.Environ(), env, []string{"PINION_TEST_RERUN=1"})
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
	return true
}

func standIns(dirs ...string) string {
	for i := range dirs {
		dirs[i] = filepath.Join(os.Getenv("PINION_TEST_BIN"), dirs[i])
	}
	return "LD_LIBRARY_PATH=" + strings.Join(dirs, ":")
}
