package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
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

// noticeTime is how long a scheduler may take to hear that a server's process has ended.
const noticeTime = 500 * time.Millisecond

// A RollbackError says that a server with no log was lost, and that all went back to a checkpoint. Every write since then is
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
		valid = json.Unmarshal(d.Payload, a.opened) == nil && a.opened.Loops > 0 && a.opened.Loops <= math.MaxUint16
		a.signal.Fire()
	case id == wire.NoticeID:
		var waits []wire.Wait
		valid = json.Unmarshal(d.Payload, &waits) == nil
		for _, w := range waits {
			w.Log(s.client.Logger)
		}
	case s.attempt == a:
		valid = s.answered(id, code, d)
		s.client.push()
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
	peer, err := c.Member.DialServer(ctx, at, fabric.DialOptions{Handler: a, Name: fmt.Sprint("server ", s.rank), Info: wire.JSON(hello), Control: c.Control})
	if err != nil {
		return err
	}
	open := wire.Request{Op: wire.Open, Seq: c.id}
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

// join is the first connect. If the server has just gone, it waits for the next, as it would have if the scheduler had known.
func (s *connection) join(ctx context.Context, deadline time.Time) error {
	m := s.client.Member
	for {
		named := m.View().Servers
		err := s.connect(ctx)
		if err == nil || !s.client.serverMissing(ctx, named, deadline) {
			return err
		}
		if err = m.Join(ctx, deadline, func(m *membership.Member) bool { return m.Servers != named }); err != nil {
			return err
		}
	}
}

// serverMissing reports whether the scheduler soon finds that the servers which it has named are no longer all there.
func (c *Client) serverMissing(ctx context.Context, named *wire.Servers, deadline time.Time) bool {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	// Only an answer says that they are. A scheduler that is slow to give one may not have read the news either.
	for pauses, paused := session.Redial(), time.Duration(0); paused < noticeTime && ctx.Err() == nil; {
		roster, err := c.Member.Roster(ctx)
		if view := c.Member.View(); view.Servers != named || view.Link.State != session.Up || err == nil && roster.MissingServers != "" {
			return true
		}
		start := time.Now()
		_ = pauses.Sleep(ctx)
		paused += time.Since(start)
	}
	return false
}

// catchUp comes before a call on the store. If a server that has been given up is back,
// it waits for the connection, so that the call does not fail for want of a moment. It may drop the mutex.
func (c *Client) catchUp(ctx context.Context) {
	gone := func(s *connection) bool { return s.session.State == session.Unreachable }
	if c.away == 0 || c.Member == nil || !slices.ContainsFunc(c.servers, gone) {
		return
	}
	brief, cancel := context.WithTimeout(ctx, noticeTime)
	defer cancel()
	c.mu.Unlock()
	roster, err := c.Member.Roster(brief)
	c.mu.Lock()
	replaced := func(s *connection) bool {
		groups := c.Placement.Size.Groups
		rank := s.rank*groups + c.Placement.Rank%groups
		return err == nil && gone(s) && rank < len(roster.Servers) && roster.Servers[rank].ID != "" && roster.Servers[rank].ID != s.peer.Identity()
	}
	ctx, cancel = context.WithTimeout(ctx, slowRedial)
	defer cancel()
	_ = c.pollUntil(ctx, func() bool { return !slices.ContainsFunc(c.servers, replaced) }) // Otherwise the call says what is wrong.
}

// connected puts the connection on a new peer, and sends all that waits.
func (s *connection) connected(a *attempt, peer *fabric.Peer) {
	c, lost := s.client, s.session.Cause
	if a.opened.Origin != c.origin {
		c.rollBack(a.opened)
	}
	if lost != nil {
		c.Logger.Info("reached a server again", "server", peer.String())
	}
	resumed := s.session.Opened(*a.opened)
	s.alarm.Set(time.Time{})
	s.attempt, s.peer = a, peer
	c.away--
	for _, r := range s.session.Pending() {
		if !r.open {
			continue
		}
		if err := s.send(r); err != nil {
			r.call.cancel(err)
		}
	}
	s.resume()
	c.eachTransaction(func(t *transaction) {
		if t.stage == txWaiting {
			t.attempt()
		} else {
			t.Reconnected(s.rank, resumed, lost)
		}
	})
	c.push()
}

// rollBack drops all that belongs to the store as it was.
func (c *Client) rollBack(opened *wire.Opened) {
	origin := opened.Origin
	first := c.origin == wire.Origin{}
	c.origin = origin
	if first {
		return
	}
	why := error(wire.ErrRestarted)
	if opened.Durable {
		c.Logger.Warn("the job went back to a checkpoint", "version", origin.Version)
		c.rollback = &RollbackError{Version: origin.Version, Time: origin.When()}
		why = c.rollback
	} else {
		c.storeLost = c.usedStore
	}
	for t := c.transactions.Last(); t != nil; t = c.transactions.Last() { // From the last, so that none starts when an earlier one ends.
		if t.call != nil {
			t.call.cancel(why)
		} else {
			t.stop(why)
		}
	}
	for _, s := range c.servers {
		if s.attempt != nil {
			s.peer.Abort(why)
			s.disconnected(core.Errorf(core.ErrPeerLost, "%v is going back to checkpoint %d", s.peer, origin.Version))
		}
		cancelCalls(s.session.Pending(), why)
	}
}

func (s *connection) disconnected(why error) {
	c := s.client
	if errors.Is(why, core.ErrGPU) {
		// This side has dropped the connection. Another attempt would fail too, or would take freed GPU memory for the host's.
		cancelCalls(slices.DeleteFunc(s.session.Pending(), func(r *request) bool { return !r.onGPU }), why)
	}
	s.attempt = nil
	c.away++
	s.interrupt(why)
	failed := s.session.Disconnected(time.Now(), why)
	c.eachTransaction(func(t *transaction) { t.Disconnected(s.rank, why) })
	s.fail(failed)
	if c.Member != nil && !c.Spawn(s.redial) {
		s.abandon()
	}
}

// fail cancels the requests that the session has given up.
func (s *connection) fail(requests []*request) {
	s.alarm.Set(s.session.Deadline())
	for _, r := range requests {
		switch k := r.call; {
		case !r.open:
		case k == nil:
			r.open = false
			s.session.Cancel(r.id)
		case r.head.Flags.Has(wire.FlagSnapshot):
			k.cancel(wire.Again(s.session.Cause))
		case r.tx == nil:
			k.cancel(s.session.Cause)
		default:
			s.session.Cancel(r.id)
			r.takeBack()
			if r.tx.explicit {
				r.tx.ended(r, wire.Again(s.session.Cause))
			} else {
				r.tx.ended(r, nil) // Its coordinator has been told.
			}
			k.settle()
		}
	}
	if err := s.session.Err(); err != nil {
		s.client.eachTransaction(func(t *transaction) {
			if t.Unreachable(s.rank, err); t.stage == txWaiting {
				t.attempt()
			}
		})
	}
	s.client.push()
}

// abandon fails what waits for a server when the client itself is closing.
func (s *connection) abandon() {
	s.fail(s.session.Disconnected(time.Now(), core.Errorf(core.ErrClosed, "%w", s.session.Cause)))
	s.giveUpRounds(s.session.Cause)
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
