package mempool

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
)

func TestForecast(t *testing.T) {
	const reserve, queues = 100_000, 64 << 10
	forecast := func(memlock int64, page int) Forecast {
		f, err := Plan{
			Memlock: memlock, PageSize: page,
			Footprint: func(core.Budget) core.Footprint {
				return core.Footprint{Devices: 2, Reserve: reserve, Queues: queues, Least: 7}
			},
			Buffers: func(int64) []int64 { return []int64{1000, 2<<20 + 1} },
		}.Forecast(t.Context())
		require.NoError(t, err)
		return f
	}
	for page, pinned := range map[int][2]int64{4 << 10: {100 << 10, 2<<20 + 4<<10}, 64 << 10: {128 << 10, 2<<20 + 64<<10}} {
		f := forecast(Unlimited, page)
		assert.Equal(t, [...]int64{2 * pinned[0], queues, 2 * granule, 2 * pinned[1], 7}, [...]int64{f.Reserve, f.Queues, f.Slabs, f.Extents, f.Least})
		assert.Equal(t, f, forecast(f.FullSpeed, page))
		assert.Equal(t, pinned[1], forecast(f.FullSpeed-int64(page), page).Extents, "one device has no room")
		assert.True(t, forecast(2*pinned[0]+queues, page).Works)
		assert.False(t, forecast(2*pinned[0]+queues-1, page).Works)
	}
	_, err := Plan{}.Forecast(t.Context())
	assert.ErrorIs(t, err, core.ErrInvalid)
}

func TestAPlansPoolTakesNoPages(t *testing.T) {
	pool := newPool(t, Config{})
	b, err := pool.Alloc(64 << 20)
	require.NoError(t, err)
	var stat unix.Stat_t
	require.NoError(t, errors.Join(unix.Fstat(pool.file.Fd(), &stat), b.Free()))
	assert.Zero(t, stat.Blocks)
}
