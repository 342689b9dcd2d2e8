package storage

import (
	"fmt"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A checkpoint must hold each push wholly or not at all, on every server. To get that, each client marks a
// point between two of its calls, on all servers at once. A server holds back the writes that come
// after a client's mark, waits for those that came before, and then takes its snapshot.

const (
	// markTime is how long all writes may wait for one client to mark, before the snapshot is tried again later.
	markTime = 2 * time.Second

	// resumeTime is how long a snapshot waits for a lost client to come back. After that, its pushes stay partly applied.
	resumeTime = time.Second
)

type cut struct {
	clients map[*Client]struct{} // that have a session

	armed  wire.Epoch // the snapshot after whose mark writes are held, or 0
	asked  wire.Epoch // the last that clients were asked to mark
	marked wire.Epoch // the highest that any has
	writes int        // under way
	spoilt string     // why this snapshot cannot be taken
	stage  cutStage

	answer func(wire.Outcome) // while the leader waits for the marks
}

type cutStage int

const (
	cutOpen   cutStage = iota
	cutMarked          // every client that was here has marked, so a write from before a mark spoils the snapshot
	cutClosed          // every write is held
)

// A Client is the storage's record of one connection.
type Client struct {
	Name      fmt.Stringer
	AskToMark func(wire.Epoch)

	marked   wire.Epoch
	deferred wire.Epoch // it has said that it will mark this one when it can
	held     []*Held
}

// A Held is a request that waits for a snapshot. Exactly one of its functions is called, unless its client is removed.
type Held struct {
	ID     uint32
	Op     wire.Op
	Resume func()
	Refuse func(error)

	since time.Time
}

// Add takes a client that has opened its session, and returns the last snapshot that clients were asked to mark.
func (s *Storage) Add(c *Client) wire.Epoch {
	s.clients[c] = struct{}{}
	return s.asked
}

// Remove forgets a connection whose requests have ended. With mayReturn, it could still send the rest of a push.
func (s *Storage) Remove(c *Client, mayReturn bool) {
	c.held = nil
	delete(s.clients, c)
	if mayReturn {
		s.spoil(c.Name.String() + " was lost")
	}
	s.forgetLeader(c)
	s.checkMarks()
}

// Mark takes a client's mark or, with deferred, its word that the mark will come.
func (s *Storage) Mark(c *Client, snapshot wire.Epoch, deferred bool) {
	s.marked = max(s.marked, snapshot)
	if deferred {
		c.deferred = snapshot
		return
	}
	c.marked = snapshot
	s.checkMarks()
}

// MustHold reports whether a request has to wait: a write that comes after the client's mark, or what follows such a write on the store.
func (s *Storage) MustHold(c *Client, op wire.Op) bool {
	switch {
	case len(c.held) > 0:
		return op.Writes() || op == wire.Pull || op == wire.PullRows || op == wire.Stat
	case s.armed == 0 || !op.Writes():
		return false
	case c.marked == s.armed || s.State.Sealed || s.stage == cutClosed:
		return true
	case s.stage == cutMarked:
		s.spoil(c.late())
	}
	return false
}

// Hold keeps a request back. An error is a breach of the protocol.
func (s *Storage) Hold(c *Client, h *Held) error {
	if len(c.held) == wire.MaxRequests {
		return wire.Malformed("request")
	}
	h.since, c.held = time.Now(), append(c.held, h)
	if len(c.held) == 1 {
		s.watchHeld(c)
	}
	return nil
}

func (c *Client) late() string {
	return fmt.Sprintf("%v connected while the snapshot was being taken", c.Name)
}

// watchHeld refuses writes that have waited too long for a server to come back.
func (s *Storage) watchHeld(c *Client) {
	first := c.held[0]
	s.after(s.PeerTimeout, func() {
		switch {
		case len(c.held) == 0 || c.held[0].since.After(first.since.Add(s.PeerTimeout)):
		case !s.State.Sealed:
			s.watchHeld(c)
		default:
			c.refuse(func(*Held) bool { return true },
				core.Errorf(core.ErrPeerLeft, "a server stopped at checkpoint %d, and the job takes no write until it is back", s.State.Latest.Version).
					Fix("start that server again with its --data; \"kvserver status\" shows which it is"))
		}
	})
}

// Cancel refuses the held request with this ID, if there is one.
func (c *Client) Cancel(id uint32, why error) {
	c.refuse(func(h *Held) bool { return h.ID == id }, why)
}

func (c *Client) refuse(match func(*Held) bool, why error) {
	c.held = slices.DeleteFunc(c.held, func(h *Held) bool {
		if match(h) {
			h.Refuse(why)
		}
		return match(h)
	})
	if len(c.held) > 0 && !c.held[0].Op.Writes() {
		c.resume() // What only followed a write need not wait.
	}
}

func (c *Client) resume() {
	held := c.held
	c.held = nil
	for _, h := range held {
		h.Resume()
	}
}

// disarm lets the held writes go on, unless the store is sealed.
func (s *Storage) disarm() {
	s.answer, s.spoilt, s.stage = nil, "", cutOpen
	if !s.State.Sealed {
		s.armed = 0
		for c := range s.clients {
			c.resume()
		}
	}
}

// arm returns why it cannot, or "".
func (s *Storage) arm(snapshot wire.Epoch) string {
	if forgotten := s.Host.ForgetLostClients(resumeTime); !forgotten {
		return "a client was lost, and may come back"
	}
	s.armed, s.spoilt, s.stage = snapshot, "", cutOpen
	return ""
}

func (s *Storage) askForMarks(answer func(wire.Outcome)) {
	snapshot := s.armed
	s.asked, s.answer = snapshot, answer
	for c := range s.clients {
		c.AskToMark(snapshot)
	}
	s.after(markTime, func() {
		for c := range s.clients {
			if s.armed == snapshot && c.marked != snapshot && c.deferred != snapshot {
				s.spoil(fmt.Sprintf("%v has not answered", c.Name))
			}
		}
		s.checkMarks()
	})
	s.checkMarks()
}

func (s *Storage) spoil(why string) {
	if s.armed != 0 {
		s.spoilt = why
	}
}

// BeginWrite counts a write, for which a snapshot waits until EndWrite.
func (s *Storage) BeginWrite() { s.writes++ }

// EndWrite follows BeginWrite.
func (s *Storage) EndWrite() {
	s.writes--
	if s.writes == 0 && s.answer != nil {
		s.Host.Run(s.checkMarks)
	}
}

// checkMarks answers the leader once all clients have marked and their earlier writes have ended, or the snapshot is spoilt.
func (s *Storage) checkMarks() {
	answer := s.answer
	if answer == nil || s.spoilt == "" && s.writes > 0 {
		return
	}
	for c := range s.clients {
		if s.spoilt == "" && c.marked != s.armed {
			return
		}
	}
	s.answer, s.stage = nil, cutMarked
	answer(wire.Outcome{Busy: s.spoilt, Changed: s.Unsaved()})
}

// closeCut returns why it cannot, or "". A client marks only when it has reached all servers, so if another
// server has taken its writes, this one knows the client by now, even if it did not when it asked for marks.
// It waits for nobody, because that client may itself wait for a write that another server holds.
func (s *Storage) closeCut() string {
	for c := range s.clients {
		if c.marked != s.armed {
			s.spoil(c.late())
		}
	}
	if s.spoilt == "" {
		s.stage = cutClosed
	}
	return s.spoilt
}
