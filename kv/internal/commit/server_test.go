package commit

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core/sim"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A server is one run of the process around a Participant.
type server struct {
	*cluster
	*sim.Process
	*disk
	rank int
	p    *Participant
	due  time.Time // of the timer for Tick

	dialed  []*conn
	conns   map[uint64]*conn // the open one of each client
	cuts    []*heldCut
	works   int   // how many have not ended
	surveys []int // how many it has sent to each server

	values     values
	applied    []*work
	lastCommit [len(keyNames)]int // the length of the log that has it, for each key
}

func (c *cluster) startServer(rank int, d *disk) {
	s := &server{cluster: c, Process: c.NewProcess(fmt.Sprint("s", rank)), disk: d, rank: rank, conns: map[uint64]*conn{}, surveys: make([]int, len(c.servers))}
	s.p, c.servers[rank] = NewParticipant(s, rank, len(c.servers), keep), s
	s.step(s.replay)
}

// crash ends the process, and keeps any part of what the log had not synced.
func (s *server) crash() {
	s.Crash()
	if s.faulty {
		s.synced += s.IntN(len(s.log) - s.synced + 1)
	}
	s.log = s.log[:s.synced]
	for _, n := range s.dialed {
		n.cut()
	}
}

// step handles one event, and then sets the timer.
func (s *server) step(f func()) {
	f()
	if due := s.p.Deadline(); !due.IsZero() && !due.Equal(s.due) {
		s.due = due
		s.after(due.Sub(s.now()), func() {
			if s.due.Equal(due) {
				s.due = time.Time{}
				s.p.Tick(s.now())
			}
		})
	}
}

func (s *server) after(d time.Duration, f func()) { s.After(d, func() { s.step(f) }) }

func (s *server) open(n *conn) {
	if old := s.conns[n.client.id]; old != nil {
		s.disconnected(old, false)
	}
	s.conns[n.client.id] = n
	name := s.p.Open(n.client.id, uint64(s.next()))
	s.whenSynced(len(s.log), func() { n.toClient(message{"session", name}, func() { n.client.connected(n, name) }) })
}

func (s *server) disconnected(n *conn, goodbye bool) {
	if s.conns[n.client.id] != n {
		return
	}
	s.Logf("%s has lost %s", s.Name, n.client.Name)
	delete(s.conns, n.client.id)
	n.cut()
	s.p.Disconnected(s.now(), n.client.id, goodbye)
	s.release(func(h *heldCut) bool { return h.conn == n })
}

func (s *server) find(id wire.TxID) *work {
	if t := s.p.Find(id); t != nil {
		return t.Work.(*work)
	}
	return nil
}

// request takes one change, or one key to read. With commits, it is the last of a solo and eager plan.
func (s *server) request(id wire.TxID, plan Plan, ch change, commits bool, answer func(int64, error)) {
	w := s.find(id)
	if w == nil {
		w = s.newWork(id, plan.Solo, plan.Writes)
		if !s.p.Begin(&w.Tx) {
			answer(0, ErrAborted)
			return
		}
		s.works++
	}
	w.unstaged++
	w.stagedAt = max(w.stagedAt, s.Now()) + s.moment()
	s.after(w.stagedAt-s.Now(), func() {
		w.stage(ch, commits, answer)
		w.unstaged--
		if lock := w.lock; lock != nil && w.unstaged == 0 {
			w.lock = nil
			lock()
		}
	})
}

// control takes what a Coordinator sends.
func (s *server) control(id wire.TxID, op wire.Op, wait bool, stamp wire.Stamp, answer Reply) {
	switch w := s.find(id); {
	case op == wire.Commit && w == nil:
		s.reached["commit answered from the receipts"]++
		s.p.Commit(id, stamp, func(stamp wire.Stamp, err error) { s.whenSynced(len(s.log), func() { answer(stamp, err) }) })
	case op == wire.Commit:
		s.p.Commit(id, stamp, w.synced(answer))
	case op == wire.Lock && w == nil:
		answer(0, ErrAborted)
	case op == wire.Lock && w.unstaged > 0:
		w.lock = func() { s.control(id, op, wait, stamp, answer) }
	case op == wire.Lock:
		s.p.Lock(&w.Tx, wait, w.synced(answer))
	case w == nil:
	case op == wire.Unlock:
		s.p.Unlock(&w.Tx)
	default:
		s.p.Abort(&w.Tx, ErrAborted)
	}
}

