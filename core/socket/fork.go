package socket

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// A peer learns that a process has died when the kernel closes its sockets, which a forked child would keep
// open. Linux has no close-on-fork flag, so such files are marked, and a program that may be forked, as
// the C library's may, closes the marked ones in the child. The mark is the signal that F_SETSIG would have sent for
// asynchronous I/O, which is never turned on. It belongs to the open file, so copies of a
// descriptor have it, and a number that is used again does not.

// ForkMark is what F_GETSIG gives for a file that a forked child is to close.
const ForkMark = 61

// MarkCloseOnFork marks a descriptor's file. If the kernel refuses, the liveness check notices a death instead.
func MarkCloseOnFork(fd int) { _, _ = unix.FcntlInt(uintptr(fd), unix.F_SETSIG, ForkMark) }

// CloseOnFork is MarkCloseOnFork for a connection, a listener or a file. It ignores one that has no descriptor.
func CloseOnFork(file any) {
	if conn, ok := file.(syscall.Conn); ok {
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { MarkCloseOnFork(int(fd)) })
		}
	}
}
