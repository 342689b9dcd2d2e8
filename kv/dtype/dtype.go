// Package dtype names the element types of tensors.
package dtype

import (
	"fmt"
	"math"
	"math/bits"
)

// A Type is an element type. Elements are little-endian. The numbers are part of
// the wire protocol, and the zero value is no type.
type Type uint8

// The types of safetensors, and NumPy's complex128.
const (
	Float32 Type = iota + 1
	Float64
	Float16
	BFloat16
	Int32
	Int64
	Bool
	Int8
	Int16
	Uint8
	Uint16
	Uint32
	Uint64
	Complex64
	Float8E4M3
	Float8E5M2
	Float8E8M0
	Float8E4M3FNUZ
	Float8E5M2FNUZ
	Float6E2M3
	Float6E3M2
	Float4
	Complex128
)

var types = [...]struct {
	name string
	bits int
}{
	Float32: {"float32", 32}, Float64: {"float64", 64}, Float16: {"float16", 16}, BFloat16: {"bfloat16", 16},
	Int32: {"int32", 32}, Int64: {"int64", 64}, Bool: {"bool", 8}, Int8: {"int8", 8}, Int16: {"int16", 16},
	Uint8: {"uint8", 8}, Uint16: {"uint16", 16}, Uint32: {"uint32", 32}, Uint64: {"uint64", 64},
	Complex64: {"complex64", 64}, Complex128: {"complex128", 128},
	Float8E4M3: {"float8_e4m3", 8}, Float8E5M2: {"float8_e5m2", 8}, Float8E8M0: {"float8_e8m0", 8},
	Float8E4M3FNUZ: {"float8_e4m3fnuz", 8}, Float8E5M2FNUZ: {"float8_e5m2fnuz", 8},
	Float6E2M3: {"float6_e2m3", 6}, Float6E3M2: {"float6_e3m2", 6}, Float4: {"float4", 4},
}

// MaxDims limits the dimensions of a shape. It is NumPy's limit.
const MaxDims = 64

// Parse is the inverse of [Type.String].
func Parse(name string) (Type, error) {
	for t := Float32; t.Valid(); t++ {
		if t.String() == name {
			return t, nil
		}
	}
	return 0, fmt.Errorf("unknown element type %q: use a name such as float32, bfloat16 or int64", name)
}

// Valid reports whether t is one of the constants.
func (t Type) Valid() bool { return t > 0 && int(t) < len(types) }

// Summable reports whether a round can sum tensors of this type. It cannot if their elements are packed.
func (t Type) Summable() bool { return t.Bits() >= 8 }

// Addable reports whether a stored tensor of this type can be added to. An 8-bit float would lose most of what is added.
func (t Type) Addable() bool { return t.Summable() && (t < Float8E4M3 || t > Float8E5M2FNUZ) }

// Bits is the width of one element, or 0 for an invalid type.
func (t Type) Bits() int {
	if !t.Valid() {
		return 0
	}
	return types[t].bits
}

func (t Type) String() string {
	if !t.Valid() {
		return fmt.Sprintf("dtype(%d)", uint8(t))
	}
	return types[t].name
}

// Size is the length in bytes of a tensor of this type. An empty shape is a scalar.
func (t Type) Size(shape []int64) (int64, error) {
	if !t.Valid() {
		return 0, fmt.Errorf("%v is not an element type", t)
	}
	if len(shape) > MaxDims {
		return 0, fmt.Errorf("the shape has %d dimensions, and the limit is %d", len(shape), MaxDims)
	}
	total, overflow, empty := uint64(t.Bits()), false, false
	for i, dim := range shape {
		if dim < 0 {
			return 0, fmt.Errorf("dimension %d of the shape is negative: %d", i, dim)
		}
		var high uint64
		high, total = bits.Mul64(total, uint64(dim))
		overflow = overflow || high != 0 || total > math.MaxInt64
		empty = empty || dim == 0
	}
	switch {
	case empty:
		return 0, nil
	case overflow:
		return 0, fmt.Errorf("%s is too large to count its bytes", t.Describe(shape))
	case total%8 != 0:
		return 0, fmt.Errorf("%s does not fill a whole number of bytes", t.Describe(shape))
	}
	return int64(total / 8), nil
}

// Describe gives a type and shape as errors print them: float32[2, 3].
func (t Type) Describe(shape []int64) string {
	text := append([]byte(t.String()), '[')
	for i, dim := range shape {
		if i > 0 {
			text = append(text, ", "...)
		}
		text = fmt.Append(text, dim)
	}
	return string(append(text, ']'))
}