// A work is a server's share of an attempt. It implements Work.
type work struct {
	Tx
	server  *server
	changes []change
	logged  int // the length of the log that has all its records

	unstaged int
	stagedAt time.Duration
	lock     func()               // a Lock that waits for the staging
	reads    []func(int64, error) // the answer to each of its changes, if it reads
	seen     values
	checked  bool
	doubted  bool
	replayed bool
	err      error
}

var (
	errRefused = errors.New("staging refuses it")
	errMissing = errors.New("a key is missing")
	errNoRoom  = wire.Again(errors.New("there is no room just now"))
)

func (s *server) newWork(id wire.TxID, solo, writes bool) *work {
	w := &work{Tx: Tx{Holder: Holder{Writes: writes}, ID: id, Solo: solo}, server: s}
	w.Work = w
	return w
}

func (w *work) stage(ch change, commits bool, answer func(int64, error)) {
	s, err := w.server, w.err
	if err == nil && s.mishap(100) {
		err = []error{errRefused, errNoRoom}[s.IntN(2)]
	}
	if err != nil {
		answer(0, err)
		if w.Abortable() {
			s.p.Abort(&w.Tx, err)
		}
		return
	}
	w.changes, w.Keys = append(w.changes, ch), append(w.Keys, ch.name())
	if w.Writes {
		w.logged = s.append(record{kind: recordChange, id: w.ID, solo: w.Solo, change: ch})
	}
	switch {
	case !w.Writes:
		w.reads = append(w.reads, answer)
		if commits {
			s.p.Commit(w.ID, 0, func(wire.Stamp, error) {})
		}
	case commits:
		s.p.Commit(w.ID, 0, w.synced(func(_ wire.Stamp, err error) { answer(0, err) }))
	case w.Solo:
		answer(0, nil)
	default:
		s.whenSynced(w.logged, func() { answer(0, nil) })
	}
}

// synced delays a reply until the log has the work's own records, and the last commit on each of its keys.
func (w *work) synced(reply Reply) Reply {
	return func(stamp wire.Stamp, err error) {
		length := w.logged
		for _, ch := range w.changes {
			length = max(length, w.server.lastCommit[ch.key])
		}
		w.server.whenSynced(length, func() { reply(stamp, err) })
	}
}

func (w *work) Check() error {
	s := w.server
	s.Require(!w.checked, "%s checks%v twice", s.Name, message{w.ID})
	if !w.replayed && s.mishap(100) {
		s.reached["check without room"]++
		return errNoRoom
	}
	if _, w.checked = s.values.after(w.changes); !w.checked {
		s.Require(!w.replayed, "%s cannot apply%v, which has committed", s.Name, message{w.ID})
		return errMissing
	}
	return nil
}

func (w *work) Uncheck() { w.checked = false }

func (w *work) Apply() {
	s := w.server
	s.Require(w.checked, "%s applies%v unchecked", s.Name, message{w.ID})
	if !w.Writes {
		w.seen = s.values
		s.p.Applied(&w.Tx)
		return
	}
	s.Logf("%s commits%v", s.Name, message{w.ID, w.Stamp})
	w.logged = s.append(record{kind: recordCommit, id: w.ID, solo: w.Solo, stamp: w.Stamp})
	finish := func() {
		w.install()
		s.p.Applied(&w.Tx)
	}
	if s.jitter > 0 && s.IntN(3) == 0 {
		s.after(2*s.moment(), finish)
	} else {
		finish()
	}
}

func (w *work) install() {
	s := w.server
	s.values, _ = s.values.after(w.changes)
	s.applied = append(s.applied, w)
	for _, ch := range w.changes {
		s.lastCommit[ch.key] = w.logged
	}
}

