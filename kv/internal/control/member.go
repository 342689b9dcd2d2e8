// Package control runs the state machines of package membership on real connections and a real clock.
//
// A [Member] is a process's side, and a [Scheduler] the other. Their messages travel over a [Transport]:
// a TCP connection to a scheduler at a fixed address, or to the server that a [Directory] says is elected.
package control

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/membership"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Config says where a process finds its job.
type Config struct {
	Scheduler   string // HOST:PORT, or the URL of etcd
	Etcd        Dialer // for such a URL
	Job, Token  string
	JoinTimeout time.Duration

	Rank   *int
	Launch *wire.RankOf
}

// InEtcd reports whether a scheduler's address is that of etcd.
func InEtcd(addr string) bool {
	return strings.HasPrefix(addr, "etcd:/") || strings.HasPrefix(addr, "etcds:/")
}

// A Transport leads to whichever scheduler the job has now. It reconnects by itself until it is closed,
// and calls its member's Connected, Disconnected and Receive.
type Transport interface {
	// Push sends the member's state, soon. It does not block.
	Push()

	// Route gives this host's address on the way to the scheduler, the scheduler's, and whether that listens on all of its host's.
	Route() (local, remote netip.AddrPort, everywhere bool)

	// Close says goodbye.
	Close()
}

// A Member is a process's dealings with the scheduler. It is safe for concurrent use.
type Member struct {
	*process.Process
	Config
	Transport Transport // set by Dial

	mu       sync.Mutex
	machine  membership.Member
	started  bool // its state is complete enough to be sent
	alarm    process.Alarm
	onUpdate func(wire.Update)
	waits    []*wait
}

// A wait is a goroutine that waits for a condition, or at a barrier.
type wait struct {
	condition func(*membership.Member) bool // nil at a barrier
	scope     wire.Scope
	number    uint64

	signal  fabric.Signal
	dissent *wire.Dissent
	err     error
}

// NewMember completes a process's first state. The caller dials, starts and finally closes the member.
func NewMember(p *process.Process, cfg Config, state wire.MemberState) *Member {
	state.ID, state.Role, state.Rank, state.Launch = p.Node.Identity(), p.Role, cfg.Rank, cfg.Launch
	state.Host, _ = os.Hostname() // It only informs.
	m := &Member{Process: p, Config: cfg, machine: membership.Member{State: state, Grace: p.PeerTimeout}}
	m.alarm.Ring = func() { m.Apply(func(sm *membership.Member) membership.MemberActions { return sm.Tick(time.Now()) }) }
	return m
}

// Dial tries until the deadline, because a job's processes start in any order. With a size, this process may become the scheduler in etcd.
func (m *Member) Dial(ctx context.Context, deadline time.Time, size *wire.Size) error {
	switch {
	case !InEtcd(m.Scheduler):
		t := newDirect(m, nil)
		m.Transport = t
		return t.dial(ctx, deadline)
	case m.Etcd == nil:
		return core.Errorf(core.ErrUnavailable, "this program was built without etcd").Fix("set Config.Etcd to etcd.Dial, of the package kv/etcd")
	}
	ctx, cancel := context.WithDeadlineCause(ctx, deadline, wire.ErrJoinTimeout)
	defer cancel()
	directory, err := m.Etcd(ctx, m, size != nil)
	if err == nil {
		m.Transport = &elected{Directory: directory, member: m, size: size}
	}
	return err
}

// Start announces the process to the scheduler. A server gives its offer of addresses.
func (m *Member) Start(addr string) {
	m.Apply(func(sm *membership.Member) membership.MemberActions {
		sm.State.Server.Addr, m.started = addr, true
		return membership.MemberActions{Send: true}
	})
}

// Close is called once the process has stopped, and fails all that waits.
func (m *Member) Close() {
	if m.Transport != nil {
		m.Transport.Close()
	}
	m.Disconnected(core.Errorf(core.ErrClosed, "this process has left the job"))
}

// Apply gives the state machine one event, and carries out its actions.
func (m *Member) Apply(event func(*membership.Member) membership.MemberActions) {
	m.mu.Lock()
	out := event(&m.machine)
	m.alarm.Set(m.machine.Link.Deadline())
	if p := m.machine.Placement; p != nil && m.Role != wire.Client {
		m.Process.Rank.Store(int64(p.GroupRank()))
	}
	m.waits = slices.DeleteFunc(m.waits, func(w *wait) bool { return w.end(&m.machine, out.Barriers) })
	send := out.Send && m.started
	m.mu.Unlock()
	if m.Life.Err() == nil {
		writeLogs(m.Logger, out.Logs)
	}
	if send {
		m.Transport.Push()
	}
}

func writeLogs(logger *slog.Logger, logs []membership.Log) {
	for _, l := range logs {
		logger.Log(context.Background(), l.Level, l.Message, l.Args...)
	}
}

// end wakes the goroutine if its wait is over, and reports whether it is.
func (w *wait) end(sm *membership.Member, outcomes []membership.BarrierOutcome) bool {
	i := slices.IndexFunc(outcomes, func(o membership.BarrierOutcome) bool {
		return o.Scope == w.scope && o.After < w.number && w.number <= o.Through
	})
	switch {
	case i >= 0 && w.number == outcomes[i].Through:
		w.dissent, w.err = outcomes[i].Dissent, outcomes[i].Err
	case i >= 0:
		w.err = outcomes[i].Err
	case w.condition != nil && w.condition(sm):
	case sm.Err() != nil:
		w.err = sm.Err()
	default:
		return false
	}
	w.signal.Fire()
	return true
}

