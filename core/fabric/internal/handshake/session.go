package handshake

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
)

// MaxInfo limits what a process says of itself in the handshake.
const MaxInfo = 4 << 10

// A Party is what the layer above gives to one handshake.
type Party struct {
	Name string // what errors call the peer
	Info []byte // becomes the peer's [Session.Info]

	// Connected is called if the handshake succeeds, before [Host.Stop] can return. It owns the route.
	Connected func(*Session, Route)
}

// A Session is what a handshake has established about a peer. It lasts across failovers.
type Session struct {
	Identity      string
	Info          []byte
	Control       bool     // the connection carries no tensors
	Providers     []string // those that both sides allow, best first
	Local, Remote netip.AddrPort

	host   *Host
	name   atomic.Pointer[string]
	dialed bool
	target Target // if it was
	secret []byte

	rejoinable bool // the host lists it

	encrypted  bool
	serverName string // the host that was dialled, which a certificate must be for
}

// SetName sets what errors call the peer.
func (s *Session) SetName(name string) { s.name.Store(&name) }

// String gives the peer's name and address.
func (s *Session) String() string { return fmt.Sprintf("%s at %v", *s.name.Load(), s.Remote) }

// A Route is the links to a peer.
type Route struct {
	Provider string
	Links    []core.Link

	// Bootstrap is the socket of the bootstrap connection, or -1 if a link took it over. It is kept because
	// the kernel closes it when the peer dies, which a device may never notice, and because a failover needs it.
	Bootstrap int
}

// Close closes the links and the socket.
func (r Route) Close() (err error) {
	for _, link := range r.Links {
		err = errors.Join(err, link.Close())
	}
	if r.Bootstrap >= 0 {
		err = errors.Join(err, os.NewSyscallError("close", unix.Close(r.Bootstrap)))
	}
	return err
}

// Reconnect starts a goroutine that waits for the pause, and then makes new links with one of the providers.
// It takes over the bootstrap connection's socket, and passes the result to done, which owns the route.
// If no provider worked and the bootstrap connection is intact, the route has that socket and no links.
func (s *Session) Reconnect(fd int, providers []string, pause time.Duration, done func(Route, error)) (cancel func(), err error) {
	h := s.host
	conn, err := socket.Conn(fd)
	if err != nil {
		return nil, err
	}
	if err = h.enter(); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	ctx, cancel := context.WithCancel(h.life)
	go func() {
		defer h.running.Done()
		defer cancel()
		b := &bootstrap{Session: s, conn: conn}
		defer b.watch(ctx, pause+h.timeout, errSlowHandshake)()
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
		done(b.chooseProvider(providers))
	}()
	return cancel, nil
}
