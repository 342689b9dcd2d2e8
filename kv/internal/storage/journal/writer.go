package journal

import (
	"errors"
	"io"
	"os"
	"unsafe"

	"github.com/cockroachdb/pebble/v2/record"
	"golang.org/x/sys/unix"
)

const (
	// pageSize is the alignment that O_DIRECT asks of offsets, lengths and addresses.
	pageSize = 4096
	// bufferSize is that of a huge page. A disk takes one in a single transfer, at up to twice the speed of 512 small pages.
	bufferSize = 2 << 20
	// directMin is the shortest run that bypasses the page cache, which costs up to two more writes.
	directMin = 256 << 10
)

// A writer frames records into one buffer while a goroutine writes the other to the file.
// It keeps its first error, and sync reports it.
type writer struct {
	file    *os.File
	records *record.Writer
	err     error

	// The buffer stands for the file from base on, which is a multiple of pageSize.
	// Its first skip bytes are in the file already.
	buffer, spare []byte
	mapping       []byte // holds both, from the first write on
	base          int64
	skip          int

	writing  chan error // gives the result of writing spare; nil if no write is under way
	buffered bool       // the file system has refused O_DIRECT
}

// start turns w to a file whose records end at offset.
func (w *writer) start(file *os.File, offset int64) {
	// A record.Writer can only begin at a block's start, so a record that is thrown away brings it to the offset.
	out := &struct{ io.Writer }{io.Discard}
	w.file, w.records = file, record.NewWriter(out)
	if n := offset % blockSize; n > 0 {
		_, w.err = w.records.WriteRecord(make([]byte, n-chunkHeader))
	}
	out.Writer = w
	w.seek(offset)
}

func (w *writer) seek(offset int64) {
	w.skip = int(offset % pageSize)
	w.base = offset - int64(w.skip)
	w.buffer = w.buffer[:0]
}

// offset gives where the last record ends.
func (w *writer) offset() int64 { return w.base + int64(max(len(w.buffer), w.skip)) }

// append copies head and body into one record.
func (w *writer) append(head, body []byte) {
	if n := len(head) + len(body); n > MaxRecord {
		w.fail(tooLarge(n))
	}
	if w.err != nil {
		return
	}
	out, err := w.records.Next()
	if err == nil {
		_, err = out.Write(head)
	}
	if err == nil {
		_, err = out.Write(body)
	}
	if err == nil {
		err = w.records.Flush()
	}
	w.fail(err)
}

func (w *writer) fail(err error) {
	if w.err == nil {
		w.err = err
	}
}

// Write takes framed bytes from w.records.
func (w *writer) Write(p []byte) (int, error) {
	if w.mapping == nil && w.err == nil {
		w.fail(w.mapBuffers())
	}
	for rest := p; len(rest) > 0 && w.err == nil; {
		at := max(len(w.buffer), w.skip)
		n := copy(w.buffer[at:bufferSize], rest)
		w.buffer, rest = w.buffer[:at+n], rest[n:]
		if len(w.buffer) == bufferSize {
			w.swap()
		}
	}
	return len(p), w.err
}

func (w *writer) mapBuffers() (err error) {
	if w.mapping, err = unix.Mmap(-1, 0, 3*bufferSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE); err != nil {
		return os.NewSyscallError("mmap", err)
	}
	_ = unix.Madvise(w.mapping, unix.MADV_HUGEPAGE) // Small pages will do.
	aligned := w.mapping[-uintptr(unsafe.Pointer(&w.mapping[0]))%bufferSize:]
	w.buffer, w.spare = aligned[:0], aligned[bufferSize:][:0]
	return nil
}

// close closes the file, and frees the buffers. Later writes fail.
func (w *writer) close() error {
	w.wait()
	w.fail(os.ErrClosed)
	if w.mapping != nil {
		_ = unix.Munmap(w.mapping)
		w.mapping, w.buffer, w.spare = nil, nil, nil
	}
	return w.file.Close()
}

// swap begins to write the buffer, which is full, and goes on in the other.
func (w *writer) swap() {
	w.wait()
	if w.err != nil {
		return
	}
	full, offset, done := w.buffer[w.skip:], w.base+int64(w.skip), make(chan error, 1)
	go func() { done <- w.writeAt(full, offset) }()
	w.buffer, w.spare, w.writing = w.spare, w.buffer, done
	w.seek(w.base + bufferSize)
}

func (w *writer) wait() {
	if w.writing != nil {
		w.fail(<-w.writing)
		w.writing = nil
	}
}

// sync makes all records durable. No goroutine is left when it returns.
func (w *writer) sync() error {
	w.wait()
	if w.err == nil && len(w.buffer) > w.skip {
		w.err = w.writeAt(w.buffer[w.skip:], w.base+int64(w.skip))
		w.seek(w.offset())
	}
	if w.err != nil {
		return w.err
	}
	if err := retry(func() error { return unix.Fdatasync(int(w.file.Fd())) }); err != nil {
		w.err = &os.PathError{Op: "sync", Path: w.file.Name(), Err: err}
	}
	return w.err
}

// writeAt writes the whole pages of a long run with O_DIRECT, and all else through the page cache.
func (w *writer) writeAt(p []byte, offset int64) error {
	if len(p) >= directMin && !w.buffered {
		head := int(-offset & (pageSize - 1))
		tail := head + (len(p)-head)&^(pageSize-1)
		if _, err := w.file.WriteAt(p[:head], offset); err != nil {
			return err
		}
		switch err := w.writeDirect(p[head:tail], offset+int64(head)); {
		case err == nil:
			p, offset = p[tail:], offset+int64(tail)
		case errors.Is(err, unix.EINVAL):
			w.buffered = true
		default:
			return err
		}
	}
	_, err := w.file.WriteAt(p, offset)
	return err
}

func (w *writer) writeDirect(p []byte, offset int64) error {
	if _, err := unix.FcntlInt(w.file.Fd(), unix.F_SETFL, unix.O_DIRECT); err != nil {
		return err
	}
	_, err := w.file.WriteAt(p, offset)
	_, reset := unix.FcntlInt(w.file.Fd(), unix.F_SETFL, 0)
	return errors.Join(err, reset)
}

// retry repeats a system call that a signal interrupts.
func retry(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
