package tensorfile

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"sync"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// A Reader reads the tensors of one file, or of several as if they were one. It has one
// file open at a time, and the buffers of one tensor. It is safe for concurrent use, and
// fastest when tensors are read one after another, each from start to end.
type Reader struct {
	layout // the entries and the metadata of all files
	name   string
	format Format
	places []place // of each entry

	mu       sync.Mutex
	closed   bool
	source   *source // whose file is open, or nil
	file     *os.File
	array    array
	unpacker unpacker
}

// A place is an entry of one file.
type place struct {
	source *source
	index  int
}

// An array gives the bytes of the tensor that was read last.
type array struct {
	place
	read       func(p []byte, off int64) error
	transposer *transposer // nil in C order
}

// Open reads and checks the headers of files, whose formats it tells by content.
// An .npy file has one entry, with the key "tensor".
//
// A path may also be the index of a sharded model, such as model.safetensors.index.json, or a
// folder. A folder stands for its index, or else for all its .safetensors files. No key may be in two files.
func Open(paths ...string) (*Reader, error) {
	if len(paths) == 0 {
		return nil, invalid("there is no file to read").Fix("name at least one")
	}
	r := &Reader{name: paths[0]}
	if len(paths) > 1 {
		r.name += fmt.Sprintf(" and %d more", len(paths)-1)
	}
	sources, err := r.find(paths)
	if err == nil {
		err = r.join(sources)
	}
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// join lists the tensors of all sources.
func (r *Reader) join(sources []*source) error {
	holders := map[string]*source{}
	r.format = sources[0].format
	for _, s := range sources {
		for i, e := range s.entries {
			if first := holders[e.Key]; first != nil {
				return inTwoFiles(e.Key, first, s)
			}
			holders[e.Key], r.places = s, append(r.places, place{s, i})
		}
		r.entries = append(r.entries, s.entries...)
		if r.metadata == nil {
			r.metadata = s.metadata
		} else {
			maps.Copy(r.metadata, s.metadata)
		}
		if s.format != r.format {
			r.format = 0
		}
	}
	return nil
}

func inTwoFiles(key string, a, b *source) error {
	err := invalid("the key %s is in both %s and %s", quote(key), a.path, b.path)
	switch {
	case os.SameFile(a.info, b.info):
		return err.Fix("they are one file: name it once, and name either an index or its shards")
	case a.format == NPY && b.format == NPY:
		return err.Fix("an .npy file has no key of its own: take them one at a time, or save the arrays together with numpy.savez")
	}
	return err.Fix("take only the files of one model, or take them one at a time")
}

// Name is the path that Open was given, or the first and how many more, for messages.
func (r *Reader) Name() string { return r.name }

// Format is the format that the files' content showed, or 0 if they differ.
func (r *Reader) Format() Format { return r.format }

// Entries lists the tensors file by file, in the order of their bytes. The caller
// must not change the list.
func (r *Reader) Entries() []Entry { return r.entries }

// Metadata is the __metadata__ of the safetensors files, or nil. Where they differ on a name, the last counts.
func (r *Reader) Metadata() map[string]string { return r.metadata }

// ReadAt fills p with the bytes of Entries()[entry] from off, little-endian and in
// C order. It does not keep p.
//
// An array in Fortran order is converted a band of rows at a time. That takes up to 32 MiB
// of memory. If the array is both large and wide, a band is kept in an unnamed file in [os.TempDir].
//
// An array of an .npz file is checked against its CRC by the call that reads its last byte, so
// what came before must not be relied on until then. If it is compressed, and is read out of order
// or is large and in Fortran order, it is first unpacked to such a file.
func (r *Reader) ReadAt(entry int, p []byte, off int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return named("read", r.name, core.Errorf(core.ErrClosed, "the file is closed"))
	}
	if err := r.checkRange(entry, len(p), off); err != nil {
		return named("read", r.name, err)
	}
	at := r.places[entry]
	if r.array.place != at {
		if err := r.turnTo(at); err != nil {
			return named("read", at.source.path, err)
		}
	}
	return named("read", at.source.path, r.array.read(p, off))
}

// turnTo makes another tensor the one that is being read.
func (r *Reader) turnTo(at place) error {
	if err := errors.Join(r.dropArray(), r.reopen(at.source)); err != nil {
		return err
	}
	file, l, index := io.ReaderAt(r.file), at.source.layout, at.index
	if l.members != nil {
		m := &l.members[index]
		if err := r.unpacker.open(r.file, m, m.array.offsets[0]); err != nil {
			return err
		}
		file, l, index = &r.unpacker, m.array, 0
	}
	r.array = newArray(file, l, index)
	r.array.place = at
	return nil
}

func newArray(file io.ReaderAt, l *layout, index int) array {
	e, start := l.entries[index], l.offsets[index]
	a := array{read: func(p []byte, off int64) error { return readFull(file, p, start+off) }}
	if l.fortran {
		a.transposer = newTransposer(file, start, e, tileBytes)
	}
	if a.transposer != nil {
		a.read = a.transposer.read
	}
	width := e.DType.Bits() / 8
	if e.DType == dtype.Complex64 || e.DType == dtype.Complex128 {
		width /= 2 // They are pairs of floats.
	}
	if stored := a.read; l.bigEndian && width > 1 {
		a.read = func(p []byte, off int64) error { return readSwapped(stored, width, p, off) }
	}
	return a
}

func (r *Reader) dropArray() (err error) {
	if r.array.transposer != nil {
		err = r.array.transposer.close()
	}
	r.array = array{}
	return errors.Join(err, r.unpacker.close())
}

// Close frees the file. A second Close does nothing.
func (r *Reader) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	return named("close", r.name, errors.Join(r.dropArray(), r.closeFile()))
}
