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

// A Scheduler runs the state machine of that name. It is safe for concurrent use.
type Scheduler struct {
	// Started is closed when the first generation has started. Ended then gets one value, when
	// no worker or server is left: nil, or why the first of them was lost.
	Started chan struct{}
	Ended   chan error

	logger *slog.Logger
	life   context.Context // once it ends, the members are not lost, and must not be told so
	fail   context.CancelCauseFunc

	mu      sync.Mutex
	machine *membership.Scheduler // nil once it is closed
	alarm   process.Alarm
	conns   map[*fabric.Peer]membership.Conn
	peers   map[membership.Conn]*fabric.Peer
	last    membership.Conn
}

// NewScheduler starts a scheduler in a process, which fails if the servers do not come together in time. The caller closes it.
func NewScheduler(p *process.Process, cfg membership.SchedulerConfig) *Scheduler {
	cfg.ID, cfg.Grace = p.Node.Identity(), p.PeerTimeout
	s := &Scheduler{
		Started: make(chan struct{}), Ended: make(chan error, 1), logger: p.Logger, life: p.Life, fail: p.Fail,
		machine: membership.NewScheduler(cfg, time.Now()), conns: map[*fabric.Peer]membership.Conn{}, peers: map[membership.Conn]*fabric.Peer{},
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

// apply gives the state machine one event, and carries out its actions. It reports false if the scheduler is closed.
func (s *Scheduler) apply(event func() membership.Actions) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.machine == nil || s.life.Err() != nil {
		return false
	}
	out := event()
	s.alarm.Set(s.machine.Deadline())
	writeLogs(s.logger, out.Logs)
	for conn, name := range out.Names {
		s.peers[conn].SetName(name)
	}
	for _, send := range out.Sends {
		p := s.peers[send.To]
		if err := p.Post(fabric.Message{Payload: send.Encode()}); err != nil && p.Err() == nil {
			p.Abort(err)
		}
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
	return true
}

// Resign is Close for a process that goes on. It ends the members' connections, so that they look for the successor.
func (s *Scheduler) Resign() {
	s.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	for p := range s.conns {
		p.Leave()
	}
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

// Message implements [fabric.Handler], and takes a member's latest state.
func (s *Scheduler) Message(p *fabric.Peer, d *fabric.Delivery) {
	state, err := wire.ParseMemberState(d.Payload)
	if err != nil || len(d.Windows) > 0 {
		p.Abort(wire.Malformed("control message"))
		return
	}
	open := s.apply(func() membership.Actions {
		if s.conns[p] == 0 {
			s.last++
			s.conns[p], s.peers[s.last] = s.last, p
		}
		_, remote := p.Addrs()
		return s.machine.Receive(time.Now(), s.conns[p], "at "+remote.String(), state)
	})
	if !open {
		p.Leave()
	}
}

// Down implements [fabric.Handler]. The error says how the process went.
func (s *Scheduler) Down(p *fabric.Peer, why error) {
	s.apply(func() membership.Actions {
		conn := s.conns[p]
		delete(s.conns, p)
		delete(s.peers, conn)
		return s.machine.Disconnected(time.Now(), conn, why)
	})
}
