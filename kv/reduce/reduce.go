// Package reduce sums tensors element by element, and has the other operations of an all-reduce as [Op].
//
// Tensors are byte slices of little-endian elements, at any alignment. Inputs are
// added strictly from left to right, in one pass: each is read once, and the
// result is written once. 8- and 16-bit floats are summed in float32 and rounded once,
// to nearest even. Subnormals are kept. Integer sums wrap, a sum or a mean of bools
// is true if any of them is, and complex numbers are summed part by part.
//
// The bits of a result do not depend on where the element lies in its slice, so
// a tensor may be cut anywhere. They do not depend on the processor either, with
// one exception: the sign and payload of a NaN follow the architecture's rules.
//
// No function allocates or keeps a slice, and all are safe for concurrent use.
// An error matches [core.ErrInvalid], and means that nothing was written.
package reduce

//go:generate go run ./internal/asmgen

import (
	"slices"
	"unsafe"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
)

const (
	maxInputs = 1 << 16

	// callBytes is how much input one call of a kernel reads. Assembly cannot be
	// preempted, so it trades the delay of a garbage collection for call overhead.
	callBytes = 1 << 20

	// stride is a multiple of every kernel's widest step, so that only the last
	// block of a tensor has a tail.
	stride = 512
)

// Sum sets dst to srcs[0] + srcs[1] + ..., for 1 to 65,536 inputs of dst's length.
// dst may be one of the inputs, but must not overlap one in part.
func Sum(t dtype.Type, dst []byte, srcs [][]byte) error {
	return best.reduce(t, dst, srcs, 1)
}

// Mean is [Sum] divided by the number of inputs, before a narrow float is rounded. It is finite
// if they are, even where their sum is not. The mean of integers is exact, and rounded toward zero.
func Mean(t dtype.Type, dst []byte, srcs [][]byte) error {
	return best.reduce(t, dst, srcs, len(srcs))
}

// Accumulate adds src, of a 16-bit float type, to the float32 elements of acc, and
// sets dst to acc rounded to that type. dst may be src. acc overlaps neither.
func Accumulate(t dtype.Type, acc, dst, src []byte) error {
	return best.accumulate(t, acc, dst, src)
}

// Widen sets the float32 elements of acc to those of src, of a 16-bit float type.
// The two must not overlap.
func Widen(t dtype.Type, acc, src []byte) error {
	return best.widen(t, acc, src)
}

// Kernel names the code that runs on this processor: "avx512", "avx2", "neon" or "go".
func Kernel() string { return best.String() }

// A kernel is one instruction set's form of the loops. Kernels are chosen by a
// switch, since a call through a function value would move every caller's list of
// inputs to the heap.
type kernel uint8

const (
	plain kernel = iota
	avx2
	avx512
	neon
)

var best = supported()[0]

func (k kernel) String() string {
	return [...]string{plain: "go", avx2: "avx2", avx512: "avx512", neon: "neon"}[k]
}

func (k kernel) reduce(t dtype.Type, dst []byte, srcs [][]byte, divisor int) error {
	if divisor == 1 && plainPair(t, dst, srcs) {
		k.sumBlock(t, dst, srcs, 0, len(dst), 1)
		return nil
	}
	if err := OpSum.checkInputs(t, dst, srcs); err != nil {
		return err
	}
	t = partOf(t)
	switch {
	case t == dtype.Uint32 && divisor == 1:
		t = dtype.Int32
	case t == dtype.Uint64 && divisor == 1:
		t = dtype.Int64
	}
	block := blockBytes(srcs)
	for from := 0; from < len(dst); from += block {
		to := from + min(block, len(dst)-from)
		switch {
		case len(srcs) == 1:
			copy(dst[from:to], srcs[0][from:to])
		case divisor == 1:
			k.sumBlock(t, dst, srcs, from, to, 1)
		case t == dtype.Int32 || t == dtype.Int64:
			sumPlain(t, dst, srcs, from, to, divisor)
		case slices.ContainsFunc(srcs, func(src []byte) bool { return &src[0] == &dst[0] }):
			k.meanInPlace(t, dst, srcs, from, to)
		case k.sumBlock(t, dst, srcs, from, to, divisor):
			sumPlain(t, dst, srcs, from, to, divisor)
		}
	}
	return nil
}

