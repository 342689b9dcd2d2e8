package channel

import (
	"errors"
	"fmt"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/failover"
	"github.com/pinion-ps/pinion/core/fabric/internal/handshake"
)

// A Rail is one link to a peer, with the frames that wait on either side of it.
type Rail struct {
	Index  int
	Link   core.Link         // nil during a failover
	Writer core.RemoteWriter // the same link, or nil
	polled core.Polled       // the same link, or nil

	conn   *Conn
	outbox outbox // guarded by the connection's lock

	// These belong to the driver.
	inbox    inbox
	readable bool
}

// useRoute gives the connection its rails, and describes them for the state machine.
func (c *Conn) useRoute(route handshake.Route) failover.Route {
	c.Rails, c.bootstrap = []*Rail{&c.First}, route.Bootstrap
	names := make([]string, len(route.Links))
	for i, link := range route.Links {
		if i > 0 {
			c.Rails = append(c.Rails, new(Rail))
		}
		r := c.Rails[i]
		r.conn, r.Index, r.Link = c, i, link
		r.polled, _ = link.(core.Polled)
		r.Writer, _ = link.(core.RemoteWriter)
		r.inbox = inbox{bytes: make([]byte, minInbox), exact: r.Writer != nil}
		if name, ok := link.(fmt.Stringer); ok {
			names[i] = name.String()
		}
	}
	c.Mapper, _ = c.First.Link.(core.Mapper)
	c.Replaceable = route.Bootstrap >= 0 && c.Mapper == nil
	c.transfers.Attach()
	c.receiver.Routed(route.Provider)
	return failover.Route{Provider: route.Provider, Rails: names, Replaceable: c.Replaceable}
}

func (c *Conn) closeLinks() (err error) {
	for _, r := range c.Rails {
		if r.Link != nil {
			err = errors.Join(err, r.Link.Close())
		}
		r.Link, r.polled, r.Writer = nil, nil, nil
	}
	return err
}

// resetRails forgets the frames that were on their way over links which are now closed.
func (c *Conn) resetRails() {
	c.First = Rail{conn: c, outbox: outbox{waiters: c.First.outbox.waiters}}
	c.Rails = c.Rails[:1]
}
