package tensorfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
)

// tileBytes trades memory, two tiles of it, for the length of each read and write,
// which grows with its square root: 8 KiB for float32.
const tileBytes = 16 << 20

// A transposer gives an array that is stored in Fortran order as C order.
//
// Neighbours in one order are far apart in the other, so gathering just the bytes
// that a caller asks for would take a read for every few elements, or a pass over
// the file for every call. The array is cut instead into tiles that have long runs
// in both orders. A band is the tiles that share a range of the first axis, and so
// is one range of the output. A band of one tile stays in memory. A wider band is
// put together in a scratch file. Reading in order reads each byte of the file once.
type transposer struct {
	file  io.ReaderAt
	start int64   // of the array in the file
	width int64   // of an element, in bytes
	dims  []int64 // without those of length 1
	tile  []int64

	stored, out []byte   // a tile in each order
	scratch     *os.File // nil while a band is one tile
	begin, end  int64    // the bytes of the output that are ready
}

// newTransposer returns nil for an array whose two orders are the same.
func newTransposer(file io.ReaderAt, start int64, e Entry, tileBytes int64) *transposer {
	dims := slices.DeleteFunc(slices.Clone(e.Shape), func(dim int64) bool { return dim == 1 })
	if len(dims) < 2 || e.Size == 0 {
		return nil
	}
	width := int64(e.DType.Bits() / 8)
	return &transposer{file: file, start: start, width: width, dims: dims, tile: chooseTile(dims, tileBytes/width)}
}

// chooseTile grows a tile to at most limit elements, always lengthening the shorter
// of its two runs: along the first axes in the file, along the last in the output.
func chooseTile(dims []int64, limit int64) []int64 {
	tile := slices.Repeat([]int64{1}, len(dims))
	for !slices.Equal(tile, dims) {
		first, last := 0, len(dims)-1
		for tile[first] == dims[first] {
			first++
		}
		for tile[last] == dims[last] {
			last--
		}
		axis := last
		if volume(tile[:first+1]) < volume(tile[last:]) {
			axis = first
		}
		grown := min(2*tile[axis], dims[axis], limit/(volume(tile)/tile[axis]))
		if grown <= tile[axis] {
			break
		}
		tile[axis] = grown
	}
	return tile
}

// read fills p with the output from off.
func (t *transposer) read(p []byte, off int64) error {
	for len(p) > 0 {
		if off < t.begin || off >= t.end {
			if err := t.loadBand(off); err != nil {
				return err
			}
		}
		n := min(int64(len(p)), t.end-off)
		if t.scratch == nil {
			copy(p[:n], t.out[off-t.begin:])
		} else if _, err := t.scratch.ReadAt(p[:n], off-t.begin); err != nil {
			return t.scratchError(err)
		}
		p, off = p[n:], off+n
	}
	return nil
}

// loadBand converts the band that holds byte off of the output.
func (t *transposer) loadBand(off int64) error {
	if t.stored == nil {
		t.stored, t.out = make([]byte, volume(t.tile)*t.width), make([]byte, volume(t.tile)*t.width)
	}
	if t.scratch == nil && !slices.Equal(t.tile[1:], t.dims[1:]) {
		var err error
		if t.scratch, err = createScratch(); err != nil {
			return t.scratchError(err)
		}
	}

	rowBytes := volume(t.dims[1:]) * t.width
	corner, extent := make([]int64, len(t.dims)), make([]int64, len(t.dims))
	corner[0] = off / rowBytes / t.tile[0] * t.tile[0]
	t.begin, t.end = corner[0]*rowBytes, 0
	for more := true; more; more = advance(corner[1:], t.tile[1:], t.dims[1:]) {
		for i := range extent {
			extent[i] = min(t.tile[i], t.dims[i]-corner[i])
		}
		if err := t.convertTile(corner, extent); err != nil {
			return err
		}
	}
	t.end = t.begin + extent[0]*rowBytes
	return nil
}

func (t *transposer) convertTile(corner, extent []int64) error {
	// Fortran order is C order with the axes reversed.
	for at, run := range runs(t.stored, t.width, reversed(t.dims), reversed(corner), reversed(extent)) {
		if err := readFull(t.file, run, t.start+at); err != nil {
			return err
		}
	}
	transpose(t.out, t.stored, t.width, extent)
	if t.scratch == nil {
		return nil
	}
	for at, run := range runs(t.out, t.width, t.dims, corner, extent) {
		if _, err := t.scratch.WriteAt(run, at-t.begin); err != nil {
			return t.scratchError(err)
		}
	}
	return nil
}

func createScratch() (*os.File, error) {
	file, err := os.CreateTemp("", "pinion-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func (t *transposer) scratchError(err error) error {
	return fmt.Errorf("converting it from Fortran order takes %s in %s: %w\n"+
		"set TMPDIR to a folder with that much room, or save the array after numpy.ascontiguousarray",
		amount(t.tile[0]*volume(t.dims[1:])*t.width), os.TempDir(), bare(err))
}

func (t *transposer) close() error {
	if t.scratch == nil {
		return nil
	}
	return t.scratch.Close()
}
