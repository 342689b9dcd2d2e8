//go:build !amd64

package optimize

func adagradFours(_, _, _ []float32, _, _, _ float32) int { return 0 }
