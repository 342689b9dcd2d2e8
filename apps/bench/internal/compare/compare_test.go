package compare

import (
	"context"
	"errors"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

func TestSpeedupsPairEachTurnAndLikeWithLike(t *testing.T) {
	w := Work{Latency, "shm", 1000}
	ours := []measure.Result{{P50: 1, GBPerSecond: 0.5}, {P50: 2, GBPerSecond: 0.25}, {P50: 4, GBPerSecond: 0.125}} // Each mean is twice its median.
	results := summarize(w, ours, []*contender{
		{peer: ucx, figures: []figure{{9, 2}, {9, 2}, {9, 2}}},
		{peer: libfabric, figures: []figure{{meanMicros: 4}, {meanMicros: 12}, {meanMicros: 32}}},
		{peer: cacheLine, figures: []figure{{1, 1}, {1, 1}, {1, 1}}},
	})
	for i, want := range []struct {
		least, median, most float64
		verdict             string
	}{{0.5, 1, 2, "tie"}, {2, 3, 4, "met"}, {0.25, 0.5, 1, ""}} {
		v := results[i].Versus
		assert.Equal(t, []float64{want.least, want.median, want.most}, []float64{v.SpeedupLeast, v.Speedup, v.SpeedupMost}, v.Peer)
		assert.Equal(t, want.verdict, v.Verdict(), v.Peer)
		assert.InDelta(t, 2, results[i].P50, 0)
	}
}

func TestMemcpyCapsTheTargetForBandwidth(t *testing.T) {
	results := summarize(Work{Bandwidth, "shm", 1_000_000}, []measure.Result{{GBPerSecond: 8}}, []*contender{
		{peer: ucx, figures: []figure{{meanMicros: 100}}},
		{peer: libfabric, figures: []figure{{meanMicros: 200}}},
		{peer: memcpy, figures: []figure{{100, 1}}},
	})
	assert.Equal(t, []float64{0.9, 1.25, 0}, []float64{results[0].Target, results[1].Target, results[2].Target})
	assert.Equal(t, []string{"MISSED", "met"}, []string{results[0].Verdict(), results[1].Verdict()})
}

func TestEachPeerHasItsOwnTargetForAllReduce(t *testing.T) {
	for w, want := range map[Work][]float64{
		{AllReduce, "shm", 8}: {1, 0}, {AllReduce, "shm", 1 << 20}: {1.25, 10}, {AllReduce, "tcp", 4 << 10}: {0, 5}, {AllReduce, "tcp", 64 << 20}: {1, 1.25},
	} {
		results := summarize(w, []measure.Result{{P50: 1, GBPerSecond: 1}}, []*contender{
			{peer: openMPI, figures: []figure{{1, 1}}}, {peer: gloo, figures: []figure{{1, 1}}},
		})
		assert.Equal(t, want, []float64{results[0].Target, results[1].Target}, w)
	}
}

func TestTheFastestEntryThatWorksIsChosen(t *testing.T) {
	broken := errors.New("broken")
	takes := func(settings string, micros float64, err error) entry {
		return entry{settings, func(context.Context, int) (figure, error) { return figure{meanMicros: micros}, err }}
	}
	fastestEntry := func(entries ...entry) (*contender, error) {
		p := peer{entries: func(context.Context, *machine, Work) ([]entry, error) { return entries, nil }}
		return (&Comparer{opts: Options{Duration: time.Second}}).fastestEntry(t.Context(), p, Work{}, 1)
	}
	best, err := fastestEntry(takes("slow", 8, nil), takes("broken", 1, broken), takes("fast", 2, nil), takes("middling", 4, nil))
	require.NoError(t, err)
	assert.Equal(t, "fast", best.settings)
	assert.Equal(t, 500_000, best.count)
	_, err = fastestEntry(takes("broken", 1, broken))
	assert.ErrorIs(t, err, broken)
}

func FuzzReading(f *testing.F) {
	f.Add("iterations,median,mean,overall\n100,0.25,0.5,0.75\n")
	f.Add("1 NaN 3 Inf\n1 -2 3 4")
	f.Fuzz(func(t *testing.T, out string) {
		if got, err := reading(out, nil, 3, 1); err == nil {
			assert.True(t, got.meanMicros > 0 && got.medianMicros > 0 && !math.IsInf(max(got.meanMicros, got.medianMicros), 0), got)
		}
	})
}
