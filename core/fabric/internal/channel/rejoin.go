package channel

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core/fabric/internal/failover"
	"github.com/pinion-ps/pinion/core/fabric/internal/handshake"
	"github.com/pinion-ps/pinion/core/fabric/internal/progress"
)

// This file replaces the bootstrap connection when package failover asks for that, or the peer does.

// A redial is the making of a new one, which runs on a goroutine of its own.
type redial struct{ cancel func() }

// abandon does nothing to nil.
func (r *redial) abandon() {
	if r != nil {
		r.cancel()
	}
}

func (c *Conn) startRedial(probe *failover.Probe) {
	c.redial.abandon()
	r, provider := new(redial), ""
	if probe != nil {
		provider = probe.Provider()
	}
	wanted := func(route handshake.Route) bool { return probe.Better(describe(route)) }
	var err error
	r.cancel, err = c.Session.Redial(provider, wanted, func(rejoin handshake.Rejoin, err error) {
		c.Lock()
		defer c.Unlock()
		switch {
		case err == nil && c.redial == r:
			c.offerRejoin(rejoin)
		case err == nil:
			c.logClose(closeSocket(rejoin.Bootstrap))
		case c.redial == r:
			c.set.logger.Debug("a new bootstrap connection was not made", "peer", c.Session.String(), "probe", provider, "cause", err)
			c.apply(c.machine.RedialFailed())
			c.set.loop.Wake()
		}
	})
	if c.redial = r; err != nil {
		c.redial = nil
		c.apply(c.machine.RedialFailed())
	}
}

// graceOver is called without the lock.
func (c *Conn) graceOver() {
	c.Lock()
	defer c.Unlock()
	if c.rejoin == nil && c.machine.State() != failover.Down {
		c.apply(c.machine.GraceOver(progress.Now()))
		c.set.loop.Wake()
	}
}

// rejoined is for the listener. It is called without the lock.
func (c *Conn) rejoined(r handshake.Rejoin) {
	c.Lock()
	defer c.Unlock()
	c.offerRejoin(r)
}

// offerRejoin passes a new connection to the driver.
func (c *Conn) offerRejoin(r handshake.Rejoin) {
	c.logClose(c.dropRejoin())
	if c.rejoin = &r; c.machine.State() == failover.Down {
		c.logClose(c.dropRejoin())
		return
	}
	c.Schedule()
	c.set.loop.Wake()
}

func (c *Conn) dropRejoin() error {
	r := c.rejoin
	if c.rejoin = nil; r == nil {
		return nil
	}
	return closeSocket(r.Bootstrap)
}

func (c *Conn) takeRejoin() {
	if c.machine.State() == failover.Down {
		return
	}
	r := c.rejoin
	c.closeBootstrap()
	c.redial.abandon()
	c.logClose(c.handshake.abandon())
	c.rejoin, c.redial, c.handshake, c.hungUp = nil, nil, nil, false
	c.path, c.bootstrap = r.Path, r.Bootstrap
	c.set.watchBootstrap(c)
	c.apply(c.machine.Rejoined(r.Probed))
}

func (c *Conn) closeBootstrap() {
	if fd := c.takeBootstrap(); fd >= 0 {
		c.logClose(closeSocket(fd))
	}
}

func closeSocket(fd int) error { return os.NewSyscallError("close", unix.Close(fd)) }