// View returns a copy of the state machine's present state.
func (m *Member) View() membership.Member {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.machine
}

// OnUpdate has f called with each later update, in their order, after the state machine has taken it.
func (m *Member) OnUpdate(f func(wire.Update)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.onUpdate = f
}

// Connected is for the transport.
func (m *Member) Connected() { m.Apply((*membership.Member).Connected) }

// Disconnected is for the transport.
func (m *Member) Disconnected(why error) {
	m.Apply(func(sm *membership.Member) membership.MemberActions { return sm.Disconnected(time.Now(), why) })
}

// Hindered is for the transport and its directory.
func (m *Member) Hindered(why error, lasting bool) {
	m.Apply(func(sm *membership.Member) membership.MemberActions { return sm.Hindered(why, lasting) })
}

// Receive is for the transport.
func (m *Member) Receive(u wire.Update) {
	var then func(wire.Update)
	m.Apply(func(sm *membership.Member) membership.MemberActions {
		then = m.onUpdate
		return sm.Receive(u)
	})
	if then != nil {
		then(u)
	}
}

// await starts a wait together with an event, and returns when it has ended.
func (m *Member) await(ctx context.Context, w *wait, event func(*membership.Member) membership.MemberActions) error {
	m.Apply(func(sm *membership.Member) membership.MemberActions {
		m.waits = append(m.waits, w)
		return event(sm)
	})
	if err := m.Node.Wait(ctx, &w.signal); err != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.waits = slices.DeleteFunc(m.waits, func(other *wait) bool { return other == w })
		return err
	}
	return w.err
}

// Until waits for a condition to hold. It fails if the scheduler has refused this process, or is unreachable.
func (m *Member) Until(ctx context.Context, condition func(*membership.Member) bool) error {
	return m.await(ctx, &wait{condition: condition}, func(*membership.Member) (none membership.MemberActions) { return none })
}

// Join is Until with a deadline, at which it asks the scheduler who is missing.
func (m *Member) Join(ctx context.Context, deadline time.Time, condition func(*membership.Member) bool) error {
	within, cancel := context.WithDeadlineCause(ctx, deadline, wire.ErrJoinTimeout)
	defer cancel()
	err := m.Until(within, condition)
	if err == nil {
		return nil
	}
	if within.Err() == nil || ctx.Err() != nil {
		return fmt.Errorf("join the job at %s: %w", m.Scheduler, err)
	}
	ctx, cancel = context.WithTimeout(ctx, process.CloseTimeout)
	defer cancel()
	roster, err := m.Roster(ctx)
	switch {
	case err != nil:
		return membership.JoinTimeout(m.JoinTimeout, "the scheduler does not say who is missing", err.Error())
	case m.Role != wire.Worker && roster.MissingServers != "":
		return membership.JoinTimeout(m.JoinTimeout, roster.MissingServers)
	}
	return membership.JoinTimeout(m.JoinTimeout, roster.MissingServers, roster.MissingWorkers)
}

// Roster asks the scheduler who is in the job.
func (m *Member) Roster(ctx context.Context) (*wire.Roster, error) {
	var number uint64
	w := &wait{condition: func(sm *membership.Member) bool { return sm.Roster != nil && sm.Roster.Number >= number }}
	err := m.await(ctx, w, func(sm *membership.Member) (out membership.MemberActions) {
		number, out = sm.AskRoster()
		return out
	})
	view := m.View()
	if down := view.Link.Cause; err != nil && down != nil && !errors.Is(err, down) {
		err = fmt.Errorf("%w: %w", err, down)
	}
	return view.Roster, err
}

// Agree is a barrier at which the members compare a value. The arrival counts even if ctx has ended.
func (m *Member) Agree(ctx context.Context, scope wire.Scope, value []byte) (*wire.Dissent, error) {
	if scope > wire.Scopes {
		return nil, core.Errorf(core.ErrInvalid, "%d is not the scope of a barrier", scope)
	}
	slow := time.AfterFunc(wire.Patience(m.PeerTimeout), func() {
		m.Spawn(func() {
			if waits := m.barrierWait(m.PeerTimeout); waits != nil {
				waits.Log(m.Logger)
			}
		})
	})
	defer slow.Stop()
	w := &wait{scope: scope}
	err := m.await(ctx, w, func(sm *membership.Member) (out membership.MemberActions) {
		w.number, out = sm.Arrive(scope, value)
		return out
	})
	if errors.Is(err, context.DeadlineExceeded) {
		if waits := m.barrierWait(100 * time.Millisecond); waits != nil {
			err = fmt.Errorf("waiting at a barrier for %s: %w", waits.Ranks(), err)
		}
	}
	if err != nil {
		return nil, err
	}
	return w.dissent, nil
}

// barrierWait asks the scheduler whom a barrier waits for. It returns nil if there is no such answer in time.
func (m *Member) barrierWait(within time.Duration) *wire.Wait {
	ctx, cancel := context.WithTimeout(m.Life, within)
	defer cancel()
	if roster, err := m.Roster(ctx); err == nil {
		return roster.Barrier
	}
	return nil
}

// Barrier returns when all members in the union of the scopes have arrived as often as this one.
func (m *Member) Barrier(ctx context.Context, scopes ...wire.Scope) error {
	var union wire.Scope
	for _, scope := range scopes {
		union |= scope
	}
	dissent, err := m.Agree(ctx, union, nil)
	if dissent != nil {
		return core.Errorf(wire.ErrMismatch, "worker %d and worker %d are out of step: one is at a barrier, and the other is comparing keys", dissent.FirstRank, dissent.Rank)
	}
	return err
}
