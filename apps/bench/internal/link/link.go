// Package link measures one connection between two workers, with no server in between.
//
// Rank 0 leads: it announces each batch, times it, and prints the results.
package link

import (
	"context"
	"errors"
	"time"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
)

// Options say what to measure.
type Options struct {
	// Stream measures bandwidth. Otherwise payloads go back and forth, for latency.
	Stream bool

	// Behind, if not 0, is the size of a transfer that is under way all the time. Latency is then a whole round trip.
	Behind int64

	Memory measure.Memory

	Sizes    []int64
	Duration time.Duration
}

// Run is one of the two workers.
func Run(ctx context.Context, cfg kv.Config, opts Options, out *measure.Printer) (err error) {
	e, err := bootstrap(ctx, cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e.close()) }()
	if !e.leads {
		return e.follow()
	}
	for _, size := range opts.Sizes {
		r, err := e.lead(opts, size)
		if err == nil {
			err = out.Print(r)
		}
		if err != nil {
			return err
		}
	}
	return e.tell(note{Kind: done})
}

func (e *end) lead(opts Options, size int64) (measure.Result, error) {
	plan := note{Kind: begin, Stream: opts.Stream, Memory: opts.Memory, Size: size, Behind: opts.Behind}
	var theirs note
	results, err := measure.Run(opts.Duration, size, func(count int, clock *measure.Clock) (b measure.Batch, err error) {
		plan.Count, plan.Seed = int64(count), plan.Seed+1
		if b, err = e.batch(plan, clock); err == nil {
			theirs, err = e.expect(e.ctx, report)
		}
		b.Add(measure.Batch{Allocs: theirs.Allocs, Registrations: theirs.Registrations, Verified: theirs.Verified})
		return b, err
	})
	if err != nil {
		return measure.Result{}, err
	}
	r := results[0]
	r.Test, r.Provider, r.Bytes, r.BehindBytes = "latency", e.peer.Load().Provider(), size, opts.Behind
	if opts.Stream {
		r.Test = "bandwidth"
	}
	r.PinnedPeakBytes = max(e.pool.Stats().PinnedPeak, theirs.PinnedPeak)
	return r, nil
}

func (e *end) follow() error {
	clock := measure.NewClock()
	for {
		plan, err := e.expect(e.ctx, begin)
		if err != nil || plan.Kind == done {
			return err
		}
		b, err := e.batch(plan, clock)
		if err == nil {
			err = e.tell(note{Kind: report, Verified: b.Verified, Allocs: b.Allocs, Registrations: b.Registrations, PinnedPeak: e.pool.Stats().PinnedPeak})
		}
		if err != nil {
			return err
		}
	}
}
