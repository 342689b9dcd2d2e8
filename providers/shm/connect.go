package shm

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/peerpool"
	"github.com/pinion-ps/pinion/core/socket"
	"github.com/pinion-ps/pinion/providers/shm/internal/ring"
)

// Anyone on the host can connect to the socket, so each side proves the handshake's
// secret before it is given a descriptor:
//
//	listener                       dialer
//	listens, names the socket
//	                               connects, sends its proof
//	sends its proof and memfds
//	                               sends its proof and memfds
//
// An exchange on the bootstrap connection follows each step. So whatever a side reads
// has arrived already, and no call can be held up by another process that connects.

const socketType = unix.SOCK_SEQPACKET | unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC

// backlog limits the connections that are checked for the proof.
const backlog = 64

var errNotThePeer = core.Errorf(core.ErrAuth, "the process on the Unix socket is not the peer")

func proof(m core.Meeting, dialer bool) []byte {
	mac := hmac.New(sha256.New, m.Secret())
	_, _ = fmt.Fprint(mac, "shm ", dialer)
	return mac.Sum(nil)
}

func (l *link) connect(ctx context.Context, m core.Meeting) error {
	out, err := peerpool.NewSealed("pinion-ring", int64(ring.Size))
	defer socket.CloseAll(out)
	if err == nil {
		l.outMem, err = peerpool.MapSealed(out, 0, uint64(ring.Size))
	}
	if err != nil {
		return fmt.Errorf("make a ring: %w", err)
	}
	l.out.Ring = ring.At(l.outMem)
	give := func() error {
		rights := unix.UnixRights(out, l.endpoint.pool)
		return os.NewSyscallError("pass descriptors", unix.Sendmsg(l.socket, proof(m, m.Dialed()), rights, nil, unix.MSG_NOSIGNAL))
	}
	take := func() error { return l.take(proof(m, !m.Dialed())) }
	barrier := func() error {
		_, err := m.Exchange(ctx, nil)
		return err
	}
	steps := []func() error{func() error { return l.accept(ctx, m) }, give, barrier, barrier, take}
	if m.Dialed() {
		steps = []func() error{func() error { return l.dial(ctx, m) }, barrier, barrier, take, give, barrier}
	}
	for _, step := range steps {
		if err = step(); err != nil {
			return err
		}
	}
	return nil
}

func (l *link) accept(ctx context.Context, m core.Meeting) error {
	listener, err := unix.Socket(unix.AF_UNIX, socketType, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer socket.CloseAll(listener)
	socket.MarkCloseOnFork(listener)
	name := rand.Text()
	if err = errors.Join(unix.Bind(listener, socketAddr(name)), unix.Listen(listener, backlog)); err != nil {
		return fmt.Errorf("listen on a Unix socket: %w", err)
	}
	if _, err = m.Exchange(ctx, []byte(name)); err != nil {
		return err
	}
	if _, err = m.Exchange(ctx, nil); err != nil {
		return err
	}
	for range backlog + 1 {
		fd, _, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		if errors.Is(err, unix.EAGAIN) {
			break
		}
		if err != nil {
			return os.NewSyscallError("accept", err)
		}
		socket.MarkCloseOnFork(fd)
		got := make([]byte, sha256.Size)
		if _, err = unix.Read(fd, got); err == nil && hmac.Equal(got, proof(m, true)) {
			l.socket = fd
			return nil
		}
		socket.CloseAll(fd)
	}
	return errNotThePeer
}

func (l *link) dial(ctx context.Context, m core.Meeting) error {
	name, err := m.Exchange(ctx, nil)
	if err != nil {
		return err
	}
	if l.socket, err = unix.Socket(unix.AF_UNIX, socketType, 0); err != nil {
		return os.NewSyscallError("socket", err)
	}
	socket.MarkCloseOnFork(l.socket)
	if err = unix.Connect(l.socket, socketAddr(string(name))); errors.Is(err, unix.ECONNREFUSED) {
		return core.Errorf(core.ErrUnavailable, "the peer is in another network namespace").
			Fix("to share memory, run both in one pod, or on the host's network")
	}
	if err != nil {
		return os.NewSyscallError("connect", err)
	}
	return os.NewSyscallError("send", unix.Send(l.socket, proof(m, true), unix.MSG_NOSIGNAL))
}

func socketAddr(name string) *unix.SockaddrUnix { return &unix.SockaddrUnix{Name: "@pinion-" + name} }

// take receives the peer's ring and pool.
func (l *link) take(want []byte) error {
	got := make([]byte, sha256.Size)
	fds, err := socket.ReceiveFds(l.socket, got, 2)
	if err != nil {
		return err
	}
	defer socket.CloseAll(fds[0])
	l.pool.Fd = fds[1]
	if !hmac.Equal(got, want) {
		return errNotThePeer
	}
	if l.inMem, err = peerpool.MapSealed(fds[0], 0, uint64(ring.Size)); err != nil {
		return fmt.Errorf("map the peer's ring: %w", err)
	}
	l.in.Ring = ring.At(l.inMem)
	return nil
}
