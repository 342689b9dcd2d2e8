//go:build amd64 || arm64

package reduce

import (
	"math"

	"github.com/pinion-ps/pinion/kv/dtype"
)

// cacheBytes is the size of a sum above which the x86 kernels prefetch. That gains
// up to a third from memory, and loses a fifth on bytes that are in a cache already.
const cacheBytes = 32 << 20

// worthPrefetching is false for two inputs, where it costs Zen 5 up to a tenth.
func worthPrefetching(dst []byte, srcs [][]byte) bool {
	return len(srcs) > 2 && len(dst) > cacheBytes/(len(srcs)+1)
}

// A scale tells a vector kernel what to do with a sum before it is stored.
type scale struct {
	mode   uint64
	factor uint64 // the bits of a float64, or those of a float32 twice
}

// The modes. The kernels tell them apart by one comparison with multiply.
const (
	keep = iota
	multiply
	divide
)

func scaleFor(t dtype.Type, divisor int) scale {
	if divisor == 1 {
		return scale{mode: keep}
	}
	// The reciprocal of a power of two is exact, so the faster product has the quotient's bits.
	mode, factor := uint64(divide), float64(divisor)
	if divisor&(divisor-1) == 0 {
		mode, factor = multiply, 1/factor
	}
	if t == dtype.Float64 {
		return scale{mode, math.Float64bits(factor)}
	}
	bits := uint64(math.Float32bits(float32(factor)))
	return scale{mode, bits<<32 | bits}
}
