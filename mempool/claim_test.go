package mempool

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

func TestReserve(t *testing.T) {
	p, d := newPool(t, Config{PinBudget: 3 << 20}), newDevice(1<<40)
	data := alloc(t, p, 2<<20).Bytes()[:10]
	require.True(t, use(t, p, d, data))
	slots, lease, err := p.Reserve(t.Context(), d, 2<<20-1)
	require.NoError(t, err, "a reserve evicts even warm pins")
	assert.True(t, d.covers(lease, slots))
	assert.Equal(t, int64(1<<20), p.Pinnable())
	ticks(p, 2*idleTicks)
	assert.False(t, use(t, p, d, data), "data evicted the reserve")

	_, _, err = p.Reserve(t.Context(), d, 2<<20)
	assert.ErrorIs(t, err, core.ErrPinLimit)
	assert.ErrorContains(t, err, "pin 2.0 MiB for the slots of card0: the process needs 4.0 MiB pinned, and the pin budget is 3.0 MiB\nraise --pin-budget")
	lease.Release()
	assert.Zero(t, d.charged)
	assert.Zero(t, p.Stats().Reserve)
}

func TestOnlyAClaimMayUseTheHeadroom(t *testing.T) {
	t.Setenv("SLURM_JOB_ID", "7")
	k := newKernel(64<<10, 4096)
	p, d := k.newPool(t, Config{}), k.newDevice()
	assert.Equal(t, int64(56<<10), p.Budget().Bytes)
	assert.False(t, use(t, p, d, alloc(t, p, 64<<10).Bytes()))
	open(t, p, d, 64<<10)

	d.least = 80 << 10
	_, _, err := p.Reserve(t.Context(), d, 1)
	assert.ErrorContains(t, err, "the process needs 80 KiB pinned, and the memlock limit is 64 KiB\nraise it to at least 80 KiB: give sbatch")
}

func TestQueuesAreCountedAsTheKernelChargesThem(t *testing.T) {
	k := newKernel(4<<20, 64<<10)
	p, d := k.newPool(t, Config{}), k.newDevice()
	require.True(t, use(t, p, d, alloc(t, p, 3<<20).Bytes()[:1]))
	var charges []core.Charge
	for _, actual := range []int64{0, 64 << 10, 1 << 20} {
		c, err := p.Charge(t.Context(), d, 256<<10, func() error { return k.charge(actual) })
		require.NoError(t, err, "when the kernel refuses, data is evicted and it is asked again")
		assert.Equal(t, actual, c.Bytes())
		assert.Equal(t, k.charged.Load(), p.Stats().Pinned)
		charges = append(charges, c)
	}
	assert.Equal(t, int64(1<<20+64<<10), p.Stats().Queues)
	for _, c := range charges {
		require.ErrorIs(t, c.Release(func() error { return assert.AnError }), assert.AnError)
		assert.Equal(t, k.charged.Load(), p.Stats().Pinned, "a queue that was not destroyed still counts")
		require.NoError(t, c.Release(func() error { return k.charge(-c.Bytes()) }))
	}
	assert.Equal(t, p.Stats().Extents.Pinned, p.Stats().Pinned)
	assert.Zero(t, p.Stats().Queues)
}

func TestAQueueThatIsDestroyedDoesNotHideOneThatIsMade(t *testing.T) {
	const size = 64 << 10
	k := newKernel(4<<20, 4096)
	p, d := k.newPool(t, Config{}), k.newDevice()
	old, err := p.Charge(t.Context(), d, size, func() error { return k.charge(size) })
	require.NoError(t, err)
	released := make(chan error, 1)
	made, err := p.Charge(t.Context(), d, size, func() error {
		go func() { released <- old.Release(func() error { return k.charge(-size) }) }()
		time.Sleep(10 * time.Millisecond) // time for it to cut in, if it can
		return k.charge(size)
	})
	require.NoError(t, errors.Join(err, <-released))
	assert.Equal(t, int64(size), made.Bytes())
	require.NoError(t, made.Release(func() error { return k.charge(-size) }))
}

func TestAClaimWaitsForLeasesAndIsNotOvertaken(t *testing.T) {
	k := newKernel(4<<20, 4096)
	p, other, d := k.newPool(t, Config{}), k.newPool(t, Config{}), k.newDevice()
	data := alloc(t, other, 3<<20).Bytes()[:1]
	lease := pinFor(t, other, d, data)

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, _, err := p.Reserve(ctx, d, 2<<20)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.True(t, use(t, other, d, data))

	done := make(chan struct{})
	go func() { defer close(done); open(t, p, d, 2<<20) }()
	require.Eventually(t, k.account.draining.Load, time.Minute, time.Millisecond)
	assert.False(t, use(t, other, d, data), "a new lease would keep the claim waiting")
	lease.Release()
	<-done
	assert.Equal(t, int64(2<<20), k.charged.Load())
}

func TestPoolsOfOneProcessShareItsLimit(t *testing.T) {
	k := newKernel(8<<20, 4096)
	pools := make([]*Pool, 256)
	for i := range pools {
		pools[i] = k.newPool(t, Config{})
	}
	k.newPool(t, Config{PinBudget: 1})
	for _, p := range pools {
		require.Equal(t, int64(28<<10), p.Budget().Bytes)
		d := k.newDevice()
		open(t, p, d, 16<<10)
		use(t, p, d, alloc(t, p, 1<<20).Bytes())
		require.Zero(t, p.Stats().Refusals)
	}
}

func TestADeviceOutOfRegistrations(t *testing.T) {
	p, d := newPool(t, Config{}), newDevice(1<<40)
	d.slots = 2
	open(t, p, d, 4096)
	require.True(t, use(t, p, d, alloc(t, p, 2<<20).Bytes()[:1]))
	for range 10 {
		assert.False(t, use(t, p, d, alloc(t, p, 2<<20).Bytes()[:1]))
	}
	assert.Equal(t, int64(1), p.Stats().Refusals, "the device is not asked again and again")
	open(t, p, d, 4096)

	_, _, err := p.Reserve(t.Context(), d, 4096)
	assert.ErrorIs(t, err, core.ErrPinLimit)
	assert.ErrorContains(t, err, "the device has run out of registrations")
}
