package mempool

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

// A watchingDevice watches parts of one slice.
type watchingDevice struct {
	*device
	mem     []byte
	watches []*watch
}

type watch struct{ stale, released bool }

func (w *watch) Intact() bool { return !w.stale }
func (w *watch) Release()     { w.released = true }

func (d *watchingDevice) Watch(uintptr, int) core.Watch {
	d.watches = append(d.watches, new(watch))
	return d.watches[len(d.watches)-1]
}

func (d *watchingDevice) RegisterWatched(address uintptr, n int) (core.Registration, error) {
	return d.Register(d.mem[address-memfd.Address(d.mem):][:n])
}

func watching(t *testing.T) (*Pool, *watchingDevice) {
	p, d := newPool(t, Config{}), &watchingDevice{device: newDevice(1 << 40), mem: make([]byte, 4*minWatched)}
	_, lease, err := p.Reserve(t.Context(), d, 4096)
	require.NoError(t, err)
	t.Cleanup(lease.Release)
	return p, d
}

// call reports whether a call would move mem with no copy.
func (d *watchingDevice) call(t *testing.T, p *Pool, mem []byte) bool {
	p.Notice(mem)
	hold, err := p.Hold(mem[1:])
	require.NoError(t, err)
	if hold == nil {
		return false
	}
	defer hold.Release()
	assert.False(t, hold.Pooled())
	lease := hold.Pin(d, mem[1:])
	require.True(t, d.covers(lease, mem))
	lease.Release()
	return true
}

func TestMemoryThatComesAgainIsPinnedUntilItLosesAPage(t *testing.T) {
	p, d := watching(t)
	for life := range 3 {
		for call := range 3 {
			assert.Equal(t, call > 0, d.call(t, p, d.mem))
			ticks(p, 60)
		}
		assert.EqualValues(t, 2+life, p.Stats().Registrations)
		d.watches[life].stale = true
		hold, _ := p.Hold(d.mem[:10])
		assert.Nil(t, hold, "even for a transfer that no call has announced")
	}
	p.tick()
	assert.EqualValues(t, 4096, d.charged)
	for _, w := range d.watches {
		assert.True(t, w.released)
	}
}

func TestWatchedMemoryGivesWay(t *testing.T) {
	for name, end := range map[string]func(*Pool, []byte){
		"to time":         func(p *Pool, _ []byte) { ticks(p, pinnedTicks+2) },
		"to other bounds": func(p *Pool, mem []byte) { p.Notice(mem[minWatched:]) },
		"to Close":        func(p *Pool, _ []byte) { require.NoError(t, p.Close()) },
		"to Register": func(p *Pool, mem []byte) {
			b, err := p.Register(mem[1:100])
			require.NoError(t, err)
			require.NoError(t, b.Free())
		},
	} {
		p, d := watching(t)
		d.call(t, p, d.mem[:2*minWatched])
		require.True(t, d.call(t, p, d.mem[:2*minWatched]))
		end(p, d.mem)
		assert.True(t, d.watches[0].released, name)
		assert.EqualValues(t, 4096, d.charged, name)
	}
}
