package server

import (
	"cmp"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// listedKey is how much of a key a wait gives.
const listedKey = 256

// A watch looks at what waits for workers, for as long as anything does.
type watch struct {
	alarm  process.Alarm
	set    bool
	warned time.Duration // the age at the last warning; the next comes at twice that
}

func (s *Server) patience() time.Duration { return wire.Patience(s.PeerTimeout) }

func (s *Server) startWatch() {
	if w := &s.watch; !w.set {
		w.set = true
		w.alarm.Set(time.Now().Add(max(min(s.patience(), cmp.Or(s.cfg.RoundTimeout, s.patience()))/8, time.Millisecond)))
	}
}

// waits returns the oldest, and how many there are.
func (s *Server) waits() (oldest []wire.Wait, count int) {
	for _, w := range s.waiters {
		oldest = w.Waits(oldest, wire.Clock())
	}
	slices.SortFunc(oldest, func(a, b wire.Wait) int { return cmp.Compare(b.Age, a.Age) })
	count, oldest = len(oldest), oldest[:min(len(oldest), wire.MaxListed)]
	for i := range oldest {
		oldest[i].Key = oldest[i].Key[:min(len(oldest[i].Key), listedKey)]
	}
	return oldest, count
}

// checkWaits ends the rounds that have run out of time, and logs those that have waited long, here and in the workers.
func (s *Server) checkWaits() {
	w := &s.watch
	w.set = false
	if limit := s.cfg.RoundTimeout; limit > 0 {
		s.rounds.Expire(limit)
	}
	waits, count := s.waits()
	if count > 0 || s.rounds.Busy() {
		s.startWatch()
	}
	waits = slices.DeleteFunc(waits, func(each wire.Wait) bool { return each.Age < s.patience() })
	if len(waits) == 0 || waits[0].Age < w.warned {
		w.warned = 0
	}
	if len(waits) == 0 || waits[0].Age < 2*w.warned {
		return
	}
	w.warned = waits[0].Age
	for _, each := range waits {
		each.Log(s.Logger)
	}
	notice := wire.JSON(slices.DeleteFunc(waits, func(each wire.Wait) bool { return !each.Home }))
	for c := range s.conns {
		if c.Membership.Generation != 0 {
			c.Reply(wire.NoticeID, notice, nil)
		}
	}
}
