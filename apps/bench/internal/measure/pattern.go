package measure

import (
	"bytes"
	"slices"
)

// Fill repeats block to the end of memory.
func Fill(memory, block []byte) {
	for part := range slices.Chunk(memory, len(block)) {
		copy(part, block)
	}
}

// Repeats reports whether memory is what Fill would make it.
func Repeats(memory, block []byte) bool {
	for part := range slices.Chunk(memory, len(block)) {
		if !bytes.HasPrefix(block, part) {
			return false
		}
	}
	return true
}
