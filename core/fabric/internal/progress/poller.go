package progress

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core/internal/oserr"
)

// A Poller watches descriptors, and can sleep on Go's own poller until one signals.
//
// The descriptors are in an inner epoll set, which is the one member of an outer
// set that Go watches. The member is switched off except during sleep. Otherwise
// each packet would wake an idle thread of the runtime while the driver spins.
type Poller struct {
	inner, outer int
	file         *os.File // owns outer
	raw          syscall.RawConn
	events       [128]unix.EpollEvent

	switchOn func(uintptr) bool // made once, so that sleeping allocates nothing
	on       bool
}

func newPoller() (_ *Poller, err error) {
	p := &Poller{inner: -1, outer: -1}
	defer func() {
		if err != nil {
			_ = p.close()
			err = fmt.Errorf("set up epoll: %w", oserr.WithRemedy(err))
		}
	}()
	if p.inner, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, err
	}
	if p.outer, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, err
	}
	err = errors.Join(unix.SetNonblock(p.outer, true), unix.EpollCtl(p.outer, unix.EPOLL_CTL_ADD, p.inner, &unix.EpollEvent{}))
	p.file = os.NewFile(uintptr(p.outer), "epoll")
	if err != nil {
		return nil, err
	}
	p.switchOn = func(uintptr) bool {
		if p.on {
			return true
		}
		p.on = true
		// Switching on a member that is ready gives Go no edge while the member is
		// still on the ready list from the last sleep. So the set is asked directly.
		var event [1]unix.EpollEvent
		return p.member(unix.EPOLLIN) != nil || len(collect(p.outer, event[:])) > 0
	}
	p.raw, err = p.file.SyscallConn()
	return p, err
}

func (p *Poller) member(events uint32) error {
	return unix.EpollCtl(p.outer, unix.EPOLL_CTL_MOD, p.inner, &unix.EpollEvent{Events: events})
}

// Add watches fd for events, edge-triggered.
func (p *Poller) Add(fd int, events uint32) error {
	event := unix.EpollEvent{Events: events | unix.EPOLLRDHUP | unix.EPOLLET, Fd: int32(fd)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.inner, unix.EPOLL_CTL_ADD, fd, &event))
}

// Remove stops watching fd.
func (p *Poller) Remove(fd int) {
	// This fails only for a descriptor that was never added.
	_ = unix.EpollCtl(p.inner, unix.EPOLL_CTL_DEL, fd, nil)
}

// Ready returns the events since the last call, without waiting.
func (p *Poller) Ready() []unix.EpollEvent { return collect(p.inner, p.events[:]) }

func collect(set int, events []unix.EpollEvent) []unix.EpollEvent {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(set),
		uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
	if errno != 0 {
		return nil
	}
	return events[:n]
}

// prepare forgets earlier interruptions. Those that follow it end the next sleep.
func (p *Poller) prepare() { _ = p.file.SetReadDeadline(time.Time{}) }

func (p *Poller) interrupt() { _ = p.file.SetReadDeadline(time.Unix(1, 0)) }

// sleep returns when a descriptor signals or interrupt is called.
func (p *Poller) sleep() {
	_ = p.raw.Read(p.switchOn)
	if p.on {
		p.on = false
		_ = p.member(0)
	}
}

func (p *Poller) close() error {
	var errs []error
	if p.file != nil {
		errs = append(errs, p.file.Close())
	}
	if p.inner >= 0 {
		errs = append(errs, unix.Close(p.inner))
	}
	return errors.Join(errs...)
}
