package mempool

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

// use leases mem for a moment, and reports whether it could.
func use(t *testing.T, p *Pool, d *device, mem []byte) bool {
	hold, err := p.Hold(mem)
	require.NoError(t, err)
	defer hold.Release()
	lease := hold.Pin(d, mem)
	if lease == nil {
		return false
	}
	defer lease.Release()
	require.True(t, d.covers(lease, mem))
	return true
}

func TestPinsAreKeptAcrossUsesAndFrees(t *testing.T) {
	p, d := newPool(t, Config{PinBudget: 64 << 20}), newDevice(1<<40)
	for range 10 {
		for _, n := range []int{5000, 3<<20 + 1} {
			b := alloc(t, p, n)
			assert.True(t, use(t, p, d, b.Bytes()[:4000]))
			require.NoError(t, b.Free())
		}
	}
	assert.Equal(t, int64(2), p.Stats().Registrations)
	assert.Equal(t, d.charged, p.Stats().Pinned)
	ticks(p, pinnedTicks+1)
	assert.Zero(t, d.charged)
}

func TestAStepOfOneMinuteRegistersNothingAfterTheFirst(t *testing.T) {
	// Under the lower budget a step has more tensors than fit, and it takes a second one to learn how long they pause.
	for last, budget := range []int64{64 << 20, 5 << 20} {
		p, d := newPool(t, Config{PinBudget: budget}), newDevice(1<<40)
		kept, first := [][]byte{alloc(t, p, 2<<20).Bytes(), alloc(t, p, 2<<20).Bytes(), alloc(t, p, 2<<20).Bytes()}, int64(0)
		for step := range 5 {
			scratch := alloc(t, p, 2<<20+4096)
			for _, mem := range append([][]byte{scratch.Bytes()}, kept...) {
				use(t, p, d, mem[:10])
				ticks(p, 15)
			}
			require.NoError(t, scratch.Free())
			ticks(p, 15)
			if step == last {
				first = p.Stats().Registrations
			}
		}
		assert.Equal(t, first, p.Stats().Registrations, "under a budget of %d", budget)
		assert.Positive(t, d.charged)
	}
}

// A slowDevice calls a function in the middle of each registration.
type slowDevice struct {
	*device
	meanwhile func()
}

func (d *slowDevice) Register(mem []byte) (core.Registration, error) {
	d.meanwhile()
	return d.device.Register(mem)
}

func TestARegistrationHoldsNoOtherTransferUp(t *testing.T) {
	p, d := newPool(t, Config{}), &slowDevice{newDevice(1 << 40), func() {}}
	var holds [2]core.Hold
	var mems [2][]byte
	for i := range holds {
		mems[i] = alloc(t, p, 2<<20).Bytes()
		holds[i], _ = p.Hold(mems[i])
		lease, pinnable := holds[i].Lease(d, mems[i])
		require.True(t, lease == nil && pinnable)
	}
	require.Zero(t, p.Stats().Registrations)
	holds[0].Pin(d, mems[0]).Release()
	d.meanwhile = func() {
		p.tick()
		require.NoError(t, alloc(t, p, 3<<20).Free())
		lease, _ := holds[0].Lease(d, mems[0])
		lease.Release()
		lease, _ = holds[1].Lease(d, mems[1])
		assert.Nil(t, lease, "it is not registered yet")
	}
	require.NotNil(t, holds[1].Pin(d, mems[1]))
	assert.Equal(t, d.charged, p.Stats().Pinned)
}

func TestARegionIsPinnedWholeIfThereIsPlenty(t *testing.T) {
	for budget, whole := range map[int64]bool{8 * spanSize: true, 4 * spanSize: false} {
		p, d := newPool(t, Config{PinBudget: budget}), newDevice(1<<40)
		mem := alloc(t, p, 3*spanSize).Bytes()
		require.True(t, use(t, p, d, mem[:10]))
		assert.Equal(t, whole, d.charged == int64(len(mem)))
	}
}

func TestEveryPieceOfALongExtentFitsOneSpan(t *testing.T) {
	for _, n := range []int{spanSize + 1, spanSize + core.MaxPin, spanSize + core.MaxPin + 1, 3 * spanSize} {
		p, d := newPool(t, Config{PinBudget: int64(n + n/2)}), newDevice(1<<40)
		mem := alloc(t, p, n).Bytes()
		for offset := 0; offset < n; offset += core.MaxPin - 4097 {
			require.True(t, use(t, p, d, mem[offset:min(offset+core.MaxPin, n)]), "at %d of %d", offset, n)
		}
		require.True(t, use(t, p, d, mem[n-1:]))
		assert.LessOrEqual(t, d.charged, int64(n+n/32))
	}
}

