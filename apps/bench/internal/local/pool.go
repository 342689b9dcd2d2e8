// Package local measures what needs no peer: the pool and the summing kernels.
package local

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool"
)

// poolLap is how many operations share a reading of the clock, which takes longer than one.
const poolLap = 1000

// Pool times an allocation and its free, in turn with a sync.Pool's Get and Put.
func Pool(ctx context.Context, cfg mempool.Config, size int64, duration time.Duration) (r measure.Result, err error) {
	pool, err := mempool.New(cfg)
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, pool.Close()) }()
	ours := func(count int, clock *measure.Clock) (b measure.Batch, err error) {
		registrations := pool.Stats().Registrations
		clock.Start()
		for range count {
			for range poolLap {
				buffer, err := pool.Alloc(int(size))
				if err == nil {
					err = buffer.Free()
				}
				if err != nil {
					return b, err
				}
			}
			clock.Lap(poolLap)
		}
		b = clock.Stop()
		b.Registrations = pool.Stats().Registrations - registrations
		b.Verified, err = distinct(pool, int(size))
		return b, errors.Join(err, context.Cause(ctx))
	}
	plain := sync.Pool{New: func() any { return new(make([]byte, size)) }}
	theirs := func(count int, clock *measure.Clock) (measure.Batch, error) {
		clock.Start()
		for range count {
			for range poolLap {
				plain.Put(plain.Get())
			}
			clock.Lap(poolLap)
		}
		return clock.Stop(), nil
	}
	results, err := measure.Run(duration, 0, ours, theirs)
	if err != nil {
		return r, err
	}
	r = results[0]
	r.Test, r.Provider, r.Bytes, r.PinnedPeakBytes, r.SyncPoolP50 = "pool", measure.NoProvider, size, pool.Stats().PinnedPeak, results[1].P50
	return r, nil
}

// distinct reports whether two live buffers are whole and do not overlap.
func distinct(pool *mempool.Pool, size int) (ok bool, err error) {
	var buffers [2]core.Buffer
	defer func() { err = errors.Join(err, buffers[0].Free(), buffers[1].Free()) }()
	for i := range buffers {
		if buffers[i], err = pool.Alloc(size); err != nil {
			return false, err
		}
		memory := buffers[i].Bytes()
		for j := range memory {
			memory[j] = byte(i + 1)
		}
	}
	return bytes.Count(buffers[0].Bytes(), []byte{1}) == size && bytes.Count(buffers[1].Bytes(), []byte{2}) == size, nil
}
