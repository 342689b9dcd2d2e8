package mempool

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

func forgetful(t *testing.T, p *Pool) { alloc(t, p, 1000) }

func careful(t *testing.T, p *Pool) { require.NoError(t, alloc(t, p, 1000).Free()) }

func TestDebugNamesLeaksByTheirStacks(t *testing.T) {
	p := newPool(t, Config{Debug: true})
	for range 3 {
		careful(t, p)
		forgetful(t, p)
	}
	careful(t, p)
	register(t, p, make([]byte, 72))
	err := p.Close()
	require.ErrorIs(t, err, core.ErrLeak)
	assert.Regexp(t, `(?s)never freed: 4, of 3.0 KiB\n3 of them, 2.9 KiB, from:.*mempool.forgetful \(.*debug_test.go:\d+.*1 of them, 72 B.*mempool.register`, err.Error())
	assert.NotContains(t, err.Error(), "careful")

	p = newPool(t, Config{Debug: true})
	careful(t, p)
	assert.NoError(t, p.Close())
}

func TestStatsForEachTier(t *testing.T) {
	p, d := newPool(t, Config{}), newDevice(1<<40)
	open(t, p, d, 8192)
	small, large := alloc(t, p, 4096), alloc(t, p, 2<<20)
	require.True(t, use(t, p, d, small.Bytes()))
	_, err := p.Hold(large.Bytes())
	require.NoError(t, err)
	require.NoError(t, large.Free())
	s := p.Stats()
	assert.Equal(t, TierStats{Held: 8192, InUse: 8192, Pinned: 8192, Regions: 1, Pins: 1}, s.Reserve)
	assert.Equal(t, TierStats{Held: granule, InUse: 4096, Pinned: granule, Regions: 1, Pins: 1}, s.Slabs)
	assert.Equal(t, TierStats{Held: 2 << 20, Quarantined: 2 << 20, Regions: 1}, s.Extents)
}

func TestANodeThatDoesNotExistIsOnlyAHint(t *testing.T) {
	usual := newPool(t, Config{})
	alloc(t, usual, 1)
	p := newPool(t, Config{NUMANode: new(1000)})
	alloc(t, p, 2<<20).Bytes()[0] = 1
	assert.Equal(t, usual.Stats().RefusedHints+1, p.Stats().RefusedHints)
	assert.Equal(t, 1000, p.Budget().Node)
}
