package membership

import (
	"cmp"
	"log/slog"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/session"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Member is one process's view of its job. Its owner sets State and Grace before the first event, and after that only reads the fields.
type Member struct {
	State wire.MemberState

	// Grace is how long joins and barriers wait for a lost scheduler.
	Grace time.Duration
	Link  session.Link

	// These are the latest of their kind from the scheduler, or nil.
	Placement  *wire.Placement
	Assignment *wire.Assignment
	Servers    *wire.Servers
	Roster     *wire.Roster

	refusal error
}

// MemberActions are what a member's owner must do after an event.
type MemberActions struct {
	Send     bool // State, to the scheduler
	Barriers []BarrierOutcome
	Logs     []Log
}

// A BarrierOutcome ends the member's barriers of one scope whose numbers are above After, up to Through.
type BarrierOutcome struct {
	Scope          wire.Scope
	After, Through uint64
	Dissent        *wire.Dissent // at the last of them
	Err            error
}

// Err is why nothing is to be expected from the scheduler, or nil.
func (m *Member) Err() error { return cmp.Or(m.refusal, m.Link.Err()) }

// Connected follows each new connection to a scheduler, which knows nothing until it has been sent the state.
func (m *Member) Connected() (out MemberActions) {
	if m.Link.State == session.Reconnecting || m.Link.State == session.Unreachable {
		out.Logs = []Log{{Level: slog.LevelInfo, Message: "the scheduler is back"}}
		m.refusal = nil
	}
	m.Link.Connected()
	out.Send = true
	return out
}

// Disconnected follows the loss of the connection, or a failure to make another.
func (m *Member) Disconnected(now time.Time, why error) (out MemberActions) {
	was := m.Link.State
	m.Link.Disconnected(now, why, m.Grace)
	if was == session.Up && m.Link.State != session.Closed && m.Placement != nil {
		out.Logs = []Log{{slog.LevelWarn, "the scheduler has gone; transfers go on, and joins and barriers need it back", []any{"cause", why}}}
	}
	return out
}

// Hindered follows a failure to find or to reach a scheduler. A lasting one, which no retry mends, ends
// a join that has not begun. Otherwise it only becomes part of the error of a wait that runs out.
func (m *Member) Hindered(why error, lasting bool) MemberActions {
	switch state := m.Link.State; {
	case state == session.Connecting && lasting:
		m.refusal = why
	case state == session.Connecting:
		m.Link.Cause = why
	case lasting && (state == session.Reconnecting || state == session.Unreachable):
		m.Link.Cause = core.Errorf(core.ErrPeerLost, "the scheduler has gone: %w", why)
	}
	return MemberActions{}
}

// Tick is due at Link.Deadline.
func (m *Member) Tick(now time.Time) MemberActions {
	m.Link.Tick(now)
	return MemberActions{}
}

// Receive takes an update from the scheduler.
func (m *Member) Receive(u wire.Update) (out MemberActions) {
	s := &m.State
	if u.Refusal != nil {
		m.refusal = u.Refusal.Err()
		if m.Placement != nil {
			out.Logs = []Log{{slog.LevelWarn, "the scheduler will not take this process back", []any{"cause", m.refusal}}}
		}
	}
	if u.Term > s.Epoch {
		s.Epoch, out.Send = u.Term, true
	}
	if p := u.Placement; p != nil {
		out.Send = out.Send || s.Size == nil || *s.Size != p.Size
		m.Placement, s.Size = p, &p.Size
		if s.Role != wire.Client {
			s.Rank = &p.Rank
		}
	}
	if u.Servers != nil && s.Role != wire.Server && s.Origin != u.Servers.Origin {
		s.Origin, out.Send = u.Servers.Origin, true
	}
	if g := u.Generation; g != nil && g.Epoch > s.Generation.Epoch {
		out.Barriers = m.restartBarriers(g.Base, core.Errorf(wire.ErrRegrouping, "the barrier cannot be passed: the workers have regrouped"))
		s.Generation, s.Epoch, s.Regroups, out.Send = g.Generation, max(s.Epoch, g.Epoch), false, true
	}
	if b := u.Barrier; b != nil && b.Epoch == barrierEpoch(s) {
		a := &s.Barriers[b.Scope]
		outcome := BarrierOutcome{Scope: b.Scope, After: a.Ended, Through: b.Count, Dissent: b.Dissent}
		if b.Failure != nil {
			outcome.Err = b.Failure.Err()
		}
		a.Ended, out.Barriers = max(a.Ended, min(b.Count, a.Count)), append(out.Barriers, outcome)
	}
	m.Assignment, m.Servers, m.Roster = cmp.Or(u.Assignment, m.Assignment), cmp.Or(u.Servers, m.Servers), cmp.Or(u.Roster, m.Roster)
	return out
}

// restartBarriers fails those that have not ended, and counts on from base.
func (m *Member) restartBarriers(base [wire.Scopes + 1]uint64, why error) (failed []BarrierOutcome) {
	for scope, a := range m.State.Barriers {
		if a.Count > a.Ended {
			failed = append(failed, BarrierOutcome{Scope: wire.Scope(scope), After: a.Ended, Through: a.Count, Err: why})
		}
		m.State.Barriers[scope] = wire.Arrivals{Count: base[scope], Ended: base[scope]}
	}
	return failed
}

// Arrive enters the next barrier of a scope, at which the members compare a value. It returns that barrier's number.
func (m *Member) Arrive(scope wire.Scope, value []byte) (uint64, MemberActions) {
	a := &m.State.Barriers[scope]
	a.Count++
	a.Values[a.Count%2] = value
	return a.Count, MemberActions{Send: true}
}

// Regroup asks for the generation after the given one, unless that has already started.
func (m *Member) Regroup(after wire.Epoch) MemberActions {
	m.State.Regroups = m.State.Regroups || m.State.Generation.Epoch == after
	return MemberActions{Send: true}
}

// AskRoster asks who is in the job. The answer is a Roster with at least the number that it returns.
func (m *Member) AskRoster() (uint64, MemberActions) {
	m.State.Rosters++
	return m.State.Rosters, MemberActions{Send: true}
}

// Serve reports a change in a server's state, and the origin of its store.
func (m *Member) Serve(server wire.ServerState, origin wire.Origin) (out MemberActions) {
	s := &m.State
	if server.Assigned != s.Server.Assigned {
		out.Barriers = m.restartBarriers([wire.Scopes + 1]uint64{}, core.Errorf(core.ErrPeerLost, "the barrier cannot be passed: a server has restarted"))
	}
	s.Server, s.Origin, s.Epoch, out.Send = server, origin, max(s.Epoch, server.Assigned), true
	return out
}
