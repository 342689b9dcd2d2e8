package box

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func offsets(b Box, from int64, n int) (all []int64) {
	for offset, run := range b.Runs(from, make([]byte, n)) {
		for i := range run {
			all = append(all, offset+int64(i))
		}
	}
	return all
}

func TestABoxHasTheBytesOfItsSlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 3000 {
		width, size := 1<<random.IntN(3), int64(1)
		var whole, start, shape, want []int64
		for range random.IntN(5) {
			length := 1 + random.Int64N(4)
			at := random.Int64N(length) * random.Int64N(2)
			whole, start, shape, size = append(whole, length), append(start, at), append(shape, max(length-at-random.Int64N(2), 1)), size*length
		}
		size *= int64(width)
		for offset := range size {
			inside, rest := true, offset/int64(width)
			for i, length := range slices.Backward(whole) {
				inside, rest = inside && rest%length >= start[i] && rest%length < start[i]+shape[i], rest/length
			}
			if inside {
				want = append(want, offset)
			}
		}
		made, ok := New(8*width, whole, start, shape)
		require.True(t, ok)
		b, ok := Parse(made.Append(nil), size)
		require.True(t, ok)
		from := random.IntN(len(want))
		n := 1 + random.IntN(len(want)-from)
		require.Equal(t, want[from:][:n], offsets(b, int64(from), n), "%v at %v of %v", shape, start, whole)
		require.Equal(t, want[from+n-1]-want[from] == int64(n-1), b.Contiguous(int64(from), n))
		for offset := range size + 2 {
			before, _ := slices.BinarySearch(want, offset)
			require.EqualValues(t, before, b.Before(offset))
		}
	}
}

func TestPackedElementsAreCutOnlyBetweenBytes(t *testing.T) {
	b, ok := New(4, []int64{2, 8}, []int64{0, 2}, []int64{2, 4})
	require.True(t, ok)
	require.Equal(t, []int64{1, 2, 5, 6}, offsets(b, 0, 4))
	_, ok = New(4, []int64{2, 8}, []int64{0, 1}, []int64{2, 4})
	require.False(t, ok)
}

func FuzzParse(f *testing.F) {
	f.Add([]byte{1, 2, 3, 4, 2, 16})
	f.Fuzz(func(t *testing.T, text []byte) {
		const limit = 1 << 10
		if b, ok := Parse(text, limit); ok {
			all := offsets(b, 0, int(b.Before(limit)))
			require.True(t, slices.IsSorted(all) && len(slices.Compact(all)) == len(all) && all[len(all)-1] < limit)
		}
	})
}
