package pipeline

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

func TestARoundsStepsShrinkOnlyAsMemoryRequires(t *testing.T) {
	for _, c := range []struct {
		workers     int
		limit, step int64
	}{
		{2, 4 << 30, 512 << 10},
		{8, 4 << 30, 128 << 10},
		{64, 4 << 30, 128 << 10},
		{256, 4 << 30, 128 << 10},
		{1024, 4 << 30, 32 << 10},
		{256, 512 << 20, 32 << 10},
		{256, 16 << 20, MinStep},
	} {
		pool, err := mempool.New(mempool.Config{Limit: c.limit})
		require.NoError(t, err)
		p := New(0, Pace{}, pool, nil, func(func()) {})
		p.Workers = c.workers
		round := Task{Op: wire.Round, Layout: wire.Layout{Size: 1 << 30, Part: wire.MaxPart}, Operands: make([]*Operand, c.workers)}
		assert.Equal(t, c.step, p.stepSize(&round), "%+v", c)
		p.Close()
		require.NoError(t, pool.Close())
	}
}

func TestScratchMemoryFitsWhatCanBePinned(t *testing.T) {
	assert.EqualValues(t, 128<<20, Pace{}.ScratchSize(4<<30, math.MaxInt64, 256))
	assert.EqualValues(t, 4<<20, Pace{}.ScratchSize(4<<30, 7<<20, 256))
	assert.EqualValues(t, 256*MinStep, Pace{}.ScratchSize(4<<30, 1<<20, 256), "it holds a step of every worker")
}
