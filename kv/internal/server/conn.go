package server

import (
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A conn handles one connection. It answers the operations that are about the connection itself, and passes the others on.
type conn struct {
	service.Conn
	server *Server
	ended  bool
}

func (c *conn) Message(p *fabric.Peer, d *fabric.Delivery) {
	if c.ended {
		return
	}
	if c.Peer == nil {
		c.Peer, c.server.conns[c] = p, struct{}{}
	}
	if err := c.handle(&c.server.request, d); err != nil {
		p.Abort(err)
	}
}

// handle returns an error for a breach of the protocol.
func (c *conn) handle(r *wire.Request, d *fabric.Delivery) error {
	s := c.server
	switch err := r.Parse(d.Header); {
	case err != nil:
		return err
	case !r.Op.Moves() && r.Op != wire.Share && len(d.Windows) > 0:
		return wire.Malformed("request")
	case r.Op == wire.Report:
		c.Reply(r.ID, wire.JSON(s.describe()), nil)
	case r.Op == wire.Command:
		return c.order(r.ID, d.Payload)
	case r.Op == wire.Open && c.Client == 0 && r.Seq != 0:
		c.open(r.ID, r.Seq)
	case (r.Op == wire.List || r.Op == wire.Tables) && c.Host.Storage.Store != nil: // Another server may ask.
		return s.handlers[r.Op](&c.Conn, r, d)
	case r.Op == wire.Cancel:
		return c.cancel(r.ID, d.Payload)
	case r.Op == wire.Open || c.Client == 0:
		return wire.Malformed("request")
	case r.Op == wire.Enter:
		return c.enter(d.Payload)
	default:
		return s.handlers[r.Op](&c.Conn, r, d)
	}
	return nil
}

func (c *conn) order(id uint32, payload []byte) error {
	var order wire.Order
	if json.Unmarshal(payload, &order) != nil {
		return wire.Malformed("order")
	}
	return c.server.order(&c.Caller, order, func(o wire.Outcome, err error) { c.Reply(id, wire.JSON(o), err) })
}

var errReconnected = core.Errorf(core.ErrPeerLost, "a client's connection broke, and it has made another")

// open starts the client's session, or resumes it.
func (c *conn) open(id uint32, client uint64) {
	s, stored := c.server, c.Host.Storage
	if stored.Store == nil || stored.State.Unsettled {
		c.Reply(id, nil, core.Errorf(core.ErrPeerLost, "server %d is loading its store", c.Host.Rank))
		return
	}
	if old := s.clients[client]; old != nil {
		old.Peer.Abort(errReconnected)
		old.end(errReconnected)
	}
	c.Client, s.clients[client] = client, c
	store := stored.Store
	store.AddClients(1)
	opened := wire.Opened{Session: store.Commits.Open(client, core.NewID()), Origin: stored.State.Origin, Durable: stored.Disk != nil, Loops: c.Host.Loops.Len()}
	stored.Opened()
	if !s.used {
		s.used = true
		s.report()
	}
	store.WhenSynced(store.Appended(), func() { c.Reply(id, wire.JSON(opened), nil) })
}

var errMovedOn = core.Errorf(wire.ErrRegrouping, "a worker has gone on to another generation")

// enter puts a worker in a generation, or takes it out.
func (c *conn) enter(payload []byte) error {
	m, err := wire.ParseMembership(payload)
	if err != nil || c.Hello.From != wire.Worker {
		return wire.Malformed("membership")
	}
	if m.Generation != c.Membership.Generation {
		c.leave(errMovedOn)
		c.Membership, c.server.entered[c.Hello.Rank] = m, m.Generation
		for _, w := range c.server.watchers {
			err = errors.Join(err, w.Entered(&c.Conn))
		}
	}
	if err != nil {
		c.leave(err)
	} else if m.Left != nil {
		c.leave(m.Left.Err())
	}
	return err
}

func (c *conn) leave(why error) {
	if c.Membership.Generation == 0 {
		return
	}
	for _, w := range c.server.watchers {
		w.Left(&c.Conn, c.Membership.Generation, c.Hello.Rank, why)
	}
	c.Membership = wire.Membership{}
}

func (c *conn) cancel(id uint32, cause []byte) error {
	if len(cause) == 0 {
		return wire.Malformed("cancellation")
	}
	why := wire.ParseCause(cause)
	c.Cancel(id, why)
	for _, canceller := range c.server.cancellers {
		canceller.Cancel(&c.Conn, id, why)
	}
	return nil
}

func (c *conn) Down(_ *fabric.Peer, err error) {
	if errors.Is(err, core.ErrPeerLost) && !c.ended {
		c.server.Logger.Warn("a client was lost", "cause", err)
	}
	c.end(err)
}

// end gives up all that the connection has under way.
func (c *conn) end(why error) {
	s := c.server
	if c.ended {
		return
	}
	c.ended = true
	delete(s.conns, c)
	c.leave(why)
	c.CancelAll(why)
	for _, canceller := range s.cancellers {
		canceller.Disconnected(&c.Conn, why)
	}
	c.LedgerWindow.Unhold()
	stored := c.Host.Storage
	stored.Forget(&c.Caller)
	if c.Client != 0 {
		delete(s.clients, c.Client)
		stored.Store.AddClients(-1)
		stored.Store.Commits.Disconnected(time.Now(), c.Client, errors.Is(why, core.ErrPeerLeft))
		s.alarm.Set(stored.Store.Deadline())
	}
}

// drop ends every connection.
func (s *Server) drop(why error) {
	s.endAll(why, func(*conn) bool { return true }, func(p *fabric.Peer) { p.Abort(why) })
}

// leave ends the connections that match, among which are all workers', with a goodbye.
func (s *Server) leave(match func(*conn) bool) { s.endAll(wire.ErrClosed, match, (*fabric.Peer).Leave) }

// endAll hangs up on all before it ends any, so that clients repeat their calls, and hear no refusal of them.
func (s *Server) endAll(why error, match func(*conn) bool, hangUp func(*fabric.Peer)) {
	s.rounds.Interrupt(func() {
		conns := slices.DeleteFunc(slices.Collect(maps.Keys(s.conns)), func(c *conn) bool { return !match(c) })
		for _, c := range conns {
			hangUp(c.Peer)
		}
		for _, c := range conns {
			c.end(why)
		}
	})
	clear(s.entered)
}
