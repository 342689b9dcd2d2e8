package reduce

import (
	"bytes"
	"math"
	"math/big"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// everyLoop is a number of elements that reaches all three loops of every kernel.
const everyLoop = 256 + 32 + 1

// model computes a sum over divisor from the package's description alone.
func model(t dtype.Type, srcs [][]byte, divisor int) []byte {
	out := make([]uint64, len(srcs[0])/width(t))
	for i := range out {
		if fraction(t) == 0 {
			sum, shift := new(big.Int), 64-t.Bits()
			for _, src := range srcs {
				sum.Add(sum, big.NewInt(int64(at(t, src, i)<<shift)>>shift))
			}
			sum.Quo(sum, big.NewInt(int64(divisor)))
			out[i] = sum.And(sum, new(big.Int).SetUint64(math.MaxUint64)).Uint64()
			continue
		}
		// float64 has over twice the digits of float32, so rounding twice does no harm.
		round := func(v float64) float64 { return float64(float32(v)) }
		if t == dtype.Float64 {
			round = func(v float64) float64 { return v }
		}
		sum := value(t, at(t, srcs[0], i))
		for _, src := range srcs[1:] {
			sum = round(sum + value(t, at(t, src, i)))
		}
		mean := sum / float64(divisor)
		if divisor > 1 && (math.IsInf(sum, 0) || math.IsNaN(sum)) { // It is taken again, with room to spare.
			sum = 0
			for _, src := range srcs {
				sum += math.Ldexp(value(t, at(t, src, i)), -17)
			}
			mean = math.Ldexp(sum/float64(divisor), 17)
		}
		out[i] = nearest(t, round(mean))
	}
	return pack(t, out...)
}

func reduced(t require.TestingT, k kernel, dt dtype.Type, srcs [][]byte, divisor int) []byte {
	dst := make([]byte, len(srcs[0]))
	require.NoError(t, k.reduce(dt, dst, srcs, divisor))
	return dst
}

func TestKnownResults(t *testing.T) {
	negativeZero, nan := math.Copysign(0, -1), math.NaN()
	cases := []struct {
		name   string
		types  []dtype.Type
		inputs []float64
		mean   bool
		want   float64
	}{
		{"rounded once", halves, []float64{256, 1, 1, 1, 1, 1, 1, 1, 1}, false, 264},
		{"no overflow before the division", []dtype.Type{dtype.Float16}, []float64{40000, 40000}, true, 40000},
		{"overflow", []dtype.Type{dtype.Float16}, []float64{40000, 40000}, false, math.Inf(1)},
		{"tie down to even", []dtype.Type{dtype.BFloat16}, []float64{256, 1}, false, 256},
		{"tie up to even", []dtype.Type{dtype.BFloat16}, []float64{258, 1}, false, 260},
		{"subnormal", []dtype.Type{dtype.BFloat16, dtype.Float32}, []float64{0x1p-133, 0x1p-132}, false, 0x3p-133},
		{"left to right", []dtype.Type{dtype.BFloat16, dtype.Float32, dtype.Float64}, []float64{0x1p60, 1, -0x1p60, 1}, false, 1},
		{"true division", floats, append(make([]float64, 48), 49), true, 1},
		{"negative zero", floats, []float64{negativeZero, negativeZero}, false, negativeZero},
		{"mean of negative zero", floats, []float64{negativeZero, negativeZero, negativeZero}, true, negativeZero},
		{"opposite infinities", floats, []float64{math.Inf(1), math.Inf(-1)}, false, nan},
		{"NaN", floats, []float64{1, nan, 2}, true, nan},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			eachKernel(t, c.types, func(t *testing.T, k kernel, dt dtype.Type) {
				fill := func(v float64) []byte { return bytes.Repeat(pack(dt, nearest(dt, v)), everyLoop) }
				var srcs [][]byte
				for _, v := range c.inputs {
					srcs = append(srcs, fill(v))
				}
				divisor := 1
				if c.mean {
					divisor = len(srcs)
				}
				requireSame(t, dt, fill(c.want), reduced(t, k, dt, srcs, divisor))
			})
		})
	}
}

func TestIntegersWrapButTheirMeanDoesNot(t *testing.T) {
	for _, dt := range []dtype.Type{dtype.Int32, dtype.Int64} {
		minus := func(n uint64) uint64 { return -n }
		most, least := inf(dt), sign(dt)
		srcs := [][]byte{pack(dt, most, least, minus(3), 3, most), pack(dt, most, least, 0, 0, least)}
		dst := make([]byte, len(srcs[0]))
		require.NoError(t, Sum(dt, dst, srcs))
		assert.Equal(t, pack(dt, minus(2), 0, minus(3), 3, minus(1)), dst)
		require.NoError(t, Mean(dt, dst, srcs))
		assert.Equal(t, pack(dt, most, least, minus(1), 1, 0), dst)
	}
}

