//go:build !race

package kv_test

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
)

// heapGrowth is how much live heap the second of two like runs adds. The clients and the servers all count.
func heapGrowth(run func(turn int)) int64 {
	var live [2]int64
	for turn := range live {
		run(turn)
		runtime.GC()
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		live[turn] = int64(stats.HeapAlloc)
	}
	return live[1] - live[0]
}

// It is not parallel, since it weighs the whole process.
func TestEverNewKeysKeepNoAllocs(t *testing.T) {
	const calls, each = 32, 1024
	j := startJob(t, 2, 2, kv.Config{})
	ws := j.join()
	named := func(turn, call int) (keys []string, tensors []kv.Tensor) {
		for i := range each {
			keys = append(keys, fmt.Sprint(turn, "/", call, "/", i))
			tensors = append(tensors, kv.Wrap(keys[i], []int32{1}))
		}
		return keys, tensors
	}
	spread := func(rank int) error {
		x := one(ramp("spread", 100_000, 1))
		err := ws[rank].PushPull(j.ctx, kv.Sum, x, x)
		requireSame(t, ramp("spread", 100_000, 2), x[0])
		return err
	}
	assert.Less(t, heapGrowth(func(turn int) {
		allSucceed(t, 2, func(rank int) (err error) {
			err = spread(rank) // This key has been forgotten in between, and by one worker sooner than by the other.
			for call := 0; call < 2*calls && err == nil; call++ {
				_, tensors := named(turn, call)
				for part := range slices.Chunk(tensors, each-300*rank) {
					err = errors.Join(err, ws[rank].PushPull(j.ctx, kv.Sum, part, part))
				}
			}
			return errors.Join(err, spread(rank))
		})
	}), int64(3<<20), "rounds")
	assert.Less(t, heapGrowth(func(turn int) {
		for call := range calls {
			keys, tensors := named(turn, call)
			require.NoError(t, errors.Join(ws[0].Push(j.ctx, kv.Set, tensors...), ws[1].Pull(j.ctx, tensors...), ws[0].Delete(j.ctx, keys...)))
		}
	}), int64(1<<20), "the store")
}
