package tensorfile

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync"
	"unicode/utf8"

	"github.com/pinion-ps/pinion/core"
)

// A Writer fills a file that appears at its path, whole, on Commit. Until then
// an older file there is untouched, and can be read. A Writer is safe for
// concurrent use.
type Writer struct {
	layout
	path   string
	format Format

	// life is shared by writes, so that Commit and Abort wait for them.
	life   sync.RWMutex
	output *output // nil after Commit or Abort

	mu      sync.Mutex
	written []coverage // for each entry
	packer  *packer    // for an .npz file
	failed  error      // the first write that failed
}

// Create starts a file that will hold the given entries. An entry's Size may be
// left 0. The caller must end the Writer with Commit or Abort.
//
// An .npy file keeps neither its entry's key nor the metadata, and an .npz file no metadata.
// A safetensors file keeps the order of the entries, unless their alignment needs another.
// A compressed file is made on Commit, and until then its disk holds the tensors as they are.
//
// A symbolic link is followed, and a file that is replaced keeps its permissions.
// Output to the null device is discarded, whatever the format. Any other device, or a pipe, is refused.
func Create(path string, format Format, entries []Entry, metadata map[string]string) (*Writer, error) {
	w := &Writer{path: path, format: format, written: make([]coverage, len(entries))}
	if err := w.start(entries, metadata); err != nil {
		return nil, named("write", path, err)
	}
	return w, nil
}

func (w *Writer) start(entries []Entry, metadata map[string]string) error {
	total, err := w.setEntries(entries)
	if err != nil {
		return err
	}
	var header []byte
	switch format := w.format; {
	case isNullDevice(w.path):
		w.offsets = make([]int64, len(entries))
	case format == NPZ, format == CompressedNPZ:
		if w.packer, total, err = newPacker(w.entries); err == nil {
			w.offsets = slices.Clone(w.packer.offsets)
		}
	case format == NPY:
		w.offsets = []int64{0}
		header, err = npyHeader(w.entries)
	case format == Safetensors:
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

// keySet refuses keys that are repeated, or are not text.
func keySet(entries []Entry) (map[string]bool, error) {
	keys := make(map[string]bool, len(entries))
	for _, e := range entries {
		switch {
		case !utf8.ValidString(e.Key):
			return nil, invalid("the key %s is not UTF-8", quote(e.Key)).Fix("give the tensor another key, or write it to an .npy file")
		case keys[e.Key]:
			return nil, invalid("two tensors have the key %s", quote(e.Key)).Fix("give each its own key")
		}
		keys[e.Key] = true
	}
	return keys, nil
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
	if w.packer != nil {
		w.packer.wrote(entry, p, off)
	}
	return named("write", w.path, err)
}

// Commit puts the file on disk and at its path. It refuses if a write failed, or if
// a byte was never written. It ends the Writer, whatever the result.
func (w *Writer) Commit() error { return w.CommitContext(context.Background()) }

// CommitContext is Commit that drops the file if ctx ends before it is complete. Compressing one takes long.
func (w *Writer) CommitContext(ctx context.Context) error {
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
	return named("write", w.path, outputError(w.publish(ctx, out)))
}

// publish completes a file that has all its tensors, and puts it at its path.
func (w *Writer) publish(ctx context.Context, out *output) (err error) {
	switch {
	case w.packer == nil:
	case w.format == NPZ:
		err = w.packer.finish(out.file)
	default:
		plain := out.file
		if out, err = createOutput(out.target, 0); err != nil {
			return err
		}
		defer out.discard()
		err = w.packer.compress(ctx, out.file, plain)
	}
	if err = cmp.Or(err, context.Cause(ctx)); err != nil {
		return err
	}
	return out.publish()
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