func TestSumsMatchTheModelAndPlainGo(t *testing.T) {
	eachKernel(t, summable, func(t *testing.T, k kernel, dt dtype.Type) {
		rapid.Check(t, func(t *rapid.T) {
			r := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
			count, n := rapid.IntRange(1, 9).Draw(t, "inputs"), rapid.IntRange(0, 2*everyLoop).Draw(t, "elements")
			divisor := rapid.SampledFrom([]int{1, count}).Draw(t, "divisor")
			srcs := randomInputs(r, dt, count, n)
			want := reduced(t, plain, dt, srcs, divisor)
			if k == plain {
				want = model(dt, srcs, divisor)
			}

			dst, checkGuards := guarded(t, n*width(dt), rapid.IntRange(0, 63).Draw(t, "offset"))
			if alias := rapid.IntRange(-1, count-1).Draw(t, "input that is dst"); alias >= 0 {
				copy(dst, srcs[alias])
				srcs[alias] = dst
			}
			require.NoError(t, k.reduce(dt, dst, srcs, divisor))
			requireSame(t, dt, want, dst)
			checkGuards()
		})
	})
}

// Every input ends where an unreadable page begins, so reading too far is a crash.
func TestEveryLengthStaysInBounds(t *testing.T) {
	eachKernel(t, summable, func(t *testing.T, k kernel, dt dtype.Type) {
		all := fenced(t, everyLoop*width(dt))
		copy(all, random(rand.New(rand.NewPCG(1, 0)), dt, everyLoop))
		want := model(dt, [][]byte{all, all}, 1)
		for n := 0; n <= len(all); n += width(dt) {
			src := all[len(all)-n:]
			dst, checkGuards := guarded(t, n, n%61)
			require.NoError(t, k.reduce(dt, dst, [][]byte{src, src}, 1))
			requireSame(t, dt, want[len(all)-n:], dst)
			if width(dt) == 2 {
				acc, checkAccGuards := guarded(t, 2*n, n%59)
				require.NoError(t, k.widen(dt, acc, src))
				require.NoError(t, k.accumulate(dt, acc, dst, src))
				requireSame(t, dt, want[len(all)-n:], dst)
				checkAccGuards()
			}
			checkGuards()
		}
	})
}

// withNaNs makes about half of the elements NaNs, so that payloads meet.
func withNaNs(r *rand.Rand, t dtype.Type, tensor []byte) []byte {
	for i := range len(tensor) / width(t) {
		if r.IntN(2) == 0 {
			copy(tensor[i*width(t):], pack(t, at(t, tensor, i)|inf(t)))
		}
	}
	return tensor
}

func TestBitsDoNotDependOnTheCut(t *testing.T) {
	eachKernel(t, floats, func(t *testing.T, k kernel, dt dtype.Type) {
		r := rand.New(rand.NewPCG(2, 0))
		for count := 1; count <= 4; count++ {
			srcs := randomInputs(r, dt, count, everyLoop)
			for _, src := range srcs {
				withNaNs(r, dt, src)
			}
			for _, divisor := range []int{1, count} {
				whole := reduced(t, k, dt, srcs, divisor)
				for _, part := range []int{1, 7, 33} {
					var joined []byte
					for from := 0; from < len(whole); from += part * width(dt) {
						var parts [][]byte
						for _, src := range srcs {
							parts = append(parts, src[from:min(from+part*width(dt), len(src))])
						}
						joined = append(joined, reduced(t, k, dt, parts, divisor)...)
					}
					require.Equal(t, whole, joined, "%d inputs over %d, in parts of %d", count, divisor, part)
				}
				if k != plain {
					require.Equal(t, reduced(t, best, dt, srcs, divisor), whole, "the vector kernels agree on payloads")
				}
			}
		}
	})
}

func TestTensorsLongerThanOneCall(t *testing.T) {
	eachKernel(t, []dtype.Type{dtype.BFloat16, dtype.Int64}, func(t *testing.T, k kernel, dt dtype.Type) {
		// The period is prime, so a block at the wrong offset shows.
		const period = 1021
		srcs := randomInputs(rand.New(rand.NewPCG(3, 0)), dt, 3, period)
		long := func(tensor []byte) []byte { return bytes.Repeat(tensor, callBytes/2/(period*width(dt))) }
		want := long(reduced(t, k, dt, srcs, 1))
		for i := range srcs {
			srcs[i] = long(srcs[i])
		}
		require.True(t, bytes.Equal(want, reduced(t, k, dt, srcs, 1)))
	})
}

