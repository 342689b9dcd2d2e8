package reduce

import (
	"encoding/binary"
	"math"
	"math/bits"
	"unsafe"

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
		case dtype.Bool:
			anyTile(out, srcs, from)
		case dtype.Int8:
			sumTileIntegers[int8](out, srcs, from, divisor)
		case dtype.Uint8:
			sumTileIntegers[uint8](out, srcs, from, divisor)
		case dtype.Int16:
			sumTileIntegers[int16](out, srcs, from, divisor)
		case dtype.Uint16:
			sumTileIntegers[uint16](out, srcs, from, divisor)
		case dtype.Int32:
			sumTileIntegers[int32](out, srcs, from, divisor)
		case dtype.Uint32:
			sumTileIntegers[uint32](out, srcs, from, divisor)
		case dtype.Int64, dtype.Uint64:
			sumTileInt64(out, srcs, from, divisor, t == dtype.Int64)
		default:
			sumTileFloat32(t, out, srcs, from, divisor)
		}
	}
}

// sumTileFloat32 serves the types that are summed in float32.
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
		for i, sum := range sums[:n] {
			if sums[i] /= float32(divisor); !finite(float64(sum)) {
				sums[i] = float32(wideMean(t, srcs, from+i*t.Bits()/8))
			}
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
		if divisor > 1 && finite(sum) {
			sum /= float64(divisor)
		} else if divisor > 1 {
			sum = wideMean(dtype.Float64, srcs, from+8*i)
		}
		le.PutUint64(out[8*i:], math.Float64bits(sum))
	}
}

func finite(x float64) bool { return math.Abs(x) <= math.MaxFloat64 }

// wideMean is the mean of the elements at an offset, whose sum may overflow. It scales them down by a power of two, which is exact but for tiny terms.
func wideMean(t dtype.Type, srcs [][]byte, offset int) float64 {
	const scale = 2 * maxInputs
	var sum, largest float64
	for _, src := range srcs {
		var narrow [1]float32
		var term float64
		if t == dtype.Float64 {
			term = math.Float64frombits(le.Uint64(src[offset:]))
		} else {
			decode(t, narrow[:], src[offset:])
			term = float64(narrow[0])
		}
		sum, largest = sum+float64(term/scale), max(largest, math.Abs(term))
	}
	return max(-largest, min(sum/float64(len(srcs))*scale, largest)) // Rounding may have carried it past them all.
}

func anyTile(out []byte, srcs [][]byte, from int) {
	var space [tile]byte
	for _, src := range srcs {
		for i, term := range src[from:][:len(out)] {
			space[i] |= term
		}
	}
	for i := range out {
		out[i] = min(space[i], 1)
	}
}

// sumTileIntegers sums in 64 bits, which keeps a mean exact.
func sumTileIntegers[E int8 | uint8 | int16 | uint16 | int32 | uint32](out []byte, srcs [][]byte, from, divisor int) {
	var space [tile]int64
	var terms [tile]E
	size := int(unsafe.Sizeof(terms[0]))
	sums, bytes := space[:len(out)/size], bytesOf(&terms)
	for _, src := range srcs {
		copy(bytes, src[from:][:len(out)])
		for i := range sums {
			sums[i] += int64(terms[i])
		}
	}
	for i, sum := range sums {
		if divisor > 1 {
			sum /= int64(divisor)
		}
		terms[i] = E(sum)
	}
	copy(out, bytes)
}

// sumTileInt64 sums in 128 bits, which keeps a mean exact.
func sumTileInt64(out []byte, srcs [][]byte, from, divisor int, signed bool) {
	var extend uint64
	if signed {
		extend = math.MaxUint64
	}
	var space [tile]int128
	sums := space[:len(out)/8]
	for _, src := range srcs {
		for i := range sums {
			sums[i].add(le.Uint64(src[from+8*i:]), extend)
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

// add extends the term's sign if extend is all ones.
func (x *int128) add(term, extend uint64) {
	low, carry := bits.Add64(x.low, term, 0)
	x.low, x.high = low, x.high+uint64(int64(term)>>63)&extend+carry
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
	case dtype.Float32:
		for i := range values {
			values[i] = math.Float32frombits(le.Uint32(src[4*i:]))
		}
	default:
		for i, table := 0, &float8s[t-dtype.Float8E4M3].values; i < len(values); i++ {
			values[i] = table[src[i]]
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
	case dtype.Float32:
		for i, value := range values {
			le.PutUint32(dst[4*i:], math.Float32bits(value))
		}
	default:
		for i, value := range values {
			dst[i] = float8s[t-dtype.Float8E4M3].round(value)
		}
	}
}
