package reduce

// supported lists the kernels that this processor runs, best first. Every arm64
// processor has NEON.
func supported() []kernel { return []kernel{neon, plain} }
