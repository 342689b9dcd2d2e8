package reduce

import (
	"fmt"

	"github.com/pinion-ps/pinion/kv/dtype"
)

// An Op combines tensors element by element, as PyTorch does. The numbers are part of the wire protocol.
//
// Integer products wrap, and those of 8- and 16-bit floats are taken in float32 and rounded once.
// The min or max of floats is a NaN if any of them is, and −0 is less than +0.
// Of bools, product and min are and, max is or, and the result is 0 or 1.
type Op uint8

// The operations.
const (
	OpSum Op = iota
	OpMean
	OpProduct
	OpMin
	OpMax
	OpAnd
	OpOr
	OpXor
)

func (op Op) String() string {
	if op > OpXor {
		return fmt.Sprintf("op(%d)", uint8(op))
	}
	return [...]string{"sum", "mean", "product", "min", "max", "and", "or", "xor"}[op]
}

// Check reports whether tensors of type t have this operation.
func (op Op) Check(t dtype.Type) error {
	switch {
	case op > OpXor:
		return invalid("%v is not an operation", op).Fix("use sum, mean, product, min, max, and, or or xor")
	case !t.Summable() && op <= OpMean:
		return invalid("%v cannot be summed", t).Fix("use a type of 8 bits or more")
	case !t.Summable():
		return invalid("%v has no operation %q", t, op).Fix("use a type of 8 bits or more")
	case (op == OpMin || op == OpMax) && partOf(t) != t:
		return invalid("%v has no %v, because complex numbers have no order", t, op).Fix("reduce their parts or magnitudes as %v", partOf(t))
	case op >= OpAnd && !integral(t):
		return invalid("%v has no bitwise %v", t, op).Fix("view the tensor as integers of the same width")
	}
	return nil
}

// Apply sets dst to srcs[0] op srcs[1] op ..., from left to right. It takes what [Sum] takes.
func (op Op) Apply(t dtype.Type, dst []byte, srcs [][]byte) error {
	return best.apply(op, t, dst, srcs)
}

func (k kernel) apply(op Op, t dtype.Type, dst []byte, srcs [][]byte) error {
	switch op {
	case OpSum:
		return k.reduce(t, dst, srcs, 1)
	case OpMean:
		return k.reduce(t, dst, srcs, len(srcs))
	}
	if err := op.checkInputs(t, dst, srcs); err != nil {
		return err
	}
	if op >= OpAnd && t != dtype.Bool {
		t = dtype.Uint8
	}
	block := blockBytes(srcs)
	for from := 0; from < len(dst); from += block {
		if to := from + min(block, len(dst)-from); len(srcs) == 1 && t != dtype.Bool {
			copy(dst[from:to], srcs[0][from:to])
		} else {
			k.foldBlock(op, t, dst, srcs, from, to)
		}
	}
	return nil
}

func (op Op) checkInputs(t dtype.Type, dst []byte, srcs [][]byte) error {
	if err := op.Check(t); err != nil {
		return err
	}
	switch {
	case len(srcs) == 0 || len(srcs) > maxInputs:
		return invalid("%v %v: there are %d inputs, and it takes 1 to %d", op, t, len(srcs), maxInputs)
	case len(dst)&(t.Bits()/8-1) != 0:
		return invalid("%v %v: %d bytes are not a whole number of elements", op, t, len(dst))
	}
	for i, src := range srcs {
		if len(src) != len(dst) {
			return invalid("%v %v: input %d has %d bytes, and the destination %d", op, t, i, len(src), len(dst))
		}
		if overlap(dst, src) && &dst[0] != &src[0] {
			return invalid("%v %v: the destination overlaps a part of input %d", op, t, i)
		}
	}
	return nil
}

// partOf is the type of a complex number's parts. Any other type is its own part.
func partOf(t dtype.Type) dtype.Type {
	switch t {
	case dtype.Complex64:
		return dtype.Float32
	case dtype.Complex128:
		return dtype.Float64
	}
	return t
}

// integral is true of the integers and bool.
func integral(t dtype.Type) bool { return t >= dtype.Int32 && t <= dtype.Uint64 }
