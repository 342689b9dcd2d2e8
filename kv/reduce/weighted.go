package reduce

import (
	"math"
	"slices"

	"github.com/pinion-ps/pinion/kv/dtype"
)

// WeightedMean is the mean of all terms, where srcs[i] is the mean of weights[i] of them. It takes what [Sum] takes,
// of floats or complex numbers, and 65,536 terms at most. It works in float64, rounds once, and is finite if the
// inputs are. With equal weights it is [Mean].
func WeightedMean(t dtype.Type, dst []byte, srcs [][]byte, weights []int) error {
	if err := OpMean.checkInputs(t, dst, srcs); err != nil {
		return err
	}
	total := 0
	for _, weight := range weights {
		if weight < 1 || weight > maxInputs-total {
			return invalid("weighted mean: the weight %d is out of range", weight).Fix("use positive weights that add up to %d at most", maxInputs)
		}
		total += weight
	}
	switch {
	case integral(t):
		return invalid("%v has no weighted mean, because its means are rounded toward zero", t).Fix("take the mean of the terms themselves")
	case len(weights) != len(srcs):
		return invalid("weighted mean: there are %d inputs and %d weights", len(srcs), len(weights)).Fix("give each input a weight")
	case slices.Min(weights) == slices.Max(weights):
		return Mean(t, dst, srcs)
	}
	t = partOf(t)
	for from, step := 0, tile*t.Bits()/8; from < len(dst); from += step {
		if out := dst[from:min(from+step, len(dst))]; t == dtype.Float64 {
			weighTileFloat64(out, srcs, weights, from, float64(total))
		} else {
			weighTileFloat32(t, out, srcs, weights, from, float64(total))
		}
	}
	return nil
}

// weighTileFloat32 serves the types that fit in float32. Their products with a weight are exact in float64, so fusing changes no bit.
func weighTileFloat32(t dtype.Type, out []byte, srcs [][]byte, weights []int, from int, total float64) {
	var sums [tile]float64
	var space [tile]float32
	values := space[:len(out)*8/t.Bits()]
	for s, src := range srcs {
		decode(t, values, src[from:])
		weight := float64(weights[s])
		for i, value := range values {
			if s == 0 { // A sum that started from +0 could not give −0.
				sums[i] = weight * float64(value)
			} else {
				sums[i] += weight * float64(value)
			}
		}
	}
	for i := range values {
		if mean := sums[i] / total; t == dtype.Float32 {
			values[i] = float32(mean)
		} else {
			values[i] = roundToOdd(mean)
		}
	}
	encode(t, out, values)
}

// roundToOdd cuts x short, and sets the last bit if anything was lost. Rounding that to a narrower type gives what rounding x would.
func roundToOdd(x float64) float32 {
	nearest := float32(x)
	bits := math.Float32bits(nearest)
	if bits&1 == 0 {
		switch excess := math.Abs(float64(nearest)) - math.Abs(x); {
		case excess > 0:
			bits--
		case excess < 0:
			bits++
		}
	}
	return math.Float32frombits(bits)
}

func weighTileFloat64(out []byte, srcs [][]byte, weights []int, from int, total float64) {
	for i := 0; i < len(out); i += 8 {
		sum, _ := weightedSum(srcs, weights, from+i, 1)
		mean := sum / total
		if !finite(sum) { // As in wideMean.
			const scale = 2 * maxInputs
			sum, largest := weightedSum(srcs, weights, from+i, 1.0/scale)
			mean = max(-largest, min(sum/total*scale, largest))
		}
		le.PutUint64(out[i:], math.Float64bits(mean))
	}
}

// weightedSum scales and adds the float64 elements at an offset. The conversion keeps the compiler from fusing.
func weightedSum(srcs [][]byte, weights []int, offset int, scale float64) (sum, largest float64) {
	sum = math.Copysign(0, -1)
	for s, src := range srcs {
		term := math.Float64frombits(le.Uint64(src[offset:]))
		sum += float64(term * (scale * float64(weights[s])))
		largest = max(largest, math.Abs(term))
	}
	return sum, largest
}
