package shm

import (
	"errors"
	"io"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/peerpool"
	"github.com/pinion-ps/pinion/core/socket"
	"github.com/pinion-ps/pinion/providers/shm/internal/ring"
)

type link struct {
	endpoint      *endpoint
	socket        int
	in            ring.Consumer
	out           ring.Producer
	inMem, outMem []byte
	pool          peerpool.Pool
	hungUp        atomic.Bool
	scratch       [1]byte
}

var _ interface {
	core.Link
	core.Polled
	core.Mapper
} = (*link)(nil)

func (l *link) Fd() int { return l.socket }

func (l *link) Read(p []byte) (int, error) {
	// What the peer wrote before it hung up is read first.
	hungUp := l.hungUp.Load()
	n, err := l.in.Read(p)
	if n > 0 && l.in.Ring.Starved.Load() != 0 {
		l.wakePeer()
	}
	if n == 0 && err == nil && hungUp {
		err = io.EOF
	}
	return n, err
}

func (l *link) Unread() int { return l.in.Unread() }

func (l *link) Write(parts [][]byte) (int, error) {
	n, err := l.out.Write(parts)
	if n > 0 {
		l.wakePeer()
	}
	return n, err
}

var bell = []byte{1}

func (l *link) wakePeer() {
	// Pairs with Arm: the peer's last poll sees our work, or this sees its flag.
	if asleep := &l.out.Ring.Asleep; asleep.Load() != 0 && asleep.Swap(0) != 0 {
		// A full socket wakes the peer anyway, and a closed one shows in Ack.
		_ = unix.Send(l.socket, bell, unix.MSG_NOSIGNAL)
	}
}

func (l *link) Poll() {}

func (l *link) Arm() {
	if asleep := &l.in.Ring.Asleep; asleep.Load() == 0 {
		asleep.Store(1)
	}
}

// maxBells bounds one Ack. The peer rings once for each Arm.
const maxBells = 64

func (l *link) Ack() {
	for range maxBells {
		n, err := unix.Read(l.socket, l.scratch[:])
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		if n <= 0 && !errors.Is(err, unix.EINTR) {
			l.hungUp.Store(true)
			return
		}
	}
}

func (l *link) Map(at core.Place, n int) ([]byte, error) { return l.pool.Map(at, n) }

func (l *link) unmap() error {
	errs := []error{l.pool.Close()}
	socket.CloseAll(l.pool.Fd)
	for _, mem := range [][]byte{l.inMem, l.outMem} {
		if mem != nil {
			errs = append(errs, unix.Munmap(mem))
		}
	}
	return errors.Join(errs...)
}

// Close and Detach unmap first, because the peer takes the socket's end to mean
// that its memory is out of reach.
func (l *link) Close() error {
	err := l.unmap()
	socket.CloseAll(l.socket)
	return err
}

func (l *link) Detach(released func()) error {
	err := errors.Join(l.unmap(), unix.Shutdown(l.socket, unix.SHUT_WR))
	l.endpoint.watch(l.socket, released)
	return err
}
