package compare

import (
	"cmp"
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

func gbPerSecond(w Work, micros float64) float64 { return float64(w.Bytes) / micros / 1000 }

// summarize pairs each turn of a contender's with the one of Pinion's before it.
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
			Peer: k.name, PeerSettings: k.settings, Turns: len(ours),
			PeerP50:         median(k.figures, func(f figure) float64 { return cmp.Or(f.medianMicros, f.meanMicros) }),
			PeerGBPerSecond: median(k.figures, func(f figure) float64 { return gbPerSecond(w, f.meanMicros) }),
			Speedup:         median(speedups, func(x float64) float64 { return x }),
			SpeedupLeast:    slices.Min(speedups), SpeedupMost: slices.Max(speedups),
		}
		results = append(results, r)
	}
	if len(results) == 0 {
		return []measure.Result{r}
	}
	copying := slices.IndexFunc(contenders, func(k *contender) bool { return k.name == memcpy.name })
	for i, k := range contenders {
		if v := results[i].Versus; !k.limit {
			memcpyRatio := 0.0
			if copying >= 0 {
				memcpyRatio = results[copying].PeerGBPerSecond / v.PeerGBPerSecond
			}
			v.Target = measure.Significant(target(w, k.name, memcpyRatio))
		}
	}
	return results
}

// target is the speedup over a peer that Pinion is held to, or 0 if there is none.
// memcpyRatio is how many times as fast as that peer memcpy is, or 0 if that is not known.
func target(w Work, peer string, memcpyRatio float64) float64 {
	switch {
	case w.Test == AllReduce:
		return allReduceTarget(w, peer)
	case w.Test == PushPull && w.Provider == "shm" && w.Bytes >= 64<<20:
		return 2
	case w.Test == PushPull && w.Provider == "shm" && w.Bytes >= 1<<20:
		return 1
	case w.Test == PushPull:
		return 0
	case w.Provider == "tcp", w.Provider == "shm" && w.Test == Latency && w.Bytes <= 4<<10:
		return 1
	case w.Provider == "shm" && w.Test == Bandwidth && w.Bytes >= 64<<10:
		return min(1.25, cmp.Or(0.9*memcpyRatio, 1.25))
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
