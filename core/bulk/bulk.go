// Package bulk copies tensors that are too large for the cache to be of use.
package bulk

import "unsafe"

// Large is the size of the whole destination from which [Copy] is the faster. Below it,
// the next reader gains from finding the bytes in the cache.
const Large = 16 << 20

const line = 64

// Copy is the built-in copy for slices of one length that do not overlap. Where it can, it bypasses
// the cache, which spares reading the destination first. Other cores see the bytes after [Fence].
// Meanwhile it fetches as many bytes as it copies, from the start of next, into the cache.
func Copy(dst, src, next []byte) {
	dst = dst[:len(src)]
	head := min(int(-uintptr(unsafe.Pointer(unsafe.SliceData(dst)))%line), len(dst))
	copy(dst[:head], src)
	end := head + streamLines(dst[head:], src[head:], next)
	copy(dst[end:], src[end:])
}

// Piece copies part of a transfer. It bypasses the cache if the transfer is large.
func Piece(dst, src []byte, large bool) {
	if large {
		Copy(dst, src, src)
		Fence()
		return
	}
	// On some processors the built-in copy bypasses the cache from 1 MiB.
	const step = 512 << 10
	for ; len(src) > step; dst, src = dst[step:], src[step:] {
		copy(dst, src[:step])
	}
	copy(dst, src)
}
