package reduce

import "golang.org/x/sys/cpu"

// overflowBit is that of MXCSR.
const overflowBit = 3

// supported lists the kernels that this processor runs, best first.
func supported() []kernel {
	var kernels []kernel
	if cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512VL {
		kernels = append(kernels, avx512)
	}
	if cpu.X86.HasAVX2 && cpu.X86.HasF16C {
		kernels = append(kernels, avx2)
	}
	return append(kernels, plain)
}
