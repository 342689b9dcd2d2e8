package host

import (
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core/peerpool"
	"github.com/pinion-ps/pinion/core/socket"
	"github.com/pinion-ps/pinion/providers/plugin/internal/protocol"
	"github.com/pinion-ps/pinion/providers/plugin/internal/rings"
)

// wiring is the host's end of the descriptors that a plugin inherits.
type wiring struct {
	calls                net.Conn
	lifeline, rings      int
	pluginBell, hostBell int
	header               *rings.Header
	headerMem            []byte

	ours, theirs []int // to close
}

// open fills in what the plugin inherits. Whatever the outcome, the caller closes the wiring.
func (w *wiring) open(inherited *[protocol.FdEnd]int, pool int) (err error) {
	calls, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	socket.MarkCloseOnFork(calls[0])
	w.theirs = append(w.theirs, calls[1])
	if w.calls, err = socket.Conn(calls[0]); err != nil {
		return err
	}
	lifeline, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	socket.MarkCloseOnFork(lifeline[0])
	w.lifeline, w.ours, w.theirs = lifeline[0], append(w.ours, lifeline[0]), append(w.theirs, lifeline[1])
	for _, bell := range []*int{&w.pluginBell, &w.hostBell} {
		if *bell, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
			return os.NewSyscallError("eventfd", err)
		}
		w.ours = append(w.ours, *bell)
	}
	if w.rings, err = peerpool.NewSealed("pinion-plugin", rings.HeaderSize); err != nil {
		return err
	}
	w.ours = append(w.ours, w.rings)
	w.header, w.headerMem, err = rings.MapHeader(w.rings)
	inherited[protocol.FdHost], inherited[protocol.FdLifeline], inherited[protocol.FdPool] = calls[1], lifeline[1], pool
	inherited[protocol.FdRings], inherited[protocol.FdPluginBell], inherited[protocol.FdHostBell] = w.rings, w.pluginBell, w.hostBell
	return err
}

func (w *wiring) closeTheirs() {
	socket.CloseAll(w.theirs...)
	w.theirs = nil
}

func (w *wiring) close() {
	w.closeTheirs()
	socket.CloseAll(w.ours...)
	if w.calls != nil {
		_ = w.calls.Close()
	}
	if w.headerMem != nil {
		_ = unix.Munmap(w.headerMem)
	}
}

func (w *wiring) wakePlugin() { rings.Wake(&w.header.PluginAsleep, w.pluginBell) }

// A oneCaller is a listener whose one connection is made already.
type oneCaller struct {
	waiting chan net.Conn
	once    sync.Once
}

func listenFor(conn net.Conn) *oneCaller {
	l := &oneCaller{waiting: make(chan net.Conn, 1)}
	l.waiting <- conn
	return l
}

func (l *oneCaller) Accept() (net.Conn, error) {
	if conn, ok := <-l.waiting; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l *oneCaller) Close() error {
	l.once.Do(func() { close(l.waiting) })
	return nil
}

func (*oneCaller) Addr() net.Addr { return &net.UnixAddr{Net: "unix"} }
