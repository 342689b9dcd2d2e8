package server

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A conn handles one connection. It answers the operations that are about the connection itself, and passes the others on.
type conn struct {
	service.Conn
	server  *Server
	storage storage.Client
	ended   bool
}

func (c *conn) Message(p *fabric.Peer, d *fabric.Delivery) {
	if c.ended {
		return
	}
	if c.Peer == nil {
		c.Peer, c.storage.Name, c.server.conns[c] = p, p, struct{}{}
	}
	if err := c.handle(&c.server.request, d); err != nil {
		p.Abort(err)
	}
}

// handle returns an error for a breach of the protocol.
func (c *conn) handle(r *wire.Request, d *fabric.Delivery) error {
	s, stored := c.server, c.Host.Storage
	switch err := r.Parse(d.Header); {
	case err != nil:
		return err
	case !r.Op.Moves() && len(d.Windows) > 0:
		return wire.Malformed("request")
	case r.Op == wire.Report:
		c.Reply(r.ID, wire.JSON(s.describe()), nil)
	case r.Op == wire.Checkpoint:
		return c.order(r.ID, d.Payload)
	case r.Op == wire.Open && c.Session == nil:
		c.open(r.ID)
	case r.Op == wire.Open || c.Session == nil:
		return wire.Malformed("request")
	case r.Op == wire.Enter:
		return c.enter(d.Payload)
	case r.Op == wire.Cancel:
		return c.cancel(r.ID, d.Payload)
	case r.Op == wire.Mark:
		stored.Mark(&c.storage, wire.Epoch(r.Seq), r.Flags.Has(wire.FlagGivenUp))
	case stored.MustHold(&c.storage, r.Op):
		return c.hold(r.ID, r.Op, d)
	default:
		return s.handlers[r.Op](&c.Conn, r, d)
	}
	return nil
}

// hold keeps a copy of a request until a checkpoint has taken its snapshot.
func (c *conn) hold(id uint32, op wire.Op, d *fabric.Delivery) error {
	kept := &fabric.Delivery{Header: bytes.Clone(d.Header), Payload: bytes.Clone(d.Payload), Windows: slices.Clone(d.Windows)}
	refuse := func(why error) {
		for _, w := range kept.Windows {
			w.Release()
		}
		c.Reply(id, nil, why)
	}
	return c.Host.Storage.Hold(&c.storage, &storage.Held{ID: id, Op: op, Resume: func() { c.Message(c.Peer, kept) }, Refuse: refuse})
}

var errReconnected = core.Errorf(core.ErrPeerLost, "a client's connection broke, and it has made another")

// open starts the client's session, or resumes it.
func (c *conn) open(id uint32) {
	s, stored := c.server, c.Host.Storage
	if stored.Store == nil {
		c.Reply(id, nil, core.Errorf(core.ErrPeerLost, "server %d is loading a checkpoint", c.Host.Rank))
		return
	}
	var replaced *service.Conn
	c.Session, replaced = s.sessions.Open(c.Peer.Identity(), &c.Conn)
	if replaced != nil {
		s.drop(errReconnected, func(old *conn) bool { return &old.Conn == replaced })
	}
	if !s.used {
		s.used = true
		s.report()
	}
	c.storage.AskToMark = func(snapshot wire.Epoch) {
		c.Reply(wire.MarkID, binary.LittleEndian.AppendUint64(nil, uint64(snapshot)), nil)
	}
	opened := wire.Opened{Session: c.Session.Name, Origin: stored.State.Origin, Durable: stored.Disk != nil, Snapshot: stored.Add(&c.storage)}
	c.Reply(id, wire.JSON(opened), nil)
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
	c.storage.Cancel(id, why)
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
	mayReturn := c.Session != nil && s.sessions.Disconnected(time.Now(), c.Session, &c.Conn, why)
	s.expiry.Set(s.sessions.Deadline())
	c.Host.Storage.Remove(&c.storage, mayReturn)
}

// drop ends the connections that match.
func (s *Server) drop(why error, match func(*conn) bool) {
	for c := range s.conns {
		if match(c) {
			c.Peer.Abort(why)
			c.end(why)
		}
	}
}

func (s *Server) expireSessions() {
	s.sessions.Tick(time.Now())
	s.expiry.Set(s.sessions.Deadline())
}
