package reduce

import (
	"encoding/binary"
	"math"
	"math/bits"

	"github.com/pinion-ps/pinion/kv/dtype"
)

// tile is how many elements the plain loops sum at a time, on the stack. A tile
// takes whole cache lines from each input, and stays in the first-level cache.
const tile = 128

var le = binary.LittleEndian

// sumPlain sets dst[from:to] to the sum of that range of srcs, over divisor.
func sumPlain(t dtype.Type, dst []byte, srcs [][]byte, from, to, divisor int) {
	step := tile * t.Bits() / 8
	for ; from < to; from += step {
		out := dst[from : from+min(step, to-from)]
		switch t {
		case dtype.Float64:
			sumTileFloat64(out, srcs, from, divisor)
		case dtype.Int32:
			sumTileInt32(out, srcs, from, divisor)
		case dtype.Int64:
			sumTileInt64(out, srcs, from, divisor)
		default:
			sumTileFloat32(t, out, srcs, from, divisor)
		}
	}
}

// sumTileFloat32 serves the three types that are summed in float32.
func sumTileFloat32(t dtype.Type, out []byte, srcs [][]byte, from, divisor int) {
	var sums, terms [tile]float32
	n := len(out) * 8 / t.Bits()
	decode(t, sums[:n], srcs[0][from:])
	for _, src := range srcs[1:] {
		decode(t, terms[:n], src[from:])
		for i, term := range terms[:n] {
			sums[i] += term
		}
	}
	if divisor > 1 {
		for i := range sums[:n] {
			sums[i] /= float32(divisor)
		}
	}
	encode(t, out, sums[:n])
}

func sumTileFloat64(out []byte, srcs [][]byte, from, divisor int) {
	var space [tile]float64
	sums := space[:len(out)/8]
	for i := range sums {
		sums[i] = math.Float64frombits(le.Uint64(srcs[0][from+8*i:]))
	}
	for _, src := range srcs[1:] {
		for i := range sums {
			sums[i] += math.Float64frombits(le.Uint64(src[from+8*i:]))
		}
	}
	for i, sum := range sums {
		if divisor > 1 {
			sum /= float64(divisor)
		}
		le.PutUint64(out[8*i:], math.Float64bits(sum))
	}
}

// sumTileInt32 sums in 64 bits, which keeps a mean exact.
func sumTileInt32(out []byte, srcs [][]byte, from, divisor int) {
	var space [tile]int64
	sums := space[:len(out)/4]
	for _, src := range srcs {
		for i := range sums {
			sums[i] += int64(int32(le.Uint32(src[from+4*i:])))
		}
	}
	for i, sum := range sums {
		if divisor > 1 {
			sum /= int64(divisor)
		}
		le.PutUint32(out[4*i:], uint32(sum))
	}
}

// sumTileInt64 sums in 128 bits, which keeps a mean exact.
func sumTileInt64(out []byte, srcs [][]byte, from, divisor int) {
	var space [tile]int128
	sums := space[:len(out)/8]
	for _, src := range srcs {
		for i := range sums {
			sums[i].add(int64(le.Uint64(src[from+8*i:])))
		}
	}
	for i, sum := range sums {
		if divisor > 1 {
			sum.low = sum.quotient(uint64(divisor))
		}
		le.PutUint64(out[8*i:], sum.low)
	}
}

// An int128 is in two's complement.
type int128 struct{ high, low uint64 }

func (x *int128) add(term int64) {
	low, carry := bits.Add64(x.low, uint64(term), 0)
	x.low, x.high = low, x.high+uint64(term>>63)+carry
}

// quotient rounds toward zero. The result must fit in 64 bits, as a mean does.
func (x int128) quotient(divisor uint64) uint64 {
	// Signs are random in real data, so x is negated by a mask, without a branch.
	negative := uint64(int64(x.high) >> 63)
	low, borrow := bits.Sub64(x.low^negative, negative, 0)
	high, _ := bits.Sub64(x.high^negative, negative, borrow)
	magnitude, _ := bits.Div64(high, low, divisor)
	return (magnitude ^ negative) - negative
}

func accumulatePlain(t dtype.Type, acc, dst, src []byte) {
	var sums, terms [tile]float32
	for from := 0; from < len(src); from += 2 * tile {
		n := min(tile, (len(src)-from)/2)
		decode(dtype.Float32, sums[:n], acc[2*from:])
		decode(t, terms[:n], src[from:])
		for i, term := range terms[:n] {
			sums[i] += term
		}
		encode(dtype.Float32, acc[2*from:], sums[:n])
		encode(t, dst[from:], sums[:n])
	}
}

func widenPlain(t dtype.Type, acc, src []byte) {
	var values [tile]float32
	for from := 0; from < len(src); from += 2 * tile {
		n := min(tile, (len(src)-from)/2)
		decode(t, values[:n], src[from:])
		encode(dtype.Float32, acc[2*from:], values[:n])
	}
}

// decode fills values from the start of src.
func decode(t dtype.Type, values []float32, src []byte) {
	switch t {
	case dtype.Float16:
		for i := range values {
			values[i] = fromFloat16(le.Uint16(src[2*i:]))
		}
	case dtype.BFloat16:
		for i := range values {
			values[i] = fromBFloat16(le.Uint16(src[2*i:]))
		}
	default:
		for i := range values {
			values[i] = math.Float32frombits(le.Uint32(src[4*i:]))
		}
	}
}

// encode writes values at the start of dst.
func encode(t dtype.Type, dst []byte, values []float32) {
	switch t {
	case dtype.Float16:
		for i, value := range values {
			le.PutUint16(dst[2*i:], toFloat16(value))
		}
	case dtype.BFloat16:
		for i, value := range values {
			le.PutUint16(dst[2*i:], toBFloat16(value))
		}
	default:
		for i, value := range values {
			le.PutUint32(dst[4*i:], math.Float32bits(value))
		}
	}
}
