package mempool

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

// A device charges registrations against a limit, as the kernel does.
type device struct {
	limit, charged int64
	open           map[uint64][]byte
	keys           uint64
}

func newDevice(limit int64) *device { return &device{limit: limit, open: map[uint64][]byte{}} }

func (d *device) Name() string { return "card0" }

func (d *device) Register(mem []byte) (core.Registration, error) {
	if d.charged+int64(len(mem)) > d.limit {
		return nil, unix.ENOMEM
	}
	d.charged += int64(len(mem))
	d.keys++
	d.open[d.keys] = mem
	return registration{d, d.keys}, nil
}

func (d *device) covers(lease core.Lease, mem []byte) bool {
	pinned := d.open[lease.Keys().Local]
	offset := memfd.Address(mem) - memfd.Address(pinned)
	return offset < uintptr(len(pinned)) && int(offset)+len(mem) <= len(pinned)
}

type registration struct {
	device *device
	key    uint64
}

func (r registration) Keys() core.Keys { return core.Keys{Local: r.key} }

func (r registration) Close() error {
	r.device.charged -= int64(len(r.device.open[r.key]))
	delete(r.device.open, r.key)
	return nil
}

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
	ticks(p, idleTicks+1)
	assert.Zero(t, d.charged)
}

func TestEveryPieceOfALongExtentFitsOneSpan(t *testing.T) {
	for _, n := range []int{spanSize + 1, spanSize + core.MaxPin, spanSize + core.MaxPin + 1, 3 * spanSize} {
		p, d := newPool(t, Config{PinBudget: 1 << 30}), newDevice(1<<40)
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
	ticks(p, coldTicks)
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

func TestReserve(t *testing.T) {
	p, d := newPool(t, Config{PinBudget: 3 << 20}), newDevice(1<<40)
	data := alloc(t, p, 2<<20).Bytes()[:10]
	require.True(t, use(t, p, d, data))
	slots, lease, err := p.Reserve(d, 2<<20-1)
	require.NoError(t, err, "a reserve evicts even warm pins")
	assert.True(t, d.covers(lease, slots))
	ticks(p, 2*idleTicks)
	assert.False(t, use(t, p, d, data), "data evicted the reserve")

	_, _, err = p.Reserve(d, 2<<20)
	assert.ErrorIs(t, err, core.ErrPinLimit)
	assert.ErrorContains(t, err, "pin 2.0 MiB for the slots of card0: the pin budget is 3.0 MiB, and 2.0 MiB is pinned\nraise --pin-budget")
	lease.Release()
	assert.Zero(t, d.charged)
	assert.Zero(t, p.Stats().Reserve)
}

func TestTheBudgetFollowsMemlock(t *testing.T) {
	p, d := newPool(t, Config{}), newDevice(1<<40)
	p.budget.memlock = 64 << 10
	assert.Equal(t, int64(56<<10), p.PinBudget())
	_, _, err := p.Reserve(d, 64<<10)
	assert.ErrorContains(t, err, "the memlock limit is 64 KiB")
	assert.ErrorContains(t, err, "LimitMEMLOCK=")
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

// TestModel makes random calls, and checks the pool against what the devices see.
func TestModel(t *testing.T) {
	type live struct {
		buffer core.Buffer
		mem    []byte
		hold   core.Hold
		lease  core.Lease
		device *device
	}
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		cfg := Config{Limit: 48 << 20, PinBudget: 8 << 20}
		p, devices := newPool(t, cfg), []*device{newDevice(1 << 40), newDevice(3 << 20)}
		var all []*live
		drop := func(l *live) {
			_ = l.buffer.Free()
			if l.lease != nil {
				l.lease.Release()
			}
			l.hold.Release()
		}
		for range 1000 {
			switch i, action := random.IntN(len(all)+1), random.IntN(6); {
			case i == len(all) || action < 2:
				b, err := p.Alloc(1 + random.IntN(1<<random.IntN(24)))
				if err != nil {
					require.ErrorIs(t, err, core.ErrPoolLimit)
					continue
				}
				l := &live{buffer: b, mem: b.Bytes(), device: devices[random.IntN(2)]}
				for _, other := range all {
					a, b := memfd.Address(l.mem), memfd.Address(other.mem)
					if a < b+uintptr(len(other.mem)) && b < a+uintptr(len(l.mem)) {
						require.Failf(t, "overlap", "seed %d", seed)
					}
				}
				l.hold, err = p.Hold(l.mem)
				require.NoError(t, err)
				all = append(all, l)
			case action == 2 && all[i].lease == nil:
				all[i].lease = all[i].hold.Pin(all[i].device, all[i].mem)
			case action == 2:
				_ = all[i].buffer.Free() // It goes into quarantine.
			case action == 3:
				p.tick()
			default:
				drop(all[i])
				all = slices.Delete(all, i, i+1)
			}
			stats := p.Stats()
			require.Equal(t, devices[0].charged+devices[1].charged, stats.Pinned, "seed %d", seed)
			require.LessOrEqual(t, stats.Pinned, cfg.PinBudget, "seed %d", seed)
			require.LessOrEqual(t, stats.Slabs+stats.Extents, cfg.Limit, "seed %d", seed)
			for _, l := range all {
				if l.lease != nil && !l.device.covers(l.lease, l.mem) {
					require.Failf(t, "a leased pin was evicted", "seed %d", seed)
				}
			}
		}
		for _, l := range all {
			drop(l)
		}
		p.Unpin(devices[0])
		require.Zero(t, devices[0].charged)
		ticks(p, idleTicks+2)
		require.Zero(t, devices[1].charged)
		require.Empty(t, p.regions)
	}
}
