// Package socket makes a link of a connected stream socket, and has the calls on sockets that providers share.
package socket

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/internal/oserr"
)

// maxParts limits the slices of one system call. More take further calls.
const maxParts = 32

type link struct {
	fd  int
	iov [maxParts]unix.Iovec
}

// NewLink takes ownership of fd, which must be non-blocking.
func NewLink(fd int) core.Link { return &link{fd: fd} }

// Duplicate returns a descriptor for conn's socket, which outlives conn and is the caller's to close.
func Duplicate(conn syscall.Conn) (fd int, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return -1, err
	}
	controlErr := raw.Control(func(s uintptr) { fd, err = unix.FcntlInt(s, unix.F_DUPFD_CLOEXEC, 0) })
	return fd, errors.Join(err, controlErr)
}

// Conn is the reverse of Duplicate. It takes ownership of fd, even if it fails.
func Conn(fd int) (net.Conn, error) {
	file := os.NewFile(uintptr(fd), "socket")
	defer func() { _ = file.Close() }() // The connection has its own copy.
	conn, err := net.FileConn(file)
	return conn, oserr.WithRemedy(err)
}

// ReceiveFds reads a message that waits on a Unix socket into p, and returns the count
// descriptors that came with it, which are the caller's to close.
func ReceiveFds(socket int, p []byte, count int) (fds []int, err error) {
	control := make([]byte, unix.CmsgSpace(4*count))
	_, n, _, _, err := unix.Recvmsg(socket, p, control, unix.MSG_CMSG_CLOEXEC|unix.MSG_DONTWAIT)
	if err != nil {
		return nil, os.NewSyscallError("receive descriptors", err)
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:n]); len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	if len(fds) != count {
		CloseAll(fds...)
		// The kernel drops those for which this process has no room.
		return nil, core.Errorf(core.ErrLimit, "%d of %d descriptors arrived: %w", len(fds), count, oserr.WithRemedy(unix.EMFILE))
	}
	return fds, nil
}

// CloseAll closes descriptors that hold no unwritten data, and so cannot fail to close. It skips negative ones.
func CloseAll(fds ...int) {
	for _, fd := range fds {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}

// SetTrafficClass sets that byte of the IP header for a socket, unless class is 0.
func SetTrafficClass(fd int, class uint8) {
	if class != 0 {
		// A socket may be of either family, whatever its addresses, and one of these fits it.
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TOS, int(class))
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(class))
	}
}

func (l *link) Fd() int { return l.fd }

func (l *link) Close() error { return os.NewSyscallError("close", unix.Close(l.fd)) }

// The calls below are raw. They cannot block, and telling the scheduler about
// them lets it hand the processor to another thread in the middle of a long copy.

func (l *link) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	for {
		n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(l.fd),
			uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), 0, 0, 0)
		switch {
		case errno == unix.EINTR:
		case errno == unix.EAGAIN:
			return 0, nil
		case errno != 0:
			return 0, os.NewSyscallError("recv", errno)
		case n == 0:
			return 0, io.EOF
		default:
			return int(n), nil
		}
	}
}

// Unread implements [core.Counter]. It leaves an error to Read.
func (l *link) Unread() int {
	var n int32
	_, _, _ = unix.RawSyscall(unix.SYS_IOCTL, uintptr(l.fd), unix.SIOCINQ, uintptr(unsafe.Pointer(&n)))
	return int(n)
}

func (l *link) Write(parts [][]byte) (int, error) {
	total := 0
	for len(parts) > 0 {
		count, size := 0, 0
		for ; len(parts) > 0 && count < maxParts; parts = parts[1:] {
			if part := parts[0]; len(part) > 0 {
				l.iov[count].Base = &part[0]
				l.iov[count].SetLen(len(part))
				count++
				size += len(part)
			}
		}
		if count == 0 {
			break
		}
		n, err := l.send(l.iov[:count])
		clear(l.iov[:count])
		total += n
		if err != nil || n < size {
			return total, err
		}
	}
	return total, nil
}

func (l *link) send(iov []unix.Iovec) (int, error) {
	for {
		var n uintptr
		var errno unix.Errno
		if len(iov) == 1 {
			// sendto saves the kernel copying a header and a vector.
			n, _, errno = unix.RawSyscall6(unix.SYS_SENDTO, uintptr(l.fd),
				uintptr(unsafe.Pointer(iov[0].Base)), uintptr(iov[0].Len), unix.MSG_NOSIGNAL, 0, 0)
		} else {
			header := unix.Msghdr{Iov: &iov[0]}
			header.SetIovlen(len(iov))
			n, _, errno = unix.RawSyscall(unix.SYS_SENDMSG, uintptr(l.fd),
				uintptr(unsafe.Pointer(&header)), unix.MSG_NOSIGNAL)
		}
		runtime.KeepAlive(iov)
		switch errno {
		case 0:
			return int(n), nil
		case unix.EAGAIN:
			return 0, nil
		case unix.EINTR:
		default:
			return 0, os.NewSyscallError("send", errno)
		}
	}
}
