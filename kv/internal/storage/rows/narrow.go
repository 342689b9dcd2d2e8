package rows

import (
	"math"
	"slices"
	"unsafe"

	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/reduce"
)

// This file converts rows of 16 bits. Their lengths and types leave package reduce no error to return.

const chunk = 256

// minusZeros change nothing to which they are added, in either type.
var minusZeros = slices.Repeat([]byte{0, 0x80}, chunk)

func bytesOf(f []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(f))), 4*len(f))
}

func widen(t dtype.Type, to []float32, cell []byte) { _ = reduce.Widen(t, bytesOf(to), cell) }

// narrow rounds to the nearest, and leaves from as it is.
func narrow(t dtype.Type, cell []byte, from []float32) {
	for some := range slices.Chunk(from, chunk) {
		_ = reduce.Accumulate(t, bytesOf(some), cell[:2*len(some)], minusZeros[:2*len(some)])
		cell = cell[2*len(some):]
	}
}

// round leaves values as a row of the type would give them back.
func round(t dtype.Type, values []float32) {
	var cell [2 * chunk]byte
	for some := range slices.Chunk(values, chunk) {
		narrow(t, cell[:], some)
		widen(t, some, cell[:2*len(some)])
	}
}

// dither moves each value to one of the two neighbours that the type has, with the chances that keep its mean.
// A finite value stays finite.
func dither(t dtype.Type, values []float32, seed uint64) {
	const sign, infinity = 1 << 31, 0x7f800000
	dropped, least, most := uint32(0xffff), uint32(0), uint32(0x7f7f0000)
	if t == dtype.Float16 {
		dropped, least, most = 0x1fff, math.Float32bits(0x1p-14), math.Float32bits(65504)
	}
	var word uint64
	for i, value := range values {
		if word >>= 16; i%4 == 0 {
			seed += golden
			word = mix(seed)
		}
		bits := math.Float32bits(value)
		switch size := bits &^ sign; {
		case size >= infinity:
		case size < least: // Its neighbours are multiples of the least subnormal.
			steps := math.Floor(float64(math.Float32frombits(size))*0x1p24 + float64(uint16(word))*0x1p-16)
			bits = bits&sign | math.Float32bits(float32(steps*0x1p-24))
		default:
			bits = bits&sign | min((size+uint32(word)&dropped)&^dropped, most)
		}
		values[i] = math.Float32frombits(bits)
	}
}
