package report

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

// A comparison is Pinion and its peers on one test and provider.
type comparison struct {
	Charts []chart
	Ticks  []string
	Sizes  []sizeRow
}

// A sizeRow is a comparison at one size.
type sizeRow struct {
	Size, Ours string
	Peers      []peerRow
}

// A peerRow is one peer at one size. At, From and To place its speedup on the bar, in per cent of the bar's width.
type peerRow struct {
	Name, Settings, Theirs, Ratio, Range, Outcome, Verdict string
	At, From, To                                           float64
}

func comparisons(results []measure.Result) (all []comparison) {
	results = filter(results, func(r measure.Result) bool { return r.Versus != nil && r.Speedup > 0 })
	for _, g := range groupBy(results, func(r measure.Result) [3]string { return [3]string{r.Test, r.Provider, r.Shape()} }) {
		all = append(all, newComparison(g.items))
	}
	return all
}

func newComparison(results []measure.Result) (c comparison) {
	first := results[0]
	p, ours, theirs := timePlot, p50, func(r measure.Result) float64 { return r.PeerP50 }
	note := "lower is better"
	if first.Test == "bandwidth" {
		p, ours, theirs = speedPlot, gbPerSecond, func(r measure.Result) float64 { return r.PeerGBPerSecond }
		note = "higher is better"
	}
	var samples []sample
	var ratios []float64
	for _, r := range results {
		samples = append(samples, sample{line: "Pinion", x: float64(r.Bytes), y: ours(r)}, sample{line: r.Peer, x: float64(r.Bytes), y: theirs(r)})
		ratios = append(ratios, r.Speedup, low(r), high(r))
	}
	c.Charts = p.charts(first.Test+" on "+first.Provider, join(first.Shape(), note), samples)

	bar := ratioAxis(filter(ratios, func(x float64) bool { return x > 0 }))
	c.Ticks = []string{"1/" + figure(bar.ticks[2]), "1", figure(bar.ticks[2])}
	slices.SortStableFunc(results, func(a, b measure.Result) int { return cmp.Compare(a.Bytes, b.Bytes) })
	for _, sized := range groupBy(results, func(r measure.Result) int64 { return r.Bytes }) {
		h := sizeRow{Size: size(float64(sized.key)), Ours: p.unit(spreadOf(sized.items, ours).median)}
		for _, runs := range groupBy(sized.items, func(r measure.Result) string { return r.Peer }) {
			k := newPeerRow(runs.items, bar)
			k.Theirs = p.unit(spreadOf(runs.items, theirs).median)
			h.Peers = append(h.Peers, k)
		}
		c.Sizes = append(c.Sizes, h)
	}
	return c
}

func low(r measure.Result) float64  { x, _ := r.Interval(); return x }
func high(r measure.Result) float64 { _, x := r.Interval(); return x }

// newPeerRow spans the intervals of all runs.
func newPeerRow(runs []measure.Result, bar axis) peerRow {
	v := *runs[len(runs)-1].Versus
	v.Speedup = spreadOf(runs, func(r measure.Result) float64 { return r.Speedup }).median
	v.SpeedupLow, v.SpeedupHigh = spreadOf(runs, low).least, spreadOf(runs, high).most
	at := func(ratio float64) float64 { return tenths(4 + 92*bar.at(ratio)) }
	k := peerRow{
		Name: v.Peer, Settings: v.PeerSettings, Outcome: "tie", Ratio: times(v.Speedup), Range: figure(v.SpeedupLow) + "–" + figure(v.SpeedupHigh),
		At: at(v.Speedup), From: at(v.SpeedupLow), To: at(v.SpeedupHigh),
	}
	if v.SpeedupLow > 1 {
		k.Outcome = "faster"
	} else if v.SpeedupHigh < 1 {
		k.Outcome = "slower"
	}
	if v.Target > 0 {
		k.Verdict = fmt.Sprintf("target %s: %s", times(v.Target), v.Verdict())
	}
	return k
}
