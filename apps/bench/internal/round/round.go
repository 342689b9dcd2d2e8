// Package round measures push-pull as one of a job's workers.
package round

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// Options say what to measure. Every worker must have the same, but for Duration and Heap.
type Options struct {
	// Sizes are those of one float32 tensor, and Keys is how many make one call.
	Sizes []int64
	Keys  int

	// Heap uses Go's memory instead of the pool's.
	Heap bool

	Duration time.Duration
}

type worker struct {
	*kv.Worker
	ctx     context.Context
	cfg     kv.Config
	in, out []kv.Tensor
	batches int
}

// Run is one worker. Rank 0 decides the length of each batch, and prints the results.
func Run(ctx context.Context, cfg kv.Config, opts Options, out *measure.Printer) (err error) {
	w := &worker{ctx: ctx, cfg: cfg}
	if w.Worker, err = kv.Join(ctx, cfg); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.Close(), w.free()) }()
	for _, size := range opts.Sizes {
		if err = w.alloc(opts, size); err != nil {
			return err
		}
		if w.Rank() == 0 {
			err = w.lead(opts, size, out)
		} else {
			err = w.follow()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *worker) alloc(opts Options, size int64) error {
	if err := w.free(); err != nil {
		return err
	}
	for i := range 2 * opts.Keys {
		key := fmt.Sprint("bench ", i/2)
		var t kv.Tensor
		var err error
		if opts.Heap {
			t = kv.Wrap(key, make([]float32, size/4))
		} else if t, err = w.Alloc(key, dtype.Float32, size/4); err != nil {
			return err
		}
		if i%2 == 0 {
			w.in = append(w.in, t)
		} else {
			w.out = append(w.out, t)
		}
	}
	return nil
}

func (w *worker) free() (err error) {
	for _, t := range slices.Concat(w.in, w.out) {
		err = errors.Join(err, t.Free())
	}
	w.in, w.out = nil, nil
	return err
}

func (w *worker) lead(opts Options, size int64, out *measure.Printer) error {
	before, err := w.servers()
	if err != nil {
		return err
	}
	var pinned int64
	results, err := measure.Run(opts.Duration, size*int64(opts.Keys), func(count int, clock *measure.Clock) (b measure.Batch, err error) {
		if _, err = w.share(int64(count)); err == nil {
			b, pinned, err = w.batch(count, clock)
		}
		if err != nil {
			return b, err
		}
		after, err := w.servers()
		b.Registrations += after.registrations - before.registrations
		before = after
		return b, err
	})
	if err == nil {
		_, err = w.share(0)
	}
	if err != nil {
		return err
	}
	r := results[0]
	r.Test, r.Provider, r.Bytes = "pushpull", strings.Join(w.Stats().Providers, ","), size
	r.Workers, r.Servers, r.Keys, r.PinnedPeakBytes = w.Workers(), before.count, opts.Keys, max(pinned, before.pinned)
	return out.Print(r)
}

func (w *worker) follow() error {
	for clock := measure.NewClock(); ; {
		shared, err := w.share(0)
		if err != nil || shared[0][0] == 0 {
			return err
		}
		if _, _, err = w.batch(int(shared[0][0]), clock); err != nil {
			return err
		}
	}
}

// share gives every worker each one's numbers, by rank.
func (w *worker) share(numbers ...int64) ([][]int64, error) {
	all := make([]int64, w.Workers()*len(numbers))
	copy(all[w.Rank()*len(numbers):], numbers)
	tensors := []kv.Tensor{kv.Wrap("bench numbers", all)}
	err := w.PushPull(w.ctx, kv.Sum, tensors, tensors)
	return slices.Collect(slices.Chunk(all, len(numbers))), err
}

type serverTotals struct {
	count                 int
	registrations, pinned int64
}

func (w *worker) servers() (totals serverTotals, err error) {
	status, err := kv.Status(w.ctx, w.cfg)
	for _, s := range status.Servers {
		totals = serverTotals{totals.count + 1, totals.registrations + s.Pool.Registrations, max(totals.pinned, s.Pool.PinnedPeak)}
		err = errors.Join(err, s.Err)
	}
	return totals, err
}

// batch returns the outcome for all workers, and the most that one has pinned.
func (w *worker) batch(count int, clock *measure.Clock) (b measure.Batch, pinned int64, err error) {
	w.batches++
	for key := range w.in {
		values := kv.Values[float32](w.in[key])
		for i := range values {
			values[i] = float32(w.value(key, i) + w.Rank()%2)
		}
		clear(w.out[key].Data)
	}
	if _, err = w.share(0); err != nil { // so that all start together
		return b, 0, err
	}
	registrations := w.Stats().Pool.Registrations
	clock.Start()
	for range count {
		if err = w.PushPull(w.ctx, kv.Sum, w.in, w.out); err != nil {
			return b, 0, err
		}
		clock.Lap(1)
	}
	own := clock.Stop()
	pool := w.Stats().Pool
	shared, err := w.share(own.Allocs, pool.Registrations-registrations, w.wrong(), pool.PinnedPeak)
	b = measure.Batch{Elapsed: own.Elapsed, Ops: own.Ops, Verified: true}
	for _, theirs := range shared {
		b.Add(measure.Batch{Allocs: theirs[0], Registrations: theirs[1], Verified: theirs[2] == 0})
		pinned = max(pinned, theirs[3])
	}
	return b, pinned, err
}

// value is small enough for the sum of kv.MaxWorkers to be exact.
func (w *worker) value(key, i int) int { return (w.batches+key+i)%1021 + 1 }

// wrong counts the sums that are.
func (w *worker) wrong() (count int64) {
	workers := w.Workers()
	for key := range w.out {
		for i, got := range kv.Values[float32](w.out[key]) {
			if got != float32(w.value(key, i)*workers+workers/2) {
				count++
			}
		}
	}
	return count
}
