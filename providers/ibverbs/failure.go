//go:build cgo

package ibverbs

import (
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

const portRemedy = "check the port's cable, its switch and its interface (\"rdma link\" shows its state)"

var (
	errLinkClosed     = core.Errorf(core.ErrClosed, "the RDMA link is closed")
	errEndpointClosed = core.Errorf(core.ErrClosed, "the ibverbs endpoint is closed")
)

// A failure keeps the first error that it is given, since later ones only follow from it.
type failure struct{ err atomic.Pointer[error] }

func (f *failure) set(err error) bool { return f.err.CompareAndSwap(nil, &err) }

func (f *failure) get() error {
	if err := f.err.Load(); err != nil {
		return *err
	}
	return nil
}

// refusal explains why the device would not make something.
func (d *device) refusal(action string, err error) error {
	switch {
	case errors.Is(err, syscall.ENOMEM):
		return core.Errorf(core.ErrPinLimit, "%s on %s: %w", action, d.name, err).
			Fix("the device or the kernel has run out of queues: \"rdma resource\" shows how many are in use")
	case errors.Is(err, syscall.ENETDOWN):
		return core.Errorf(core.ErrUnavailable, "%s on %s: %w", action, d.name, err).Fix(portRemedy)
	case errors.Is(err, syscall.EMFILE):
		return core.Errorf(core.ErrLimit, "%s on %s: %w", action, d.name, err).
			Fix("raise the limit on open files (ulimit -n)")
	}
	return core.Errorf(core.ErrUnavailable, "%s on %s: %w", action, d.name, err).
		Fix("see the kernel's log (dmesg), or name another device with --interface")
}

func likelyCause(status verbs.Status) string {
	switch status {
	case verbs.RetriesExceeded:
		return "the peer exited or closed the link, a port is down, or the network drops RDMA packets (check the MTU along the path)"
	case verbs.RemoteAccess:
		return "the peer's memory is no longer pinned, or the address lies outside it"
	case verbs.LocalProtection:
		return "the memory here is not pinned under the key that was given"
	case verbs.LocalLength, verbs.RemoteInvalid:
		return "a message is longer than the receiver's slots, or the two ends differ on the MTU"
	case verbs.RemoteOperation:
		return "the peer's device could not place the bytes; its log says why"
	case verbs.Flushed:
		return "the queue pair had stopped already, because the network dropped its packets, the device is going away, or it refused a request of the peer's"
	}
	return "a fault in the device or its driver; see the kernel's log (dmesg)"
}

func (l *link) failCompletion(operation string, c *verbs.Completion) {
	if l.failure.get() != nil {
		return // The rest of the queue is being flushed.
	}
	l.failure.set(core.Errorf(core.ErrPeerLost, "%s on %s: %s (status %d, vendor error %#x)",
		operation, l, c.Status(), uint32(c.Status()), c.VendorError()).Fix("likely cause: %s", likelyCause(c.Status())))
}

// failPost is called with mu, after a queue pair has refused its requests.
func (d *device) failPost(qp uint32, err error) {
	if l := d.links[qp]; l != nil && l.failure.get() == nil {
		l.failure.set(core.Errorf(core.ErrPeerLost, "post on %s: %w", l, err).
			Fix("likely cause: the queue pair had stopped, or the device was removed or reset; see the kernel's log (dmesg)"))
		d.bell.ring()
	}
}

func (d *device) failed() bool { return d.failure.get() != nil }

// fail ends every link of the device. The caller does not hold mu.
func (d *device) fail(action string, cause error) {
	err := core.Errorf(core.ErrPeerLost, "%s on %s: %w", action, d.name, cause).
		Fix("likely cause: the device was removed or reset; see the kernel's log (dmesg)")
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.failure.set(err) {
		return
	}
	for _, l := range d.links {
		l.failure.set(err)
	}
	d.bell.ring()
}

// watch handles the device's faults until stop is called. They need a reader of
// their own, because a caller that spins on Poll makes no system call to see them.
func (d *device) watch() (stop func(), err error) {
	fd, err := unix.FcntlInt(uintptr(d.verbs.EventFd()), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), d.name)
	conn, err := file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	var stopping atomic.Bool
	done := make(chan struct{})
	go func() {
		defer close(done)
		var gone error
		err := conn.Read(func(uintptr) bool {
			gone = d.verbs.Faults(d.fault)
			return gone != nil
		})
		if !stopping.Load() {
			d.fail("read events", errors.Join(gone, err))
		}
	}()
	return func() {
		stopping.Store(true)
		_ = file.Close() // It was only watched, so nothing can be lost.
		<-done
	}, nil
}

func (d *device) fault(f verbs.Fault) {
	// What arrived before the fault is still read, and a completion names a cause best.
	d.poll()
	d.bell.ring() // That may have made a control message due.
	if f.QP == 0 && f.Port == 0 {
		d.fail("all traffic stopped", errors.New(f.Text))
		return
	}
	if f.Port != 0 {
		// The queue pairs send their packets again for as long, so a port that comes back has lost nothing.
		time.AfterFunc(d.patience, func() { d.checkPort(f.Port) })
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if l := d.links[f.QP]; l != nil && l.failure.get() == nil {
		l.failure.set(core.Errorf(core.ErrPeerLost, "receive on %s: the queue pair stopped (%s)", l, f.Text).
			Fix("likely cause: its port went down, the device is going away, or the peer wrote to memory that is not pinned here"))
		d.bell.ring()
	}
}

// checkPort fails the links of a port that is still down.
func (d *device) checkPort(number int) {
	d.setupMu.Lock()
	defer d.setupMu.Unlock()
	if d.closed {
		return
	}
	if _, err := d.verbs.Port(number); err == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, l := range d.links {
		if l.port.Number == number {
			l.failure.set(core.Errorf(core.ErrPeerLost, "the port of %s went down, and has not come back in %v", l, d.patience).Fix(portRemedy))
			d.bell.ring()
		}
	}
}
