package mempool

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

// A model makes random calls, and checks the pool against what the kernel and the devices see.
type model struct {
	*testing.T
	random  *rand.Rand
	kernel  *kernel
	pool    *Pool
	devices []*device
	foreign int64 // pinned by another library

	live    []*live
	waiters []*waiter
	fixed   []func() // each ends a reserve or a charge
}

type live struct {
	buffer core.Buffer
	mem    []byte
	hold   core.Hold
	lease  core.Lease
	device *device
}

const modelLimit, modelMemlock = 24 << 20, 8 << 20

func TestModel(t *testing.T) {
	var total Stats
	for seed := range uint64(24) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			k := newKernel(modelMemlock, []int{4 << 10, 64 << 10}[seed%2])
			m := &model{T: t, random: rand.New(rand.NewPCG(seed, 0)), kernel: k, devices: []*device{k.newDevice(), k.newDevice()}}
			m.pool = k.newPool(t, Config{Limit: modelLimit, PinBudget: []int64{0, 0, 5 << 20}[seed%3]})
			m.devices[1].slots, m.devices[1].maxRegion = 4, 2<<20
			actions := []func(){
				m.alloc, m.alloc, m.wait, m.register, m.pin, m.pin, m.pin, m.quarantine, m.drop, m.drop, m.drop, m.drop,
				m.pool.tick, m.pool.tick, m.claim, m.disturb,
			}
			for range 1500 {
				actions[m.random.IntN(len(actions))]()
				m.check()
			}
			s := m.pool.Stats()
			total.Evictions, total.Refusals, total.Waits = total.Evictions+s.Evictions, total.Refusals+s.Refusals, total.Waits+s.Waits
			m.windDown()
		})
	}
	require.Positive(t, min(total.Evictions, total.Refusals, total.Waits), "the model must reach the hard cases: %+v", total)
}

func (m *model) size() int { return 1 + m.random.IntN(1<<m.random.IntN(25)) }

func (m *model) device() *device { return m.devices[m.random.IntN(len(m.devices))] }

func (m *model) adopt(b core.Buffer) {
	l := &live{buffer: b, mem: b.Bytes(), device: m.device()}
	for _, other := range m.live {
		a, b := memfd.Address(l.mem), memfd.Address(other.mem)
		require.False(m, a < b+uintptr(len(other.mem)) && b < a+uintptr(len(l.mem)), "two buffers overlap")
	}
	var err error
	l.hold, err = m.pool.Hold(l.mem)
	require.NoError(m, err)
	m.live = append(m.live, l)
}

func (m *model) alloc() {
	b, err := m.pool.Alloc(m.size())
	if err != nil {
		require.ErrorIs(m, err, core.ErrPoolLimit)
		return
	}
	require.Empty(m, m.waiters, "an allocation overtook a waiter")
	m.adopt(b)
}

func (m *model) wait() {
	if len(m.waiters) > 3 {
		i := m.random.IntN(len(m.waiters))
		m.pool.dismiss(m.waiters[i], context.Canceled)
		require.ErrorIs(m, m.waiters[i].err, context.Canceled)
		m.waiters = slices.Delete(m.waiters, i, i+1)
		return
	}
	w, err := m.pool.enqueue(m.size())
	require.NoError(m, err)
	m.waiters = append(m.waiters, w)
}

func (m *model) register() { m.adopt(register(m.T, m.pool, make([]byte, 1+m.size()/16))) }

func (m *model) some(act func(int, *live)) {
	if len(m.live) > 0 {
		i := m.random.IntN(len(m.live))
		act(i, m.live[i])
	}
}

func (m *model) pin() {
	m.some(func(_ int, l *live) {
		if l.lease != nil {
			l.lease.Release()
			l.lease = nil
			return
		}
		before := m.pool.Stats().Registrations
		l.lease = l.hold.Pin(l.device, l.piece())
		if s := m.pool.Stats(); s.Registrations > before {
			require.LessOrEqual(m, s.Pinned, s.PinBudget, "data was pinned over the budget")
		}
	})
}

