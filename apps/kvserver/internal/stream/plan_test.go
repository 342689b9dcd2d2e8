package stream

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pinion-ps/pinion/kv/tensorfile"
)

func TestBatchesCoverEachTensorOnceInKeyOrder(t *testing.T) {
	size := rapid.OneOf(rapid.Int64Range(0, 200), rapid.Int64Range(0, 3*pieceSize),
		rapid.SampledFrom([]int64{pieceSize - 1, pieceSize, pieceSize + 1, 2 * pieceSize}))
	rapid.Check(t, func(t *rapid.T) {
		sizes := rapid.MapOf(rapid.String(), size).Draw(t, "sizes")
		keys := slices.Sorted(maps.Keys(sizes))
		var entries []tensorfile.Entry
		for _, key := range rapid.Permutation(keys).Draw(t, "order") {
			entries = append(entries, tensorfile.Entry{Key: key, Size: sizes[key]})
		}
		var offset int64
		for batch := range batches(entries) {
			require.NotEmpty(t, batch)
			end := 0
			for _, p := range batch {
				e := entries[p.entry]
				require.Equal(t, keys[0], e.Key)
				require.Equal(t, offset, p.offset)
				require.Equal(t, min(pieceSize, e.Size-offset), int64(p.length))
				require.GreaterOrEqual(t, p.at, end)
				require.Zero(t, p.at%align)
				end = p.at + p.length
				if offset += int64(p.length); offset == e.Size {
					keys, offset = keys[1:], 0
				}
			}
			require.LessOrEqual(t, end, bufferSize(entries))
		}
		require.Empty(t, keys)
	})
}

func TestEmptyTensorsFillABatchByNumber(t *testing.T) {
	var lengths []int
	for batch := range batches(make([]tensorfile.Entry, maxPieces+1)) {
		lengths = append(lengths, len(batch))
	}
	require.Equal(t, []int{maxPieces, 1}, lengths)
}
