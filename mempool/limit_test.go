package mempool

import (
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

// fill allocates buffers of n bytes until the pool refuses one.
func fill(t testing.TB, p *Pool, n int) (buffers []core.Buffer) {
	for {
		b, err := p.Alloc(n)
		if err != nil {
			require.ErrorIs(t, err, core.ErrPoolLimit)
			return buffers
		}
		buffers = append(buffers, b)
	}
}

func freeAll(t testing.TB, buffers []core.Buffer) {
	for _, b := range buffers {
		if err := b.Free(); err != nil {
			require.NoError(t, err)
		}
	}
}

func TestCostIsWhatABufferTakes(t *testing.T) {
	for _, n := range []int{0, 1, 65, 5000, 1 << 20, 1<<20 + 1, 3 << 20} {
		p := newKernel(1<<40, os.Getpagesize()).newPool(t, Config{})
		alloc(t, p, n)
		assert.Equal(t, p.Stats().Slabs.InUse+p.Stats().Extents.InUse, Cost(n), n)
	}
	assert.Zero(t, Cost(-1))
	assert.Positive(t, Cost(math.MaxInt))
}

func TestAccountSharesTheLimit(t *testing.T) {
	p := newPool(t, Config{Limit: 4 << 20})
	assert.Equal(t, int64(4<<20), p.Limit())
	freeAll(t, fill(t, p, 4096))
	require.NoError(t, p.Account(3<<20), "unused slabs must make room")
	assert.ErrorIs(t, p.Account(2<<20), core.ErrPoolLimit)
	assert.ErrorIs(t, p.Account(math.MaxInt64), core.ErrPoolLimit)
	assert.ErrorIs(t, p.Account(-4<<20), core.ErrInvalid)
	assert.Equal(t, int64(3<<20), p.Stats().Heap)

	w, err := p.enqueue(2 << 20)
	require.NoError(t, err)
	require.False(t, served(w))
	require.NoError(t, p.Account(-1<<20))
	require.True(t, served(w))
	assert.NoError(t, w.err)
}

func TestWhatFittedOnceFitsInAnyOrder(t *testing.T) {
	for seed := range uint64(16) {
		random := rand.New(rand.NewPCG(seed, 0))
		cfg := Config{Limit: []int64{64 << 20, 256 << 20}[seed%2]}
		p := newPool(t, cfg)
		var sizes []int
		for refusals := 0; refusals < 1000; {
			n := 64 + random.IntN(64<<random.IntN(14))
			if _, err := p.Alloc(n); err != nil {
				refusals++
				continue
			}
			sizes = append(sizes, n)
		}
		assert.Greater(t, p.Stats().Slabs.InUse, cfg.Limit*95/100)
		for range 3 {
			random.Shuffle(len(sizes), func(i, j int) { sizes[i], sizes[j] = sizes[j], sizes[i] })
			fresh := newPool(t, cfg)
			for _, n := range sizes {
				alloc(t, fresh, n)
			}
		}
	}
}

func TestAFullPoolFindsWhatIsFreed(t *testing.T) {
	p := newPool(t, Config{Limit: 1 << 20})
	buffers := fill(t, p, 4096)
	for _, wait := range []int{0, idleTicks} {
		ticks(p, wait)
		require.Equal(t, wait > 0, p.detour.Load() == 0)
		require.NoError(t, buffers[0].Free())
		clear(p.caches) // As if it lay in another processor's.
		buffers[0] = alloc(t, p, 4096)
		assert.Empty(t, fill(t, p, 4096))
	}
	freeAll(t, buffers)
	alloc(t, p, 1<<20)
}

func TestRefusalsCostTheSameInALargerPool(t *testing.T) {
	cost := func(limit int64) time.Duration {
		p := newPool(t, Config{Limit: limit})
		buffers, best := fill(t, p, 64), time.Hour
		for i := range 200 {
			start := time.Now()
			require.NoError(t, buffers[i].Free())
			require.Len(t, fill(t, p, 64), 1)
			require.ErrorIs(t, p.Account(1), core.ErrPoolLimit)
			best = min(best, time.Since(start))
		}
		return best
	}
	assert.Less(t, cost(16<<20), 5*cost(granule))
}

func TestTheHeapIsGivenBackWithTheSlabs(t *testing.T) {
	heap := func() int64 {
		var m runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	p, random := newPool(t, Config{Limit: 8 << 30}), rand.New(rand.NewPCG(1, 0))
	before := heap()
	buffers := make([]core.Buffer, 1_000_000)
	for i := range buffers {
		var err error
		if buffers[i], err = p.Alloc(64 + random.IntN(64<<random.IntN(7))); err != nil {
			require.NoError(t, err)
		}
	}
	random.Shuffle(len(buffers), func(i, j int) { buffers[i], buffers[j] = buffers[j], buffers[i] })
	freeAll(t, buffers)
	ticks(p, idleTicks+1)
	assert.Empty(t, p.regions)
	assert.Less(t, heap()-before, int64(1<<20))
}
