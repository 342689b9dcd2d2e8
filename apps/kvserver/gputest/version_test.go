//go:build gpu

package gputest

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
)

func TestGPUVersions(t *testing.T) {
	eachProvider(t, func(t *testing.T, provider string) {
		cfg := config(provider)
		service, err := kv.Serve(t.Context(), cfg, 1)
		require.NoError(t, err)
		defer func() { require.NoError(t, service.Close()) }()
		cfg.Scheduler = service.Addr()
		c, err := kv.Visit(t.Context(), cfg)
		require.NoError(t, err)
		defer func() { require.NoError(t, c.Close()) }()
		for i, at := range []place{ownGPU, poolGPU, managed} {
			from, freeFrom := newTensor(c, at, "w", several)
			to, freeTo := newTensor(c, at, "w", several)
			fill(to, 0)
			from.Ready = core.Ready{Stream: newStream()}
			fillLate(t, from, i+1, from.Ready.Stream).letGo()
			_, err = c.Publish(t.Context(), "m", kv.Publication{}, from)
			require.NoError(t, err)
			_, err = c.Fetch(t.Context(), "m", kv.Want{}, to)
			require.NoError(t, err)
			requireRamp(t, to, i+1, at)

			want, got := ramp(several, i+1), make([]byte, len(to.Data))
			want[1000]++
			move(from.Data, want)
			_, err = c.Publish(t.Context(), "m", kv.Publication{}, from)
			require.NoError(t, err)
			v, err := c.Fetch(t.Context(), "m", kv.Want{}, to)
			require.NoError(t, err)
			move(got, to.Data)
			require.True(t, bytes.Equal(want, got), at)
			require.Equal(t, provider == "tcp", v.Moved < 100)
			freeFrom()
			freeTo()
		}
	})
}
