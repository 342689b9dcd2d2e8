package tensorfile

import (
	"math"
	"slices"
	"sync"

	"github.com/pinion-ps/pinion/core"
)

// A Writer fills a file that appears at its path, whole, on Commit. Until then
// an older file there is untouched, and can be read. A Writer is safe for
// concurrent use.
type Writer struct {
	layout
	path string

	// life is shared by writes, so that Commit and Abort wait for them.
	life   sync.RWMutex
	output *output // nil after Commit or Abort

	mu      sync.Mutex
	written []coverage // for each entry
	failed  error      // the first write that failed
}

// Create starts a file that will hold the given entries. An entry's Size may be
// left 0. The caller must end the Writer with Commit or Abort.
//
// An .npy file keeps neither its entry's key nor the metadata. A safetensors file
// keeps the order of the entries, unless their alignment needs another.
//
// A symbolic link is followed, and a file that is replaced keeps its permissions.
// Output to the null device is discarded. Any other device, or a pipe, is refused.
func Create(path string, format Format, entries []Entry, metadata map[string]string) (*Writer, error) {
	w := &Writer{path: path, written: make([]coverage, len(entries))}
	if err := w.start(format, entries, metadata); err != nil {
		return nil, named("write", path, err)
	}
	return w, nil
}

func (w *Writer) start(format Format, entries []Entry, metadata map[string]string) error {
	total, err := w.setEntries(entries)
	if err != nil {
		return err
	}
	var header []byte
	switch format {
	case NPY:
		w.offsets = []int64{0}
		header, err = npyHeader(w.entries)
	case Safetensors:
		header, w.offsets, err = safetensorsHeader(w.entries, metadata)
	default:
		err = invalid("%v is not a format", format)
	}
	if err != nil {
		return err
	}
	for i := range w.offsets {
		w.offsets[i] += int64(len(header))
	}

	if w.output, err = createOutput(w.path, int64(len(header))+total); err != nil {
		return outputError(err)
	}
	if _, err = w.output.file.WriteAt(header, 0); err != nil {
		w.output.discard()
	}
	return outputError(err)
}

// setEntries keeps a checked copy of entries, and returns the sum of their sizes.
func (w *Writer) setEntries(entries []Entry) (total int64, _ error) {
	w.entries = slices.Clone(entries)
	for i, e := range entries {
		size, err := e.DType.Size(e.Shape)
		switch {
		case err != nil:
			return 0, invalid("tensor %s: %w", quote(e.Key), err)
		case e.Size != 0 && e.Size != size:
			return 0, invalid("tensor %s: %s takes %d bytes, but its size is given as %d", quote(e.Key), e.DType.Describe(e.Shape), size, e.Size)
		case size > math.MaxInt64/2-total:
			return 0, invalid("the tensors are too large for one file")
		}
		w.entries[i].Size = size
		total += size
	}
	return total, nil
}

// WriteAt writes p at byte off of a tensor, which is named by its index in the
// entries given to Create. Pieces may come in any order. It does not keep p.
func (w *Writer) WriteAt(entry int, p []byte, off int64) error {
	w.life.RLock()
	defer w.life.RUnlock()
	if w.output == nil {
		return w.ended()
	}
	if err := w.checkRange(entry, len(p), off); err != nil {
		return named("write", w.path, err)
	}
	_, err := w.output.file.WriteAt(p, w.offsets[entry]+off)
	err = outputError(err)

	w.mu.Lock()
	defer w.mu.Unlock()
	if err == nil {
		w.written[entry].add(off, off+int64(len(p)))
	} else if w.failed == nil {
		w.failed = err
	}
	return named("write", w.path, err)
}

// Commit puts the file on disk and at its path. It refuses if a write failed, or if
// a byte was never written. It ends the Writer, whatever the result.
func (w *Writer) Commit() error {
	w.life.Lock()
	defer w.life.Unlock()
	if w.output == nil {
		return w.ended()
	}
	out := w.output
	w.output = nil
	defer out.discard()

	if w.failed != nil {
		return named("write", w.path, w.failed)
	}
	for i, e := range w.entries {
		if gap := w.written[i].firstGap(); gap < e.Size {
			return named("write", w.path, invalid("tensor %s is incomplete: byte %d of its %d was never written", quote(e.Key), gap, e.Size))
		}
	}
	return named("write", w.path, outputError(out.publish()))
}

// Abort drops what was written. After Commit or Abort it does nothing.
func (w *Writer) Abort() {
	w.life.Lock()
	defer w.life.Unlock()
	if w.output != nil {
		w.output.discard()
		w.output = nil
	}
}

func (w *Writer) ended() error {
	return named("write", w.path, core.Errorf(core.ErrClosed, "the file was already committed or aborted"))
}