// Sums of over 32 MiB take another loop on x86. Repeated inputs make them cheap.
func TestSumsLargerThanTheCache(t *testing.T) {
	const period, repeats, count = 521, 16, 2049
	vector := slices.DeleteFunc(supported(), func(k kernel) bool { return k == plain })
	eachOf(t, vector, summable, func(t *testing.T, k kernel, dt dtype.Type) {
		r := rand.New(rand.NewPCG(5, 0))
		srcs := append(randomInputs(r, dt, 3, period), slices.Repeat([][]byte{make([]byte, period*width(dt))}, count-3)...)
		long := slices.Repeat([][]byte{make([]byte, repeats*period*width(dt))}, count)
		for i, src := range srcs[:3] {
			long[i] = bytes.Repeat(src, repeats)
		}
		divisor := count
		if fraction(dt) == 0 {
			divisor = 1 // the mean of integers is plain Go
		}
		want := bytes.Repeat(reduced(t, k, dt, srcs, divisor), repeats)
		require.True(t, bytes.Equal(want, reduced(t, k, dt, long, divisor)))
	})
}

func TestMostInputs(t *testing.T) {
	eachKernel(t, summable, func(t *testing.T, k kernel, dt dtype.Type) {
		element := inf(dt)
		if fraction(dt) > 0 {
			element = nearest(dt, 3)
		}
		src := pack(dt, element, element)
		assert.Equal(t, src, reduced(t, k, dt, slices.Repeat([][]byte{src}, maxInputs), maxInputs))
	})
}

func TestBadArguments(t *testing.T) {
	mem := bytes.Repeat([]byte{1}, 64)
	a, b, wide := mem[:8], mem[8:16], mem[16:32]
	for want, err := range map[string]error{
		"float4 cannot be summed":              Sum(dtype.Float4, a, [][]byte{b}),
		"dtype(0) cannot be summed":            Mean(0, a, [][]byte{b}),
		"there are 0 inputs":                   Mean(dtype.Int32, a, nil),
		"there are 65537 inputs":               Sum(dtype.Int32, nil, make([][]byte, maxInputs+1)),
		"input 1 has 16 bytes":                 Sum(dtype.Float32, a, [][]byte{b, wide}),
		"4 bytes are not a whole number":       Sum(dtype.Float64, a[:4], [][]byte{b[:4]}),
		"overlaps a part of input 0":           Sum(dtype.Float32, a, [][]byte{mem[4:12], b}),
		"overlaps a part of input 1":           Sum(dtype.Float32, b, [][]byte{a, mem[4:12]}),
		"op(8) is not an operation":            Op(8).Apply(dtype.Int32, a, [][]byte{b}),
		"complex64 has no max":                 OpMax.Apply(dtype.Complex64, a, [][]byte{b}),
		"float32 has no bitwise xor":           OpXor.Apply(dtype.Float32, a, [][]byte{b}),
		`float4 has no operation "min"`:        OpMin.Check(dtype.Float4),
		"or int32: input 0 has 16 bytes":       OpOr.Apply(dtype.Int32, a, [][]byte{wide}),
		"int32 has no weighted mean":           WeightedMean(dtype.Int32, a, [][]byte{b}, []int{1}),
		"1 inputs and 2 weights":               WeightedMean(dtype.Float32, a, [][]byte{b}, []int{1, 2}),
		"the weight 0 is out of range":         WeightedMean(dtype.Float32, a, [][]byte{b, b}, []int{1, 0}),
		"the weight 65536 is out of range":     WeightedMean(dtype.Float32, a, [][]byte{b, b}, []int{1, maxInputs}),
		"only float16 and bfloat16":            Widen(dtype.Float32, wide, a),
		"3 bytes are not a whole number":       Widen(dtype.Float16, wide[:6], a[:3]),
		"needs 16, and it has 8":               Accumulate(dtype.Float16, b, a, a),
		"the accumulator overlaps the input":   Widen(dtype.BFloat16, wide, wide[:8]),
		"and the destination 6":                Accumulate(dtype.BFloat16, wide, b[:6], a),
		"destination overlaps the accumulator": Accumulate(dtype.BFloat16, wide, wide[8:], a),
		"or a part of the input":               Accumulate(dtype.BFloat16, wide, mem[2:10], a),
	} {
		assert.ErrorIs(t, err, core.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
	assert.Equal(t, bytes.Repeat([]byte{1}, 64), mem, "a refused call writes nothing")
}

func TestNoAllocation(t *testing.T) {
	a, b, acc := make([]byte, 1000), make([]byte, 1000), make([]byte, 2000)
	var errs [7]error
	for _, dt := range summable {
		assert.Zero(t, testing.AllocsPerRun(10, func() {
			errs = [...]error{
				Sum(dt, a, [][]byte{a, b}), Mean(dt, a, [][]byte{a, b, b}),
				Widen(dtype.Float16, acc, a), Accumulate(dtype.BFloat16, acc, a, b),
				OpMax.Apply(dt, a, [][]byte{a, b}), OpProduct.Apply(dt, a, [][]byte{a, b}), WeightedMean(dtype.Float16, a, [][]byte{a, b}, []int{1, 2}),
			}
		}), dt)
		assert.Zero(t, errs)
	}
}

func TestKernelNamesTheBest(t *testing.T) {
	assert.Equal(t, supported()[0].String(), Kernel())
	assert.Contains(t, []string{"avx512", "avx2", "neon", "go"}, Kernel())
}
