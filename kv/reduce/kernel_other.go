//go:build !amd64 && !arm64

package reduce

import "github.com/pinion-ps/pinion/kv/dtype"

// supported lists the kernels that this processor runs, best first.
func supported() []kernel { return []kernel{plain} }

func (kernel) sumBlock(t dtype.Type, dst []byte, srcs [][]byte, from, to, divisor int) (overflowed bool) {
	sumPlain(t, dst, srcs, from, to, divisor)
	return false
}

func (kernel) foldBlock(op Op, t dtype.Type, dst []byte, srcs [][]byte, from, to int) {
	foldPlain(op, t, dst, srcs, from, to)
}

func (kernel) accumulateBlock(t dtype.Type, acc, dst, src []byte) { accumulatePlain(t, acc, dst, src) }

func (kernel) widenBlock(t dtype.Type, acc, src []byte) { widenPlain(t, acc, src) }
