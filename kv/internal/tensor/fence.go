package tensor

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool"
)

const (
	// fenceSpin is how long a fence is polled without a pause. It covers a short kernel.
	fenceSpin = 200 * time.Microsecond

	// fencePause is the first pause after that. Pauses then grow with the wait, up to a
	// millisecond, so that polling adds less than 2% to a long one.
	fencePause = 10 * time.Microsecond

	// fenceLookBack is how many neighbours a tensor may share a fence with. It keeps a long call from costing its square.
	fenceLookBack = 8
)

// Fence notes in each tensor where it lies, and returns the fences that those on GPUs must wait for.
// The caller gives them to a [FenceQueue].
func Fence(pool *mempool.Pool, tensors []Tensor) (fences []core.Fence, err error) {
	for i := 0; i < len(tensors) && err == nil; i++ {
		t := &tensors[i]
		t.gpu, _, err = Find(pool, t.Key, t.Data)
		shares := func(u Tensor) bool { return u.gpu == t.gpu && u.Ready == t.Ready }
		if t.gpu == nil || slices.ContainsFunc(tensors[max(i-fenceLookBack, 0):i], shares) {
			continue
		}
		var fence core.Fence
		if fence, err = t.gpu.Fence(t.Ready); fence != nil {
			fences = append(fences, fence)
		}
	}
	if err != nil {
		(&Fenced{Fences: fences}).Drop()
		return nil, err
	}
	return fences, nil
}

// Await returns when a tensor may be used, with the GPU on which it lies, or nil.
func Await(ctx context.Context, pool *mempool.Pool, t *Tensor) (core.GPU, error) {
	gpu, _, err := Find(pool, t.Key, t.Data)
	if gpu == nil {
		return nil, err
	}
	fence, err := gpu.Fence(t.Ready)
	if fence == nil {
		return gpu, err
	}
	defer fence.Release()
	return gpu, Pass(ctx, fence)
}

// Pass returns when a GPU has passed a fence, which stays the caller's.
func Pass(ctx context.Context, fence core.Fence) error {
	for start := time.Now(); ctx.Err() == nil; pause(start) {
		if passed, err := fence.Passed(); passed || err != nil {
			return err
		}
	}
	return fmt.Errorf("waiting for a GPU stream: %w", context.Cause(ctx))
}

func pause(since time.Time) {
	if waited := time.Since(since); waited < fenceSpin {
		runtime.Gosched()
	} else {
		// Go's own sleep takes a millisecond when the process is idle.
		_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(min(fencePause+waited/64, time.Millisecond)))), nil)
	}
}

// A FenceQueue holds work back until the GPU streams that produce its tensors have done so, which
// spares the caller the wait. Work starts in order. The queue is guarded by its owner's mutex.
type FenceQueue struct {
	Mutex *sync.Mutex

	queue   []*Fenced
	closed  bool
	running sync.WaitGroup // while the queue is not empty
}

// A Fenced is one piece of work.
type Fenced struct {
	Fences []core.Fence

	// Start is called with the mutex held, and may drop it meanwhile.
	Start func(error)
}

// Drop stops waiting for the GPU. Start is still called.
func (f *Fenced) Drop() {
	for _, fence := range f.Fences {
		fence.Release()
	}
	f.Fences = nil
}

var errQueueClosed = core.Errorf(core.ErrClosed, "the connection was closed while the call waited for its GPU stream")

// Busy reports whether any work waits.
func (q *FenceQueue) Busy() bool { return len(q.queue) > 0 }

// Add takes work, and its fences.
func (q *FenceQueue) Add(f *Fenced) {
	if q.closed {
		f.Drop()
		f.Start(errQueueClosed)
		return
	}
	q.queue = append(q.queue, f)
	if len(q.queue) == 1 {
		q.running.Go(q.run)
	}
}

func (q *FenceQueue) run() {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	for q.Busy() {
		f := q.queue[0]
		err := q.await(f)
		f.Drop()
		f.Start(err)
		q.queue[0], q.queue = nil, q.queue[1:]
	}
}

func (q *FenceQueue) await(f *Fenced) error {
	for start := time.Now(); len(f.Fences) > 0; {
		if q.closed {
			return errQueueClosed
		}
		passed, err := f.Fences[0].Passed()
		if err != nil {
			return err
		}
		if passed {
			f.Fences[0].Release()
			f.Fences = f.Fences[1:]
			continue
		}
		q.Mutex.Unlock()
		pause(start)
		q.Mutex.Lock()
	}
	return nil
}

// Close fails the work that waits. It takes the mutex.
func (q *FenceQueue) Close() {
	q.Mutex.Lock()
	q.closed = true
	q.Mutex.Unlock()
	q.running.Wait()
}
