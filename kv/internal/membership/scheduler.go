// Package membership decides who is in a job: ranks, generations of workers, and barriers.
//
// It has two state machines, [Scheduler] and [Member]. Each is given an event and the time, and
// returns what to send. Neither has a goroutine, lock, socket or clock, so the simulator runs the
// same code as package control does. No tensor passes through here.
//
// A member sends its whole state at every change, and the scheduler answers with updates. So the
// scheduler stores nothing: a new one, after a restart or an election, learns the job again from
// its members. A job comes together like this:
//
//  1. The servers connect. When all are there, each gets a rank, and the scheduler picks a term above
//     every epoch that it has heard of. It issues no epoch until all servers have acknowledged
//     that term, so a later scheduler learns the term from any server that lives on.
//  2. Each server locks its rank's files, and reports its last checkpoint and its log. The scheduler sends all an
//     assignment, which names what to hold. This is repeated whenever a server is replaced.
//  3. When all have carried that out, they are told of each other. When none needs the others any more, clients and workers are told too.
//  4. When enough workers wait, they get ranks and start a generation. It lasts until one of them
//     leaves or regroups, and the next starts when all that remain have regrouped.
package membership

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// SchedulerConfig describes a scheduler's job.
type SchedulerConfig struct {
	// ID differs for each scheduler that a job ever has.
	ID   string
	Size wire.Size

	// Grace is how long the workers of a generation have to come back to a new scheduler.
	Grace time.Duration

	// JoinTimeout, if set, is how long the servers have to come together for the first time.
	JoinTimeout time.Duration

	// Patient has a process wait for a rank that is taken. It is for an elected scheduler, whose members may be replaced at any moment.
	Patient bool
}

// A Conn names one connection to the scheduler. Later connections have higher numbers.
type Conn uint64

// Actions are what the scheduler's owner must do after an event.
type Actions struct {
	Names   map[Conn]string // what errors are to call these connections from now on
	Sends   []Send          // in order
	Logs    []Log
	Started bool  // the first generation has
	Ended   bool  // no worker or server is left
	Failure error // the servers have not come together in time
}

// A Send is an update for one connection.
type Send struct {
	To Conn
	wire.Update
}

// A Log is a record for the process's log.
type Log struct {
	Level   slog.Level
	Message string
	Args    []any
}

// A Scheduler serves one generation of workers after another. A rank r is in group
// r % groups, where it is known as r / groups.
type Scheduler struct {
	cfg  SchedulerConfig
	size wire.Size // with what the launchers have said
	now  time.Time
	out  Actions

	conns   map[Conn]*member
	members map[string]*member      // by ID
	waiting map[wire.Role][]*member // for a rank, in order of arrival
	clients map[Conn]*member

	epoch     wire.Epoch // the highest that it has issued or heard of
	term      wire.Epoch // the first of its own term, or 0 if it needs a new one
	firstLoss error

	serverSide
	workerSide
	barriers map[barrierKey]*barrier
}

// A member is the process at the other end of one connection.
type member struct {
	wire.MemberState
	conn  Conn
	name  string
	where string
	rank  int   // -1 until it has one
	gone  error // why it no longer counts

	// What this connection has been told.
	toldTerm     wire.Epoch
	toldServers  wire.Epoch
	toldSize     wire.Size
	toldBarriers [wire.Scopes + 1]uint64
}

func (m *member) String() string { return m.name + " " + m.where }

// NewScheduler returns a scheduler that starts now.
func NewScheduler(cfg SchedulerConfig, now time.Time) *Scheduler {
	s := &Scheduler{
		cfg: cfg, conns: map[Conn]*member{}, members: map[string]*member{}, clients: map[Conn]*member{},
		waiting: map[wire.Role][]*member{}, barriers: map[barrierKey]*barrier{},
	}
	s.departed = map[int]*member{}
	if cfg.JoinTimeout > 0 {
		s.joinDeadline = now.Add(cfg.JoinTimeout)
	}
	s.resize(cfg.Size)
	return s
}