func (w *work) End(err error) {
	s := w.server
	s.works--
	w.err = err
	if err != nil && w.logged != 0 {
		s.Logf("%s drops%v", s.Name, message{w.ID})
		s.append(record{kind: recordDrop, id: w.ID})
	}
	outcome := map[bool]string{true: " that commits", false: " that aborts"}[err == nil]
	if w.replayed {
		s.reached["recovery"+outcome]++
	} else if w.doubted {
		s.reached["inquiry"+outcome]++
	}
	for i, answer := range w.reads {
		w.synced(func(wire.Stamp, error) { answer(w.seen[w.changes[i].key], err) })(0, nil)
	}
}

// Inquire, Survey and Note implement Host.
func (s *server) Inquire(rank int, id wire.TxID) {
	s.find(id).doubted = true
	s.ask(rank, message{"inquire", id}, func(other *Participant) (message, func()) {
		stamp := other.Inquire(id)
		return message{id, "committed:", stamp != 0, stamp}, func() { s.p.Inquired(rank, id, stamp) }
	})
}

func (s *server) Survey(rank int) {
	s.reached["survey"]++
	s.surveys[rank]++
	survey := s.surveys[rank]
	s.ask(rank, message{"survey"}, func(other *Participant) (message, func()) {
		clients := other.Doubts()
		if len(clients) > 0 {
			s.reached["survey that names a client"]++
		}
		return message{"doubts about the clients", clients}, func() {
			if survey == s.surveys[rank] {
				s.p.Surveyed(s.now(), rank, clients)
			}
		}
	})
}

func (s *server) Note(client, session uint64) {
	if session == 0 {
		s.Logf("%s forgets c%d", s.Name, client)
	}
	s.append(record{kind: recordSession, id: wire.TxID{Client: client}, session: session})
}

// ask repeats a question until an answer has come. Each copy that arrives is answered, and the answers may overtake each other.
func (s *server) ask(rank int, question message, answer func(*Participant) (message, func())) {
	answered := false
	var try func()
	try = func() {
		if answered {
			return
		}
		s.after(3*retry, try)
		other := s.servers[rank]
		s.Logf("%s -> %s:%v", s.Name, other.Name, question)
		other.after(s.lag(), func() {
			m, deliver := answer(other.p)
			other.whenSynced(len(other.log), func() {
				s.Logf("%s <- %s:%v", s.Name, other.Name, m)
				s.after(s.lag(), func() {
					if answered {
						s.reached["second answer"]++
					}
					answered = true
					deliver()
				})
			})
		})
	}
	try()
}

// A heldCut is a server's side of a client's snapshot.
type heldCut struct {
	Cut
	conn *conn
	id   wire.TxID
}

var errLapsed = wire.Again(errors.New("the pause has lapsed"))

func (s *server) pause(n *conn, id wire.TxID) wire.Stamp {
	h := &heldCut{conn: n, id: id}
	h.Lapsed = func() { s.reached["lapsed pause"]++ }
	s.cuts = append(s.cuts, h)
	return s.p.Pause(&h.Cut, s.now().Add(patience))
}

// cut answers with the store as the commits with lower stamps have left it.
func (s *server) cut(id wire.TxID, stamp wire.Stamp, answer func(values, error)) {
	i := slices.IndexFunc(s.cuts, func(h *heldCut) bool { return h.id == id })
	read := func() {
		var seen values
		for _, w := range s.applied {
			if w.Stamp < stamp {
				seen, _ = seen.after(w.changes)
			}
		}
		answer(seen, nil)
	}
	if !s.p.Cut(s.now(), &s.cuts[i].Cut, stamp, func() { s.whenSynced(len(s.log), read) }) {
		answer(values{}, errLapsed)
	}
}

func (s *server) release(which func(*heldCut) bool) {
	for _, h := range s.cuts {
		if which(h) {
			s.p.Release(&h.Cut)
		}
	}
	s.cuts = slices.DeleteFunc(s.cuts, which)
}
