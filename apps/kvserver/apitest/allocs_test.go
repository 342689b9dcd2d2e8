//go:build !race

package apitest

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/collectivetest"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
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

func TestExchangeAllocs(t *testing.T) {
	for _, provider := range []string{"shm", "tcp"} {
		j := start(t, kv.Config{}, 1, provider)
		var batch []kv.Request
		for _, length := range []int{2, 4 << 10, 64 << 10} {
			e := kv.Exchange{Send: j.ramp(0, true, length, 3), Receive: j.ramp(0, false, length, 0), Traces: make([]kv.Trace, 1)}
			step := func() {
				h, err := j.workers[0].StartExchange(j.ctx, e)
				if err == nil {
					batch, err = j.responder.NextBatch(j.ctx, batch[:0])
				}
				if err != nil || batch[0].Respond(j.ctx, batch[0].Tensors...) != nil || h.Wait(j.ctx) != nil {
					require.FailNow(t, "the exchange failed")
				}
			}
			for range 20 {
				step()
			}
			require.Zero(t, testing.AllocsPerRun(100, step), "%d values over %s", length, provider)
			j.requireRamp(e.Receive, 3)
		}
	}
}

func TestCollectiveAllocs(t *testing.T) {
	for _, provider := range []string{"shm", "tcp"} {
		groups := collectivetest.Start(t, groupConfig(provider, 2))
		for _, length := range []int{2, 200_000} {
			const turns, runs = 5, 200
			sum := func(rank int) func() {
				x := []kv.Tensor{kv.Wrap("", make([]float32, length))}
				return func() {
					assert.NoError(t, groups[rank].Do(t.Context(), collective.Call{Kind: collective.AllReduce, In: x, Out: x}))
				}
			}
			var other errgroup.Group
			other.Go(func() error {
				for step, i := sum(1), 0; i < turns*(1+runs); i++ {
					step()
				}
				return nil
			})
			// Both ranks dial at the first call, and the handshake that is dropped may outlast it. What a call allocates is in every turn.
			var counts [turns]float64
			for step, i := sum(0), 0; i < turns; i++ {
				counts[i] = testing.AllocsPerRun(runs, step)
			}
			assert.Zero(t, slices.Min(counts[:]), "%s, %d elements", provider, length)
			require.NoError(t, other.Wait())
		}
	}
}
