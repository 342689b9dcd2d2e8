package commit

import (
	"cmp"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Session is what a server must remember of one client. Checkpoints store it.
type Session struct {
	Client uint64 `json:"client"`

	// Name is that of no other session. A client that finds another one knows that its receipts are gone.
	Name     uint64    `json:"name"`
	Receipts []Receipt `json:"receipts,omitempty"`
}

// A Receipt says what became of the last transaction in one of a client's slots.
type Receipt struct {
	Slot   uint32     `json:"slot"`
	Seq    uint64     `json:"seq"`
	Stamp  wire.Stamp `json:"stamp"`            // 0 unless it is a write that has committed
	Shared bool       `json:"shared,omitempty"` // other servers took part, and may inquire
}

type slot struct {
	Receipt
	tx *Tx // until it has ended
}

type session struct {
	client, name uint64
	slots        []slot
	expires      time.Time
	node         container.Node[session]
}

// A session whose client has gone passes through these queues. One with no shared receipt is forgotten as it leaves the first.
type sessionTable struct {
	sessions map[uint64]*session
	detached container.Queue[session] // the client may come back
	expired  container.Queue[session] // another server may still inquire
	surveyed container.Queue[session] // the other servers are being asked whether they will

	surveying  []bool // the servers that have yet to answer, or nil
	nextSurvey time.Time
}

// slot returns nil for a client that has no session. The result is valid until the next call.
func (p *Participant) slot(id wire.TxID) *slot {
	if s := p.sessions[id.Client]; s != nil {
		return container.At(&s.slots, int(id.Slot))
	}
	return nil
}

// Open resumes a client's session, or starts one under the given name, and returns its name.
// The client's last connection has been ended. The host answers once its log is synced.
func (p *Participant) Open(client, name uint64) uint64 {
	s := p.sessions[client]
	if s == nil {
		s = &session{client: client}
		p.sessions[client] = s
	}
	s.node.Remove()
	if s.name == 0 {
		s.name = name
		p.host.Note(client, name)
	}
	return s.name
}

// Disconnected ends a client's connection. With goodbye, the client will not come back.
func (p *Participant) Disconnected(now time.Time, client uint64, goodbye bool) {
	s := p.sessions[client]
	// Those that wait go first, so that none of them gets its keys from one that goes.
	for _, first := range []bool{true, false} {
		for i := range s.slots {
			if t := s.slots[i].tx; t != nil && t.Abortable() == first {
				t.reply = nil
				p.doubt(t)
			}
		}
	}
	if goodbye {
		p.expire(now, s)
	} else {
		p.detach(now, s)
	}
}

func (p *Participant) detach(now time.Time, s *session) {
	s.expires = now.Add(p.keep)
	p.detached.Push(&s.node, s)
}

func (p *Participant) expire(now time.Time, s *session) {
	s.node.Remove()
	if !slices.ContainsFunc(s.slots, func(s slot) bool { return s.Shared || s.tx != nil }) {
		p.forget(s)
		return
	}
	if p.expired.First() == nil {
		p.nextSurvey = now.Add(p.keep / 4) // One survey serves many.
	}
	p.expired.Push(&s.node, s)
}

func (p *Participant) forget(s *session) {
	s.node.Remove()
	delete(p.sessions, s.client)
	p.host.Note(s.client, 0)
}

func (p *Participant) tickSessions(now time.Time) {
	for s := p.detached.First(); s != nil && !now.Before(s.expires); s = p.detached.First() {
		p.expire(now, s)
	}
	if p.surveying != nil || p.expired.First() == nil || now.Before(p.nextSurvey) {
		return
	}
	for s := range p.expired.All() {
		s.node.Remove()
		p.surveyed.Push(&s.node, s)
	}
	p.surveying = slices.Repeat([]bool{true}, p.servers)
	for server := range p.servers {
		if server != p.rank {
			p.host.Survey(server)
		}
	}
	p.Surveyed(now, p.rank, p.Doubts())
}

// Doubts returns the clients that have a write here which is locked, and has not ended. The host sends the answer once its log is synced.
func (p *Participant) Doubts() (clients []uint64) {
	for t := range p.undecided.All() {
		clients = append(clients, t.ID.Client)
	}
	slices.Sort(clients)
	return slices.Compact(clients)
}

// Surveyed takes a server's answer. A session that no server names is forgotten.
func (p *Participant) Surveyed(now time.Time, server int, clients []uint64) {
	if p.surveying == nil || !p.surveying[server] {
		return
	}
	p.surveying[server] = false
	for s := range p.surveyed.All() {
		if slices.Contains(clients, s.client) {
			p.expire(now, s)
		}
	}
	if !slices.Contains(p.surveying, true) {
		p.surveying = nil
		for s := range p.surveyed.All() {
			p.forget(s)
		}
	}
}

// Sessions returns them all, for a checkpoint.
func (p *Participant) Sessions() (sessions []Session) {
	for _, s := range p.sessions {
		saved := Session{Client: s.client, Name: s.name}
		for _, slot := range s.slots {
			if slot.Stamp != 0 {
				saved.Receipts = append(saved.Receipts, slot.Receipt)
			}
		}
		sessions = append(sessions, saved)
	}
	slices.SortFunc(sessions, func(a, b Session) int { return cmp.Compare(a.Client, b.Client) })
	return sessions
}

// Restore takes a session from a checkpoint or the log, or adds to one. Its client has a while to come back.
func (p *Participant) Restore(now time.Time, saved Session) {
	s := p.sessions[saved.Client]
	if s == nil {
		s = &session{client: saved.Client}
		p.sessions[s.client] = s
		p.detach(now, s)
	}
	s.name = cmp.Or(saved.Name, s.name)
	for _, r := range saved.Receipts {
		p.Committed(wire.TxID{Client: s.client, Slot: r.Slot, Seq: r.Seq}, r.Stamp, !r.Shared)
	}
}

// Erase takes the log's word that a session was forgotten.
func (p *Participant) Erase(client uint64) {
	if s := p.sessions[client]; s != nil {
		s.node.Remove()
		delete(p.sessions, client)
	}
}

// Committed writes the receipt of a client that has a session.
func (p *Participant) Committed(id wire.TxID, stamp wire.Stamp, solo bool) {
	if s := p.slot(id); s.Seq <= id.Seq {
		s.Receipt = Receipt{Slot: id.Slot, Seq: id.Seq, Stamp: stamp, Shared: !solo}
	}
	p.Raise(stamp)
}

// Restarted begins the while that restored clients have to come back, which the loading has not used up.
func (p *Participant) Restarted(now time.Time) {
	for s := range p.detached.All() {
		s.expires = now.Add(p.keep)
	}
}

// Receipt returns the stamp with which a transaction has committed here, or 0.
func (p *Participant) Receipt(id wire.TxID) wire.Stamp {
	if s := p.slot(id); s != nil && s.Seq == id.Seq {
		return s.Stamp
	}
	return 0
}
