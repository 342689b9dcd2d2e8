package reduce

import "math"

// A float8 is a format of 8-bit floats. They round as PyTorch's conversions do.
type float8 struct {
	fraction, bias int
	largest        uint8 // the bits of the largest finite value
	overflow, nan  uint8 // those of a value above it, and of a NaN
	values         [256]float32
}

// float8s is in the order of package dtype.
var float8s = [...]float8{
	newFloat8(3, 7, 0x7e, 0x7e, 0x7f),   // e4m3, which saturates
	newFloat8(2, 15, 0x7b, 0x7c, 0x7f),  // e5m2, the only one with infinities
	newFloat8(0, 127, 0xfe, 0xff, 0xff), // e8m0, a power of two with no sign
	newFloat8(3, 8, 0x7f, 0x80, 0x80),   // e4m3fnuz, whose NaN takes the place of -0
	newFloat8(2, 16, 0x7f, 0x80, 0x80),  // e5m2fnuz, likewise
}

func newFloat8(fraction, bias int, largest, overflow, nan uint8) float8 {
	f := float8{fraction: fraction, bias: bias, largest: largest, overflow: overflow, nan: nan}
	for code := range f.values {
		rest, sign, one := code&0x7f, float64(1-code>>7*2), 1<<fraction
		value := math.NaN()
		switch {
		case code == int(nan):
		case fraction == 0:
			value = math.Ldexp(1, code-bias)
		case rest < one:
			value = sign * math.Ldexp(float64(rest), 1-bias-fraction)
		case rest <= int(largest):
			value = sign * math.Ldexp(float64(rest%one+one), rest/one-bias-fraction)
		case rest == int(overflow):
			value = sign * math.Inf(1)
		}
		f.values[code] = float32(value)
	}
	return f
}

func (f *float8) round(value float32) uint8 {
	bits := math.Float32bits(value)
	sign, rest := uint8(bits>>24)&0x80, bits&^signBit
	var code uint32
	switch exponent := int(rest>>23) - 127; {
	case rest > infinity:
		return f.nan
	case f.fraction == 0 && rest <= quietBit:
		return 0
	case f.fraction == 0: // A tie goes up.
		return uint8((rest + quietBit) >> 23)
	case exponent > -f.bias:
		code = uint32(roundOff(rest-uint32(127-f.bias)<<23, uint(23-f.fraction)))
	case exponent >= -f.bias-f.fraction: // subnormal
		code = uint32(roundOff(rest&(1<<23-1)|1<<23, uint(24-f.bias-f.fraction-exponent)))
	}
	switch {
	case code > uint32(f.largest):
		return sign | f.overflow
	case code == 0 && f.nan == 0x80:
		return 0
	}
	return sign | uint8(code)
}
