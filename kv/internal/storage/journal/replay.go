package journal

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"os"
	"slices"

	"github.com/cockroachdb/pebble/v2/record"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// readSize trades memory against system calls.
const readSize = 256 << 10

// A reader gives the records of a file, up to the first that is not whole.
type reader struct {
	records *record.Reader
	record  bytes.Buffer
	end     int64 // where the last whole record ends
	err     error // set if the disk failed, and not for what the file holds
}

func newReader(file io.Reader) *reader {
	return &reader{records: record.NewReader(bufio.NewReaderSize(file, readSize), 0)}
}

// next gives a record that is valid until the next call.
func (r *reader) next() ([]byte, bool) {
	r.record.Reset()
	in, err := r.records.Next()
	if err == nil {
		_, err = r.record.ReadFrom(io.LimitReader(in, MaxRecord+1))
	}
	if failure := (*os.PathError)(nil); err != nil && errors.As(err, &failure) {
		r.err = diskError(err)
	}
	// Pebble passes over zeros near a block's end, and over chunks whose record has no beginning.
	// Either would hide a lost record, so each record must end where its length says.
	if n := r.record.Len(); err != nil || n > MaxRecord || r.records.Offset() != after(r.end, n) {
		return nil, false
	}
	r.end = r.records.Offset()
	return r.record.Bytes(), true
}

// A segmentState is what a segment's whole records say about it.
type segmentState struct {
	salt    []byte // nil until the header is written
	end     int64  // where the whole records end
	records int    // how many of them are the caller's
	marked  int    // how many of those a mark vouches for
	ended   bool   // the log goes on in the next segment
}

// scan gives take the records of one segment. It passes over a torn tail, unless the segment must be whole.
func scan(ctx context.Context, dir string, number uint64, whole bool, take func([]byte) error) (s segmentState, err error) {
	path := segmentPath(dir, number)
	file, size, err := openToRead(path)
	if err != nil {
		return s, err
	}
	defer file.Close()

	r := newReader(file)
	for !s.ended {
		p, ok := r.next()
		if !ok {
			break
		}
		switch {
		case ctx.Err() != nil:
			err = context.Cause(ctx)
		case s.salt == nil:
			s.salt, err = parseHeader(p, path, number)
		case len(p) == markSize && bytes.HasPrefix(p, s.salt):
			s.marked, s.ended = s.records, p[markSize-1] == markEnd
		default:
			s.records++
			err = take(p)
		}
		if err != nil {
			return s, err
		}
	}
	s.end = r.end

	var damaged bool
	switch {
	case r.err != nil:
		return s, r.err
	case whole || s.ended:
		// A crash can keep the zeros that were written ahead from being cut off.
		rest := make([]byte, min(size-s.end, int64(len(zeros))+1))
		_, err = file.ReadAt(rest, s.end)
		damaged = err == nil && (!s.ended || !bytes.HasPrefix(zeros[:], rest))
	case s.salt == nil:
		damaged = size > after(0, headerSize)
	default:
		damaged, err = markFollows(file, s.salt, s.end)
	}
	if damaged {
		return s, damagedLog(path, s.end)
	}
	return s, diskError(err)
}

func openToRead(path string) (*os.File, int64, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, diskError(err)
	}
	info, err := file.Stat()
	if err != nil {
		file.Close()
		return nil, 0, diskError(err)
	}
	return file, info.Size(), nil
}

func parseHeader(p []byte, path string, number uint64) (salt []byte, err error) {
	fields, ok := bytes.CutPrefix(p, []byte(magic))
	if !ok || len(fields) < 4 {
		return nil, damagedLog(path, 0)
	}
	if found := binary.LittleEndian.Uint32(fields); found > format {
		return nil, core.Errorf(wire.ErrCheckpoint, "the log %s has format %d, and this release reads only format %d", path, found, format).
			Fix("run the release that wrote it, or a later one")
	}
	if len(p) != headerSize || binary.LittleEndian.Uint64(fields[4:]) != number {
		return nil, damagedLog(path, 0)
	}
	return bytes.Clone(fields[12:]), nil
}

// markFollows searches the raw bytes after offset for a mark that vouches for the record there.
func markFollows(file *os.File, salt []byte, offset int64) (bool, error) {
	window := make([]byte, readSize+markSize)
	for base := offset; ; base += readSize {
		n, err := file.ReadAt(window, base)
		for at := 0; ; at++ {
			i := bytes.Index(window[at:n], salt)
			at += i
			if i < 0 || at+markSize > n {
				break
			}
			// A torn mark, or a copy of one inside a record, does not stand at the offset that it names.
			synced, here := int64(binary.LittleEndian.Uint64(window[at+saltSize:])&math.MaxInt64), base+int64(at)
			if synced > offset && synced < here && here-synced < markCost {
				return true, nil
			}
		}
		if errors.Is(err, io.EOF) {
			return false, nil
		} else if err != nil {
			return false, err
		}
	}
}

const restore = "restore the data folder from a copy; to start empty instead, move the data folders of all servers away"

func damagedLog(path string, offset int64) error {
	return core.Errorf(ErrDamaged, "the log %s is damaged at offset %d, in a part that had been synced", path, offset).Fix(restore)
}

func missingSegment(dir string, number uint64) error {
	return core.Errorf(ErrDamaged, "the log's segment %s is missing", segmentPath(dir, number)).Fix(restore)
}

// lastBegun gives the last of the segments that is not empty, or else the first. Only that one can be torn.
func lastBegun(dir string, numbers []uint64) (uint64, error) {
	for _, number := range slices.Backward(numbers[1:]) {
		info, err := os.Stat(segmentPath(dir, number))
		if err != nil || info.Size() > 0 {
			return number, diskError(err)
		}
	}
	return numbers[0], nil
}

// Replay gives take every record of the segments from the given one to the last, in order.
// A record is valid only during the call. Replay only reads, and returns an error of take as it is.
func Replay(ctx context.Context, dir string, from uint64, take func(segment uint64, record []byte) error) error {
	numbers, err := list(dir)
	if err != nil {
		return err
	}
	numbers = slices.DeleteFunc(numbers, func(number uint64) bool { return number < from })
	for i := range max(len(numbers), 1) {
		if want := from + uint64(i); i == len(numbers) || numbers[i] != want {
			return missingSegment(dir, want)
		}
	}
	tail, err := lastBegun(dir, numbers)
	if err != nil {
		return err
	}
	for number := from; number <= tail; number++ {
		s, err := scan(ctx, dir, number, number < tail, func(p []byte) error { return take(number, p) })
		if err != nil {
			return err
		}
		if s.ended && number == numbers[len(numbers)-1] {
			return missingSegment(dir, number+1)
		}
	}
	return nil
}

// Used reports whether any record was ever appended in dir. It reads no further than the first.
func Used(dir string) (bool, error) {
	numbers, err := list(dir)
	if err != nil || len(numbers) == 0 {
		return false, err
	}
	if numbers[0] > 1 {
		return true, nil
	}
	s, err := scan(context.Background(), dir, 1, false, func([]byte) error { return io.EOF })
	if s.records > 0 {
		return true, nil
	}
	return false, err
}
