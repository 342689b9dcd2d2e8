package reduce

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/dustin/go-humanize"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv/dtype"
)

// eachCase times every kernel and type on tensors that fit the cache and that do not.
// prepare gets a source of such tensors, and returns the call to time.
func eachCase(b *testing.B, types []dtype.Type, inputs int, prepare func(k kernel, t dtype.Type, tensor func() []byte) func() error) {
	for _, k := range supported() {
		for _, t := range types {
			for _, size := range []int{16 << 10, 64 << 20} {
				label := strings.ReplaceAll(humanize.IBytes(uint64(size)), " ", "")
				b.Run(fmt.Sprintf("kernel=%v/type=%v/inputs=%d/size=%s", k, t, inputs, label), func(b *testing.B) {
					// These bytes are a normal number in every type. Subnormals are slow on some processors.
					call := prepare(k, t, func() []byte { return bytes.Repeat([]byte{0x3c}, size) })
					b.SetBytes(int64(inputs * size))
					b.ReportAllocs()
					var err error
					for b.Loop() {
						err = call()
					}
					require.NoError(b, err)
				})
			}
		}
	}
}

func benchmarkReduce(b *testing.B, inputs, divisor int) {
	eachCase(b, summable, inputs, func(k kernel, t dtype.Type, tensor func() []byte) func() error {
		dst, srcs := tensor(), make([][]byte, inputs)
		for i := range srcs {
			srcs[i] = tensor()
		}
		return func() error { return k.reduce(t, dst, srcs, divisor) }
	})
}

func BenchmarkSum(b *testing.B) {
	for _, inputs := range []int{2, 4, 8} {
		benchmarkReduce(b, inputs, 1)
	}
}

func BenchmarkMean(b *testing.B) {
	for _, inputs := range []int{2, 3} {
		benchmarkReduce(b, inputs, inputs)
	}
}

func BenchmarkOps(b *testing.B) {
	for op, types := range map[Op][]dtype.Type{OpProduct: floats, OpMin: summable, OpMax: summable, OpXor: {dtype.Int32}} {
		b.Run("op="+op.String(), func(b *testing.B) {
			eachCase(b, types, 2, func(k kernel, t dtype.Type, tensor func() []byte) func() error {
				dst, srcs := tensor(), [][]byte{tensor(), tensor()}
				return func() error { return k.apply(op, t, dst, srcs) }
			})
		})
	}
}

func BenchmarkAccumulate(b *testing.B) {
	eachCase(b, halves, 1, func(k kernel, t dtype.Type, tensor func() []byte) func() error {
		acc, dst, src := append(tensor(), tensor()...), tensor(), tensor()
		return func() error { return k.accumulate(t, acc, dst, src) }
	})
}
