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

	"github.com/pinion-ps/pinion/kv/dtype"
)

var (
	unsigned = []dtype.Type{dtype.Uint8, dtype.Uint16, dtype.Uint32, dtype.Uint64}
	integers = append([]dtype.Type{dtype.Int8, dtype.Int16, dtype.Int32, dtype.Int64}, unsigned...)
)

// modelOp computes an op from its description alone.
func modelOp(op Op, t dtype.Type, srcs [][]byte) []byte {
	out := make([]uint64, len(srcs[0])/width(t))
	for i := range out {
		if out[i] = at(t, srcs[0], i); fraction(t) == 0 {
			for _, src := range srcs[1:] {
				out[i] = modelIntegers(op, t, out[i], at(t, src, i))
			}
			continue
		}
		result := value(t, out[i])
		for _, src := range srcs[1:] {
			switch term := value(t, at(t, src, i)); {
			case op == OpProduct && t == dtype.Float64:
				result *= term
			case op == OpProduct:
				result = float64(float32(result * term))
			case math.IsNaN(term), op == OpMin && below(term, result), op == OpMax && below(result, term):
				result = term
			}
		}
		out[i] = nearest(t, result)
	}
	return pack(t, out...)
}

func below(a, b float64) bool { return a < b || a == b && math.Signbit(a) }

func modelIntegers(op Op, t dtype.Type, a, b uint64) uint64 {
	flip := sign(t) // It gives signed integers the order of unsigned ones.
	if slices.Contains(unsigned, t) {
		flip = 0
	}
	return [...]uint64{
		OpProduct: a * b, OpMin: min(a^flip, b^flip) ^ flip, OpMax: max(a^flip, b^flip) ^ flip, OpAnd: a & b, OpOr: a | b, OpXor: a ^ b,
	}[op]
}

// eachOp runs a test for each op that is neither a sum nor a mean, on each kernel and real type that has it.
func eachOp(t *testing.T, test func(*testing.T, Op, kernel, dtype.Type)) {
	for op := OpProduct; op <= OpXor; op++ {
		types := integers
		if op < OpAnd {
			types = slices.Concat(floats, integers)
		}
		t.Run(op.String(), func(t *testing.T) {
			eachKernel(t, types, func(t *testing.T, k kernel, dt dtype.Type) { test(t, op, k, dt) })
		})
	}
}

func TestOpsMatchTheModelAtEveryLength(t *testing.T) {
	eachOp(t, func(t *testing.T, op Op, k kernel, dt dtype.Type) {
		const most = 256 + 64 + 64 // bytes, which reach all loops and every tail
		r := rand.New(rand.NewPCG(6, 0))
		inputs := append(randomInputs(r, dt, 3, most/width(dt)), fenced(t, most))
		copy(inputs[3], random(r, dt, most/width(dt)))
		var wants [4][]byte
		for first := range wants {
			wants[first] = modelOp(op, dt, inputs[first:])
		}
		for n := 0; n <= most; n += width(dt) {
			first := r.IntN(len(inputs))
			var srcs [][]byte
			for _, input := range inputs[first:] {
				srcs = append(srcs, input[most-n:])
			}
			dst, checkGuards := guarded(t, n, r.IntN(64))
			if alias := r.IntN(2 * len(srcs)); alias < len(srcs) {
				copy(dst, srcs[alias])
				srcs[alias] = dst
			}
			require.NoError(t, k.apply(op, dt, dst, srcs))
			requireExact(t, dt, wants[first][most-n:], dst)
			checkGuards()
		}
	})
}

func TestOpsOnEveryTripleOfEdgeValues(t *testing.T) {
	eachOp(t, func(t *testing.T, op Op, k kernel, dt dtype.Type) {
		edges := []uint64{0, 1, inf(dt) / 2, inf(dt) - 1, inf(dt), inf(dt) | 1, sign(dt) - 1}
		for _, edge := range edges {
			edges = append(edges, edge|sign(dt))
		}
		srcs, n := make([][]byte, 3), len(edges)
		for i := range n * n * n {
			for s, pick := range []int{i % n, i / n % n, i / n / n} {
				srcs[s] = append(srcs[s], pack(dt, edges[pick])...)
			}
		}
		dst := make([]byte, len(srcs[0]))
		require.NoError(t, k.apply(op, dt, dst, srcs))
		requireExact(t, dt, modelOp(op, dt, srcs), dst)
	})
}

// requireExact is requireSame for floats, and lets no integer stand for another.
func requireExact(t *testing.T, dt dtype.Type, want, got []byte) {
	if fraction(dt) == 0 {
		require.Equal(t, want, got)
	}
	requireSame(t, dt, want, got)
}

