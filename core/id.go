package core

import (
	"crypto/rand"
	"encoding/binary"
)

// NewID returns a random number, never 0, that tells its owner from those of other processes.
// Package math/rand cannot do that: Go seeds it from bytes that the kernel gives a process at exec,
// so the children of one parent that load the shared library after fork all draw the same numbers.
func NewID() uint64 {
	var b [8]byte
	for binary.NativeEndian.Uint64(b[:]) == 0 {
		_, _ = rand.Read(b[:]) // It never fails.
	}
	return binary.NativeEndian.Uint64(b[:])
}