// plainPair is true of the commonest sum, if it is valid and one call of a kernel. At 8 KiB the full checks take a sixth of the time.
func plainPair(t dtype.Type, dst []byte, srcs [][]byte) bool {
	const types = 1<<dtype.Float32 | 1<<dtype.Float64 | 1<<dtype.Float16 | 1<<dtype.BFloat16 | 1<<dtype.Int32 | 1<<dtype.Int64
	n := len(dst)
	if len(srcs) != 2 || uint64(types)>>t&1 == 0 || n == 0 || n > callBytes/2 || n%8 != 0 || len(srcs[0]) != n || len(srcs[1]) != n {
		return false
	}
	return (&dst[0] == &srcs[0][0] || !overlap(dst, srcs[0])) && (&dst[0] == &srcs[1][0] || !overlap(dst, srcs[1]))
}

// blockBytes is how much of each input one call of a kernel takes.
func blockBytes(srcs [][]byte) int { return max(callBytes/len(srcs)/stride, 1) * stride }

// meanInPlace keeps a copy of the input that the result replaces, for the plain loops to start from after an overflow.
func (k kernel) meanInPlace(t dtype.Type, dst []byte, srcs [][]byte, from, to int) {
	var input [8 * stride]byte
	for ; from < to; from += len(input) {
		end := from + copy(input[:], dst[from:to])
		if k.sumBlock(t, dst, srcs, from, end, len(srcs)) {
			copy(dst[from:end], input[:])
			sumPlain(t, dst, srcs, from, end, len(srcs))
		}
	}
}

func (k kernel) accumulate(t dtype.Type, acc, dst, src []byte) error {
	if err := checkWiden(t, acc, src); err != nil {
		return err
	}
	switch {
	case len(dst) != len(src):
		return invalid("accumulate %v: the input has %d bytes, and the destination %d", t, len(src), len(dst))
	case overlap(dst, acc), overlap(dst, src) && &dst[0] != &src[0]:
		return invalid("accumulate %v: the destination overlaps the accumulator, or a part of the input", t)
	}
	for from := 0; from < len(src); from += callBytes / 4 {
		to := from + min(callBytes/4, len(src)-from)
		k.accumulateBlock(t, acc[2*from:2*to], dst[from:to], src[from:to])
	}
	return nil
}

func (k kernel) widen(t dtype.Type, acc, src []byte) error {
	if err := checkWiden(t, acc, src); err != nil {
		return err
	}
	for from := 0; from < len(src); from += callBytes / 4 {
		to := from + min(callBytes/4, len(src)-from)
		k.widenBlock(t, acc[2*from:2*to], src[from:to])
	}
	return nil
}

func checkWiden(t dtype.Type, acc, src []byte) error {
	switch {
	case t != dtype.Float16 && t != dtype.BFloat16:
		return invalid("widen %v to float32: only float16 and bfloat16 are widened", t)
	case len(src)%2 != 0:
		return invalid("widen %v to float32: %d bytes are not a whole number of elements", t, len(src))
	case len(acc) != 2*len(src):
		return invalid("widen %v to float32: the input has %d bytes, so the accumulator needs %d, and it has %d",
			t, len(src), 2*len(src), len(acc))
	case overlap(acc, src):
		return invalid("widen %v to float32: the accumulator overlaps the input", t)
	}
	return nil
}

func invalid(format string, args ...any) *core.Error {
	return core.Errorf(core.ErrInvalid, format, args...)
}

// overlap reports whether a and b share a byte.
func overlap(a, b []byte) bool {
	if len(a) == 0 || len(b) == 0 {
		return false
	}
	distance := uintptr(unsafe.Pointer(&a[0])) - uintptr(unsafe.Pointer(&b[0]))
	return distance < uintptr(len(b)) || -distance < uintptr(len(a))
}
