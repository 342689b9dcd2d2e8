package unixsock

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
)

// An exchange on the bootstrap connection follows each step. So whatever a side reads
// from the socket has arrived already, and no other process can hold a call up.
//
//	accept                        dial
//	listens, names the socket
//	                              connects, sends its proof
//	checks it, sends its own
//	                              checks that

const (
	flags   = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
	backlog = 16
)

var errStranger = core.Errorf(core.ErrAuth, "the process on the Unix socket is not the peer")

// address is abstract, so no file is left behind.
func address(name string) unix.Sockaddr { return &unix.SockaddrUnix{Name: "@unixsock-" + name} }

func accept(ctx context.Context, m core.Meeting) (core.Link, error) {
	listener, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|flags, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	defer func() { _ = unix.Close(listener) }()
	name := rand.Text()
	if err = errors.Join(unix.Bind(listener, address(name)), unix.Listen(listener, backlog)); err != nil {
		return nil, fmt.Errorf("listen on a Unix socket: %w", err)
	}
	if _, err = m.Exchange(ctx, []byte(name)); err != nil {
		return nil, err
	}
	if _, err = m.Exchange(ctx, nil); err != nil {
		return nil, err
	}
	for range backlog + 1 {
		fd, _, err := unix.Accept4(listener, flags)
		if err != nil {
			return nil, os.NewSyscallError("accept", err)
		}
		if l := link(fd); l.reads(proof(m, true)) {
			return l.orClose(l.prove(ctx, m))
		}
		_ = unix.Close(fd)
	}
	return nil, errStranger
}

func dial(ctx context.Context, m core.Meeting) (core.Link, error) {
	name, err := m.Exchange(ctx, nil)
	if err != nil {
		return nil, err
	}
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|flags, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	l := link(fd)
	if err = unix.Connect(fd, address(string(name))); err != nil {
		return l.orClose(core.Errorf(core.ErrUnavailable, "connect to the peer's Unix socket: %w", err).
			Fix("run both on one host and in one network namespace, or allow another provider"))
	}
	if err = l.prove(ctx, m); err == nil {
		_, err = m.Exchange(ctx, nil)
	}
	if err == nil && !l.reads(proof(m, false)) {
		err = errStranger
	}
	return l.orClose(err)
}

// proof tells the peer from anyone else on the host who can reach the socket.
func proof(m core.Meeting, dialer bool) []byte {
	mac := hmac.New(sha256.New, m.Secret())
	_, _ = fmt.Fprint(mac, "unixsock ", dialer)
	return mac.Sum(nil)
}

// prove sends this side's proof, which an empty socket has room for, and tells the peer so.
func (l link) prove(ctx context.Context, m core.Meeting) error {
	_, err := l.Write([][]byte{proof(m, m.Dialed())})
	if err == nil {
		_, err = m.Exchange(ctx, nil)
	}
	return err
}

func (l link) reads(want []byte) bool {
	got := make([]byte, len(want))
	n, _ := l.Read(got)
	return hmac.Equal(got[:n], want)
}

// orClose leaves nothing open after a failure.
func (l link) orClose(err error) (core.Link, error) {
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}
