package handshake

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/core/internal/oserr"
	"github.com/pinion-ps/pinion/core/socket"
)

// MaxUnauthenticated limits the connections that have not yet proved the token. The oldest
// makes way for a new one, so that silent connections cannot keep a member of the job out.
const MaxUnauthenticated = 512

// A Caller is a peer that has proved the token and asks to connect.
type Caller struct {
	Info    []byte
	Control bool // the connection carries no tensors
}

// ErrCrossed turns away a caller to whom the listener is itself connecting.
var ErrCrossed = errors.New("a connection in the other direction is used instead")

// Accept decides on a caller, who is told the text of an error. Calls may overlap.
type Accept func(Caller) (Party, error)

type listener struct {
	host   *Host
	accept Accept

	mu              sync.Mutex
	unauthenticated list.List // of net.Conn, oldest first
}

// Listen accepts peers at addr until the host is stopped, and returns the address that it got.
func (h *Host) Listen(ctx context.Context, addr string, accept Accept) (netip.AddrPort, error) {
	tcp, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
	if err != nil {
		return netip.AddrPort{}, explainListen(addr, err)
	}
	socket.CloseOnFork(tcp)
	h.mu.Lock()
	defer h.mu.Unlock()
	if err = context.Cause(h.life); err != nil {
		return netip.AddrPort{}, errors.Join(err, tcp.Close())
	}
	h.listeners = append(h.listeners, tcp)
	h.running.Go(func() { (&listener{host: h, accept: accept}).run(tcp) })
	return addrPort(tcp.Addr()), nil
}

func explainListen(addr string, err error) error {
	var dns *net.DNSError
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		return core.Errorf(err, "listen on %s: the port is already in use", addr).
			Fix("choose another port, or stop what uses it (ss -ltnp shows which process)")
	case errors.Is(err, unix.EADDRNOTAVAIL):
		return core.Errorf(err, "listen on %s: this host has no such address", addr).
			Fix("use one that \"ip address\" lists, or leave the host out to listen on all")
	case errors.As(err, &dns):
		return core.Errorf(err, "listen on %s: the name %q does not resolve: %s", addr, dns.Name, dns.Err)
	}
	return err
}

func (l *listener) run(tcp net.Listener) {
	h := l.host
	retry := backoff.Backoff{Min: time.Millisecond, Max: 10 * time.Millisecond}
	for !h.Deaf.Load() {
		conn, err := tcp.Accept()
		if err != nil {
			if h.life.Err() == nil && h.firstTime("accept") {
				h.cfg.Env.Logger.Warn("cannot accept a connection", "cause", oserr.WithRemedy(err))
			}
			l.dropOldest(0) // That frees a descriptor.
			if retry.Sleep(h.life) != nil {
				return
			}
			continue
		}
		socket.CloseOnFork(conn)
		retry.Reset()
		l.dropOldest(MaxUnauthenticated - 1)
		l.mu.Lock()
		entry := l.unauthenticated.PushBack(conn)
		l.mu.Unlock()
		h.running.Go(func() { l.serve(conn, entry) })
	}
}

// dropOldest closes an unauthenticated connection if there are more than limit.
func (l *listener) dropOldest(limit int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unauthenticated.Len() > limit {
		_ = l.unauthenticated.Remove(l.unauthenticated.Front()).(net.Conn).Close()
	}
}

func (l *listener) serve(conn net.Conn, entry *list.Element) {
	h := l.host
	b := h.newBootstrap(conn, false)
	defer b.watch(h.life, h.timeout, errSlowHandshake)()

	err := b.authenticate(h.Identity)
	l.mu.Lock()
	l.unauthenticated.Remove(entry)
	l.mu.Unlock()
	// Port scans, health checks and callers that have come through at another address are not worth a line of the log.
	level := slog.LevelDebug
	var intro message
	if err == nil {
		intro, err = b.expect(stepIntro)
	}
	if err == nil || turnedAway(err) {
		level = slog.LevelWarn
	}
	if err == nil {
		err = l.introduce(b, intro)
	}
	if err != nil && h.life.Err() == nil && !errors.Is(err, ErrCrossed) {
		h.cfg.Env.Logger.Log(b.ctx, level, "turned a connection away", "from", conn.RemoteAddr().String(), "cause", b.explain(err))
	}
}

func (l *listener) introduce(b *bootstrap, theirs message) error {
	if theirs.Rejoin != nil {
		b.acceptRejoin(theirs)
		return nil
	}
	party, err := l.accept(Caller{Info: theirs.Data, Control: theirs.Control})
	if err != nil {
		_ = b.send(message{Step: stepIntro, Error: fmt.Sprintf("%.2000s", err)})
		return err
	}
	if err = b.send(message{Step: stepIntro, Identity: l.host.Identity, Providers: l.host.providers, Data: party.Info}); err != nil {
		return err
	}
	b.Control = theirs.Control
	return b.establish(theirs, party)
}
