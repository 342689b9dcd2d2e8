package tensor

import (
	"bytes"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A round in place that fails may leave its tensor part input and part result, and summing that again would give a wrong value.
// So such a tensor is overwritten with a pattern, which any later round refuses, and which goes when the input is computed again.

// spoilt is not a number in any float of 16 bits or more, and the same in any view of such elements.
const spoilt = "\xfb\x7f\xfb\x7f\xfb\x7f\xfb\x7f\xfb\x7f\xfb\x7f\xfb\x7f\xfb\x7f"

// Spoil writes the pattern. On a GPU, which no server can write to afterwards, the start of the memory is enough.
func Spoil(gpu core.GPU, memory []byte) error {
	if gpu != nil {
		n := min(len(memory), len(spoilt))
		return gpu.Copy(memory[:n], []byte(spoilt[:n]))
	}
	for n := copy(memory, spoilt); n < len(memory); {
		n += copy(memory[n:], memory[:n])
	}
	return nil
}

// StartsSpoiled is a quick test, for host memory that is not known to have been spoiled.
func StartsSpoiled(memory []byte) bool {
	return len(memory) >= len(spoilt) && string(memory[:len(spoilt)]) == spoilt
}

// Spoiled tests memory that has been. A server that had stopped may since have written some of its blocks.
func Spoiled(gpu core.GPU, memory []byte) (bool, error) {
	if gpu != nil {
		start := make([]byte, min(len(memory), len(spoilt)))
		if err := gpu.Copy(start, memory[:len(start)]); err != nil {
			return false, err
		}
		memory = start
	}
	for block := range slices.Chunk(memory, wire.Block) {
		if len(block) >= min(len(memory), len(spoilt)) && bytes.HasPrefix([]byte(spoilt), block[:min(len(block), len(spoilt))]) {
			return true, nil
		}
	}
	return false, nil
}