func (l *live) piece() []byte { return l.mem[max(len(l.mem)-core.MaxPin, 0):] }

func (m *model) quarantine() { m.some(func(_ int, l *live) { _ = l.buffer.Free() }) }

func (m *model) drop() {
	m.some(func(i int, l *live) {
		_ = l.buffer.Free()
		require.ErrorIs(m, l.buffer.Free(), core.ErrFreed)
		l.hold.Release()
		if l.lease != nil {
			l.lease.Release()
		}
		m.live = slices.Delete(m.live, i, i+1)
	})
}

// claim makes or ends a reserve or a queue. Nothing else runs, so waiting would be in vain.
func (m *model) claim() {
	if len(m.fixed) > 2 {
		m.fixed[0]()
		m.fixed = m.fixed[1:]
		return
	}
	ctx, cancel := context.WithTimeout(m.Context(), drainPause+time.Millisecond)
	defer cancel()
	n := m.kernel.page << m.random.IntN(5)
	_, lease, err := m.pool.Reserve(ctx, m.device(), int(n))
	if err == nil {
		m.fixed = append(m.fixed, lease.Release)
		var c core.Charge
		if c, err = m.pool.Charge(ctx, m.device(), n, func() error { return m.kernel.charge(n) }); err == nil {
			m.fixed = append(m.fixed, func() {
				require.NoError(m, c.Release(func() error { m.kernel.charged.Add(-n); return nil }))
			})
		}
	}
	if err != nil && ctx.Err() == nil {
		require.ErrorIs(m, err, core.ErrPinLimit)
	}
}

// disturb has another library pin or unpin, or a device fail or recover.
func (m *model) disturb() {
	switch d, n := m.device(), m.kernel.page*m.random.Int64N(4<<20/m.kernel.page); {
	case m.foreign > 0:
		m.kernel.charged.Add(-m.foreign)
		m.foreign = 0
	case d.refusal != nil:
		d.refusal = nil
		m.pool.Unpin(d)
		for _, l := range m.live {
			if l.device == d && l.lease != nil {
				l.lease.Release()
				l.lease = nil
			}
		}
	case m.random.IntN(4) == 0:
		d.refusal = unix.ENOSPC
	case m.kernel.charge(n) == nil:
		m.foreign = n
	}
}

func (m *model) check() {
	for len(m.waiters) > 0 && served(m.waiters[0]) {
		require.NoError(m, m.waiters[0].err)
		m.adopt(m.waiters[0].buffer)
		m.waiters = m.waiters[1:]
	}
	require.False(m, slices.ContainsFunc(m.waiters, served), "a waiter was served out of turn")
	s := m.pool.Stats()
	require.Equal(m, m.kernel.charged.Load()-m.foreign, s.Pinned, "the pool's count and the kernel's")
	require.Equal(m, s.Reserve.Pinned+s.Slabs.Pinned+s.Extents.Pinned+s.Registered.Pinned+s.Queues, s.Pinned)
	require.LessOrEqual(m, s.Pinned, m.pool.budget.most)
	require.LessOrEqual(m, s.Slabs.Held+s.Extents.Held, int64(modelLimit))
	for _, l := range m.live {
		require.True(m, l.lease == nil || l.device.covers(l.lease, l.piece()), "a leased pin was evicted")
	}
}

func served(w *waiter) bool {
	select {
	case <-w.served:
		return true
	default:
		return false
	}
}

// windDown gives everything back. Freeing alone, with no tick, must serve every waiter.
func (m *model) windDown() {
	for len(m.live) > 0 {
		m.drop()
		m.check()
	}
	require.Empty(m, m.waiters, "a waiter starved")
	for _, end := range m.fixed {
		end()
	}
	ticks(m.pool, pinnedTicks+2)
	require.Empty(m, m.pool.regions)
	require.Equal(m, m.foreign, m.kernel.charged.Load())
	require.Zero(m, m.kernel.account.pinned.Load())
	require.Zero(m, m.kernel.account.fixed.Load())
}
