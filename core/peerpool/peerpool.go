// Package peerpool maps the pool of another process, and checks every place that the process names.
package peerpool

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
)

// maxSegments limits the mappings of one pool.
const maxSegments = 256

// A Pool maps segments as they are first named. It is for one goroutine at a time.
type Pool struct {
	// Fd is the memfd, which stays the caller's.
	Fd int

	segments []segment
}

type segment struct {
	start uint64
	mem   []byte
}

// Map returns n bytes, which are valid until Close.
func (p *Pool) Map(at core.Place, n int) ([]byte, error) {
	if n < 0 || at.Offset > at.Size || uint64(n) > at.Size-at.Offset {
		return nil, core.Errorf(core.ErrProtocol, "%d bytes at %d lie outside a segment of %d", n, at.Offset, at.Size)
	}
	for _, s := range p.segments {
		if s.start == at.Segment && uint64(len(s.mem)) == at.Size {
			return s.mem[at.Offset:][:n:n], nil
		}
	}
	if len(p.segments) == maxSegments {
		return nil, core.Errorf(core.ErrLimit, "the peer's pool has more than %d segments", maxSegments)
	}
	mem, err := MapSealed(p.Fd, at.Segment, at.Size)
	if err != nil {
		return nil, err
	}
	p.segments = append(p.segments, segment{at.Segment, mem})
	return mem[at.Offset:][:n:n], nil
}

// Locate is the reverse of Map.
func (p *Pool) Locate(mem []byte) (core.Place, bool) {
	for _, s := range p.segments {
		offset := uintptr(unsafe.Pointer(unsafe.SliceData(mem))) - uintptr(unsafe.Pointer(unsafe.SliceData(s.mem)))
		if offset < uintptr(len(s.mem)) {
			return core.Place{Segment: s.start, Size: uint64(len(s.mem)), Offset: uint64(offset)}, true
		}
	}
	return core.Place{}, false
}

// Close unmaps everything.
func (p *Pool) Close() (err error) {
	for _, s := range p.segments {
		err = errors.Join(err, unix.Munmap(s.mem))
	}
	p.segments = nil
	return err
}

// NewSealed makes a memfd of the given size, which can grow but never shrink, for [MapSealed].
func NewSealed(name string, size int64) (int, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, os.NewSyscallError("memfd_create", err)
	}
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	if err = errors.Join(err, unix.Ftruncate(fd, size)); err != nil {
		return -1, errors.Join(os.NewSyscallError("size and seal a memfd", err), unix.Close(fd))
	}
	return fd, nil
}

// MapSealed maps part of a file that cannot shrink. Touching a mapping beyond its
// file's end would kill the process. The caller unmaps it with [unix.Munmap].
func MapSealed(fd int, start, size uint64) ([]byte, error) {
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return nil, core.Errorf(core.ErrProtocol, "the memory is not a memfd that is sealed against shrinking")
	}
	var stat unix.Stat_t
	if err = unix.Fstat(fd, &stat); err != nil {
		return nil, os.NewSyscallError("fstat", err)
	}
	if length := uint64(stat.Size); start > length || size > length-start {
		return nil, core.Errorf(core.ErrProtocol, "%d bytes at %d lie outside a memfd of %d", size, start, length)
	}
	mem, err := unix.Mmap(fd, int64(start), int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	// A forked child must not keep the peer's memory within reach.
	_ = unix.Madvise(mem, unix.MADV_DONTFORK)
	return mem, nil
}
