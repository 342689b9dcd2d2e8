package mempool

import (
	"context"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

func TestAWaiterGivesUpWithItsContext(t *testing.T) {
	p := newPool(t, Config{Limit: 4 << 20})
	alloc(t, p, 3<<20)
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_, err := p.AllocWait(ctx, 2<<20)
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorIs(t, err, core.ErrPoolLimit)
	alloc(t, p, 100)
}

func TestWhatCanNeverFitDoesNotWait(t *testing.T) {
	for _, n := range []int{1, 5000} { // The first fits the limit, and its slab does not.
		_, err := newPool(t, Config{Limit: 4096}).AllocWait(t.Context(), n)
		assert.ErrorIs(t, err, core.ErrPoolLimit)
	}
}

func TestClosingEndsAWait(t *testing.T) {
	p := newPool(t, Config{Limit: 2 << 20})
	alloc(t, p, 2<<20)
	w, err := p.enqueue(1)
	require.NoError(t, err)
	require.NoError(t, p.Close())
	<-w.served
	assert.ErrorIs(t, w.err, core.ErrClosed)
}

func TestManyWaitersAllGetTheirTurn(t *testing.T) {
	const limit = 4 << 20
	p := newPool(t, Config{Limit: limit})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var wg sync.WaitGroup
	for id := range 32 {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(uint64(id), 0))
			for range 100 {
				b, err := p.AllocWait(ctx, limit>>random.IntN(12))
				if !assert.NoError(t, err) {
					return
				}
				time.Sleep(time.Microsecond)
				assert.NoError(t, b.Free())
			}
		})
	}
	wg.Wait()
	assert.Positive(t, p.Stats().Waits)
}
