// Package memfd maps segments of one growing, sealed memfd.
package memfd

import (
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core/peerpool"
)

// A File only grows, so a peer that maps part of it can never be made to fault.
type File struct {
	fd   int
	size int64
}

// Create makes an empty file.
func Create(name string) (*File, error) {
	fd, err := peerpool.NewSealed(name, 0)
	return &File{fd: fd}, err
}

// Fd is the descriptor, which stays the file's.
func (f *File) Fd() int { return f.fd }

// Close leaves existing mappings valid.
func (f *File) Close() error { return os.NewSyscallError("close", unix.Close(f.fd)) }

// Grow adds size bytes and maps them. They take no memory until they are touched.
func (f *File) Grow(size int) (mem []byte, start int64, err error) {
	start = f.size
	// Mapping comes first, because a file that has grown in vain cannot shrink.
	if mem, err = f.mapAligned(start, size); err != nil {
		return nil, 0, os.NewSyscallError("mmap", err)
	}
	if err = unix.Ftruncate(f.fd, start+int64(size)); err != nil {
		return nil, 0, errors.Join(os.NewSyscallError("ftruncate", err), Unmap(mem))
	}
	f.size += int64(size)
	return mem, start, nil
}

// HugePage is the size of one, with pages of 4 KiB.
const HugePage = 2 << 20

// mapAligned maps at an address that lies as far into a huge page as start does, so that huge pages can be mapped whole.
func (f *File) mapAligned(start int64, size int) ([]byte, error) {
	base, err := unix.MmapPtr(-1, 0, nil, uintptr(size+HugePage), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, err
	}
	room, lead := unsafe.Slice((*byte)(base), size+HugePage), int((uintptr(start)-uintptr(base))%HugePage)
	if _, err = unix.MmapPtr(f.fd, start, unsafe.Pointer(&room[lead]), uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_NORESERVE|unix.MAP_FIXED); err != nil {
		return nil, errors.Join(err, Unmap(room))
	}
	// What is left around it holds no memory, so a failure here costs nothing.
	if _ = Unmap(room[lead+size:]); lead > 0 {
		_ = Unmap(room[:lead])
	}
	return room[lead:][:size:size], nil
}

// Collapse puts mem on huge pages now, as far as whole ones lie in it. Linux does so from 6.1 on, unless its policy is "deny".
func Collapse(mem []byte) error {
	mem = mem[min(int(-Address(mem)%HugePage), len(mem)):]
	if mem = mem[:len(mem)/HugePage*HugePage]; len(mem) == 0 {
		return nil
	}
	for at := 0; at < len(mem); at += HugePage {
		atomic.LoadUint32((*uint32)(unsafe.Pointer(&mem[at]))) // The kernel passes over a range that has no page.
	}
	return os.NewSyscallError("madvise", unix.Madvise(mem, unix.MADV_COLLAPSE))
}

// PreferHugePages is a hint, which the kernel may refuse.
func PreferHugePages(mem []byte) error {
	return os.NewSyscallError("madvise", unix.Madvise(mem, unix.MADV_HUGEPAGE))
}

// PreferNode asks that pages of mem come from a NUMA node while it has any. With a
// negative node, each comes from the node that first touches it. The kernel may refuse.
func PreferNode(mem []byte, node int) error {
	const preferred = 1
	var nodes [16]uint64
	if node >= 64*len(nodes) {
		return os.NewSyscallError("mbind", unix.EINVAL)
	}
	if node >= 0 {
		nodes[node/64] = 1 << (node % 64)
	}
	_, _, errno := unix.Syscall6(unix.SYS_MBIND, Address(mem), uintptr(len(mem)), preferred,
		uintptr(unsafe.Pointer(&nodes)), uintptr(64*len(nodes)+1), 0)
	if errno != 0 {
		return os.NewSyscallError("mbind", errno)
	}
	return nil
}

// Discard gives the pages of mem back to the kernel. They then read as zeros.
func Discard(mem []byte) error {
	return os.NewSyscallError("madvise", unix.Madvise(mem, unix.MADV_REMOVE))
}

// Unmap undoes Grow's mapping.
func Unmap(mem []byte) error {
	return os.NewSyscallError("munmap", unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(mem)), uintptr(len(mem))))
}

// Address is where mem starts.
func Address(mem []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(mem))) }
