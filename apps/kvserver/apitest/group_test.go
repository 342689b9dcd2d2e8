package apitest

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/collectivetest"
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
	"github.com/pinion-ps/pinion/providers/all"
)

func groupConfig(provider string, ranks int) kv.Config {
	return kv.Config{Workers: ranks, Providers: slices.DeleteFunc(all.Providers(), func(p core.Provider) bool { return p.Name() != provider })}
}

// A peer reads pool memory where it lies, so it may see what a caller writes there after giving up.
func TestWritingIntoAPoolTensorAfterGivingUpNeverGivesAPeerAWrongValue(t *testing.T) {
	const length = 1 << 20
	cfg := groupConfig("shm", 2)
	pool, err := kv.NewPool(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, pool.Close()) })
	cfg.Pool = pool
	groups := collectivetest.Start(t, cfg)
	for turn := range 150 {
		buffer, err := pool.Alloc(4 * length)
		require.NoError(t, err)
		lent, got := kv.Wrap("", make([]int32, length)), kv.Wrap("", slices.Repeat([]int32{1}, length))
		lent.Data = buffer.Bytes()
		clear(lent.Data)
		calls := [2]collective.Call{{Kind: collective.Broadcast, Out: []kv.Tensor{lent}}, {Kind: collective.Broadcast, Out: []kv.Tensor{got}}}
		if turn%2 == 0 {
			calls = [2]collective.Call{{Kind: collective.Send, Peer: 1, In: calls[0].Out}, {Kind: collective.Receive, Out: calls[1].Out}}
		}
		giver, err := groups[0].Sub([]int{0, 1})
		taker, other := groups[1].Sub([]int{0, 1})
		require.NoError(t, errors.Join(err, other))
		var giving errgroup.Group
		giving.Go(func() error {
			brief, cancel := context.WithTimeout(t.Context(), time.Duration(turn*turn)*time.Microsecond/10)
			defer cancel()
			_ = giver.Do(brief, calls[0]) // It may succeed.
			values := kv.Values[int32](lent)
			values[length/2-1], values[length-1] = 7, 7
			return giver.Close()
		})
		if taker.Do(t.Context(), calls[1]) == nil {
			require.Zero(t, slices.Max(kv.Values[int32](got)), "turn %d", turn)
		}
		require.NoError(t, errors.Join(giving.Wait(), taker.Close(), buffer.Free()))
	}
}
