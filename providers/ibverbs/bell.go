package ibverbs

import (
	"encoding/binary"
	"errors"
	"sync"

	"golang.org/x/sys/unix"
)

// A bell is the descriptor that links give their caller. It signals when the
// completion channel does, and when it is rung, because some events have no
// completion: a device fails, or a link is closed and leaves its slots to others.
type bell struct {
	fd    int // an epoll set of the channel and event
	event int

	mu    sync.Mutex
	rung  bool
	count [8]byte
}

func newBell(channel int) (*bell, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	event, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	b := &bell{fd: fd, event: event}
	for _, source := range []int{channel, event} {
		if err := unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, source, &unix.EpollEvent{Events: unix.EPOLLIN}); err != nil {
			return nil, errors.Join(err, b.close())
		}
	}
	return b, nil
}

func (b *bell) ring() {
	b.mu.Lock()
	defer b.mu.Unlock()
	binary.NativeEndian.PutUint64(b.count[:], 1)
	_, _ = unix.Write(b.event, b.count[:]) // It fails only when the count is full, and so signals already.
	b.rung = true
}

// clear undoes ring. The channel is cleared by its owner.
func (b *bell) clear() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.rung {
		_, _ = unix.Read(b.event, b.count[:]) // It fails only when there is nothing to clear.
		b.rung = false
	}
}

func (b *bell) close() error { return errors.Join(unix.Close(b.event), unix.Close(b.fd)) }
