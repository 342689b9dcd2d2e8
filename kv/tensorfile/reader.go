package tensorfile

import (
	"errors"
	"io/fs"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// A Reader reads the tensors of one file. It is safe for concurrent use.
type Reader struct {
	*layout
	path       string
	format     Format
	file       *os.File
	transposer *transposer // nil for a file in C order
	closed     atomic.Bool
}

// Open reads and checks the header of a file, whose format it tells by content.
// An .npy file has one entry, with the key "tensor".
func Open(path string) (*Reader, error) {
	// Without O_NONBLOCK, opening a FIFO waits for a writer.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, named("read", path, bare(err))
	}
	r := &Reader{path: path, file: file}
	if err := r.start(); err != nil {
		return nil, named("read", path, errors.Join(err, bare(file.Close())))
	}
	return r, nil
}

func (r *Reader) start() error {
	info, err := r.file.Stat()
	switch {
	case err != nil:
		return bare(err)
	case info.IsDir():
		return invalid("it is a directory").Fix("name an .npy or .safetensors file")
	case !info.Mode().IsRegular():
		return invalid("it is %s, and tensors are read out of order", special(info.Mode())).Fix("save the data to a regular file first")
	}
	if r.format, r.layout, err = readLayout(r.file, info.Size()); err != nil {
		return err
	}
	if r.fortran {
		r.transposer = newTransposer(r.file, r.offsets[0], r.entries[0], tileBytes)
	}
	return nil
}

// special names the kind of a file that is neither regular nor a directory.
func special(mode fs.FileMode) string {
	switch {
	case mode&fs.ModeNamedPipe != 0:
		return "a pipe"
	case mode&fs.ModeSocket != 0:
		return "a socket"
	}
	return "a device"
}

// Format is the format that the file's content showed.
func (r *Reader) Format() Format { return r.format }

// Entries lists the tensors in the order of their bytes in the file. The caller
// must not change the list.
func (r *Reader) Entries() []Entry { return r.entries }

// Metadata is the __metadata__ of a safetensors file, or nil.
func (r *Reader) Metadata() map[string]string { return r.metadata }

// ReadAt fills p with the bytes of Entries()[entry] from off, little-endian and in
// C order. It does not keep p.
//
// An array in Fortran order is converted a band of rows at a time, so it is best
// read from start to end. That takes up to 32 MiB of memory. If the array is both
// large and wide, a band is kept in an unnamed file in [os.TempDir].
func (r *Reader) ReadAt(entry int, p []byte, off int64) error {
	if r.closed.Load() {
		return named("read", r.path, core.Errorf(core.ErrClosed, "the file is closed"))
	}
	if err := r.checkRange(entry, len(p), off); err != nil {
		return named("read", r.path, err)
	}
	read := func(p []byte, off int64) error {
		if r.transposer != nil {
			return r.transposer.read(p, off)
		}
		return readFull(r.file, p, r.offsets[entry]+off)
	}
	t := r.entries[entry].DType
	switch {
	case !r.bigEndian || t.Bits() == 8:
		return named("read", r.path, read(p, off))
	case t == dtype.Complex64: // a pair of float32
		return named("read", r.path, readSwapped(read, 4, p, off))
	}
	return named("read", r.path, readSwapped(read, t.Bits()/8, p, off))
}

// Close frees the file. A second Close does nothing.
func (r *Reader) Close() error {
	if r.closed.Swap(true) {
		return nil
	}
	err := bare(r.file.Close())
	if r.transposer != nil {
		err = errors.Join(err, r.transposer.close())
	}
	return named("close", r.path, err)
}
