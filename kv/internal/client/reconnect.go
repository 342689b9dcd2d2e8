package client

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/membership"
	"github.com/pinion-ps/pinion/kv/internal/session"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// slowRedial is the longest pause between attempts to reach a server that is unreachable.
// An update from the scheduler ends the pause, so a server that restarts is still found at once.
const slowRedial = 2 * time.Second

// A RollbackError says that a server was lost, and that all went back to a checkpoint. Every write since then is
// lost. The calls on the store that were under way fail with it, or else the next one does. Later calls work.
type RollbackError struct {
	Version uint64    // 0 is the empty store
	Time    time.Time // when they went back
}

func (e *RollbackError) Error() string {
	to := fmt.Sprint("checkpoint ", e.Version)
	if e.Version == 0 {
		to = "an empty store, since there was no checkpoint"
	}
	return "a server was restarted, and the job went back to " + to + "\nevery later write is lost: go on from that point"
}

// An attempt handles one peer of a connection, from the dial until it is down. Its methods take the mutex.
type attempt struct {
	server *connection
	opened *wire.Opened // nil until the server has answered Open
	err    error
	signal fabric.Signal
}

func (a *attempt) Message(p *fabric.Peer, d *fabric.Delivery) {
	s := a.server
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	id, code, err := wire.ParseReply(d.Header)
	valid := true
	switch {
	case err != nil || len(d.Windows) > 0:
		valid = false
	case a.opened == nil && code != 0:
		a.err = (&wire.Failure{Code: code, Text: string(d.Payload)}).Err()
		a.signal.Fire()
	case a.opened == nil:
		a.opened = new(wire.Opened)
		valid = json.Unmarshal(d.Payload, a.opened) == nil
		a.signal.Fire()
	case id == wire.MarkID && len(d.Payload) == 8 && s.attempt == a:
		s.client.askedToMark(wire.Epoch(binary.LittleEndian.Uint64(d.Payload)))
	case id == wire.MarkID && len(d.Payload) == 8: // It is seen to once the connection is up.
		a.opened.Snapshot = wire.Epoch(binary.LittleEndian.Uint64(d.Payload))
	case s.attempt == a:
		valid = s.answered(id, code, d)
	}
	if !valid {
		a.err = wire.Malformed("reply")
		p.Abort(a.err)
	}
}

func (a *attempt) Down(_ *fabric.Peer, err error) {
	s := a.server
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	a.err = cmp.Or(a.err, err)
	a.signal.Fire()
	if s.attempt == a {
		s.disconnected(err)
	}
}

// connect dials the server that the scheduler last named, and opens the session. It takes the mutex.
func (s *connection) connect(ctx context.Context) error {
	c, a := s.client, &attempt{server: s}
	list := c.Member.View().Servers.List
	at := list[min(s.rank, len(list)-1)]
	hello := wire.Hello{To: wire.Server, From: c.Role, Rank: c.Placement.GroupRank(), Server: at.ID}
	peer, err := c.Node.Dial(ctx, c.Member.ServerAddr(at.Addr), fabric.DialOptions{Handler: a, Name: fmt.Sprint("server ", s.rank), Info: wire.JSON(hello)})
	if err != nil {
		return err
	}
	open := wire.Request{Op: wire.Open}
	if err = peer.Post(fabric.Message{Header: open.Append(nil, "")}); err == nil {
		err = c.Node.Wait(ctx, &a.signal)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	err = cmp.Or(err, a.err)
	// The scheduler names an origin only when all servers hold it, so a client never mixes two stores.
	if err == nil && a.opened.Origin != c.Member.View().Servers.Origin {
		err = core.Errorf(core.ErrPeerLost, "%v is going back to a checkpoint with the other servers", peer)
	}
	if err != nil {
		peer.Abort(err)
		return err
	}
	s.connected(a, peer)
	return nil
}

// connected puts the connection on a new peer, and sends all that waits.
func (s *connection) connected(a *attempt, peer *fabric.Peer) {
	c, lost := s.client, s.session.Cause
	if a.opened.Origin != c.origin {
		c.rollBack(a.opened.Origin)
	}
	if lost != nil {
		c.Logger.Info("reached a server again", "server", peer.String())
	}
	cancelCalls(s.session.Opened(*a.opened), lost)
	s.alarm.Set(time.Time{})
	s.attempt, s.peer, s.marked = a, peer, 0
	c.away--
	s.sendMembership()
	for _, r := range s.session.Pending() {
		s.markUpTo(r.after)
		if !r.open {
			continue
		}
		if err := s.send(r); err != nil {
			r.call.cancel(err)
		}
	}
	s.markUpTo(c.snapshot.marked)
	c.askedToMark(a.opened.Snapshot)
	peer.Push()
}

// rollBack drops all that belongs to the store as it was.
func (c *Client) rollBack(origin wire.Origin) {
	first := c.origin == wire.Origin{}
	c.origin = origin
	if first {
		return
	}
	c.Logger.Warn("the job went back to a checkpoint", "version", origin.Version)
	c.rollback = &RollbackError{Version: origin.Version, Time: origin.When()}
	c.snapshot.asked, c.snapshot.marked = 0, 0
	clear(c.stored)
	for _, s := range c.servers {
		if s.attempt != nil {
			s.peer.Abort(c.rollback)
			s.disconnected(core.Errorf(core.ErrPeerLost, "%v is going back to checkpoint %d", s.peer, origin.Version))
		}
		cancelCalls(s.session.Pending(), c.rollback)
	}
}

func (s *connection) disconnected(why error) {
	c := s.client
	s.attempt = nil
	c.away++
	c.leaveGeneration(why)
	s.fail(s.session.Disconnected(time.Now(), why))
	if c.Member != nil && !c.Spawn(s.redial) {
		s.abandon()
	}
}

// fail cancels the requests that the session has given up.
func (s *connection) fail(requests []*request) {
	s.alarm.Set(s.session.Deadline())
	cancelCalls(requests, s.session.Cause)
	s.client.mark() // A snapshot does not wait for a server that is unreachable.
}

// abandon fails what waits for a server when the client itself is closing.
func (s *connection) abandon() {
	s.fail(s.session.Disconnected(time.Now(), core.Errorf(core.ErrClosed, "%w", s.session.Cause)))
}

// redial tries until the connection is up or the client is closed. It takes the mutex.
func (s *connection) redial() {
	c := s.client
	for pauses := session.Redial(); c.Life.Err() == nil; {
		before := c.Member.View().Servers
		if s.connect(c.Life) == nil {
			return
		}
		c.mu.Lock()
		s.fail(s.session.DialFailed())
		if s.session.State == session.Unreachable {
			pauses.Max = slowRedial
		}
		c.mu.Unlock()
		pause, cancel := context.WithTimeout(c.Life, pauses.Next())
		if c.Member.Until(pause, func(m *membership.Member) bool { return m.Servers != before }) != nil {
			<-pause.Done()
		}
		cancel()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	s.abandon()
}
