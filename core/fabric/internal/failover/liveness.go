package failover

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
)

// The liveness check counts ticks and reads no clock, so a process that was itself stopped does
// not blame its peers. It asks a quiet peer for a sign of life, rather than expect heartbeats,
// so the two sides may have different timeouts.
const (
	// A peer is given up after silentTicks whole ticks with no byte from it. It may have stopped
	// at the start of the tick before those, and the last tick is left for telling the callers.
	ticksPerTimeout = 8
	silentTicks     = 6

	// After suspectTicks on one rail, the peer is also asked on the bootstrap connection.
	// If it answers there and not on the rail, the link is at fault.
	suspectTicks = 2
)

// ErrSilent comes with [core.ErrPeerLost] when a peer has been silent for the whole timeout.
var ErrSilent = errors.New("the peer is silent")

const silenceRemedy = "check whether its process is stopped or its host is cut off; if it is only slow, raise --peer-timeout"

// TickInterval is how often [Machine.Tick] must be called.
func TickInterval(timeout time.Duration) time.Duration {
	return max(timeout/ticksPerTimeout, time.Millisecond)
}

// A RailSet has a bit for each rail, of which the first rail's is the lowest.
type RailSet uint8

type liveness struct {
	peer     int                // ticks since anything arrived from the peer
	rails    [core.MaxRails]int // ticks since anything arrived on each rail
	answered bool               // something has arrived on the bootstrap connection since the last tick
}

// Tick is the event that one interval has passed, during which bytes arrived on the rails in heard.
func (m *Machine) Tick(heard RailSet) (a Actions) {
	l := &m.liveness
	answered := l.answered
	l.answered = false
	l.peer++
	if heard != 0 || answered {
		l.peer = 0
	}
	switch {
	case m.state == Up:
		a = m.checkRails(heard, answered)
	case m.state == Announced && l.peer >= silentTicks:
		return m.giveUp(core.Errorf(ErrSilent, "it has not answered over TCP either, for %v", m.duration(l.peer)).Fix(silenceRemedy))
	}
	m.checkRejoin(&a)
	return a // A handshake has a timeout of its own.
}

func (m *Machine) checkRails(heard RailSet, answered bool) (a Actions) {
	silence := m.liveness.rails[:len(m.route.Rails)]
	for i := range silence {
		if rail := RailSet(1) << i; heard&rail != 0 {
			silence[i] = 0
			a.Pong |= rail // The peer's own ping may be queued behind much data.
		} else {
			silence[i]++
			a.Ping |= rail
		}
	}
	worst := slices.Max(silence)
	if worst < suspectTicks {
		return a
	}
	over := m.route.Rails[slices.Index(silence, worst)]
	if over != "" {
		over = " over " + over
	}
	switch {
	case m.liveness.peer >= silentTicks:
		return m.down(core.Errorf(errors.Join(core.ErrPeerLost, ErrSilent), "%s has not answered for %v%s", m.cfg.Peer, m.duration(worst), over).Fix(silenceRemedy))
	case worst > suspectTicks && answered || worst >= silentTicks:
		return m.LinkFailed(fmt.Errorf("nothing has arrived%s for %v, although the peer runs", over, m.duration(worst)))
	case m.Replaceable() && !m.route.Took:
		a.Send.Kind = Ping
	}
	return a
}

func (m *Machine) duration(ticks int) time.Duration {
	return (time.Duration(ticks) * TickInterval(m.cfg.Timeout)).Round(time.Millisecond)
}
