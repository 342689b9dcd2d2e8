package reduce

import (
	"bytes"
	"flag"
	"math"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv/dtype"
)

var (
	halves   = []dtype.Type{dtype.Float16, dtype.BFloat16}
	floats   = []dtype.Type{dtype.Float32, dtype.Float64, dtype.Float16, dtype.BFloat16}
	summable = []dtype.Type{dtype.Float32, dtype.Float64, dtype.Float16, dtype.BFloat16, dtype.Int32, dtype.Int64}
)

// TestMain seeds the property tests. -rapid.seed=0 draws a new seed.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// eachKernel runs a test for each type on each kernel that the processor supports.
func eachKernel(t *testing.T, types []dtype.Type, test func(*testing.T, kernel, dtype.Type)) {
	eachOf(t, supported(), types, test)
}

func eachOf(t *testing.T, kernels []kernel, types []dtype.Type, test func(*testing.T, kernel, dtype.Type)) {
	for _, k := range kernels {
		for _, dt := range types {
			t.Run(k.String()+"/"+dt.String(), func(t *testing.T) { test(t, k, dt) })
		}
	}
}

func width(t dtype.Type) int { return t.Bits() / 8 }

// pack makes a tensor from the bits of its elements.
func pack(t dtype.Type, elements ...uint64) []byte {
	tensor := make([]byte, 0, len(elements)*width(t)+8)
	for _, bits := range elements {
		tensor = le.AppendUint64(tensor, bits)[:len(tensor)+width(t)]
	}
	return tensor
}

// at gives the bits of element i.
func at(t dtype.Type, tensor []byte, i int) uint64 {
	var word [8]byte
	copy(word[:width(t)], tensor[i*width(t):])
	return le.Uint64(word[:])
}

func sign(t dtype.Type) uint64 { return 1 << (t.Bits() - 1) }

// fraction is the number of bits below the exponent. An integer has none.
func fraction(t dtype.Type) int {
	switch t {
	case dtype.Float64:
		return 52
	case dtype.Float32:
		return 23
	case dtype.Float16:
		return 10
	case dtype.BFloat16:
		return 7
	}
	return 0
}

// inf gives the bits of +Inf, or the largest integer.
func inf(t dtype.Type) uint64 { return sign(t) - 1<<fraction(t) }

func isNaN(t dtype.Type, bits uint64) bool { return bits&^sign(t) > inf(t) }

// value decodes a float by its definition, sharing nothing with the code under test.
func value(t dtype.Type, bits uint64) float64 {
	rest, one := bits&^sign(t), uint64(1)<<fraction(t)
	bias, exponent := int(inf(t)/one/2), int(rest/one)
	v := math.Ldexp(float64(rest%one+one), exponent-bias-fraction(t))
	switch {
	case isNaN(t, bits):
		return math.NaN()
	case rest == inf(t):
		v = math.Inf(1)
	case exponent == 0:
		v = math.Ldexp(float64(rest), 1-bias-fraction(t))
	}
	if bits&sign(t) != 0 {
		return -v
	}
	return v
}

// nearest encodes v as a float of type t, rounding to nearest even.
func nearest(t dtype.Type, v float64) uint64 {
	if math.IsNaN(v) {
		return sign(t) - 1
	}
	bits, bias := uint64(0), int(inf(t)>>fraction(t)/2)
	switch _, exponent := math.Frexp(v); {
	case math.IsInf(v, 0):
		bits = inf(t)
	case v != 0:
		field := max(exponent-1+bias, 1)
		units := math.RoundToEven(math.Ldexp(math.Abs(v), bias+fraction(t)-field))
		bits = min(uint64(field-1)<<fraction(t)+uint64(units), inf(t))
	}
	if math.Signbit(v) {
		bits |= sign(t)
	}
	return bits
}

// random mixes values near 1, whose sums round, with the extremes and any bits at all.
func random(r *rand.Rand, t dtype.Type, n int) []byte {
	one := uint64(1) << fraction(t)
	elements := make([]uint64, n)
	for i := range elements {
		bits := r.Uint64()
		switch r.IntN(24) {
		case 0:
			bits = []uint64{0, 1, one - 1, one, inf(t) - 1, inf(t)}[r.IntN(6)]
		case 1:
			bits = inf(t) | bits%one // a NaN, quiet or signalling
		case 2, 3:
			bits %= one
		case 4, 5, 6:
		default:
			bits = inf(t)/2 + bits%(4*one)
		}
		elements[i] = bits ^ sign(t)*r.Uint64N(2)
	}
	return pack(t, elements...)
}

// randomInputs makes count tensors, each at an alignment of its own.
func randomInputs(r *rand.Rand, t dtype.Type, count, n int) [][]byte {
	srcs := make([][]byte, count)
	for i := range srcs {
		skip := r.IntN(64)
		srcs[i] = append(make([]byte, skip, skip+n*width(t)), random(r, t, n)...)[skip:]
	}
	return srcs
}

// guarded gives n bytes at an offset in a larger buffer, and a check that the rest is untouched.
func guarded(t require.TestingT, n, offset int) (dst []byte, check func()) {
	const margin = 2 * stride
	guard := bytes.Repeat([]byte{0xa5}, margin+offset+n+margin)
	buffer, start := bytes.Clone(guard), margin+offset
	return buffer[start : start+n], func() {
		require.True(t, bytes.Equal(buffer[:start], guard[:start]), "bytes before the destination changed")
		require.True(t, bytes.Equal(buffer[start+n:], guard[start+n:]), "bytes after the destination changed")
	}
}

// fenced gives n bytes that end where an unreadable page begins.
func fenced(t *testing.T, n int) []byte {
	page := os.Getpagesize()
	mem, err := syscall.Mmap(-1, 0, 2*page, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, syscall.Munmap(mem)) })
	require.NoError(t, syscall.Mprotect(mem[page:], syscall.PROT_NONE))
	return mem[page-n : page]
}

// requireSame compares bits, but lets any NaN stand for another.
func requireSame(t require.TestingT, dt dtype.Type, want, got []byte) {
	require.Len(t, got, len(want))
	if bytes.Equal(want, got) {
		return
	}
	for i := range len(want) / width(dt) {
		if a, b := at(dt, want, i), at(dt, got, i); a != b && (!isNaN(dt, a) || !isNaN(dt, b)) {
			require.Failf(t, "wrong element", "%v element %d of %d: want %#x, got %#x", dt, i, len(want)/width(dt), a, b)
		}
	}
}
