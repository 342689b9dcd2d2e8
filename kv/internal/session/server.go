package session

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/container"
)

// maxDetached limits the sessions that wait for their client to connect again. The oldest makes room.
const maxDetached = 16 << 10

// A Table is a server's sessions, one for each client process. C is the caller's record of a connection.
type Table[C any] struct {
	server   string
	keep     time.Duration
	sessions map[string]*Session[C] // by the client's identity
	made     uint64

	detached container.Queue[Session[C]] // in the order in which they lost their connections
	waiting  int                         // how many those are
	lastLoss time.Time
}

// NewTable returns an empty table for the server process with this identity.
// A session that has lost its connection is kept for as long as keep.
func NewTable[C any](server string, keep time.Duration) *Table[C] {
	return &Table[C]{server: server, keep: keep, sessions: map[string]*Session[C]{}}
}

// A Session is what a server knows of one client's writes.
type Session[C any] struct {
	// Name is that of no other session, on any server or at any time.
	Name string

	client  string
	conn    *C // nil while it is detached
	expires time.Time
	node    container.Node[Session[C]]

	// A client reuses an ID only once it is done with that request, so the last write of each ID is enough.
	receipts []*Receipt
}

// Open resumes a client's session on a connection, or starts one. If the session was on
// another connection, that is returned, and the caller ends it with all that it has under way.
func (t *Table[C]) Open(client string, conn *C) (s *Session[C], replaced *C) {
	s = t.sessions[client]
	if s == nil {
		t.made++
		s = &Session[C]{Name: fmt.Sprint(t.server, "/", t.made), client: client}
		t.sessions[client] = s
	}
	if s.node.Remove() {
		t.waiting--
	}
	replaced, s.conn = s.conn, conn
	return s, replaced
}

// Disconnected ends a session whose client has left, and keeps one whose client may come back.
// It reports whether the session lives on.
func (t *Table[C]) Disconnected(now time.Time, s *Session[C], conn *C, why error) (kept bool) {
	switch {
	case s.conn != conn:
		return true
	case errors.Is(why, core.ErrPeerLeft) || errors.Is(why, core.ErrClosed):
		t.forget(s)
		return false
	case t.waiting == maxDetached:
		t.forget(t.detached.First())
	}
	s.conn, s.expires, t.lastLoss = nil, now.Add(t.keep), now
	t.detached.Push(&s.node, s)
	t.waiting++
	return true
}

func (t *Table[C]) forget(s *Session[C]) {
	if s.node.Remove() {
		t.waiting--
	}
	delete(t.sessions, s.client)
}

// Deadline is when Tick is next due, or the zero time.
func (t *Table[C]) Deadline() time.Time {
	if s := t.detached.First(); s != nil {
		return s.expires
	}
	return time.Time{}
}

// Tick forgets the sessions whose clients have stayed away for too long.
func (t *Table[C]) Tick(now time.Time) {
	for s := t.detached.First(); s != nil && !now.Before(s.expires); s = t.detached.First() {
		t.forget(s)
	}
}

// ForgetDetached forgets every session that has no connection, and reports true.
// It does nothing if one of them may have lost it less than grace ago.
func (t *Table[C]) ForgetDetached(now time.Time, grace time.Duration) bool {
	if t.waiting > 0 && now.Sub(t.lastLoss) < grace {
		return false
	}
	t.Tick(now.Add(t.keep))
	return true
}

// Receipt returns that of a write, which is empty unless this write has come before.
func (s *Session[C]) Receipt(id uint32, seq uint64) *Receipt {
	at := container.At(&s.receipts, int(id))
	if *at == nil {
		*at = new(Receipt)
	}
	r := *at
	if r.seq != seq {
		*r = Receipt{seq: seq, later: r.later[:0]}
	}
	return r
}

// A Receipt says which parts of one write have been applied.
type Receipt struct {
	// Done says that all have, and that the write has been answered.
	Done bool

	seq   uint64
	parts int64   // so many from the first on
	later []int64 // and these, which overtook an earlier one
}

// Has reports whether a part has been applied.
func (r *Receipt) Has(part int64) bool { return part < r.parts || slices.Contains(r.later, part) }

// Add records that a part has been applied.
func (r *Receipt) Add(part int64) {
	r.later = append(r.later, part)
	for i := slices.Index(r.later, r.parts); i >= 0; i = slices.Index(r.later, r.parts) {
		r.later = slices.Delete(r.later, i, i+1)
		r.parts++
	}
}
