package commit

import (
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Work is one server's share of a transaction.
type Work interface {
	// Check is called with the keys locked. Unless it fails, Apply cannot. Uncheck follows if the keys are let go instead.
	Check() error
	Uncheck()

	// Apply logs the commit, applies it, and calls [Participant.Applied], at once or later.
	Apply()

	// End is the last call, with nil if the transaction has committed.
	End(error)
}

// A Host is the server around a Participant. Its methods must not call the participant.
type Host interface {
	// Inquire has another server's [Participant.Inquire] called, however long that takes, and then this one's Inquired.
	Inquire(server int, id wire.TxID)

	// Survey does the same for [Participant.Doubts] and Surveyed. An inquiry may be answered any number of times,
	// but the host must not pass on an answer to one survey once the next has begun: it may lack a write that was locked since.
	Survey(server int)

	// Note logs that a client has the session with this name, or with 0 that it has none.
	Note(client, session uint64)
}

// A Reply answers a Lock or a Commit. The host sends it once the log is synced as far as the transaction depends on it:
// past its own records and the last commit on each of its keys. That holds for a refusal too, which tells of those commits.
type Reply func(wire.Stamp, error)

// A Tx is a transaction on one server. Its owner sets the exported fields, and adds to Keys while it stages.
type Tx struct {
	Holder
	ID   wire.TxID
	Solo bool // no other server takes part
	Work Work

	// Stamp is the least that it can commit with, once it is locked. From Apply on it is the commit's.
	Stamp wire.Stamp

	state     txState
	commits   bool  // as soon as it has its keys
	recovered bool  // from the log
	refusal   error // of Check
	reply     Reply
	unheard   []bool // the servers that have yet to answer its inquiry

	participant *Participant
	onGrant     func()
	node        container.Node[Tx]
}

type txState uint8

const (
	ended    txState = iota
	staging          // or staged, and without its keys
	queued           // for its keys, or has them and waits for a pause to end
	locked           // the client may commit it
	inDoubt          // the other servers are being asked
	applying         // it has committed
)

// Abortable reports whether the server may abort the transaction by itself.
func (t *Tx) Abortable() bool { return t.state == staging || t.state == queued }

// ErrAborted answers for a transaction that the server no longer has, and has not committed.
var ErrAborted = wire.Again(core.Errorf(core.ErrPeerLost, "the servers lost touch with this client during the call, and gave it up"))

// A Participant is one server's side of every transaction.
type Participant struct {
	host          Host
	rank, servers int
	keep          time.Duration

	locks      Locks
	delayed    container.Queue[Tx] // they have their keys, and wait for a pause or the recovery to end
	undecided  container.Queue[Tx] // writes that are locked, in doubt or being applied
	recovering int

	sessionTable
	stamp wire.Stamp
	cuts  []*Cut
}

// NewParticipant returns one with no session. It keeps that of a client which it has lost for as long as keep.
func NewParticipant(host Host, rank, servers int, keep time.Duration) *Participant {
	return &Participant{host: host, rank: rank, servers: servers, keep: keep, stamp: 1, sessionTable: sessionTable{sessions: map[uint64]*session{}}}
}

// Begin takes a transaction of a client that has a session, and reports whether it could.
// If not, that transaction has already ended here, or has been given up before it came.
func (p *Participant) Begin(t *Tx) bool {
	s := p.slot(t.ID)
	if s == nil || s.Seq >= t.ID.Seq {
		return false
	}
	p.advance(t.ID)
	p.adopt(t, staging)
	return true
}

func (p *Participant) adopt(t *Tx, state txState) {
	if t.onGrant == nil { // It is made once, so that later transactions allocate nothing.
		t.onGrant = func() { t.participant.granted(t) }
	}
	t.participant, t.state, t.commits, t.recovered, t.refusal, t.reply, t.Stamp = p, state, false, false, nil, nil, 0
	p.slot(t.ID).tx = t
}

// advance gives a slot to a later transaction. The client has then given up the one before, and has sent no Commit that could still count.
func (p *Participant) advance(id wire.TxID) {
	if old := p.slot(id).tx; old != nil {
		p.Abort(old, ErrAborted)
	}
	*p.slot(id) = slot{Receipt: Receipt{Slot: id.Slot, Seq: id.Seq}}
}

// Find returns a transaction that has not ended, or nil.
func (p *Participant) Find(id wire.TxID) *Tx {
	if s := p.slot(id); s != nil && s.Seq == id.Seq {
		return s.tx
	}
	return nil
}

// Lock follows when all of a transaction has been staged. With an error other than [wire.ErrLocked], the keys may be locked all the same.
func (p *Participant) Lock(t *Tx, wait bool, reply Reply) {
	t.reply = reply
	if t.state != staging { // It is in doubt, and its end answers.
		return
	}
	t.state = queued
	switch free := p.locks.Lock(&t.Holder, t.onGrant); {
	case free:
		p.granted(t)
	case !wait:
		p.Unlock(t)
		t.answer(wire.ErrLocked)
	}
}

func (t *Tx) answer(err error) {
	if reply := t.reply; reply != nil {
		t.reply = nil
		reply(t.Stamp, err)
	}
}

func (p *Participant) granted(t *Tx) {
	if p.recovering > 0 || t.Writes && p.paused() {
		p.delayed.Push(&t.node, t)
		return
	}
	t.state, t.Stamp, t.refusal = locked, p.stamp, t.Work.Check()
	if t.Writes && t.refusal == nil {
		p.undecided.Push(&t.node, t)
	}
	if t.commits {
		p.commit(t, t.Stamp)
	} else {
		t.answer(t.refusal)
	}
}

// resume grants what has been delayed, as far as it can.
func (p *Participant) resume() {
	for t := p.delayed.First(); t != nil && p.recovering == 0 && !p.paused(); t = p.delayed.First() {
		t.node.Remove()
		p.granted(t)
	}
}

// Unlock lets a transaction's keys go, and keeps what it has staged.
func (p *Participant) Unlock(t *Tx) {
	if t.state != queued && t.state != locked {
		return
	}
	if t.state == locked && t.refusal == nil {
		t.Work.Uncheck()
	}
	t.state = staging
	t.node.Remove()
	p.locks.Unlock(&t.Holder)
	p.locks.Wake()
	p.settleCuts()
}

// Commit applies a transaction that is locked, or locks and applies a staged one that has no other server.
// For any other it answers what has become of it, when that is known.
func (p *Participant) Commit(id wire.TxID, stamp wire.Stamp, reply Reply) {
	t := p.Find(id)
	if t == nil {
		if committed := p.Inquire(id); committed == 0 {
			reply(0, ErrAborted)
		} else {
			reply(committed, nil)
		}
		return
	}
	t.reply = reply
	switch {
	case t.state == locked:
		p.commit(t, max(stamp, t.Stamp))
	case t.state == staging && t.Solo:
		t.commits = true
		p.Lock(t, true, reply)
	case t.Abortable():
		p.Abort(t, ErrAborted)
	}
}

func (p *Participant) commit(t *Tx, stamp wire.Stamp) {
	if t.refusal != nil {
		p.end(t, t.refusal)
		return
	}
	t.state, t.Stamp = applying, stamp
	if t.Writes {
		p.Committed(t.ID, stamp, t.Solo)
		p.settleCuts()
	}
	t.Work.Apply()
}

// Applied ends a transaction whose Work has been told to apply it.
func (p *Participant) Applied(t *Tx) { p.end(t, nil) }

// Abort drops a transaction, unless it has committed. It needs the client's word, or that the transaction be Abortable.
func (p *Participant) Abort(t *Tx, why error) {
	if t.state != applying && t.state != ended {
		p.end(t, why)
	}
}

func (p *Participant) end(t *Tx, err error) {
	if s := p.slot(t.ID); s != nil && s.tx == t {
		s.tx = nil
	}
	if t.recovered {
		p.recovering--
	}
	t.state = ended
	t.node.Remove()
	p.locks.Unlock(&t.Holder)
	t.answer(err)
	t.Work.End(err)
	p.resume()
	p.locks.Wake()
	p.settleCuts()
}

// doubt stops taking the client's word on a transaction.
func (p *Participant) doubt(t *Tx) {
	switch {
	case t.state == inDoubt:
	case t.state == locked && t.Writes && !t.Solo && t.refusal == nil:
		p.inquire(t)
	default:
		p.Abort(t, ErrAborted)
	}
}

func (p *Participant) inquire(t *Tx) {
	t.state, t.unheard = inDoubt, slices.Repeat([]bool{true}, p.servers)
	for server := range p.servers {
		if server != p.rank {
			p.host.Inquire(server, t.ID)
		}
	}
	p.Inquired(p.rank, t.ID, 0)
}

// Inquire returns the stamp with which a transaction has committed here, or 0. In that case it will commit
// here only if another server has committed it. The host sends the answer once its log is synced.
func (p *Participant) Inquire(id wire.TxID) wire.Stamp {
	switch s := p.slot(id); {
	case s == nil || s.Seq > id.Seq:
	case s.Seq < id.Seq:
		p.advance(id)
	case s.Stamp != 0:
		return s.Stamp
	case s.tx != nil:
		p.doubt(s.tx)
	}
	return 0
}

// Inquired takes another server's answer.
func (p *Participant) Inquired(server int, id wire.TxID, stamp wire.Stamp) {
	t := p.Find(id)
	if t == nil || t.state != inDoubt {
		return
	}
	t.unheard[server] = false
	switch {
	case stamp != 0:
		if t.recovered {
			t.refusal = t.Work.Check()
		}
		p.commit(t, stamp)
	case !slices.Contains(t.unheard, true):
		p.end(t, ErrAborted)
	}
}

// Recover takes a write that the log has staged, and has neither committed nor dropped. It is called after Restore and Committed, and before any
// other event. No lock is granted until all such have ended. They need none themselves: a Lock is answered only when the commits
// that had its keys before are synced, so no two of them that have committed elsewhere share a key.
func (p *Participant) Recover(now time.Time, t *Tx) {
	p.Restore(now, Session{Client: t.ID.Client})
	if s := p.slot(t.ID); t.Solo || s.Seq > t.ID.Seq {
		t.Work.End(ErrAborted)
		return
	}
	p.advance(t.ID)
	p.adopt(t, inDoubt)
	t.recovered = true
	p.recovering++
	p.undecided.Push(&t.node, t)
	p.inquire(t)
}

// Deadline is when Tick is next due, or the zero time.
func (p *Participant) Deadline() (due time.Time) {
	consider := func(t time.Time) {
		if !t.IsZero() && (due.IsZero() || t.Before(due)) {
			due = t
		}
	}
	if s := p.detached.First(); s != nil {
		consider(s.expires)
	}
	if p.expired.First() != nil && p.surveying == nil {
		consider(p.nextSurvey)
	}
	for _, c := range p.cuts {
		consider(c.deadline)
	}
	return due
}

// Tick does what has become due.
func (p *Participant) Tick(now time.Time) {
	p.tickCuts(now)
	p.tickSessions(now)
}
