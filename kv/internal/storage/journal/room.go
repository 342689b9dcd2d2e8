package journal

import (
	"errors"
	"os"
	"sync/atomic"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
)

const (
	// slack is kept allocated in a segment, for small records that are appended with no Reserve.
	slack = 64 << 10
	// headroom is left free on the disk, so that a checkpoint can still shorten the log.
	headroom = 128 << 10
	// A segment's allocation doubles, by steps within these bounds. They trade unused disk against system calls.
	minStep, maxStep = 256 << 10, 16 << 20
	// fixedCost is the most that a segment's header and last marks take.
	fixedCost = int64(chunkHeader + headerSize + 2*markCost)
)

// cost is the most that a record of n bytes adds to a segment, which is when it is alone in its batch.
func cost(n int) int64 { return int64(markCost + n + (n/(blockSize-chunkHeader)+2)*chunkHeader) }

// A segment is an open file of the log. Only the appender changes allocated, and uses unbacked.
type segment struct {
	file   *os.File
	number uint64
	// bound is the largest size that the records so far can give the file.
	// Append adds each record's cost, and the writer takes back what the record did not use.
	bound     atomic.Int64
	allocated atomic.Int64
	zeroed    int64 // where the zeros end that the log's goroutine has written
	unbacked  bool  // the file system cannot preallocate, so allocated is only a count
}

// openSegment opens or makes a segment, and cuts it off at size.
func openSegment(dir string, number uint64, size int64) (*segment, error) {
	file, err := os.OpenFile(segmentPath(dir, number), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := file.Truncate(size); err != nil {
		file.Close()
		return nil, err
	}
	s := &segment{file: file, number: number}
	s.allocated.Store(size)
	s.bound.Store(size + fixedCost)
	return s, nil
}

// allocate makes sure of the disk's blocks up to size, and leaves the file's length as it is.
func (s *segment) allocate(size int64) error {
	err := retry(func() error {
		return unix.Fallocate(int(s.file.Fd()), unix.FALLOC_FL_KEEP_SIZE, s.allocated.Load(), size-s.allocated.Load())
	})
	s.unbacked = errors.Is(err, errors.ErrUnsupported)
	if err != nil && !s.unbacked {
		return &os.PathError{Op: "allocate", Path: s.file.Name(), Err: err}
	}
	s.allocated.Store(size)
	return nil
}

// zeros is never written, and so takes no memory.
var zeros [512 << 10]byte

// zeroAhead writes zeros after the records' end, if that has passed the last ones, and there is room to spare.
// A sync of records that replace zeros need not update the file's length and extents, which halves its time.
func (s *segment) zeroAhead(end int64) {
	if end > s.zeroed && end+int64(len(zeros)) <= s.allocated.Load() {
		n, _ := s.file.WriteAt(zeros[:], end) // The records' own write reports a failed disk.
		s.zeroed = end + int64(n)
	}
}

// free gives the bytes on the disk that are not yet promised to the segment.
func (s *segment) free() int64 {
	var fs unix.Statfs_t
	if unix.Fstatfs(int(s.file.Fd()), &fs) != nil {
		return 0
	}
	free := int64(fs.Bavail) * fs.Bsize
	if stat := (unix.Stat_t{}); s.unbacked && unix.Fstat(int(s.file.Fd()), &stat) == nil {
		free -= max(s.allocated.Load()-stat.Size, 0)
	}
	return max(free, 0)
}

// Reserve makes sure that the disk has room for the next record, of n bytes, or returns an error that matches [ErrFull].
// It leaves room for small records that are appended with no Reserve, and for a small checkpoint.
// An essential record may take half of the first and all of the second.
func (l *Log) Reserve(n int, essential bool) error {
	if err := l.failure(); err != nil {
		return err
	}
	if n > MaxRecord {
		return tooLarge(n)
	}
	s := l.current
	size, allocated := s.bound.Load()+cost(n)+slack, s.allocated.Load()
	if size <= allocated {
		return nil
	}

	free := s.free()
	var err error = unix.ENOSPC
	if spare := free - headroom - (size - allocated); spare >= 0 {
		err = s.allocate(size + min(max(allocated, minStep), maxStep, spare/8))
		if noRoom(err) { // A quota can be smaller than the free space.
			err = s.allocate(size)
		}
	}
	need := size - allocated + headroom
	if noRoom(err) && essential {
		need -= headroom + slack/2
		if need <= 0 {
			return nil
		}
		if need <= free {
			err = s.allocate(allocated + need)
		}
	}
	if noRoom(err) {
		return l.full(need, free)
	}
	return diskError(err)
}

func (l *Log) full(need, free int64) error {
	return core.Errorf(ErrFull, "the disk of the log %s is full: it needs %s to go on, and has %s free",
		l.dir, humanize.IBytes(uint64(need)), humanize.IBytes(uint64(free))).
		Fix("make room on that disk, raise its quota, or delete keys")
}
