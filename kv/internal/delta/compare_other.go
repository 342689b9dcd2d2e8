//go:build !amd64

package delta

func compare(masks []uint64, old, now []byte) { compareUnits(masks, old, now) }
