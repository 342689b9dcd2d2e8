package shm

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
)

// maxSegments limits the mappings of one peer's pool.
const maxSegments = 256

// A peerPool maps segments of the peer's pool as they are first named.
type peerPool struct {
	fd       int
	segments []segment
}

type segment struct {
	start uint64
	mem   []byte
}

func (p *peerPool) slice(at core.Place, n int) ([]byte, error) {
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
	mem, err := mapSealed(p.fd, at.Segment, at.Size)
	if err != nil {
		return nil, err
	}
	p.segments = append(p.segments, segment{at.Segment, mem})
	return mem[at.Offset:][:n:n], nil
}

func (p *peerPool) close() error {
	var errs []error
	for _, s := range p.segments {
		errs = append(errs, unix.Munmap(s.mem))
	}
	closeAll(p.fd)
	return errors.Join(errs...)
}

// mapSealed maps part of a file that cannot shrink. Touching a mapping beyond its
// file's end would kill the process.
func mapSealed(fd int, start, size uint64) ([]byte, error) {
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