func TestAWorkingSetAboveTheBudgetDoesNotThrash(t *testing.T) {
	p, d := newPool(t, Config{PinBudget: 5 << 20}), newDevice(1<<40)
	var tensors [][]byte
	for range 4 {
		tensors = append(tensors, alloc(t, p, 2<<20).Bytes()[:10])
	}
	for range 5 {
		for i, mem := range tensors {
			assert.Equal(t, i < 2, use(t, p, d, mem))
		}
		p.tick()
	}
	assert.Equal(t, int64(2), p.Stats().Registrations)

	// Once the pins have gone cold, the least recently used makes way.
	use(t, p, d, tensors[0])
	assert.False(t, use(t, p, d, tensors[2]))
	p.tick()
	assert.True(t, use(t, p, d, tensors[2]))
	assert.True(t, use(t, p, d, tensors[0]))
	assert.Equal(t, int64(3), p.Stats().Registrations)
	assert.Equal(t, int64(1), p.Stats().Evictions)
}

func TestARefusalLowersTheBudgetForAWhile(t *testing.T) {
	p, d := newPool(t, Config{PinBudget: 64 << 20}), newDevice(3<<20)
	first, second := alloc(t, p, 2<<20).Bytes()[:10], alloc(t, p, 2<<20).Bytes()[:10]
	require.True(t, use(t, p, d, first))
	ticks(p, coldTicks)
	assert.True(t, use(t, p, d, second), "it evicts and goes on")
	assert.Equal(t, int64(2<<20), p.Stats().PinBudget)
	assert.False(t, use(t, p, d, first))
	assert.Equal(t, int64(1), p.Stats().Refusals)

	d.limit = 1 << 40
	ticks(p, retryTicks)
	assert.True(t, use(t, p, d, second))
	assert.True(t, use(t, p, d, first))
	assert.Equal(t, int64(4<<20), p.Stats().Pinned)
}

func TestALongLeaseIsGivenOnlyWhenThereIsPlenty(t *testing.T) {
	p, d := newPool(t, Config{PinBudget: 6 << 20}), newDevice(1<<40)
	var leases []core.Lease
	for range 2 {
		mem := alloc(t, p, 2<<20).Bytes()
		hold, err := p.Hold(mem)
		require.NoError(t, err)
		assert.Nil(t, hold.Pinned(d, mem), "it is not registered yet")
		require.True(t, use(t, p, d, mem[:10]))
		leases = append(leases, hold.Pinned(d, mem))
	}
	assert.NotNil(t, leases[0])
	assert.Nil(t, leases[1])
}

func TestRegionsAboveADevicesMaximumAreSplit(t *testing.T) {
	for _, most := range []int{2 << 20, 3<<20 + 4096, 128 << 10} {
		p, d := newPool(t, Config{}), newDevice(1<<40)
		d.maxRegion = most
		mem, piece := alloc(t, p, 9<<20+1).Bytes(), min(core.MaxPin, most/2)
		for offset := 0; offset < len(mem); offset += piece - 4097 {
			require.True(t, use(t, p, d, mem[offset:min(offset+piece, len(mem))]), "at %d, with regions of %d", offset, most)
		}
		assert.Zero(t, p.Stats().Refusals)
		assert.Equal(t, d.charged, p.Stats().Extents.Pinned)
	}
}

func TestAnotherLibraryPinsMemory(t *testing.T) {
	k := newKernel(8<<20, 4096)
	p, d := k.newPool(t, Config{}), k.newDevice()
	first, second := alloc(t, p, 2<<20).Bytes()[:10], alloc(t, p, 2<<20).Bytes()[:10]
	require.True(t, use(t, p, d, first))
	ticks(p, coldTicks)

	k.charged.Add(5 << 20)
	assert.True(t, use(t, p, d, second), "the kernel refuses, and the pool evicts and goes on")
	assert.Equal(t, int64(1), p.Stats().Refusals)
	assert.Equal(t, int64(2<<20), p.Stats().PinBudget)

	k.charged.Add(1 << 20)
	p.tick()
	assert.Zero(t, d.charged, "idle pins give way to the other library")

	k.charged.Add(-6 << 20)
	require.True(t, use(t, p, d, alloc(t, p, 100).Bytes()))
	p.tick()
	assert.True(t, use(t, p, d, first))
	assert.True(t, use(t, p, d, second))
}

func TestUnpinVoidsLeases(t *testing.T) {
	p, d := newPool(t, Config{}), newDevice(1<<40)
	b := alloc(t, p, 2<<20)
	lease := pinFor(t, p, d, b.Bytes()[:10])
	p.Unpin(d)
	assert.Zero(t, d.charged)
	lease.Release()
	require.NoError(t, b.Free())
	ticks(p, idleTicks+1)
	assert.Empty(t, p.regions)
	assert.Zero(t, p.Stats().Pinned)
}
