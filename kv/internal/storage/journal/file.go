package journal

import (
	"context"
	"encoding/binary"
	"hash/crc32"
	"os"

	"github.com/pinion-ps/pinion/core"
)

// A File is a checkpoint's data file while one goroutine writes it.
type File struct {
	w        writer
	sum      checksum
	finished bool
}

// A checksum covers records and their lengths. The framing checks each record alone,
// and would not notice that one file was put in the place of another.
type checksum struct {
	crc    uint32
	length [4]byte
}

func (c *checksum) add(head, body []byte) {
	binary.LittleEndian.PutUint32(c.length[:], uint32(len(head)+len(body)))
	table := crc32.MakeTable(crc32.Castagnoli)
	for _, p := range [...][]byte{c.length[:], head, body} {
		c.crc = crc32.Update(c.crc, table, p)
	}
}

// Create makes or empties a file. The caller must call Finish or Abort, and syncs the folder itself.
func Create(path string) (*File, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, diskError(err)
	}
	f := &File{}
	f.w.start(file, 0)
	return f, nil
}

// Append copies head and body into one record. A write that fails may be reported by a later call.
func (f *File) Append(head, body []byte) error {
	f.sum.add(head, body)
	f.w.append(head, body)
	return diskError(f.w.err)
}

// Finish syncs and closes the file, and gives what [Read] needs to check it. If it fails, the file is removed.
func (f *File) Finish() (size int64, crc uint32, err error) {
	err = f.w.sync()
	size = f.w.offset()
	if err == nil {
		err = f.w.close()
	}
	if err != nil {
		f.Abort()
		return 0, 0, diskError(err)
	}
	f.finished = true
	return size, f.sum.crc, nil
}

// Abort closes and removes the file. After Finish it does nothing.
func (f *File) Abort() {
	if f.finished {
		return
	}
	f.finished = true
	_ = f.w.close()
	os.Remove(f.w.file.Name())
}

// Read gives take the records of a finished file, each valid only during the call, and returns an error of take as it is.
// The crc is compared at the end, so after any error the caller must drop what it took.
func Read(ctx context.Context, path string, size int64, crc uint32, take func(record []byte) error) error {
	file, found, err := openToRead(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if found != size {
		return core.Errorf(ErrDamaged, "%s has %d bytes, and was written with %d", path, found, size).Fix(restore)
	}
	var sum checksum
	r := newReader(file)
	for p, ok := r.next(); ok; p, ok = r.next() {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		sum.add(p, nil)
		if err := take(p); err != nil {
			return err
		}
	}
	switch {
	case r.err != nil:
		return r.err
	case r.end != size:
		return core.Errorf(ErrDamaged, "%s is damaged at offset %d", path, r.end).Fix(restore)
	case sum.crc != crc:
		return core.Errorf(ErrDamaged, "%s has checksum %08x, and was written with %08x", path, sum.crc, crc).Fix(restore)
	}
	return nil
}
