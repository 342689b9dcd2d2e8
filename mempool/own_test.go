package mempool

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
)

// mapped is memory that starts on a page.
func mapped(t *testing.T, n int) []byte {
	mem, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, unix.Munmap(mem)) })
	return mem
}

func register(t *testing.T, p *Pool, mem []byte) core.Buffer {
	b, err := p.Register(mem)
	require.NoError(t, err)
	return b
}

func TestRegisteredMemoryIsPinnedOnceAndInWholePages(t *testing.T) {
	p, d := newPool(t, Config{}), newDevice(1<<40)
	open(t, p, d, 4096)
	mem := mapped(t, 8192)[4090:4102]
	b := register(t, p, mem)
	for range 3 {
		require.True(t, use(t, p, d, mem[1:]))
		ticks(p, idleTicks+1)
	}
	assert.Equal(t, TierStats{Held: 12, InUse: 12, Pinned: 8192, Regions: 1, Pins: 1}, p.Stats().Registered)
	assert.Equal(t, int64(2), p.Stats().Registrations)

	require.NoError(t, b.Free())
	assert.Zero(t, p.Stats().Registered)
	assert.Equal(t, int64(4096), d.charged)
	assert.ErrorIs(t, b.Free(), core.ErrFreed)
}

func TestOnlyRangesThatAreStillRegisteredAreHeld(t *testing.T) {
	p, d := newPool(t, Config{}), newDevice(1<<40)
	mem := mapped(t, 1<<20)
	first, _ := register(t, p, mem[100:200]), register(t, p, mem[200:300])
	for _, outside := range [][]byte{mem[:100], mem[99:101], mem[199:201], mem[300:301]} {
		hold, err := p.Hold(outside)
		assert.NoError(t, err)
		assert.Nil(t, hold)
	}
	for _, overlapping := range [][]byte{mem, mem[99:101], mem[299:], mem[150:151]} {
		_, err := p.Register(overlapping)
		assert.ErrorContains(t, err, "still registered")
	}

	// A transfer that lingers keeps the old pin, and whatever comes next at that address gets its own.
	old := pinFor(t, p, d, mem[100:200])
	require.NoError(t, first.Free())
	hold, _ := p.Hold(mem[100:200])
	assert.Nil(t, hold)
	register(t, p, mem[100:200])
	fresh := pinFor(t, p, d, mem[100:200])
	assert.NotEqual(t, old.Keys(), fresh.Keys())
	old.Release()
	assert.Len(t, d.open, 1)
}

func TestARegistrationThatFailsOnTheSecondDeviceIsUndoneOnTheFirst(t *testing.T) {
	p, first, second := newPool(t, Config{}), newDevice(1<<40), newDevice(5<<20)
	first.maxRegion, second.maxRegion = 2<<20, 2<<20
	open(t, p, first, 4096)
	open(t, p, second, 4096)
	register(t, p, mapped(t, 1<<20))
	require.Equal(t, int64(1<<20+4096), second.charged)

	register(t, p, mapped(t, 6<<20))
	assert.Equal(t, int64(1), p.Stats().Refusals)
	assert.Equal(t, int64(1<<20+4096), first.charged)
	assert.Equal(t, first.charged, second.charged)
	assert.Equal(t, 2*first.charged, p.Stats().Pinned)
}

func TestMemoryThatCannotBePinnedDoesNotLowerTheBudget(t *testing.T) {
	p, d := newPool(t, Config{}), newDevice(1<<40)
	mem := mapped(t, 4096)
	register(t, p, mem)
	d.refusal = unix.EFAULT
	assert.False(t, use(t, p, d, mem))
	d.refusal = nil
	assert.True(t, use(t, p, d, alloc(t, p, 2<<20).Bytes()[:1]))
}
