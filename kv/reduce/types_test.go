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

func TestTheMeanOfExtremesIsFinite(t *testing.T) {
	eachKernel(t, floats, func(t *testing.T, k kernel, dt dtype.Type) {
		largest, one := inf(dt)-1, nearest(dt, 1)
		for count := 2; count <= 9; count++ {
			for _, extreme := range []uint64{largest, largest | sign(dt)} {
				for _, place := range []int{0, 1000, 5002} {
					elements := slices.Repeat([]uint64{one}, 5003)
					elements[place] = extreme
					want := pack(dt, elements...)
					srcs := append([][]byte{bytes.Clone(want)}, slices.Repeat([][]byte{want}, count-1)...)
					for _, dst := range [][]byte{make([]byte, len(want)), srcs[0]} {
						require.NoError(t, k.reduce(dt, dst, srcs, count))
						assert.InEpsilon(t, value(dt, extreme), value(dt, at(dt, dst, place)), 1e-15)
						copy(dst[place*width(dt):], pack(dt, extreme))
						requireSame(t, dt, want, dst)
					}
				}
			}
		}
		dst := pack(dt, 0)
		require.NoError(t, k.reduce(dt, dst, [][]byte{pack(dt, largest), pack(dt, largest), pack(dt, inf(dt)|sign(dt))}, 3))
		assert.Equal(t, math.Inf(-1), value(dt, at(dt, dst, 0)))
	})
}

func TestEveryIntegerType(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for dt, signed := range map[dtype.Type]bool{dtype.Int8: true, dtype.Int16: true, dtype.Uint8: false, dtype.Uint16: false, dtype.Uint32: false, dtype.Uint64: false} {
		const count, n = 5, 1001
		srcs, sums, means := randomInputs(r, dt, count, n), make([]byte, n*width(dt)), make([]byte, n*width(dt))
		require.NoError(t, Sum(dt, sums, srcs))
		require.NoError(t, Mean(dt, means, srcs))
		modulus := new(big.Int).Lsh(big.NewInt(1), uint(dt.Bits()))
		for i := range n {
			sum := new(big.Int)
			for _, src := range srcs {
				if sum.Add(sum, new(big.Int).SetUint64(at(dt, src, i))); signed && at(dt, src, i)&sign(dt) != 0 {
					sum.Sub(sum, modulus)
				}
			}
			mean := new(big.Int).Quo(sum, big.NewInt(count))
			require.Equal(t, sum.Mod(sum, modulus).Uint64(), at(dt, sums, i), dt)
			require.Equal(t, mean.Mod(mean, modulus).Uint64(), at(dt, means, i), dt)
		}
	}
}

func TestBoolsAndComplexNumbers(t *testing.T) {
	for _, reduce := range []func(dtype.Type, []byte, [][]byte) error{Sum, Mean} {
		dst := make([]byte, 4)
		require.NoError(t, reduce(dtype.Bool, dst, [][]byte{{0, 0, 1, 1}, {0, 1, 0, 1}}))
		assert.Equal(t, []byte{0, 1, 1, 1}, dst)
	}
	for whole, part := range map[dtype.Type]dtype.Type{dtype.Complex64: dtype.Float32, dtype.Complex128: dtype.Float64} {
		number := func(re, im float64) []byte { return pack(part, nearest(part, re), nearest(part, im)) }
		dst := number(0, 0)
		require.NoError(t, Mean(whole, dst, [][]byte{number(1, -2), number(2, 7)}))
		assert.Equal(t, number(1.5, 2.5), dst)
	}
}

// The Python tests hold every pair of values to PyTorch's result.
func TestEveryFloat8SurvivesAMean(t *testing.T) {
	all := make([]byte, 256)
	for i := range all {
		all[i] = byte(i)
	}
	for dt, largest := range map[dtype.Type]float32{
		dtype.Float8E4M3: 448, dtype.Float8E5M2: 57344, dtype.Float8E8M0: 0x1p127, dtype.Float8E4M3FNUZ: 240, dtype.Float8E5M2FNUZ: 57344,
	} {
		f, means := &float8s[dt-dtype.Float8E4M3], make([]byte, len(all))
		assert.Equal(t, largest, f.values[f.largest], dt)
		require.NoError(t, Mean(dt, means, [][]byte{all, all, all}))
		for code, want := range all {
			if math.IsNaN(float64(f.values[code])) {
				want = f.nan
			}
			require.Equal(t, want, means[code], dt)
		}
	}
}
