package reduce

import (
	"unsafe"

	"github.com/pinion-ps/pinion/kv/dtype"
)

type integer interface {
	int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64
}

// foldPlain sets dst[from:to] to op of that range of srcs, for every op but the sum and the mean.
// A bitwise op comes with the type uint8 or bool.
func foldPlain(op Op, t dtype.Type, dst []byte, srcs [][]byte, from, to int) {
	step := tile * partOf(t).Bits() / 8
	for ; from < to; from += step {
		out := dst[from : from+min(step, to-from)]
		switch t {
		case dtype.Bool:
			foldBools(op, out, srcs, from)
		case dtype.Int8:
			foldNumbers[int8](op, t, out, srcs, from)
		case dtype.Uint8:
			foldNumbers[uint8](op, t, out, srcs, from)
		case dtype.Int16:
			foldNumbers[int16](op, t, out, srcs, from)
		case dtype.Uint16:
			foldNumbers[uint16](op, t, out, srcs, from)
		case dtype.Int32:
			foldNumbers[int32](op, t, out, srcs, from)
		case dtype.Uint32:
			foldNumbers[uint32](op, t, out, srcs, from)
		case dtype.Int64:
			foldNumbers[int64](op, t, out, srcs, from)
		case dtype.Uint64:
			foldNumbers[uint64](op, t, out, srcs, from)
		case dtype.Float32, dtype.Complex64:
			foldNumbers[float32](op, t, out, srcs, from)
		case dtype.Float64, dtype.Complex128:
			foldNumbers[float64](op, t, out, srcs, from)
		default:
			foldNarrowFloats(op, t, out, srcs, from)
		}
	}
}

// foldNumbers serves the types that Go has. It copies each input, which need not be aligned.
func foldNumbers[E integer | float32 | float64](op Op, t dtype.Type, out []byte, srcs [][]byte, from int) {
	var results, terms [tile]E
	n := copy(bytesOf(&results), srcs[0][from:][:len(out)]) / int(unsafe.Sizeof(terms[0]))
	for _, src := range srcs[1:] {
		copy(bytesOf(&terms), src[from:][:len(out)])
		switch {
		case op >= OpAnd:
			combineBits(op, bytesOf(&results), bytesOf(&terms)[:len(out)])
		case partOf(t) != t:
			multiplyComplex(results[:n], terms[:n])
		default:
			combine(op, results[:n], terms[:n])
		}
	}
	copy(out, bytesOf(&results))
}

func foldNarrowFloats(op Op, t dtype.Type, out []byte, srcs [][]byte, from int) {
	var results, terms [tile]float32
	n := len(out) * 8 / t.Bits()
	decode(t, results[:n], srcs[0][from:])
	for _, src := range srcs[1:] {
		decode(t, terms[:n], src[from:])
		combine(op, results[:n], terms[:n])
	}
	encode(t, out, results[:n])
}

// foldBools counts the inputs that are true.
func foldBools(op Op, out []byte, srcs [][]byte, from int) {
	var counts [tile]uint32
	for _, src := range srcs {
		for i, term := range src[from:][:len(out)] {
			counts[i] += uint32(min(term, 1))
		}
	}
	for i, count := range counts[:len(out)] {
		switch op {
		case OpMax, OpOr:
			out[i] = byte(min(count, 1))
		case OpXor:
			out[i] = byte(count & 1)
		default:
			out[i] = byte(count / uint32(len(srcs)))
		}
	}
}

func combine[E integer | float32 | float64](op Op, results, terms []E) {
	switch op {
	case OpProduct:
		for i, term := range terms {
			results[i] *= term
		}
	case OpMin:
		for i, term := range terms {
			results[i] = min(results[i], term)
		}
	default:
		for i, term := range terms {
			results[i] = max(results[i], term)
		}
	}
}

func combineBits(op Op, results, terms []byte) {
	for i, term := range terms {
		switch op {
		case OpAnd:
			results[i] &= term
		case OpOr:
			results[i] |= term
		default:
			results[i] ^= term
		}
	}
}

// multiplyComplex takes pairs of parts. The conversions keep the compiler from fusing a product with a sum, as it would on arm64.
func multiplyComplex[E integer | float32 | float64](results, terms []E) {
	for i := 0; i < len(terms); i += 2 {
		a, b, c, d := results[i], results[i+1], terms[i], terms[i+1]
		results[i], results[i+1] = E(a*c)-E(b*d), E(a*d)+E(b*c) //nolint:unconvert // They round.
	}
}

func bytesOf[E any](elements *[tile]E) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(elements)), unsafe.Sizeof(*elements))
}
