package optimize

// adagradFours takes the values four at a time, with the same results as the plain loop. It returns how many it has done.
//
//go:noescape
func adagradFours(values, sums, gradients []float32, rate, decay, epsilon float32) int
