package failover

import (
	"errors"
	"slices"
	"time"
)

// The dialer can make a new bootstrap connection, at any of the listener's addresses, and name the old one. The two
// have then rejoined, and take the steps of a failover on the new connection. It does so in three cases:
//
//   - The bootstrap connection has ended, or a failover needs it after a link took it over. The end of a
//     process looks the same, so the peer is lost unless they rejoin within the grace time.
//   - The peer is silent on it. Only the path may be at fault.
//   - The links are worse than the best that the pair has had. The new connection first probes
//     the best provider, while the old links go on, and is dropped unless that makes better ones.

const (
	// maxGrace trades the time to notice a killed process against that for a new connection.
	maxGrace = time.Second

	// The ticks before each probe double so many times, up to twice the peer timeout.
	maxDoublings = 4
)

var (
	errBootstrap = errors.New("the bootstrap connection broke, and has been made anew")
	errFaster    = errors.New("faster links work again")
)

type rejoin struct {
	state    bootstrapState
	brokenAt time.Duration
	dial     dialState
	probes   int // that have begun since a route last stayed for long
	quiet    int // ticks since the last of them, or since the last failover
}

type bootstrapState uint8

const (
	original bootstrapState = iota // it is the one on which the route was made
	broken
	renewed
)

type dialState uint8

const (
	notDialing dialState = iota
	rejoining
	probing
)

// A Probe is a search for better links.
type Probe struct{ best, present Route }

// Provider is the one to try.
func (p Probe) Provider() string { return p.best.Provider }

// Better reports whether r is worth a failover.
func (p Probe) Better(r Route) bool {
	return r.Provider == p.best.Provider && !p.present.same(p.best) &&
		(p.present.Provider != r.Provider || len(r.Rails) > len(p.present.Rails) || r.same(p.best))
}

func (r Route) same(other Route) bool {
	return r.Provider == other.Provider && len(r.Rails) == len(other.Rails) &&
		!slices.ContainsFunc(r.Rails, func(name string) bool { return !slices.Contains(other.Rails, name) })
}

// Probe compares with the links in use, or with the last ones.
func (m *Machine) Probe() Probe { return Probe{m.best, m.route} }

func (m *Machine) grace() time.Duration { return min(maxGrace, TickInterval(m.cfg.Timeout)) }

// HangUp is the event that the bootstrap connection has ended.
func (m *Machine) HangUp(now time.Duration) Actions {
	if !m.Replaceable() || m.err != nil {
		return m.lost()
	}
	return m.awaitRejoin(now)
}

func (m *Machine) awaitRejoin(now time.Duration) (a Actions) {
	r := &m.rejoin
	if m.theirs = (Message{}); r.state != broken {
		r.state, r.brokenAt, a.Grace = broken, now, m.grace()
	}
	if m.cfg.Dialed && r.dial != rejoining {
		r.dial, a.Redial = rejoining, true
	}
	return a
}

// GraceOver is the event that [Actions.Grace] has passed.
func (m *Machine) GraceOver(now time.Duration) Actions {
	if m.rejoin.state == broken && now-m.rejoin.brokenAt >= m.grace() {
		return m.lost()
	}
	return Actions{}
}

// checkRejoin is for each tick.
func (m *Machine) checkRejoin(a *Actions) {
	r, silence := &m.rejoin, m.liveness.peer
	r.quiet++
	switch {
	case !m.cfg.Dialed || !m.Replaceable() || m.err != nil || r.dial == rejoining:
	case m.state == Up && silence > suspectTicks || m.state == Announced && silence >= suspectTicks:
		r.dial, a.Redial = rejoining, true
	case m.state == Up && r.dial == notDialing && r.quiet >= 1<<min(r.probes, maxDoublings) && !m.route.same(m.best):
		r.dial, r.probes, a.Redial, a.Probe = probing, r.probes+1, true, new(m.Probe())
	}
}

// RedialFailed is the event that [Actions.Redial] has made no connection.
func (m *Machine) RedialFailed() Actions {
	if m.rejoin.dial, m.rejoin.quiet = notDialing, 0; m.rejoin.state == broken {
		return m.lost()
	}
	return Actions{}
}

// Rejoined is the event that there is a new bootstrap connection. The caller has closed the old one, and ended any handshake on it.
func (m *Machine) Rejoined(probed bool) (a Actions) {
	m.rejoin.state, m.rejoin.dial, m.theirs = renewed, notDialing, Message{}
	switch {
	case m.state == Up && probed:
		return m.LinkFailed(errFaster)
	case m.state == Up:
		return m.LinkFailed(errBootstrap)
	case m.state == Announced || m.state == Connecting:
		m.state, a.Send = Announced, m.ours
	}
	return a
}
