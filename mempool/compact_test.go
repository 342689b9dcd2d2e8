package mempool

import (
	"bytes"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

// thin frees nine buffers in ten, and fills each of the others with its new index.
func thin(t *testing.T, buffers []core.Buffer) (kept []core.Buffer) {
	for i, b := range buffers {
		if i%10 > 0 {
			require.NoError(t, b.Free())
			continue
		}
		copy(b.Bytes(), bytes.Repeat([]byte{byte(len(kept))}, b.Len()))
		kept = append(kept, b)
	}
	return kept
}

func compact(t *testing.T, p *Pool, buffers []core.Buffer, n int) {
	p.Compact(func(move func(*core.Buffer)) {
		for i := range buffers {
			move(&buffers[i])
		}
	})
	for i, b := range buffers {
		require.Equal(t, bytes.Repeat([]byte{byte(i)}, n), b.Bytes())
	}
}

func TestCompactMakesRoomInAFullPool(t *testing.T) {
	p := newPool(t, Config{Limit: 16 << 20, Debug: true})
	buffers := thin(t, fill(t, p, 4000))
	w, err := p.enqueue(8 << 20)
	require.NoError(t, err)
	require.False(t, served(w))
	compact(t, p, buffers, 4000)
	require.True(t, served(w))
	require.NoError(t, w.err)
	require.NoError(t, w.buffer.Free())
	assert.Equal(t, int64(roundUp(len(buffers)*4096, granule)), p.Stats().Slabs.Held)
	assert.Regexp(t, `(?s)never freed: 410, .*\n410 of them, .*mempool.fill `, p.Close().Error())
}

func TestCompactLeavesAloneWhatItCannotMove(t *testing.T) {
	p := newPool(t, Config{Limit: 4 << 20})
	others := []core.Buffer{{}, alloc(t, p, 2<<20), register(t, p, make([]byte, 64)), alloc(t, newPool(t, Config{}), 4096)}
	all := fill(t, p, 4096)
	for _, b := range thin(t, all) {
		_, err := p.Hold(b.Bytes())
		require.NoError(t, err)
	}
	p.Compact(func(move func(*core.Buffer)) {
		for _, b := range append(others, all...) {
			after := b
			move(&after)
			require.True(t, b == after)
		}
	})
}

func TestCompactBesideOtherUse(t *testing.T) {
	p := newPool(t, Config{Limit: 8 << 20, Debug: true})
	var wg sync.WaitGroup
	for range 3 {
		wg.Go(func() {
			for range 10 {
				var buffers []core.Buffer
				for range 500 {
					buffers = append(buffers, alloc(t, p, 1000))
				}
				buffers = thin(t, buffers)
				compact(t, p, buffers, 1000)
				freeAll(t, buffers)
			}
		})
	}
	wg.Wait()
	compact(t, p, nil, 0)
	assert.Empty(t, p.regions)
}
