package control

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/membership"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Remote is the scheduler's connection to one member. Its methods must not block, nor call the scheduler.
type Remote interface {
	Send(wire.Update)
	SetName(name string)

	// Where completes the member's name in errors.
	Where() string
}

// A Scheduler runs the state machine of that name. It is safe for concurrent use.
type Scheduler struct {
	// Started is closed when the first generation has started. Ended then gets one value, when
	// no worker or server is left: nil, or why the first of them was lost.
	Started chan struct{}
	Ended   chan error

	logger *slog.Logger
	fail   context.CancelCauseFunc

	mu      sync.Mutex
	machine *membership.Scheduler // nil once it is closed
	alarm   process.Alarm
	conns   map[Remote]membership.Conn
	remotes map[membership.Conn]Remote
	last    membership.Conn
}

// NewScheduler starts a scheduler in a process, which fails if the servers do not come together in time. The caller closes it.
func NewScheduler(p *process.Process, cfg membership.SchedulerConfig) *Scheduler {
	cfg.ID, cfg.Grace = p.Node.Identity(), p.PeerTimeout
	s := &Scheduler{
		Started: make(chan struct{}), Ended: make(chan error, 1), logger: p.Logger, fail: p.Fail,
		machine: membership.NewScheduler(cfg, time.Now()), conns: map[Remote]membership.Conn{}, remotes: map[membership.Conn]Remote{},
	}
	s.alarm.Ring = func() { s.apply(func() membership.Actions { return s.machine.Tick(time.Now()) }) }
	s.alarm.Ring()
	return s
}

// Close makes the scheduler ignore all later events.
func (s *Scheduler) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.machine = nil
	s.alarm.Set(time.Time{})
}

// apply gives the state machine one event, and carries out its actions.
func (s *Scheduler) apply(event func() membership.Actions) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.machine == nil {
		return
	}
	out := event()
	s.alarm.Set(s.machine.Deadline())
	writeLogs(s.logger, out.Logs)
	for conn, name := range out.Names {
		s.remotes[conn].SetName(name)
	}
	for _, send := range out.Sends {
		s.remotes[send.To].Send(send.Update)
	}
	if out.Started {
		close(s.Started)
	}
	if out.Ended && len(s.Ended) == 0 {
		s.Ended <- s.machine.FirstLoss()
	}
	if out.Failure != nil {
		s.fail(out.Failure)
	}
}

// Receive takes a member's latest state.
func (s *Scheduler) Receive(from Remote, state wire.MemberState) {
	s.apply(func() membership.Actions {
		if s.conns[from] == 0 {
			s.last++
			s.conns[from], s.remotes[s.last] = s.last, from
		}
		return s.machine.Receive(time.Now(), s.conns[from], from.Where(), state)
	})
}

// Disconnected ends a connection. The error says how the process went.
func (s *Scheduler) Disconnected(r Remote, why error) {
	s.apply(func() membership.Actions {
		conn := s.conns[r]
		delete(s.conns, r)
		delete(s.remotes, conn)
		return s.machine.Disconnected(time.Now(), conn, why)
	})
}

// Missing is the error of a job that has not started within the timeout.
func (s *Scheduler) Missing(timeout time.Duration) error {
	roster := new(wire.Roster)
	s.apply(func() (none membership.Actions) {
		roster = s.machine.Roster()
		return none
	})
	return membership.JoinTimeout(timeout, roster.MissingServers, roster.MissingWorkers)
}

// Message implements [fabric.Handler], for the members that connect directly.
func (s *Scheduler) Message(p *fabric.Peer, d *fabric.Delivery) {
	if state, err := wire.ParseMemberState(d.Payload); err != nil || len(d.Windows) > 0 {
		p.Abort(wire.Malformed("control message"))
	} else {
		s.Receive(peerRemote{p}, state)
	}
}

// Down implements [fabric.Handler].
func (s *Scheduler) Down(p *fabric.Peer, err error) { s.Disconnected(peerRemote{p}, err) }

type peerRemote struct{ *fabric.Peer }

func (r peerRemote) Send(u wire.Update) {
	if err := r.Post(fabric.Message{Payload: u.Encode()}); err != nil && r.Err() == nil {
		r.Abort(err)
	}
}

func (r peerRemote) Where() string {
	_, remote := r.Addrs()
	return "at " + remote.String()
}
