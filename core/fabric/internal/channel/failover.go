package channel

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core/fabric/internal/failover"
	"github.com/pinion-ps/pinion/core/fabric/internal/handshake"
	"github.com/pinion-ps/pinion/core/fabric/internal/progress"
)

// This file feeds events to the state machine of package failover, and carries out its actions.
// Any goroutine may report a failure, but only the driver closes links and uses the bootstrap connection.

// Abort drops the connection at once.
func (c *Conn) Abort(cause error) { c.apply(c.machine.Abort(cause)) }

// LinkFailed starts a failover, or drops a connection whose links cannot be replaced.
func (c *Conn) LinkFailed(cause error) { c.apply(c.machine.LinkFailed(cause)) }

// Halt ends the access of every link to memory before it returns, and starts a failover.
func (c *Conn) Halt() {
	for _, r := range c.Rails {
		if r.Writer != nil {
			r.Writer.Halt()
		}
	}
	c.LinkFailed(failover.ErrHalted)
}

func (c *Conn) apply(a failover.Actions) {
	for i, r := range c.Rails {
		if a.Ping>>i&1 != 0 {
			r.Queue(Ping)
		}
		if a.Pong>>i&1 != 0 {
			r.Queue(Pong)
		}
	}
	if a.Send.Kind != 0 {
		// If the socket is full or closed, the peer's silence or the next read will tell.
		_ = unix.Send(c.bootstrap, a.Send.Append(nil), unix.MSG_NOSIGNAL)
	}
	if a.CloseLinks || a.Close {
		c.Schedule() // The driver does either in work.
	}
	if a.Connect != nil {
		c.reconnect(a.Connect, a.Pause)
	}
	if a.Redial {
		c.startRedial(a.Probe)
	}
	if a.Grace > 0 {
		time.AfterFunc(a.Grace, c.graceOver)
	}
}

// takeBootstrap returns the bootstrap connection's socket, or -1, and stops reading it.
func (c *Conn) takeBootstrap() int {
	fd := c.bootstrap
	c.set.unwatch(c, fd)
	c.bootstrap = -1
	return fd
}

// tick is called without the lock.
func (c *Conn) tick() {
	c.Lock()
	defer c.Unlock()
	c.apply(c.machine.Tick(c.heard))
	c.heard = 0
}

// maxBootstrapMessages bounds one visit to the socket. A sound peer sends one ping and one pong in a tick.
const maxBootstrapMessages = 1 << 10

// readBootstrap is called without the lock. It peeks at each message before it takes it,
// because whatever follows an announcement belongs to the handshake.
func (c *Conn) readBootstrap() {
	c.Lock()
	defer c.Unlock()
	var b [failover.MaxMessage]byte
	for i := 0; c.bootstrap >= 0; i++ {
		n, _, err := unix.Recvfrom(c.bootstrap, b[:], unix.MSG_PEEK)
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		if n <= 0 || i > maxBootstrapMessages {
			c.hungUp = true
			c.Schedule()
			return
		}
		msg, size, err := failover.Parse(b[:n])
		if err != nil {
			c.Abort(err)
		}
		if size == 0 {
			return
		}
		_, _ = unix.Read(c.bootstrap, b[:size]) // The bytes are there, and nobody else reads them.
		c.apply(c.machine.Receive(msg))
	}
}

// drain reads what the peer sent before it hung up, which may be a goodbye. Once there is no more,
// it tells the machine and returns false. It is called without the lock.
func (c *Conn) drain() bool {
	c.Lock()
	readable := c.Err() == nil && c.First.Link != nil
	c.Unlock()
	if readable && c.First.receive() {
		return true
	}
	c.Lock()
	defer c.Unlock()
	c.hungUp = false
	c.apply(c.machine.HangUp(progress.Now()))
	if c.Err() == nil {
		c.closeBootstrap()
	}
	return false
}

// A reconnection is the handshake of a failover, which runs on a goroutine of its own.
type reconnection struct {
	cancel func()
	route  *handshake.Route // set when the handshake has ended
	err    error
}

// abandon does nothing to nil.
func (r *reconnection) abandon() error {
	if r == nil {
		return nil
	}
	r.cancel()
	if r.route != nil {
		return r.route.Close()
	}
	return nil
}

// reconnect starts a handshake, which passes its result to the driver.
func (c *Conn) reconnect(providers []string, pause time.Duration) {
	r := new(reconnection)
	var err error
	r.cancel, err = c.path.Reconnect(c.takeBootstrap(), providers, pause, func(route handshake.Route, err error) {
		c.Lock()
		defer c.Unlock()
		if c.machine.State() == failover.Down || c.handshake != r {
			c.logClose(route.Close())
			return
		}
		r.route, r.err = &route, err
		c.Schedule()
		c.set.loop.Wake()
	})
	if err != nil {
		c.apply(c.machine.ConnectFailed(progress.Now(), err, false))
		return
	}
	c.handshake = r
}

// waitsForPeer is true in the states of a failover in which the driver has nothing to do.
func (c *Conn) waitsForPeer() bool {
	state := c.machine.State()
	return state == failover.Announced || state == failover.Connecting && c.handshake.route == nil
}

// advanceFailover takes the next step of a failover, and reports whether there was one.
func (c *Conn) advanceFailover() bool {
	switch {
	case c.waitsForPeer():
		return false
	case c.machine.State() == failover.Stalled:
		c.suspend()
	default:
		route, err := *c.handshake.route, c.handshake.err
		c.handshake = nil
		if err == nil {
			c.resume(route)
		} else {
			c.bootstrap = route.Bootstrap
			c.set.watchBootstrap(c)
			c.apply(c.machine.ConnectFailed(progress.Now(), err, route.Bootstrap >= 0))
		}
	}
	return true
}

func (c *Conn) suspend() {
	c.set.unwatchRails(c)
	if err := c.closeLinks(); err != nil {
		_, cause := c.machine.Cause()
		c.Abort(errors.Join(cause, err)) // The device may still write, so nothing can be sent again.
		return
	}
	c.transfers.Detach()
	c.resetRails()
	c.First.outbox.bytes = slices.Clone(c.machine.Log.Unacked()) // Senders must still feel the backlog.
	c.apply(c.machine.LinksClosed(progress.Now()))
}

func (c *Conn) resume(route handshake.Route) {
	level, message := slog.LevelWarn, "a link failed, and its transfers go on over another"
	planned, cause := c.machine.Cause()
	if c.machine.Probe().Better(describe(route)) {
		message = "faster links work again, and transfers go back to them"
	} else if planned && route.Provider == c.machine.Provider() {
		level = slog.LevelDebug
	}
	c.set.logger.Log(context.Background(), level, message,
		"peer", c.Session.String(), "provider", route.Provider, "rails", len(route.Links), "cause", cause)
	a := c.machine.Connected(describe(route))
	c.useRoute(route)
	c.First.outbox.bytes = a.Resend
	c.apply(a)
	c.set.watch(c)
	c.set.Failovers.Add(1)
}
