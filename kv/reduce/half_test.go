package reduce

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pinion-ps/pinion/kv/dtype"
)

// tabulate packs f of every 16-bit pattern.
func tabulate(t dtype.Type, f func(bits uint64) uint64) []byte {
	elements := make([]uint64, 1<<16)
	for i := range elements {
		elements[i] = f(uint64(i))
	}
	return pack(t, elements...)
}

func TestEveryValueWidensAndSurvivesASum(t *testing.T) {
	for _, dt := range halves {
		all := tabulate(dt, func(bits uint64) uint64 { return bits })
		wide := tabulate(dtype.Float32, func(bits uint64) uint64 { return nearest(dtype.Float32, value(dt, bits)) })
		negativeZeros := bytes.Repeat(pack(dt, sign(dt)), 1<<16)
		eachKernel(t, []dtype.Type{dt}, func(t *testing.T, k kernel, dt dtype.Type) {
			acc := make([]byte, len(wide))
			require.NoError(t, k.widen(dt, acc, all))
			requireSame(t, dtype.Float32, wide, acc)
			requireSame(t, dt, all, reduced(t, k, dt, [][]byte{all, negativeZeros}, 1))
		})
	}
}

// The mean of two neighbours is the tie between them.
func TestEveryTieOfAMean(t *testing.T) {
	for _, dt := range halves {
		srcs := [][]byte{
			tabulate(dt, func(bits uint64) uint64 { return bits }),
			tabulate(dt, func(bits uint64) uint64 { return bits + 1 }),
		}
		want := model(dt, srcs, 2)
		eachKernel(t, []dtype.Type{dt}, func(t *testing.T, k kernel, dt dtype.Type) {
			requireSame(t, dt, want, reduced(t, k, dt, srcs, 2))
		})
	}
}

// Rounding changes its answer at the tie above each value. This tries every tie and
// the float32 on each side of it, and every high half with a low half of all ones.
func TestEveryRoundingBoundary(t *testing.T) {
	for _, dt := range halves {
		var sums, rounded []uint64
		for bits := range uint64(1 << 16) {
			low, high := value(dt, bits), value(dt, (bits+1)&0xffff)
			if math.IsInf(high, 0) {
				high = 2*low - value(dt, bits-1)
			}
			tie := math.Float32bits(float32((low + high) / 2))
			for _, sum := range []uint32{tie - 1, tie, tie + 1, uint32(bits)<<16 | 0xffff} {
				sums, rounded = append(sums, uint64(sum)), append(rounded, nearest(dt, float64(math.Float32frombits(sum))))
			}
		}
		start, want := pack(dtype.Float32, sums...), pack(dt, rounded...)
		eachKernel(t, []dtype.Type{dt}, func(t *testing.T, k kernel, dt dtype.Type) {
			acc, dst := bytes.Clone(start), bytes.Repeat(pack(dt, sign(dt)), len(sums))
			require.NoError(t, k.accumulate(dt, acc, dst, dst))
			requireSame(t, dt, want, dst)
			requireSame(t, dtype.Float32, start, acc)
		})
	}
}

func TestAccumulatingEqualsOneSum(t *testing.T) {
	eachKernel(t, halves, func(t *testing.T, k kernel, dt dtype.Type) {
		rapid.Check(t, func(t *rapid.T) {
			r := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
			n := rapid.IntRange(0, everyLoop).Draw(t, "elements")
			srcs := randomInputs(r, dt, rapid.IntRange(2, 5).Draw(t, "inputs"), n)
			acc, checkAccGuards := guarded(t, 4*n, r.IntN(64))
			dst, checkGuards := guarded(t, 2*n, r.IntN(64))
			require.NoError(t, k.widen(dt, acc, srcs[0]))
			for _, src := range srcs[1:] {
				require.NoError(t, k.accumulate(dt, acc, dst, src))
			}
			requireSame(t, dt, reduced(t, plain, dt, srcs, 1), dst)
			checkAccGuards()
			checkGuards()
		})
	})
}

func TestAccumulatedBitsDoNotDependOnTheCut(t *testing.T) {
	eachKernel(t, halves, func(t *testing.T, k kernel, dt dtype.Type) {
		r := rand.New(rand.NewPCG(4, 0))
		start := withNaNs(r, dtype.Float32, random(r, dtype.Float32, everyLoop))
		src := withNaNs(r, dt, random(r, dt, everyLoop))
		inParts := func(part int) [3][]byte {
			wide, acc, dst := make([]byte, len(start)), bytes.Clone(start), make([]byte, len(src))
			for from := 0; from < len(src); from += 2 * part {
				to := min(from+2*part, len(src))
				require.NoError(t, k.widen(dt, wide[2*from:2*to], src[from:to]))
				require.NoError(t, k.accumulate(dt, acc[2*from:2*to], dst[from:to], src[from:to]))
			}
			return [3][]byte{wide, acc, dst}
		}
		for _, part := range []int{1, 7, 33} {
			require.Equal(t, inParts(everyLoop), inParts(part), "in parts of %d", part)
		}
	})
}