// Receive takes a member's latest state. where completes the member's name in errors, as "at 10.0.0.1:4000" does.
func (s *Scheduler) Receive(now time.Time, from Conn, where string, state wire.MemberState) Actions {
	s.now = now
	m, known := s.conns[from]
	if known {
		state.ID, state.Role, state.Observer = m.ID, m.Role, m.Observer
	} else {
		m = &member{conn: from, name: "a process", where: where, rank: -1}
		s.conns[from] = m
	}
	before := m.MemberState
	m.MemberState = state
	if before.Server.Assigned != m.Server.Assigned {
		clear(m.toldBarriers[:])
		if s.phase == serving && m.rank >= 0 && m.gone == nil { // It has carried out an earlier scheduler's assignment.
			s.phase = gathering
		}
	}
	switch {
	case m.gone != nil || m.Observer:
	case !known:
		if err := s.join(m); err != nil {
			s.log(slog.LevelWarn, "refused a "+string(m.Role), "peer", m.String(), "cause", err)
			s.refuse(m, err)
		}
		s.settle()
	case before.Regroups != m.Regroups, before.Generation.Epoch != m.Generation.Epoch && m.Regroups,
		before.Server != m.Server, before.Epoch != m.Epoch && m.Role == wire.Server:
		s.observe(m.Epoch)
		s.settle()
	case m.rank >= 0:
		s.checkBarriers(m)
	}
	if m.Rosters > before.Rosters {
		roster := s.Roster()
		roster.Number = m.Rosters
		s.send(m, wire.Update{Roster: roster})
	}
	return s.actions()
}

// Disconnected ends a connection. The error says how the process went.
func (s *Scheduler) Disconnected(now time.Time, conn Conn, why error) Actions {
	s.now = now
	m := s.conns[conn]
	delete(s.conns, conn)
	if m == nil || m.gone != nil || m.Observer {
		return s.actions()
	}
	s.remove(m, why)
	if m.Role != wire.Client {
		s.settle()
	}
	if m.rank >= 0 && !errors.Is(why, core.ErrPeerLeft) {
		s.firstLoss = cmp.Or(s.firstLoss, why)
	}
	s.out.Ended = m.rank >= 0 && s.generations > 0 && count(s.workers)+count(s.servers) == 0
	return s.actions()
}

// FirstLoss is why a worker or a server first ended without saying goodbye, or nil.
func (s *Scheduler) FirstLoss() error { return s.firstLoss }

// Deadline is when Tick is next due, or the zero time.
func (s *Scheduler) Deadline() time.Time {
	if s.joinDeadline.IsZero() || !s.graceDeadline.IsZero() && s.graceDeadline.Before(s.joinDeadline) {
		return s.graceDeadline
	}
	return s.joinDeadline
}

// Tick does what has become due.
func (s *Scheduler) Tick(now time.Time) Actions {
	s.now = now
	if !s.joinDeadline.IsZero() && !now.Before(s.joinDeadline) {
		s.endJoinTimeout()
	}
	if !s.graceDeadline.IsZero() && !now.Before(s.graceDeadline) {
		s.endGrace()
		s.settle()
	}
	return s.actions()
}

func (s *Scheduler) actions() Actions {
	out := s.out
	s.out = Actions{}
	return out
}

// send drops an update that says nothing.
func (s *Scheduler) send(m *member, u wire.Update) {
	if u != (wire.Update{}) {
		s.out.Sends = append(s.out.Sends, Send{m.conn, u})
	}
}

func (s *Scheduler) log(level slog.Level, message string, args ...any) {
	s.out.Logs = append(s.out.Logs, Log{level, message, args})
}

func (s *Scheduler) rename(m *member, name string) {
	if s.out.Names == nil {
		s.out.Names = map[Conn]string{}
	}
	m.name, s.out.Names[m.conn] = name, name
}

// observe takes an epoch that a member has heard of. One above this scheduler's own is another's, and calls for a new term.
func (s *Scheduler) observe(e wire.Epoch) {
	if e > s.epoch {
		s.epoch, s.term, s.phase = e, 0, gathering
	}
}

