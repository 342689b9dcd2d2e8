package compare

import (
	"cmp"
	"math"
	"slices"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

func median[T any](items []T, of func(T) float64) float64 {
	values := make([]float64, len(items))
	for i, item := range items {
		values[i] = of(item)
	}
	slices.Sort(values)
	return measure.Significant((values[(len(values)-1)/2] + values[len(values)/2]) / 2)
}

// interval is the 95% confidence interval of the median, whatever the distribution. Below 6 values, their whole range is less sure than that.
func interval(values []float64) (low, high float64) {
	sorted, n := slices.Sorted(slices.Values(values)), float64(len(values))
	outside := max(int((n+1)/2-0.98*math.Sqrt(n))-1, 0)
	return sorted[outside], sorted[len(sorted)-1-outside]
}

func gbPerSecond(w Work, micros float64) float64 { return float64(w.Bytes) / micros / 1000 }

// summarize pairs each turn of a contender's with Pinion's.
func summarize(w Work, ours []measure.Result, contenders []*contender) (results []measure.Result) {
	r := ours[0]
	r.P50 = median(ours, func(r measure.Result) float64 { return r.P50 })
	r.P99 = median(ours, func(r measure.Result) float64 { return r.P99 })
	r.GBPerSecond = median(ours, func(r measure.Result) float64 { return r.GBPerSecond })
	for _, other := range ours[1:] {
		r.Ops += other.Ops
	}
	for _, k := range contenders {
		speedups := make([]float64, len(ours))
		for turn, theirs := range k.figures {
			// A mean is set beside a mean, and a median beside a median.
			own := figure{meanMicros: float64(w.Bytes) / ours[turn].GBPerSecond / 1000}
			if theirs.medianMicros > 0 {
				own.medianMicros = ours[turn].P50
			}
			speedups[turn] = measure.Significant(theirs.micros(w) / own.micros(w))
		}
		r.Versus = &measure.Versus{
			Peer: k.name, PeerSettings: k.settings, Turns: len(ours), Target: target(w, k.peer),
			PeerP50:         median(k.figures, func(f figure) float64 { return cmp.Or(f.medianMicros, f.meanMicros) }),
			PeerGBPerSecond: median(k.figures, func(f figure) float64 { return gbPerSecond(w, f.meanMicros) }),
			Speedup:         median(speedups, func(x float64) float64 { return x }),
			SpeedupLeast:    slices.Min(speedups), SpeedupMost: slices.Max(speedups),
		}
		r.SpeedupLow, r.SpeedupHigh = interval(speedups)
		results = append(results, r)
	}
	if len(results) == 0 {
		return []measure.Result{r}
	}
	return results
}

// target is the speedup over a peer that Pinion is held to, or 0 if there is none.
func target(w Work, p peer) float64 {
	switch {
	case p.name == bareSocket.name:
		return 0.9
	case p.limit:
		return 0
	case w.Test == AllReduce:
		return allReduceTarget(w, p.name)
	case w.Test == PushPull && w.Provider == "shm" && w.Bytes >= 64<<20:
		return 1.6
	case w.Test == PushPull && w.Provider == "shm" && w.Bytes >= 1<<20:
		return 1
	case w.Test == PushPull:
		return 0
	case w.Provider == "tcp", w.Provider == "shm" && w.Test == Latency && w.Bytes <= 4<<10:
		return 1
	case w.Provider == "shm" && w.Test == Bandwidth && w.Bytes >= 64<<10:
		return 0.95
	}
	return 0
}

func allReduceTarget(w Work, peer string) float64 {
	switch large := w.Bytes >= 1<<20; {
	case peer == gloo.name:
		return map[string]map[int64]float64{
			"shm": {4 << 10: 10, 1 << 20: 10, 64 << 20: 3.5},
			"tcp": {4 << 10: 5, 1 << 20: 3, 64 << 20: 1.25},
		}[w.Provider][w.Bytes]
	case w.Provider == "shm" && large:
		return 1.25
	case w.Provider == "shm", w.Provider == "tcp" && large:
		return 1
	}
	return 0
}
