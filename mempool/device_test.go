package mempool

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

// A kernel counts what a process pins, in whole pages, and refuses what passes its limit.
type kernel struct {
	account *account
	limit   int64
	page    int64
	charged atomic.Int64
}

func newKernel(limit int64, page int) *kernel {
	k := &kernel{limit: limit, page: int64(page)}
	k.account = newAccount(limit, page, k.charged.Load)
	return k
}

func (k *kernel) charge(n int64) error {
	if k.charged.Add(n) > k.limit {
		k.charged.Add(-n)
		return unix.ENOMEM
	}
	return nil
}

func (k *kernel) cost(mem []byte) int64 {
	start := int64(memfd.Address(mem))
	return ((start+int64(len(mem))-1)/k.page - start/k.page + 1) * k.page
}

// A device has limits of its own, of which the pool is told only maxRegion.
type device struct {
	kernel           *kernel
	limit, charged   int64
	maxRegion, slots int
	least            int64
	refusal          error
	open             map[uint64][]byte
	keys             uint64
}

func (k *kernel) newDevice() *device {
	return &device{kernel: k, limit: 1 << 40, slots: 1 << 30, open: map[uint64][]byte{}}
}

// newDevice has a kernel to itself, so its limit takes the pool by surprise.
func newDevice(limit int64) *device {
	d := newKernel(1<<40, 4096).newDevice()
	d.limit = limit
	return d
}

func (d *device) Device() core.Device {
	return core.Device{Name: "card0", Node: core.NoNode, MaxRegion: int64(d.maxRegion), Least: d.least}
}

func (d *device) Register(mem []byte) (core.Registration, error) {
	cost := d.kernel.cost(mem)
	switch {
	case d.refusal != nil:
		return nil, d.refusal
	case d.maxRegion > 0 && len(mem) > d.maxRegion:
		return nil, unix.EINVAL
	case d.charged+cost > d.limit || len(d.open) >= d.slots || d.kernel.charge(cost) != nil:
		return nil, unix.ENOMEM
	}
	d.charged += cost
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
	d := r.device
	cost := d.kernel.cost(d.open[r.key])
	d.charged -= cost
	d.kernel.charged.Add(-cost)
	delete(d.open, r.key)
	return nil
}

// pinFor returns a lease that outlives its hold.
func pinFor(t *testing.T, p *Pool, d *device, mem []byte) core.Lease {
	hold, err := p.Hold(mem)
	require.NoError(t, err)
	defer hold.Release()
	lease := hold.Pin(d, mem)
	require.NotNil(t, lease)
	return lease
}

// open gives a device its reserve.
func open(t *testing.T, p *Pool, d *device, n int) {
	_, lease, err := p.Reserve(t.Context(), d, n)
	require.NoError(t, err)
	t.Cleanup(lease.Release)
}