// settle does all that follows from a change of membership.
func (s *Scheduler) settle() {
	if s.phase != serving {
		s.gatherServers()
	}
	if s.phase == serving {
		if s.settled() {
			s.gatherWorkers()
		}
		s.announce()
	}
	if s.phase != serving || !s.settled() {
		// Whoever fails to reach a server now waits for news of the servers, even if the same ones come back.
		for _, m := range slices.AppendSeq(slices.Clone(s.workers), maps.Values(s.clients)) {
			if m != nil {
				m.toldServers = 0
			}
		}
	}
	clear(s.barriers)
	for _, m := range slices.Concat(s.workers, s.servers) {
		if m != nil {
			s.checkBarriers(m)
		}
	}
}

var errReplaced = core.Errorf(core.ErrPeerLeft, "it has connected again")

func (s *Scheduler) join(m *member) error {
	if m.Role != wire.Server && m.Role != wire.Worker && m.Role != wire.Client {
		m.Role = "process"
		return core.Errorf(core.ErrInvalid, "the scheduler does not know this role")
	}
	if old := s.members[m.ID]; old != nil {
		s.remove(old, errReplaced)
	}
	s.rename(m, "a "+string(m.Role))
	s.members[m.ID] = m
	if m.Role == wire.Client {
		s.clients[m.conn] = m
		return nil
	}
	if err := cmp.Or(s.checkSize(m), s.checkRank(m)); err != nil {
		return err
	}
	s.observe(m.Epoch)
	if m.Size == nil || s.ranks(m.Role)[*m.Rank] != nil {
		s.waiting[m.Role] = append(s.waiting[m.Role], m)
		return nil
	}
	s.place(m, *m.Rank)
	if m.Role == wire.Worker {
		s.rejoin(m)
	}
	return nil
}

func (s *Scheduler) refuse(m *member, why error) {
	s.send(m, wire.Update{Refusal: wire.Fail(why)})
	s.remove(m, why)
}

func (s *Scheduler) remove(m *member, why error) {
	m.gone = why
	if s.members[m.ID] == m {
		delete(s.members, m.ID)
	}
	delete(s.clients, m.conn)
	switch {
	case m.rank < 0:
		s.waiting[m.Role] = slices.DeleteFunc(s.waiting[m.Role], func(w *member) bool { return w == m })
	case m.Role == wire.Server:
		s.serverLeft(m, why)
	default:
		s.workerLeft(m, why)
	}
}

// sortedClients gives them in order of arrival, so that the same events always give the same actions.
func (s *Scheduler) sortedClients() []*member {
	return slices.SortedFunc(maps.Values(s.clients), func(a, b *member) int { return cmp.Compare(a.conn, b.conn) })
}

// settled reports whether the servers, which are all there, take clients.
func (s *Scheduler) settled() bool {
	return !slices.ContainsFunc(s.servers, func(m *member) bool { return m.Server.Unsettled })
}

// announce tells the clients, and everyone who has a rank, where the servers are.
func (s *Scheduler) announce() {
	first, settled := s.servers[0], s.settled()
	for _, m := range slices.Concat(s.servers, s.workers, s.sortedClients()) {
		if m == nil || m.Role != wire.Server && !settled {
			continue
		}
		if m.Role == wire.Client && m.Origin != (wire.Origin{}) && m.Origin != first.Origin && !first.Server.Durable {
			s.refuse(m, wire.ErrRestarted)
			continue
		}
		u := wire.Update{Placement: s.placement(m)}
		if m.toldServers != s.assigned {
			m.toldServers, u.Servers = s.assigned, &wire.Servers{Origin: first.Origin}
			if m.Role != wire.Server {
				s.origin = first.Origin
			} else {
				s.recallDeparture(m)
			}
			for _, server := range s.serversOf(m) {
				u.Servers.List = append(u.Servers.List, wire.ServerAddr{ID: server.ID, Addr: wire.ShareOfOffer(server.Server.Addr, s.size.Servers)})
			}
		}
		s.send(m, u)
	}
}

// serversOf returns the servers that are present in a member's group.
func (s *Scheduler) serversOf(m *member) (servers []*member) {
	for rank := max(m.rank, 0) % s.size.Groups; rank < len(s.servers); rank += s.size.Groups {
		if s.servers[rank] != nil {
			servers = append(servers, s.servers[rank])
		}
	}
	return servers
}

func rankName(role wire.Role, rank int) string { return fmt.Sprint(role, " ", rank) }
