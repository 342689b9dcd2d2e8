package failover

import (
	"errors"
	"testing"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/sim"
)

var errCard = errors.New("the card failed")

// play has both sides send messages around a few faults, and then lets the connection settle.
// A connection must survive mild faults. It returns how long the processes were paused in all.
func play(w *sim.World, mild bool) (p *pair, paused time.Duration) {
	providers := []string{"card", "tcp"}[:1+w.IntN(2)]
	p = newPair(w, providers, 1+w.IntN(2), w.Between(0, 100*time.Millisecond))
	// Faults come close together in some schedules, so that they strike during a failover.
	span := []time.Duration{300 * time.Millisecond, 3 * time.Second, timeout}[w.IntN(3)]
	for range 12 {
		s := p.sides[w.IntN(2)]
		s.After(w.Between(0, span), func() { s.send(8 << w.IntN(12)) })
	}
	faults, kinds, longest := 1+w.IntN(8), 10, 2*timeout
	if mild {
		faults, kinds, longest = 1+w.IntN(MaxFruitless), 6, timeout/12
	}
	for range faults {
		s, kind, length := p.sides[w.IntN(2)], w.IntN(kinds), w.Between(0, longest)
		if kind == 5 {
			paused += length
		}
		s.After(w.Between(time.Millisecond, span), func() {
			// When TCP fails, a side that is paused for longer than the grace time is lost.
			if kind < 5 && (s.link == nil || mild && s.route.Took) {
				return
			}
			switch kind {
			case 0:
				s.breakLink(errCard)
			case 1:
				s.breakLink(ErrHalted)
			case 2:
				s.breakLink(errCard)
				l := s.peer.link
				s.peer.After(w.Between(0, p.delay), func() {
					if s.peer.link == l && (!mild || !s.peer.route.Took) {
						s.peer.breakLink(errCard)
					}
				})
			case 3:
				s.link.cut(w.IntN(p.rails))
			case 4:
				p.portDown = true
				w.After(length, func() { p.portDown = false })
				s.breakLink(errCard)
			case 5:
				s.Pause(length)
			case 6, 7:
				p.breakBootstrap(kind == 7)
			default:
				s.crash(kind == 9)
			}
		})
	}
	w.Advance(span + paused + 5*timeout)
	return p, paused
}

func (p *pair) requireAllDelivered() {
	for _, s := range p.sides {
		p.Require(s.State() == Up, "%s ends in state %d: %v", s, s.State(), s.Err())
		p.Require(s.peer.delivered == s.sent, "%s sent %d messages, and %d arrived", s, s.sent, s.peer.delivered)
		p.Require(len(s.Log.Unacked()) < AckEvery, "%s still logs %d bytes", s, len(s.Log.Unacked()))
	}
}

func TestMildFaultsLoseNothing(t *testing.T) {
	t.Parallel()
	sim.Run(t, 1500, func(w *sim.World) {
		p, _ := play(w, true)
		p.requireAllDelivered()
		for _, s := range p.sides {
			w.Require(s.Provider() == "card", "%s has not gone back from %s", s, s.Provider())
			w.Require(s.Epoch() == s.peer.Epoch(), "the epochs differ")
		}
	})
}

func TestABrokenBootstrapConnectionLosesNothing(t *testing.T) {
	t.Parallel()
	sim.Run(t, 500, func(w *sim.World) {
		p := newPair(w, []string{"card", "tcp"}, 1+w.IntN(2), w.Between(0, 100*time.Millisecond))
		for range 12 {
			s := p.sides[w.IntN(2)]
			s.After(w.Between(0, time.Second), func() { s.send(8 << w.IntN(12)) })
		}
		// A handshake on a connection that goes silent runs into its own timeout, so a silent break comes first.
		silent, at := w.IntN(2) == 0, w.Between(0, time.Second)
		if silent {
			p.breakBootstrap(true)
		} else {
			w.After(at, func() { p.breakBootstrap(false) })
		}
		s := p.sides[w.IntN(2)]
		s.After(w.Between(0, time.Second), func() { s.breakLink(errCard) })
		w.Advance(2 * timeout)
		p.requireAllDelivered()
	})
}

func TestAnyFaultsLoseNothingOrEndInTime(t *testing.T) {
	t.Parallel()
	sim.Run(t, 1500, func(w *sim.World) {
		p, paused := play(w, false)
		if !p.sides[0].ended && !p.sides[1].ended {
			p.requireAllDelivered()
		}
		for _, s := range p.sides {
			if gone := s.peer.endedAt; s.peer.ended && s.Alive() {
				w.Require(errors.Is(s.Err(), core.ErrPeerLost), "%s has not noticed that its peer is gone", s)
				w.Require(s.endedAt-gone <= timeout+paused, "%s took %v to notice that its peer is gone", s, s.endedAt-gone)
			}
		}
	})
}

func TestTheSimulationFindsAPlantedBug(t *testing.T) {
	t.Parallel()
	// A side that ignores the peer's position sends again what has arrived already.
	sim.Plant(t, "TestMildFaultsLoseNothing", "machine.go", "m.Log.Ack(m.theirs.Received)", "m.Log.Ack(m.Log.acked)")
}
