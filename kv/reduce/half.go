package reduce

import "math"

// Bit patterns of float32.
const (
	signBit  = 1 << 31
	infinity = 0xff << 23
	quietBit = 1 << 22

	// rebias turns a float16 exponent, in float32's position, into a float32 exponent.
	rebias = (127 - 15) << 23
)

// fromFloat16 is exact. Like the processors' instructions, it makes a NaN quiet.
func fromFloat16(h uint16) float32 {
	sign, rest := uint32(h&0x8000)<<16, uint32(h&0x7fff)
	switch {
	case rest < 0x0400: // zero or subnormal
		rest = math.Float32bits(float32(rest) * 0x1p-24)
	case rest < 0x7c00:
		rest = rest<<13 + rebias
	case rest == 0x7c00:
		rest = infinity
	default:
		rest = rest<<13 | infinity | quietBit
	}
	return math.Float32frombits(sign | rest)
}

// toFloat16 rounds to nearest even.
func toFloat16(f float32) uint16 {
	bits := math.Float32bits(f)
	sign, rest := uint16(bits>>16)&0x8000, bits&^signBit
	switch exponent := int(rest>>23) - 127; {
	case rest > infinity:
		return sign | 0x7e00 | uint16(rest>>13)&0x01ff
	case exponent > 15:
		return sign | 0x7c00
	case exponent >= -14: // a carry out of the largest value gives infinity
		return sign | roundOff(rest-rebias, 13)
	case exponent >= -25: // subnormal: a count of 2⁻²⁴
		return sign | roundOff(rest&(1<<23-1)|1<<23, uint(-1-exponent))
	}
	return sign
}

func fromBFloat16(h uint16) float32 { return math.Float32frombits(uint32(h) << 16) }

// toBFloat16 rounds to nearest even.
func toBFloat16(f float32) uint16 {
	bits := math.Float32bits(f)
	if bits&^signBit > infinity {
		return uint16((bits | quietBit) >> 16)
	}
	return roundOff(bits, 16)
}

// roundOff drops the low n bits of x, rounding to nearest even.
func roundOff(x uint32, n uint) uint16 {
	return uint16((x + (1<<(n-1) - 1) + x>>n&1) >> n)
}
