package progress

import (
	"fmt"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core/internal/oserr"
)

// An alarm is a timer that can be postponed without waking a thread. A timer of Go's wakes a thread at
// the time that was first set, and where no core is free, that stalls a spinning driver for tens of microseconds.
type alarm struct {
	fd    int
	file  *os.File // owns fd
	rings chan struct{}
}

func newAlarm() (*alarm, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("set up a timer: %w", oserr.WithRemedy(err))
	}
	a := &alarm{fd, os.NewFile(uintptr(fd), "timerfd"), make(chan struct{}, 1)}
	go a.listen()
	return a, nil
}

func (a *alarm) listen() {
	defer close(a.rings)
	for count := make([]byte, 8); ; {
		if _, err := a.file.Read(count); err != nil {
			return
		}
		select {
		case a.rings <- struct{}{}:
		default:
		}
	}
}

// set replaces the time at which it rings. It may still ring once for an earlier one.
func (a *alarm) set(after time.Duration) {
	when := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(after))}
	_, _, _ = unix.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(a.fd), 0, uintptr(unsafe.Pointer(&when)), 0, 0, 0)
}

func (a *alarm) close() error {
	err := a.file.Close()
	for range a.rings {
	}
	return err
}
