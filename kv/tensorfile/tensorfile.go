// Package tensorfile reads and writes .npy, .npz and .safetensors files a piece at a
// time, so that a file, and a tensor in it, may be larger than memory. It reads the
// shards of a model as one file.
//
// A tensor's bytes are always little-endian and in C order, whatever the file
// holds. Output is written whole or not at all.
//
// A safetensors header may have 100 MB, as in the format's reference reader, and
// an .npy header 1 MiB. A shape has at most [dtype.MaxDims] dimensions.
//
// Every error names the file. It matches [core.ErrInvalid] for a bad file or
// argument, [core.ErrLimit] for a header over the limit, [core.ErrClosed] after
// the end of a Reader or Writer, or else the operating system's error.
package tensorfile

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/pinion-ps/pinion/kv/dtype"
)

// An Entry describes one tensor of a file.
type Entry struct {
	Key   string
	DType dtype.Type
	Shape []int64 // empty for a scalar
	Size  int64   // in bytes
}

// A Format is a kind of file. The zero value is no format.
type Format int

// The formats.
const (
	NPY           Format = iota + 1 // NumPy's: one tensor, with no key of its own
	Safetensors                     // any number of tensors, and metadata
	NPZ                             // NumPy's: any number of tensors
	CompressedNPZ                   // for writing; a Reader calls it NPZ

	shardIndex // no tensors, but the names of the files that have them
)

// String gives the format's extension, without the dot.
func (f Format) String() string {
	switch f {
	case NPY:
		return "npy"
	case Safetensors:
		return "safetensors"
	case NPZ, CompressedNPZ:
		return "npz"
	}
	return fmt.Sprintf("format(%d)", int(f))
}

// FormatOf tells a format by the extension of path, in any case.
func FormatOf(path string) (Format, error) {
	switch strings.ToLower(filepath.Ext(path)) {
	case ".npy":
		return NPY, nil
	case ".npz":
		return NPZ, nil
	case ".safetensors":
		return Safetensors, nil
	}
	return 0, invalid("the name %q does not tell the file's format", path).Fix("end it with .npy, .npz or .safetensors")
}

// A layout is what a header says: which tensors a file holds, and where.
type layout struct {
	entries  []Entry
	offsets  []int64 // of each entry, from the start of the file
	metadata map[string]string

	// Only an .npy file can set these.
	bigEndian, fortran bool

	members []member          // of an .npz file, in place of offsets
	shards  map[string]string // of an index: the file of each key
}

// checkRange reports whether n bytes from off lie within an entry.
func (l *layout) checkRange(entry, n int, off int64) error {
	if entry < 0 || entry >= len(l.entries) {
		return invalid("there is no entry %d among its %d", entry, len(l.entries))
	}
	if e := l.entries[entry]; off < 0 || int64(n) > e.Size-off {
		return invalid("%d bytes at offset %d are outside tensor %s, which has %d bytes", n, off, quote(e.Key), e.Size)
	}
	return nil
}
