package mempool

import (
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// newPool returns a pool whose time passes only by tick, and that ignores the real memlock limit.
func newPool(t testing.TB, cfg Config) *Pool { return newKernel(1<<40, 4096).newPool(t, cfg) }

func (k *kernel) newPool(t testing.TB, cfg Config) *Pool {
	p, err := newOn(k.account, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

func alloc(t testing.TB, p *Pool, n int) core.Buffer {
	b, err := p.Alloc(n)
	require.NoError(t, err)
	require.Len(t, b.Bytes(), n)
	return b
}

func ticks(p *Pool, n int) {
	for range n {
		p.tick()
	}
}

func resident(t *testing.T, p *Pool) int64 {
	var stat unix.Stat_t
	require.NoError(t, unix.Fstat(p.Fd(), &stat))
	return stat.Blocks * 512
}

func TestEverySizeGetsTheSmallestClassThatFits(t *testing.T) {
	for n := 1; n <= maxClassSize; n++ {
		class := classOf(n)
		if classSize(class) < n || class > 0 && classSize(class-1) >= n || classSize(class)%64 != 0 {
			require.Failf(t, "wrong class", "%d bytes got class %d of %d", n, class, classSize(class))
		}
	}
	assert.Equal(t, classCount-1, classOf(maxClassSize))
}

func TestOddSizes(t *testing.T) {
	p := newPool(t, Config{})
	assert.NoError(t, alloc(t, p, 0).Free())
	_, err := p.Alloc(-1)
	assert.ErrorIs(t, err, core.ErrInvalid)
	_, err = p.Alloc(1<<63 - 1)
	assert.ErrorIs(t, err, core.ErrPoolLimit)
	_, err = New(Config{Limit: -1})
	assert.ErrorIs(t, err, core.ErrInvalid)
}

func TestFreedBuffersAreErrors(t *testing.T) {
	p := newPool(t, Config{})
	for _, n := range []int{100, 3 << 20} {
		b := alloc(t, p, n)
		mem := b.Bytes()
		require.NoError(t, b.Free())
		_, err := p.Hold(mem)
		assert.ErrorIs(t, err, core.ErrFreed)

		next := alloc(t, p, n)
		assert.Nil(t, b.Bytes())
		assert.ErrorIs(t, b.Free(), core.ErrFreed)
		assert.NotNil(t, next.Bytes(), "a stale handle freed the block's next owner")
	}
	hold, err := p.Hold(make([]byte, 10))
	assert.NoError(t, err)
	assert.Nil(t, hold, "Go memory is not the pool's")
}

func TestHeldMemoryIsNotReused(t *testing.T) {
	for _, n := range []int{granule, 2 << 20} {
		p := newPool(t, Config{Limit: int64(n)})
		b := alloc(t, p, n)
		hold, err := p.Hold(b.Bytes()[10:20])
		require.NoError(t, err)
		require.NoError(t, b.Free())
		ticks(p, 2*idleTicks)
		_, err = p.Alloc(n)
		require.ErrorIs(t, err, core.ErrPoolLimit)
		assert.ErrorContains(t, err, "--pool-limit")
		hold.Release()
		alloc(t, p, n)
	}
}

func TestUnusedRegionsMakeRoomAtTheLimit(t *testing.T) {
	p := newPool(t, Config{Limit: 4 << 20})
	for _, n := range []int{4 << 20, 1 << 20, 3 << 20, 100, 4 << 20} {
		require.NoError(t, alloc(t, p, n).Free())
	}
}

func TestHoldsFarMoreThanItCanPin(t *testing.T) {
	p := newPool(t, Config{Limit: 200 << 30, PinBudget: 8 << 20})
	for range 4 {
		mem := alloc(t, p, 10<<30).Bytes()
		mem[len(mem)-1] = 1
	}
	assert.Equal(t, int64(40<<30), p.Stats().Extents.Held)
	assert.Zero(t, p.Stats().Pinned)
	assert.Less(t, resident(t, p), int64(32<<20))
}

func TestSlabsGrowGeometricallyAndShrinkWhenIdle(t *testing.T) {
	p := newPool(t, Config{})
	var buffers []core.Buffer
	for range 2000 {
		b := alloc(t, p, 4096)
		b.Bytes()[0] = 1
		buffers = append(buffers, b)
	}
	assert.Len(t, p.regions, 7)
	for _, b := range buffers {
		require.NoError(t, b.Free())
	}
	// An extent that is used between ticks is not idle.
	for range 2 * idleTicks {
		require.NoError(t, alloc(t, p, 2<<20).Free())
		p.tick()
	}
	assert.Zero(t, p.Stats().Slabs.Held)
	assert.Equal(t, int64(2<<20), p.Stats().Extents.Held)
	ticks(p, idleTicks+1)
	assert.Zero(t, p.Stats().Extents.Held)
	assert.Zero(t, resident(t, p))
	assert.Equal(t, []gap{{0, minSegment}}, (*p.segments.Load())[0].gaps)
}

func TestSpareMemoryStaysForLongerAndYieldsToTheLimit(t *testing.T) {
	p := newPool(t, Config{Limit: 8 << 20})
	p.Spare(5 << 20)
	for _, b := range []core.Buffer{alloc(t, p, 2<<20), alloc(t, p, 2<<20), alloc(t, p, 2<<20)} {
		require.NoError(t, b.Free())
	}
	ticks(p, spareTicks)
	assert.Equal(t, int64(4<<20), p.Stats().Extents.Held)
	require.NoError(t, alloc(t, p, 5<<20).Free())
	ticks(p, spareTicks+1)
	assert.Zero(t, p.Stats().Extents.Held)
}

func TestPlaceIsWhereThePeerFindsIt(t *testing.T) {
	p := newPool(t, Config{})
	alloc(t, p, minSegment)
	mem := alloc(t, p, 1000).Bytes()[100:105]
	copy(mem, "hello")
	hold, err := p.Hold(mem)
	require.NoError(t, err)
	at, got := hold.Place(mem), make([]byte, 5)
	_, err = unix.Pread(p.Fd(), got, int64(at.Segment+at.Offset))
	require.NoError(t, err)
	assert.Equal(t, "hello", string(got))
	assert.ErrorIs(t, unix.Ftruncate(p.Fd(), 0), unix.EPERM)
}

func TestBuffersOutliveClose(t *testing.T) {
	p := newPool(t, Config{})
	small, large := alloc(t, p, 64), alloc(t, p, 2<<20)
	require.NoError(t, alloc(t, p, 64).Free())
	require.NoError(t, p.Close())
	_, err := p.Alloc(64)
	assert.ErrorIs(t, err, core.ErrClosed)
	small.Bytes()[0], large.Bytes()[0] = 1, 1
	require.NoError(t, small.Free())
	require.NoError(t, large.Free())
	assert.Empty(t, *p.segments.Load())
}

func TestConcurrentUseWhileTrimming(t *testing.T) {
	p := newPool(t, Config{})
	var wg sync.WaitGroup
	for id := range 4 {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(uint64(id), 0))
			for i := range 5000 {
				b, err := p.Alloc(1 + random.IntN(1<<random.IntN(22)))
				if !assert.NoError(t, err) {
					return
				}
				mem := b.Bytes()
				mem[0], mem[len(mem)-1] = byte(id+1), byte(id+1)
				if i%8 == 0 {
					p.mu.Lock()
					p.trim(0)
					p.mu.Unlock()
				}
				if mem[0] != byte(id+1) || mem[len(mem)-1] != byte(id+1) || memfd.Address(mem)%64 != 0 {
					assert.Fail(t, "a buffer is unaligned, shared, or was discarded while in use")
				}
				assert.NoError(t, b.Free())
			}
		})
	}
	wg.Wait()
	ticks(p, idleTicks+2)
	assert.Empty(t, p.regions)
}

