package membership

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A phase is how far the servers have come together. The loss of one starts it again.
type phase uint8

const (
	gathering phase = iota // some rank is free, or has yet to acknowledge the term or claim its files
	assigning              // all have been sent the assignment with the scheduler's latest epoch
	serving                // all have carried out the same assignment
)

type serverSide struct {
	phase        phase
	servers      []*member       // by rank
	departed     map[int]*member // the last to have each rank
	assigned     wire.Epoch      // the last assignment that this scheduler has sent or found
	joinDeadline time.Time

	// origin is that of the store of which clients have last been told. It outlives servers that have no data folder.
	origin wire.Origin
}

// gatherServers takes the servers as far towards serving as they can go.
func (s *Scheduler) gatherServers() {
	ranks := s.arrange(wire.Server)
	if len(ranks) == 0 || slices.Contains(ranks, nil) {
		return
	}
	if err := checkServers(ranks); err != nil {
		for _, m := range ranks {
			if m.Server.Assigned == 0 {
				s.refuse(m, err)
			}
		}
		return
	}
	s.placeAll(wire.Server, ranks)
	if s.term == 0 {
		s.term = s.epoch.NextTerm()
		s.epoch = s.term
	}
	for _, m := range ranks {
		u := wire.Update{Placement: s.placement(m)}
		if m.toldTerm != s.term {
			m.toldTerm, u.Term = s.term, s.term
		}
		s.send(m, u)
	}
	if slices.ContainsFunc(ranks, func(m *member) bool { return m.Epoch < s.term || !m.Server.Claimed }) {
		return
	}
	held := ranks[0].Server.Assigned
	agree := held != 0 && !slices.ContainsFunc(ranks, func(m *member) bool { return m.Server.Assigned != held })
	switch {
	case agree && held >= s.assigned:
		if s.phase == assigning || held != s.assigned {
			s.log(slog.LevelInfo, "all servers have joined", "servers", len(ranks))
		}
		s.phase, s.assigned = serving, held
	case s.phase == gathering:
		assignment := s.assign()
		s.phase, s.assigned = assigning, assignment.Epoch
		for _, m := range ranks {
			s.send(m, wire.Update{Assignment: assignment})
		}
	}
}

// checkServers refuses servers that differ in what they keep.
func checkServers(ranks []*member) error {
	for rank, m := range ranks {
		if m.Server.Durable != ranks[0].Server.Durable {
			return core.Errorf(core.ErrRefused, "only one of server 0 and server %d has --data", rank).Fix("give it to all servers, or to none")
		}
		if m.Server.Logs != ranks[0].Server.Logs {
			return core.Errorf(core.ErrRefused, "server 0 and server %d differ in --durability", rank).Fix("give all servers the same, and stop them all to change it")
		}
	}
	return nil
}

// assign says what the servers are to hold. The origin stays unless writes that were acknowledged may be gone with no trace.
func (s *Scheduler) assign() *wire.Assignment {
	s.epoch++
	a := &wire.Assignment{Epoch: s.epoch}
	if s.servers[0].Server.Durable {
		s.assignStored(a)
	} else {
		s.assignReplacements(a)
	}
	if !a.Lossless {
		a.Origin = wire.Origin{ID: fmt.Sprint(s.cfg.ID, "/", a.Epoch), Version: a.Checkpoint.Version, Time: s.now.UnixMicro()}
	}
	return a
}

// assignStored picks the newest checkpoint that any server knows of, since a checkpoint is whole before any server
// commits it. Nothing is lost if all servers stopped writing there, or if they go on with their logs.
func (s *Scheduler) assignStored(a *wire.Assignment) {
	first := s.servers[0]
	a.Lossless, a.Origin = true, first.Origin
	for _, m := range s.servers {
		if m.Server.Latest.Version > a.Checkpoint.Version {
			a.Checkpoint = m.Server.Latest
		}
		a.Lossless = a.Lossless && m.Server.Sealed && m.Origin == first.Origin && m.Server.Latest == first.Server.Latest
	}
	for _, m := range s.servers {
		switch log := m.Server.Log; {
		case log.Servers == s.size.Servers && m.Server.Logs:
			a.Log, a.Lossless, a.Origin = log, true, log.Origin
			return
		case log.Servers > 0 && m.Server.Latest == a.Checkpoint:
			a.Log, a.Lossless = log, false
		}
	}
}

// assignReplacements lets the servers that hold the store keep it, if a client may have used it. The others then mark what they lack as lost.
func (s *Scheduler) assignReplacements(a *wire.Assignment) {
	a.Origin = s.origin
	for _, m := range s.servers {
		if m.Server.Used {
			a.Origin = m.Origin
		}
		a.Blind = a.Blind || m.Server.Blind
	}
	if a.Origin == (wire.Origin{}) {
		return
	}
	a.Lossless, a.Replaces = true, true
	empty := func(rank int) bool {
		m := s.servers[rank%len(s.servers)]
		return m.Server.Assigned == 0 || m.Server.Unsettled
	}
	for rank := range s.servers {
		a.Blind = a.Blind || empty(rank) && empty(rank+s.size.Groups) // The second was the witness of the first one's keys.
	}
}

func (s *Scheduler) serverLeft(m *member, why error) {
	s.phase, s.servers[m.rank], s.departed[m.rank] = gathering, nil, m
	switch {
	case errors.Is(why, errReplaced):
		return
	case errors.Is(why, core.ErrPeerLeft):
		s.log(slog.LevelInfo, "a server has left", "server", m.rank)
	default:
		s.log(slog.LevelWarn, "a server was lost", "cause", why)
	}
}

// endJoinTimeout fails the job if its servers have never all been there.
func (s *Scheduler) endJoinTimeout() {
	s.joinDeadline = time.Time{}
	if count(s.servers)+len(s.departed) == 0 {
		s.out.Failure = JoinTimeout(s.cfg.JoinTimeout, s.Roster().MissingServers)
		s.refuseWaiting(s.out.Failure)
	}
}

func (s *Scheduler) refuseWaiting(err error) {
	for _, m := range slices.Concat(s.waiting[wire.Server], s.waiting[wire.Worker]) {
		s.refuse(m, err)
	}
	for _, m := range s.sortedClients() {
		if m.toldServers == 0 && m.Size == nil {
			s.refuse(m, err)
		}
	}
}
