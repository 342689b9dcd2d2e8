//go:build !race

package apitest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
)

// checkSteadyState counts for the workers and the server together.
func checkSteadyState(t *testing.T, provider string) {
	j := start(t, kv.Config{}, 1, provider, provider)
	registrations := func() int64 {
		return j.server().Pool.Registrations + j.workers[0].Stats().Pool.Registrations + j.workers[1].Stats().Pool.Registrations
	}
	for _, length := range []int{2, 4 << 10, 64 << 10} {
		tensors := [][]kv.Tensor{j.ramp(0, true, length, 1), j.ramp(1, true, length, 1)}
		step := func() {
			j.round(tensors, tensors)
			require.NoError(t, j.workers[0].Push(j.ctx, kv.Add, tensors[0]...))
			require.NoError(t, j.workers[1].Pull(j.ctx, tensors[1]...))
		}
		for range 20 {
			step()
		}
		before := registrations()
		require.Zero(t, testing.AllocsPerRun(100, step), "%d values", length)
		require.Equal(t, before, registrations(), "%d values", length)
	}
}

func TestSteadyStateAllocs(t *testing.T) {
	checkSteadyState(t, "shm")
	checkSteadyState(t, "tcp")
}
