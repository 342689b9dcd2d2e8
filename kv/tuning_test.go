package kv_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
)

func TestTuningChangesNoResult(t *testing.T) {
	t.Parallel()
	for _, tuning := range []kv.Tuning{
		{EagerLimit: 1, PartSize: kv.MinPartSize, Depth: 1, SpinTime: time.Nanosecond},
		{EagerLimit: fabric.MaxEagerLimit, PartSize: kv.MaxPartSize, Depth: kv.MaxDepth, SpinTime: time.Millisecond},
	} {
		j := startJob(t, 2, 2, kv.Config{Tuning: tuning})
		workers := j.join()
		for _, length := range lengths {
			j.requireRound(workers, kv.Sum, ramp("w", length, 3), ramp("w", length, 1), ramp("w", length, 2))
		}
		stored := ramp("stored", 1<<20, 1)
		require.NoError(t, workers[0].Push(j.ctx, kv.Set, stored))
		j.requireStored(j.visit(), stored)
	}
}

func TestTheEagerLimitDecidesWhatIsLent(t *testing.T) {
	t.Parallel()
	for limit, lent := range map[int]int64{4000: 0, 3999: 8000} {
		j := startJob(t, 1, 1, kv.Config{Tuning: kv.Tuning{EagerLimit: limit}})
		workers := j.join()
		j.requireRound(workers, kv.Sum, ramp("w", 1000, 1), ramp("w", 1000, 1))
		require.Equal(t, lent, workers[0].Stats().Transport.Streamed)
	}
}

func TestScratchFollowsPartSizeAndDepth(t *testing.T) {
	t.Parallel()
	require.EqualValues(t, 4<<20, kv.Tuning{}.ScratchSize(1<<40, 1<<40, 2))
	require.EqualValues(t, 8<<20, kv.Tuning{PartSize: 256 << 10, Depth: 32}.ScratchSize(1<<40, 1<<40, 2))
}

func TestTuningOutOfBoundsIsRefused(t *testing.T) {
	t.Parallel()
	for want, cfg := range map[string]kv.Config{
		"power of two": {Tuning: kv.Tuning{PartSize: 48 << 10}},
		"depth":        {Tuning: kv.Tuning{Depth: -1}},
		"eager limit":  {Tuning: kv.Tuning{EagerLimit: 1 << 20}},
		"spin time":    {Tuning: kv.Tuning{SpinTime: -1}},
		"1 to 4":       {Network: core.Network{Streams: 5}},
	} {
		cfg.Token = "test"
		_, err := kv.StartScheduler(t.Context(), cfg, 1, 1)
		requireFailure(t, err, core.ErrInvalid, want)
	}
}
