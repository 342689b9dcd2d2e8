//go:build verbs && !race

package apitest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
)

// The roles share this process's memlock limit.

func TestVerbsPathsBesideOtherProviders(t *testing.T) {
	checkPaths(start(t, kv.Config{}, 1, "ibverbs", "shm", "tcp"))
}

func TestVerbsPathsWithASmallBudget(t *testing.T) {
	const budget = 256 << 10
	j := start(t, kv.Config{PinBudget: budget}, 2, "ibverbs", "ibverbs")
	checkPaths(j)
	require.LessOrEqual(t, j.server().Pool.PinnedPeak, int64(budget))
	require.LessOrEqual(t, j.workers[0].Stats().Pool.PinnedPeak, int64(budget))
}

func TestVerbsRoundIsNotCopied(t *testing.T) {
	const length = 64 << 10
	j := start(t, kv.Config{}, 1, "ibverbs", "ibverbs")
	out := [][]kv.Tensor{j.ramp(0, true, length, 0), j.ramp(1, true, length, 0)}
	j.round([][]kv.Tensor{j.ramp(0, true, length, 1), j.ramp(1, true, length, 2)}, out)
	j.requireRamp(out[0], 3)
	require.Equal(t, fabric.Stats{Direct: 4 * 4 * length}, j.server().Transport)
}

func TestVerbsSteadyState(t *testing.T) { checkSteadyState(t, "ibverbs") }

func TestVerbsCancel(t *testing.T) { checkCancel(t, "ibverbs", false, false) }