func BenchmarkAllocFree(b *testing.B) {
	p := newPool(b, Config{})
	for b.Loop() {
		buffer, _ := p.Alloc(4096)
		_ = buffer.Free()
	}
}

func BenchmarkSyncPool(b *testing.B) {
	p := sync.Pool{New: func() any { return new([4096]byte) }}
	for b.Loop() {
		p.Put(p.Get())
	}
}

func TestALargeBufferIsOnHugePagesUnlessTheKernelRefuses(t *testing.T) {
	pool, err := New(Config{Debug: true})
	require.NoError(t, err)
	for _, n := range []int{100, 2 << 20, 3<<20 + 1, 4 << 20, 100 << 20, 2 << 20} {
		b, err := pool.Alloc(n)
		require.NoError(t, err)
		defer func() { require.NoError(t, b.Free()) }()
		if n%(2<<20) == 0 {
			require.Zero(t, memfd.Address(b.Bytes())%(2<<20), n)
			var stat unix.Stat_t
			require.NoError(t, unix.Fstat(pool.file.Fd(), &stat))
			require.True(t, 512*stat.Blocks >= int64(n) || pool.Stats().RefusedHints > 0, "untouched, it has no pages")
		}
	}
	t.Cleanup(func() { require.NoError(t, pool.Close()) })
}
