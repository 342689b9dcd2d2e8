package commit

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A disk is what outlives a server's process.
type disk struct {
	log    []record
	synced int

	// A checkpoint stands for the log before its cut, and has the sessions of a later moment.
	// The model keeps that part of the log for the values, and shows none of it to the participant.
	cutAt    int
	sessions []Session
}

type record struct {
	kind    recordKind
	id      wire.TxID
	solo    bool
	change  change
	stamp   wire.Stamp
	session uint64
}

type recordKind uint8

const (
	recordChange recordKind = iota
	recordCommit
	recordDrop
	recordSession
)

// append returns the log's new length. Nothing is synced until somebody waits for it, so that a crash loses the most.
func (s *server) append(r record) int {
	s.log = append(s.log, r)
	return len(s.log)
}

func (s *server) whenSynced(length int, f func()) {
	if length <= s.synced {
		f()
		return
	}
	s.after(s.latency+2*s.moment(), func() {
		s.synced = max(s.synced, length)
		f()
	})
}

func (s *server) checkpoint() {
	cutAt, sessions := len(s.log)-s.IntN(len(s.log)-s.cutAt+1), s.p.Sessions()
	s.whenSynced(len(s.log), func() { s.cutAt, s.sessions = cutAt, sessions })
}

// replay follows storage's replayer.
func (s *server) replay() {
	for _, session := range s.sessions {
		s.reached["session from a checkpoint"]++
		s.p.Restore(time.Time{}, session)
	}
	open := map[wire.TxID]*work{}
	for i, r := range s.log {
		switch w := open[r.id]; {
		case r.kind == recordChange:
			if w == nil {
				w = s.newWork(r.id, r.solo, true)
			}
			w.changes, w.logged, w.replayed, open[r.id] = append(w.changes, r.change), i+1, true, w
		case r.kind == recordDrop:
			delete(open, r.id)
		case r.kind == recordCommit:
			s.Require(w.Check() == nil, "%s cannot replay%v", s.Name, message{r.id})
			w.Stamp = r.stamp
			w.install()
			delete(open, r.id)
			if i < s.cutAt {
				s.p.Raise(r.stamp)
			} else {
				s.p.Restore(time.Time{}, Session{Client: r.id.Client})
				s.p.Committed(r.id, r.stamp, r.solo)
			}
		case i < s.cutAt:
		case r.session == 0:
			s.p.Erase(r.id.Client)
		default:
			s.p.Restore(time.Time{}, Session{Client: r.id.Client, Name: r.session})
		}
	}
	s.p.Restarted(s.now())
	for _, id := range slices.SortedFunc(maps.Keys(open), func(a, b wire.TxID) int {
		return cmp.Or(cmp.Compare(a.Client, b.Client), cmp.Compare(a.Seq, b.Seq))
	}) {
		s.works++
		s.p.Recover(s.now(), &open[id].Tx)
	}
}