func TestOpsOnTensorsLongerThanOneCall(t *testing.T) {
	const period, count = 1021, 64
	srcs := randomInputs(rand.New(rand.NewPCG(7, 0)), dtype.Int32, count, period)
	long := func(tensor []byte) []byte { return bytes.Repeat(tensor, 3*callBytes/count/(4*period)) }
	want := long(modelOp(OpMax, dtype.Int32, srcs))
	for i := range srcs {
		srcs[i] = long(srcs[i])
	}
	require.NoError(t, OpMax.Apply(dtype.Int32, srcs[1], srcs))
	require.True(t, bytes.Equal(want, srcs[1]))
}

func TestOpsOnBools(t *testing.T) {
	all, some := []byte{0, 0, 0, 1}, []byte{0, 1, 1, 1}
	for op, want := range map[Op][]byte{OpSum: some, OpMean: some, OpProduct: all, OpMin: all, OpMax: some, OpAnd: all, OpOr: some, OpXor: {0, 1, 1, 0}} {
		dst := make([]byte, 4)
		require.NoError(t, op.Apply(dtype.Bool, dst, [][]byte{{0, 0, 2, 2}, {0, 255, 0, 1}}))
		assert.Equal(t, want, dst, op)
	}
}

func TestComplexProducts(t *testing.T) {
	for whole, part := range map[dtype.Type]dtype.Type{dtype.Complex64: dtype.Float32, dtype.Complex128: dtype.Float64} {
		number := func(re, im float64) []byte {
			return bytes.Repeat(pack(part, nearest(part, re), nearest(part, im)), everyLoop)
		}
		dst := number(0, 0)
		require.NoError(t, OpProduct.Apply(whole, dst, [][]byte{number(1, -2), number(2, 7), number(0, 1)}))
		assert.Equal(t, number(-3, 16), dst)

		inexact := number(0.1, 0.1)
		require.NoError(t, OpProduct.Apply(whole, dst, [][]byte{inexact, inexact}))
		assert.Zero(t, at(part, dst, 0), "a fused product would leave its rounding error")
	}
}

func TestOpsOnFloat8(t *testing.T) {
	for dt := dtype.Float8E4M3; dt <= dtype.Float8E5M2FNUZ; dt++ {
		f := &float8s[dt-dtype.Float8E4M3]
		for op, want := range map[Op]float32{OpProduct: 32, OpMin: 0x1p-9, OpMax: 128} { // 128 × 128 is too large for e4m3.
			dst := []byte{0}
			require.NoError(t, op.Apply(dt, dst, [][]byte{{f.round(128)}, {f.round(128)}, {f.round(0x1p-9)}}))
			assert.Equal(t, want, f.values[dst[0]], "%v of %v", op, dt)
		}
	}
}

func TestWeightedMeanMatchesExactArithmetic(t *testing.T) {
	weights := []int{3, 1, 7}
	for _, dt := range floats {
		// Small whole numbers have exact sums, so the only rounding is that of the quotient.
		r := rand.New(rand.NewPCG(8, 0))
		srcs, want := make([][]byte, len(weights)), []byte(nil)
		for range everyLoop {
			var sum int64
			for s, weight := range weights {
				term := r.Int64N(512) - 256
				srcs[s], sum = append(srcs[s], pack(dt, nearest(dt, float64(term)))...), sum+term*int64(weight)
			}
			mean, _ := new(big.Float).SetPrec(uint(fraction(dt) + 1)).SetRat(big.NewRat(sum, 11)).Float64()
			want = append(want, pack(dt, nearest(dt, mean))...)
		}
		require.NoError(t, WeightedMean(dt, srcs[1], srcs, weights))
		requireSame(t, dt, want, srcs[1])
	}
}

func TestWeightedMeanOfEdgeValues(t *testing.T) {
	for _, dt := range floats {
		edges := pack(dt, sign(dt), inf(dt)-1, sign(dt)|(inf(dt)-1), inf(dt), inf(dt)|1, 1)
		dst := make([]byte, len(edges))
		require.NoError(t, WeightedMean(dt, dst, [][]byte{edges, edges}, []int{1, 3}))
		requireSame(t, dt, edges, dst)
	}

	// The mean is 257 + 2⁻³², which float32 would round to a tie.
	number := func(v float64) []byte { return pack(dtype.BFloat16, nearest(dtype.BFloat16, v)) }
	dst := number(0)
	require.NoError(t, WeightedMean(dtype.BFloat16, dst, [][]byte{number(512), number(4), number(0x1p-30)}, []int{2, 1, 1}))
	assert.Equal(t, number(258), dst)

	parts := func(re, im float64) []byte { return pack(dtype.Float64, math.Float64bits(re), math.Float64bits(im)) }
	dst = parts(0, 0)
	require.NoError(t, WeightedMean(dtype.Complex128, dst, [][]byte{parts(4, 0), parts(0, 4)}, []int{1, 3}))
	assert.Equal(t, parts(1, 3), dst)
}
