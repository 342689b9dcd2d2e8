package stream

import (
	"iter"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/tensorfile"
)

const (
	// pieceSize is the length of a range, and the most that a batch holds. All workers
	// of a round must cut the same ranges, so it depends on no setting. It is as
	// small as a range can be, so that it fits the smallest pools.
	pieceSize = kv.RangeAlign

	// maxPieces bounds the requests in flight when tensors are tiny or empty.
	maxPieces = 1024

	// align is where in a buffer a piece may start: on a cache line.
	align = 64
)

// A piece is a whole tensor, or one range of it.
type piece struct {
	entry  int   // its tensor's index
	offset int64 // in the tensor
	at     int   // in the batch's buffer
	length int
}

// batches cuts tensors into pieces, and groups those that fit one buffer.
//
// The order is that of the keys. So whatever the order of their files, and however
// many buffers each has, all workers come to the first unfinished piece next.
func batches(entries []tensorfile.Entry) iter.Seq[[]piece] {
	order := make([]int, len(entries))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return strings.Compare(entries[a].Key, entries[b].Key) })
	return func(yield func([]piece) bool) {
		var batch []piece
		at := 0
		for _, entry := range order {
			size := entries[entry].Size
			for offset := int64(0); offset == 0 || offset < size; offset += pieceSize {
				length := int(min(size-offset, pieceSize))
				if at+length > pieceSize || len(batch) == maxPieces {
					if !yield(batch) {
						return
					}
					batch, at = nil, 0
				}
				batch = append(batch, piece{entry, offset, at, length})
				at += aligned(length)
			}
		}
		if batch != nil {
			yield(batch)
		}
	}
}

func aligned(n int) int { return (n + align - 1) / align * align }

// bufferSize is enough for any batch of entries.
func bufferSize(entries []tensorfile.Entry) int {
	size := 0
	for _, e := range entries {
		size = min(size+aligned(int(min(e.Size, pieceSize))), pieceSize)
	}
	return size
}
