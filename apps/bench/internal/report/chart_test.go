package report

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

func tickAt(t *testing.T, ticks []tick, label string) float64 {
	for _, tick := range ticks {
		if tick.Label == label {
			return tick.At
		}
	}
	require.Failf(t, "no such tick", "%s in %v", label, ticks)
	return 0
}

func TestAPointIsTheMedianOfItsRunsAndLiesOnItsTicks(t *testing.T) {
	samples := []sample{{line: "a", x: 1 << 20, y: 10}, {line: "a", x: 0, y: 1}, {line: "a", x: 1 << 20, y: 100}, {line: "a", x: 1 << 20, y: 1}}
	c := timePlot.charts("", "", samples)[0]
	require.Equal(t, []point{
		{tickAt(t, c.XTicks, "0 B"), plotBottom, plotBottom, plotBottom, "a, 0 B: 1 µs"},
		{tickAt(t, c.XTicks, "1 MiB"), tickAt(t, c.YTicks, "10 µs"), plotBottom, plotTop, "a, 1 MiB: 10 µs (1 µs to 100 µs)"},
	}, c.Lines[0].Points)

	c = speedPlot.charts("", "", append(samples, sample{line: "b", x: 8, y: 40}))[0]
	require.Equal(t, tickAt(t, c.YTicks, "40 GB/s"), c.Lines[1].Points[0].Y)
	require.InDelta(t, plotBottom, tickAt(t, c.YTicks, "0 GB/s"), 0)
}

func TestManyLinesMakeMoreCharts(t *testing.T) {
	var samples []sample
	for i := range maxLines + 1 {
		samples = append(samples, sample{line: fmt.Sprint(i), y: 1})
	}
	charts := speedPlot.charts("", "", samples)
	require.Len(t, charts, 2)
	require.Len(t, charts[1].Lines, 1)
}

func TestBudgetsAreKeptApart(t *testing.T) {
	run := func(bytes, budget int64, speed float64) measure.Result {
		return measure.Result{Test: "pushpull", Provider: "ibverbs", Bytes: bytes, PinBudgetBytes: budget, GBPerSecond: speed}
	}
	results := []measure.Result{run(4096, 1<<20, 1), run(4096, 8<<20, 3), run(8, 1<<20, 2)}
	require.Equal(t, results[1:], atLargestBudget(results))
	lines := byBudget(results)[0].Lines
	require.Len(t, lines, 1)
	require.Equal(t, "4 KiB, 8 MiB: 3 GB/s", lines[0].Points[1].Tip)
}

func TestAPeersSpreadSpansAllRuns(t *testing.T) {
	run := func(peer string, least, median, most float64) measure.Result {
		return measure.Result{Test: "latency", P50: 1, Versus: &measure.Versus{Peer: peer, PeerP50: median, Speedup: median, SpeedupLeast: least, SpeedupMost: most, Target: 1}}
	}
	peers := comparisons([]measure.Result{run("a", 2, 3, 4), run("b", 0.25, 0.5, 0.5), run("c", 2, 2, 2), run("a", 1, 1, 2)})[0].Sizes[0].Peers
	require.Equal(t, peerRow{Name: "a", Theirs: "2 µs", Ratio: "2×", Range: "1–4", Outcome: "tie", Verdict: "target 1×: met", At: 73, From: 50, To: 96}, peers[0])
	require.Equal(t, []string{"slower", "target 1×: MISSED", "faster"}, []string{peers[1].Outcome, peers[1].Verdict, peers[2].Outcome})
}
