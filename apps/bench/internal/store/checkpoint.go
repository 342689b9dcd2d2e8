package store

import (
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
)

const (
	// smallWrite is the size of the pushes that are timed during a checkpoint.
	smallWrite = 4 << 10
	// fillSize is the size of the keys that make up the store.
	fillSize = 16 << 20
)

// timeCheckpoint fills a store of the given size, and times the loads' calls while one checkpoint of it is written.
func (b *bench) timeCheckpoint(loads []*load, size int64) (r measure.Result, err error) {
	values := make([]float32, min(size, fillSize)/4)
	for i := range values {
		values[i] = rand.Float32()
	}
	var keys []string
	defer func() { err = errors.Join(err, b.delete(keys...)) }()
	for rest := size; rest > 0; rest -= fillSize {
		key := newKey()
		keys = append(keys, key)
		if err = b.clients[0].Push(b.ctx, kv.Set, kv.Wrap(key, values[:min(rest, fillSize)/4])); err != nil {
			return r, err
		}
	}

	var written kv.Checkpoint
	var failure error
	var done atomic.Bool
	var asking sync.WaitGroup
	clock := measure.NewClock()
	asking.Go(func() {
		written, failure = b.clients[0].Checkpoint(b.ctx)
		done.Store(true)
	})
	batch, err := b.batch(loads, clock, func(calls int) bool { return calls == 0 || !done.Load() })
	asking.Wait()

	r = clock.Result(batch, smallWrite)
	r.CheckpointBytes, r.GBPerSecond = written.Bytes, measure.Significant(float64(written.Bytes)/float64(batch.Elapsed))
	for _, l := range loads {
		r.Max = max(r.Max, measure.Significant(float64(l.longest)/float64(time.Microsecond)))
	}
	return r, errors.Join(err, failure)
}
