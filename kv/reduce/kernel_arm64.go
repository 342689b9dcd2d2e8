package reduce

// overflowBit is that of FPSR.
const overflowBit = 2

// supported lists the kernels that this processor runs, best first. Every arm64
// processor has NEON.
func supported() []kernel { return []kernel{neon, plain} }
