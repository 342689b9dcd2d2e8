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

func TestTheIntervalIsAtLeast95PercentSureAndNoWiderThanItMustBe(t *testing.T) {
	// below is the chance that fewer than k of n turns lie below the true median.
	below := func(n, k int) (chance float64) {
		for i, term := 0, math.Pow(0.5, float64(n)); i < k; i, term = i+1, term*float64(n-i)/float64(i+1) {
			chance += term
		}
		return chance
	}
	for n := 6; n <= 1000; n++ {
		ranks := make([]float64, n)
		for i := range ranks {
			ranks[i] = float64(n - i)
		}
		low, high := interval(ranks)
		require.InDelta(t, n+1, low+high, 0)
		require.Less(t, 2*below(n, int(low)), 0.051, n)
		require.Greater(t, 2*below(n, int(low)+2), 0.05, n)
	}
}

func TestAFewWildTurnsDoNotHideAGapOfATenth(t *testing.T) {
	ours, theirs := make([]measure.Result, 31), make([]figure, 31)
	for turn := range ours {
		ours[turn], theirs[turn] = measure.Result{P50: 1, GBPerSecond: 1}, figure{1, []float64{0.3, 0.88, 0.9, 0.92, 1.9}[turn%5]}
	}
	v := summarize(Work{Latency, "shm", 8}, ours, []*contender{{peer: ucx, figures: theirs}})[0].Versus
	assert.Equal(t, []float64{0.3, 0.88, 0.9, 0.92, 1.9}, []float64{v.SpeedupLeast, v.SpeedupLow, v.Speedup, v.SpeedupHigh, v.SpeedupMost})
	assert.Equal(t, "MISSED", v.Verdict())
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
