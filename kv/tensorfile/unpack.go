package tensorfile

import (
	"bufio"
	"compress/flate"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
)

// An unpacker gives the bytes of one member of an archive at a time, and checks them against its CRC.
//
// While each read follows the last, the member is streamed. At the first that does not, it is read
// once to its end, into a scratch file if it is compressed. So no order of reads takes more than two passes.
type unpacker struct {
	*member
	file io.ReaderAt

	stream io.Reader
	at     int64  // in the stream
	sum    uint32 // of the bytes before that
	failed error

	whole   io.ReaderAt // nil while it is streamed
	scratch *os.File

	// These are kept from one member to the next.
	buffered *bufio.Reader
	inflater io.Reader
}

// open starts on a member, of which the first read is expected at off.
func (u *unpacker) open(file io.ReaderAt, m *member, off int64) error {
	u.member, u.file, u.failed, u.whole = m, file, nil, nil
	u.rewind()
	return u.next(make([]byte, off))
}

func (u *unpacker) rewind() {
	u.stream, u.at, u.sum = io.NewSectionReader(u.file, u.offset, u.packed), 0, 0
	if !u.deflated {
		return
	}
	if u.inflater == nil {
		u.buffered = bufio.NewReaderSize(nil, 32<<10)
		u.inflater = flate.NewReader(u.buffered)
	}
	u.buffered.Reset(u.stream)
	_ = u.inflater.(flate.Resetter).Reset(u.buffered, nil) // It never fails.
	u.stream = u.inflater
}

// ReadAt takes a range within the member.
func (u *unpacker) ReadAt(p []byte, off int64) (int, error) {
	if u.failed == nil && u.whole == nil && off != u.at {
		u.failed = u.unpackWhole()
	}
	if u.failed == nil && u.whole != nil {
		return u.whole.ReadAt(p, off)
	}
	if u.failed == nil {
		u.failed = u.next(p)
	}
	if u.failed != nil {
		return 0, u.failed
	}
	return len(p), nil
}

// next fills p from the stream. With the last byte, it checks the whole.
func (u *unpacker) next(p []byte) error {
	n, err := io.ReadFull(u.stream, p)
	u.at, u.sum = u.at+int64(n), crc32.Update(u.sum, crc32.IEEETable, p[:n])
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return u.named(invalid("it claims %s, and is cut off after %s", amount(u.size), amount(u.at)).Fix(copyAgain))
	case err != nil:
		return u.named(damaged("its compressed data is damaged", err))
	case u.at < u.size:
		return nil
	}
	if n, _ = io.ReadFull(u.stream, make([]byte, 1)); n > 0 {
		return u.named(invalid("it unpacks to more than the %s that it claims", amount(u.size)).Fix(copyAgain))
	}
	if u.sum != u.crc {
		return u.named(invalid("its data is damaged: the CRC is %08x, and should be %08x", u.sum, u.crc).Fix(copyAgain))
	}
	return nil
}

func (u *unpacker) unpackWhole() (err error) {
	whole, copied := io.ReaderAt(io.NewSectionReader(u.file, u.offset, u.packed)), io.Discard
	if u.deflated {
		if u.scratch, err = createScratch(); err != nil {
			return u.scratchError(err)
		}
		whole, copied = u.scratch, u.scratch
	}
	u.rewind()
	for buffer := make([]byte, min(u.size, 1<<20)); u.at < u.size; {
		p := buffer[:min(int64(len(buffer)), u.size-u.at)]
		if err = u.next(p); err != nil {
			return err
		}
		if _, err = copied.Write(p); err != nil {
			return u.scratchError(err)
		}
	}
	u.whole = whole
	return nil
}

func (u *unpacker) scratchError(err error) error {
	return u.named(fmt.Errorf("unpacking it takes %s in %s: %w\n"+
		"set TMPDIR to a folder with that much room, or save the arrays with numpy.savez", amount(u.size), os.TempDir(), bare(err)))
}

// close ends the work on a member. The unpacker may then be opened again.
func (u *unpacker) close() (err error) {
	if u.scratch != nil {
		err = u.scratch.Close()
	}
	u.scratch = nil
	return err
}
