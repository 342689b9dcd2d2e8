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
	Remote core.RemoteQueue  // likewise
	polled core.Polled       // the same link, or nil

	conn               *Conn
	outbox             outbox // guarded by the connection's lock
	written, announced uint64 // likewise: the writes with a Placed frame that have finished, and the count in the last After

	// These belong to the driver.
	inbox    inbox
	placed   uint64 // the Placed frames that have arrived
	readable bool
}

// describe is what the state machine knows of a route.
func describe(route handshake.Route) failover.Route {
	names := make([]string, len(route.Links))
	for i, link := range route.Links {
		if name, ok := link.(fmt.Stringer); ok {
			names[i] = name.String()
		}
	}
	_, maps := route.Links[0].(core.Mapper)
	return failover.Route{Provider: route.Provider, Rails: names, Took: route.Bootstrap < 0, Maps: maps}
}

// useRoute gives the connection its rails, once the state machine knows of them.
func (c *Conn) useRoute(route handshake.Route) {
	c.Rails, c.bootstrap = []*Rail{&c.First}, route.Bootstrap
	for i, link := range route.Links {
		if i > 0 {
			c.Rails = append(c.Rails, new(Rail))
		}
		r := c.Rails[i]
		r.conn, r.Index, r.Link = c, i, link
		r.polled, _ = link.(core.Polled)
		r.Writer, _ = link.(core.RemoteWriter)
		r.Remote, _ = link.(core.RemoteQueue)
		r.inbox = inbox{bytes: make([]byte, minInbox), exact: r.Writer != nil}
	}
	c.Mapper, _ = c.First.Link.(core.Mapper)
	c.Replaceable = c.machine.Replaceable()
	c.transfers.Attach()
	c.receiver.Routed(route.Provider)
}

func (c *Conn) closeLinks() (err error) {
	c.transfers.Quiesce()
	for _, r := range c.Rails {
		if r.Link != nil {
			err = errors.Join(err, r.Link.Close())
		}
		r.Link, r.polled, r.Writer, r.Remote = nil, nil, nil, nil
	}
	return err
}

// resetRails forgets the frames that were on their way over links which are now closed.
func (c *Conn) resetRails() {
	c.First = Rail{conn: c, outbox: outbox{waiters: c.First.outbox.waiters}}
	c.Rails = c.Rails[:1]
}
