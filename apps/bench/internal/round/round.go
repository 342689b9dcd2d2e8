// Package round measures what workers do together, as one of a job's workers:
// push-pull, all-reduce, exchanges, and workloads shaped like real jobs.
package round

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"time"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
)

// Options say what to measure. Every worker must have the same works.
type Options struct {
	Works    []Work
	Memory   measure.Memory
	Duration time.Duration

	// Garbage has the process make garbage meanwhile.
	Garbage bool

	// HugePages asks for them on the heap.
	HugePages bool
}

// A load is one worker's buffers and calls for a [Work].
type load interface {
	// refresh puts new data in the sources of a batch, and clears its destinations.
	refresh(count int) error

	run(count int, clock *measure.Clock) error

	// right checks every byte of the destinations.
	right(count int) (bool, error)

	// end takes back what the load has left on the servers.
	end() error
}

// A worker is one of a job with servers, or a rank of a group.
type worker struct {
	*kv.Worker
	group *collective.Group

	rank, workers int
	stats         func() kv.Stats

	ctx     context.Context
	cfg     kv.Config
	opts    Options
	buffers []*measure.Buffer
	garbage *garbage
	batches int
}

// Run is one worker. Rank 0 decides the length of each batch, and prints the results.
func Run(ctx context.Context, cfg kv.Config, opts Options, out *measure.Printer) (err error) {
	if cfg.Pool, err = kv.NewPool(cfg); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cfg.Pool.Close()) }()
	w := &worker{ctx: ctx, cfg: cfg, opts: opts}
	if w.Worker, err = kv.Join(ctx, cfg); err != nil {
		return err
	}
	w.rank, w.workers, w.stats = w.Rank(), w.Workers(), w.Stats
	return errors.Join(w.doAll(out), w.Close(), w.free())
}

// RunGroup is [Run] for all-reduces. cfg has the group's pool.
func RunGroup(ctx context.Context, cfg kv.Config, g *collective.Group, opts Options, out *measure.Printer) error {
	w := &worker{group: g, rank: g.Rank(), workers: g.Size(), stats: g.Stats, ctx: ctx, cfg: cfg, opts: opts}
	return errors.Join(w.doAll(out), w.free())
}

func (w *worker) doAll(out *measure.Printer) (err error) {
	if err = w.agree(); err != nil {
		return err
	}
	if w.opts.Garbage {
		w.garbage = startGarbage()
		defer w.garbage.close()
	}
	for _, work := range w.opts.Works {
		if err = w.do(work, out); err == nil {
			err = w.free()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// agree stops workers that would wait for each other in different calls.
func (w *worker) agree() error {
	sum := crc32.NewIEEE()
	for _, work := range w.opts.Works {
		_, _ = fmt.Fprint(sum, work.test, work.tensors, work.Exchanges())
	}
	sums, err := w.share(int64(sum.Sum32()))
	if err != nil {
		return err
	}
	for rank := range sums {
		if sums[rank][0] != sums[0][0] {
			return core.Errorf(core.ErrInvalid, "workers 0 and %d were given different work", rank).Fix("run the same command for each worker")
		}
	}
	return nil
}

func (w *worker) do(work Work, out *measure.Printer) (err error) {
	l, err := work.start(w)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.end()) }()
	if w.rank != 0 {
		return w.follow(l)
	}
	r, err := w.lead(l, work.bytes)
	if err != nil {
		return err
	}
	r.Test, r.Workload, r.Bytes, r.Keys = work.test, work.workload, work.size, len(work.tensors)
	return out.Print(r)
}

func (w *worker) lead(l load, opBytes int64) (r measure.Result, err error) {
	before, err := w.servers()
	if err != nil {
		return r, err
	}
	var pinned int64
	results, err := measure.Run(w.opts.Duration, opBytes, func(count int, clock *measure.Clock) (b measure.Batch, err error) {
		if _, err = w.share(int64(count)); err == nil {
			b, pinned, err = w.batch(l, count, clock)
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
		return r, err
	}
	r = results[0]
	r.Provider, r.PinnedPeakBytes = strings.Join(w.stats().Providers, ","), max(pinned, before.pinned)
	r.SetJob(w.workers, before.count)
	return r, nil
}

func (w *worker) follow(l load) error {
	for clock := measure.NewClock(); ; {
		shared, err := w.share(0)
		if err != nil || shared[0][0] == 0 {
			return err
		}
		if _, _, err = w.batch(l, int(shared[0][0]), clock); err != nil {
			return err
		}
	}
}

// share gives every worker each one's numbers, by rank.
func (w *worker) share(numbers ...int64) (_ [][]int64, err error) {
	all := make([]int64, w.workers*len(numbers))
	copy(all[w.rank*len(numbers):], numbers)
	tensors := []kv.Tensor{kv.Wrap("bench numbers", all)}
	if w.group != nil {
		err = w.group.AllReduce(w.ctx, collective.Sum, tensors[0], tensors[0])
	} else {
		err = w.PushPull(w.ctx, kv.Sum, tensors, tensors)
	}
	return slices.Collect(slices.Chunk(all, len(numbers))), err
}

type serverTotals struct {
	count                 int
	registrations, pinned int64
}

func (w *worker) servers() (totals serverTotals, err error) {
	if w.group != nil {
		return totals, nil
	}
	own := w.cfg
	own.Pool = nil
	status, err := kv.Status(w.ctx, own)
	for _, s := range status.Servers {
		totals = serverTotals{totals.count + 1, totals.registrations + measure.Registrations(s.Pool), max(totals.pinned, s.Pool.PinnedPeak)}
		err = errors.Join(err, s.Err)
	}
	return totals, err
}

// batch returns the outcome for all workers, with the slowest one's time, and the most that one has pinned.
func (w *worker) batch(l load, count int, clock *measure.Clock) (b measure.Batch, pinned int64, err error) {
	w.batches++
	if err = l.refresh(count); err != nil {
		return b, 0, err
	}
	if _, err = w.share(0); err != nil { // so that all start together
		return b, 0, err
	}
	registrations := measure.Registrations(w.stats().Pool)
	w.garbage.startClock(clock)
	if err = l.run(count, clock); err != nil {
		return b, 0, err
	}
	own := w.garbage.stopClock(clock)
	pool := w.stats().Pool
	right, err := l.right(count)
	if err != nil {
		return b, 0, err
	}
	var wrong int64
	if !right {
		wrong = 1
	}
	shared, err := w.share(own.Allocs, measure.Registrations(pool)-registrations, wrong, pool.PinnedPeak, int64(own.Elapsed))
	b = measure.Batch{Ops: own.Ops, Garbage: own.Garbage, Collections: own.Collections, Verified: true}
	for _, theirs := range shared {
		b.Add(measure.Batch{Allocs: theirs[0], Registrations: theirs[1], Verified: theirs[2] == 0})
		pinned, b.Elapsed = max(pinned, theirs[3]), max(b.Elapsed, time.Duration(theirs[4]))
	}
	return b, pinned, err
}
