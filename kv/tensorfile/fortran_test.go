package tensorfile

import (
	"bytes"
	"io"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pinion-ps/pinion/kv/dtype"
)

// inCOrder converts an array from Fortran order, an element at a time.
func inCOrder(stored []byte, width int64, dims []int64) []byte {
	var out []byte
	for element := range volume(dims) {
		var at int64
		for _, dim := range slices.Backward(dims) {
			at, element = at*dim+element%dim, element/dim
		}
		out = append(out, stored[at*width:][:width]...)
	}
	return out
}

func TestAnyTilingGivesCOrder(t *testing.T) {
	scratch := t.TempDir()
	t.Setenv("TMPDIR", scratch)
	rapid.Check(t, func(t *rapid.T) {
		dt := rapid.SampledFrom([]dtype.Type{dtype.Uint8, dtype.Float16, dtype.Int32, dtype.Complex64, dtype.Complex128}).Draw(t, "type")
		dims := rapid.SliceOfN(rapid.Int64Range(1, 7), 0, 3).Draw(t, "middle")
		dims = slices.Concat([]int64{rapid.Int64Range(2, 30).Draw(t, "first")}, dims, []int64{rapid.Int64Range(2, 30).Draw(t, "last")})
		width := int64(dt.Bits() / 8)
		stored := noise(0, volume(dims)*width)
		want, limit := inCOrder(stored, width, dims), width*rapid.Int64Range(4, 2000).Draw(t, "tile")

		tr := newTransposer(bytes.NewReader(stored), 0, Entry{"", dt, dims, int64(len(stored))}, limit)
		defer func() { require.NoError(t, tr.close()) }()
		for range 3 {
			from := rapid.IntRange(0, len(want)).Draw(t, "from")
			p := make([]byte, rapid.IntRange(0, len(want)-from).Draw(t, "length"))
			require.NoError(t, tr.read(p, int64(from)))
			require.Equal(t, want[from:][:len(p)], p)
		}
		got := make([]byte, len(want))
		require.NoError(t, tr.read(got, 0))
		require.Equal(t, want, got)
		require.LessOrEqual(t, int64(len(tr.out)), limit)
	})
	assert.Empty(t, names(t, scratch))
}

// A counter counts the reads of a file.
type counter struct {
	io.ReaderAt
	reads, bytes int
}

func (c *counter) ReadAt(p []byte, off int64) (int, error) {
	c.reads, c.bytes = c.reads+1, c.bytes+len(p)
	return c.ReaderAt.ReadAt(p, off)
}

func TestReadingInOrderReadsTheFileOnce(t *testing.T) {
	const size, tile, piece = 256 << 10, 16 << 10, 1 << 10
	for _, dims := range [][]int64{{256, 256}, {2, 32768}, {32768, 2}, {16, 256, 16}, slices.Repeat([]int64{2}, 16)} {
		file := &counter{ReaderAt: bytes.NewReader(make([]byte, size))}
		tr := newTransposer(file, 0, Entry{"", dtype.Float32, dims, size}, tile)
		for off := int64(0); off < size; off += piece {
			require.NoError(t, tr.read(make([]byte, piece), off))
		}
		require.NoError(t, tr.close())
		assert.Equal(t, size, file.bytes, dims)
		assert.LessOrEqual(t, file.reads, size/256, dims)
	}
}

func TestTilesOfLargeArraysHaveLongRuns(t *testing.T) {
	const width = 4
	for _, dims := range [][]int64{
		{100_000, 100_000}, {3, 1 << 32}, {1 << 32, 3}, {50_000_000, 768}, {1000, 1 << 24},
		{1500, 1500, 1500}, {10_000, 3, 224, 224}, slices.Repeat([]int64{3}, 21),
	} {
		tile := chooseTile(dims, tileBytes/width)
		require.LessOrEqual(t, volume(tile)*width, int64(tileBytes))
		packed, corner := make([]byte, volume(tile)*width), make([]int64, len(dims))
		for _, order := range []func([]int64) []int64{slices.Clone[[]int64], reversed} {
			for _, run := range runs(packed, width, order(dims), corner, order(tile)) {
				assert.GreaterOrEqual(t, len(run), 4<<10, "%v in tiles of %v", dims, tile)
				break
			}
		}
	}
}

func TestOnlyWideArraysNeedScratchSpace(t *testing.T) {
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "missing"))
	read := func(dims ...int64) error {
		tr := newTransposer(bytes.NewReader(make([]byte, 4096)), 0, Entry{"", dtype.Uint8, dims, 4096}, 256)
		defer func() { require.NoError(t, tr.close()) }()
		return tr.read(make([]byte, 4096), 0)
	}
	assert.NoError(t, read(512, 8))
	assert.ErrorContains(t, read(8, 512), "set TMPDIR")
}
