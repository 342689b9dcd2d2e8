package failover

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/sim"
)

// This file stands in for package channel and for the network. The scripts and the simulation both use it.

const (
	timeout          = 32 * time.Second
	handshakeTimeout = timeout / 8 * 7
)

// A pair is the two sides of a connection. The provider "card" makes links that can be
// replaced, unless its port is down. The provider "tcp" takes over the bootstrap connection.
type pair struct {
	*sim.World
	sides    [2]*side
	rails    int
	delay    time.Duration
	portDown bool
}

// A socket is one bootstrap connection.
type socket struct {
	to       [2]*sim.Pipe
	silent   bool
	early    [2][]func() // what arrived before that side had the socket
	outcomes []*link     // of each handshake on it; nil if no provider worked
}

func (p *pair) newSocket() *socket {
	return &socket{to: [2]*sim.Pipe{sim.NewPipe(p.sides[0].Process, p.delay), sim.NewPipe(p.sides[1].Process, p.delay)}}
}

// tell has the peer call f, unless the socket has been cut or the peer no longer reads it.
func (s *side) tell(f func()) {
	c, to := s.bootstrap, s.peer
	if c == nil || c.silent {
		return
	}
	c.to[to.index].Send(func() {
		if to.bootstrap == c && !to.ended {
			f()
		} else {
			c.early[to.index] = append(c.early[to.index], f)
		}
	})
}

// breakBootstrap has the bootstrap connection lose all that is sent, and unless it is silent, end on both sides.
func (p *pair) breakBootstrap(silent bool) {
	c := p.sides[0].bootstrap
	if c == nil || p.sides[0].link != nil && p.sides[0].route.Took {
		return
	}
	c.silent = true
	for _, s := range p.sides {
		s.After(p.Between(0, p.delay), func() {
			if !silent && s.bootstrap == c {
				s.hungUp()
			}
		})
	}
}

// redial is a handshake of one message each way, on a new socket.
func (s *side) redial(probe *Probe) {
	s.Logf("%s dials again, to probe: %v", s, probe != nil)
	c, to := s.newSocket(), s.peer
	s.dialing = c
	answer := func(ok bool) {
		c.to[s.index].Send(func() {
			switch {
			case s.dialing != c || s.ended:
				c.to[to.index].Send(func() {
					if to.bootstrap == c {
						to.hungUp()
					}
				})
			case ok:
				s.rejoin(c, probe != nil)
			default:
				s.apply(s.RedialFailed())
			}
		})
	}
	if to.ended && !to.vanished {
		answer(false)
		return
	}
	c.to[to.index].Send(func() {
		ok := !to.ended && s.dialing == c && (probe == nil || !s.portDown)
		if answer(ok); ok {
			to.rejoin(c, probe != nil)
		}
	})
}

func (s *side) rejoin(c *socket, probed bool) {
	s.Logf("%s has a new bootstrap connection", s)
	s.tell(s.peer.hungUp)
	s.bootstrap, s.dialing, s.handshakes, s.handshaking, s.peerOffers = c, nil, 0, nil, nil
	s.apply(s.Rejoined(probed))
	for _, read := range c.early[s.index] {
		read()
	}
}

// A link is all the rails that one handshake made.
type link struct {
	provider string
	pipes    [2][]*sim.Pipe // to each side, for each rail
	early    [2][]func()    // what arrived before that side's handshake had ended
}

type side struct {
	*sim.Process
	*pair
	Machine
	index     int
	peer      *side
	bootstrap *socket // nil while it has none
	dialing   *socket
	link      *link // nil while it has none
	heard     RailSet

	handshakes  int
	handshaking []string // the providers, once its own pause is over
	peerOffers  []string // the peer's providers, once they have arrived

	sent, delivered uint32
	ended           bool // it has crashed or gone down
	vanished        bool // along with its host
	endedAt         time.Duration
}

func newPair(w *sim.World, providers []string, rails int, delay time.Duration) *pair {
	p := &pair{World: w, rails: rails, delay: delay}
	for i, name := range []string{"a", "b"} {
		p.sides[i] = &side{Process: w.NewProcess(name), pair: p, index: i}
	}
	first, c := p.newLink(providers[0]), p.newSocket()
	for i, s := range p.sides {
		s.peer, s.link = p.sides[1-i], first
		s.bootstrap = c
		s.Machine = New(Config{Peer: s.peer, Providers: providers, Timeout: timeout, Dialed: i == 0}, first.route())
		s.After(TickInterval(timeout)-time.Duration(1-i)*time.Second, s.tick)
	}
	return p
}

func (p *pair) newLink(provider string) *link {
	l := &link{provider: provider}
	for i, s := range p.sides {
		for range p.rails {
			l.pipes[i] = append(l.pipes[i], sim.NewPipe(s.Process, p.delay))
		}
	}
	return l
}

func (l *link) route() Route {
	r := Route{Provider: l.provider, Took: l.provider == "tcp"}
	for i := range l.pipes[0] {
		r.Rails = append(r.Rails, fmt.Sprint(l.provider, i))
	}
	return r
}

// cut makes a rail lose everything, in both directions, and tells nobody.
func (l *link) cut(rail int) {
	l.pipes[0][rail].Cut()
	l.pipes[1][rail].Cut()
}

func (s *side) String() string { return s.Name }

func (s *side) tick() {
	if s.State() != Down {
		heard := s.heard
		s.heard = 0
		s.apply(s.Tick(heard))
		s.After(TickInterval(timeout), s.tick)
	}
}

// breakLink has this side's first rail lose what is on its way, and return an error.
func (s *side) breakLink(cause error) {
	if s.link != nil {
		s.Logf("%s: link error: %v", s, cause)
		s.link.cut(0)
		s.apply(s.LinkFailed(cause))
	}
}

// crash ends the process. Unless its whole host goes with it, the kernel closes its sockets.
func (s *side) crash(host bool) {
	s.Crash()
	if !s.ended {
		s.ended, s.endedAt, s.vanished = true, s.Now(), host
		if !host {
			s.tell(s.peer.hungUp)
		}
	}
}

// write sends a frame, for which the peer calls arrive.
func (s *side) write(rail int, name string, arrive func(*side)) {
	if s.State() != Up {
		return
	}
	s.Logf("%s -> %s  rail %d: %s", s, s.peer, rail, name)
	l, to := s.link, s.peer
	read := func() {
		to.heard |= 1 << rail
		arrive(to)
	}
	l.pipes[to.index][rail].Send(func() {
		if to.link == l {
			read()
		} else {
			l.early[to.index] = append(l.early[to.index], read)
		}
	})
}

// send queues the next message. Its frame starts with its own size and its number.
func (s *side) send(size int) {
	if s.Err() != nil {
		return
	}
	frame := make([]byte, size)
	le.PutUint64(frame, uint64(size)|uint64(s.sent)<<32)
	s.sent++
	if s.Replaceable() {
		s.Log.Append(frame[:8], frame[8:])
	}
	s.writeMessages(frame)
}

func (s *side) writeMessages(frames []byte) {
	for len(frames) > 0 {
		size, number := int(le.Uint32(frames)), le.Uint32(frames[4:])
		if size < 8 || size > len(frames) {
			s.Require(false, "%s would send part of a frame", s)
			return
		}
		s.write(0, fmt.Sprint("message ", number), func(to *side) { to.deliver(size, number) })
		frames = frames[size:]
	}
}

func (s *side) deliver(size int, number uint32) {
	s.Logf("%s delivers message %d", s, number)
	s.Require(number == s.delivered, "%s got message %d in place of %d", s, number, s.delivered)
	s.delivered++
	s.Log.Received(size)
	if s.Replaceable() && s.Log.AckDue() {
		s.Delivered()
		position := s.Log.Report()
		s.write(0, fmt.Sprint("ack ", position), func(to *side) {
			err := to.Log.Ack(position)
			to.Require(err == nil, "%v", err)
		})
	}
}

func pong(*side) {}

func (s *side) apply(a Actions) {
	for rail := range s.rails {
		if a.Ping>>rail&1 != 0 {
			s.write(rail, "ping", func(to *side) { to.write(rail, "pong", pong) })
		}
		if a.Pong>>rail&1 != 0 {
			s.write(rail, "pong", pong)
		}
	}
	if a.Send.Kind != 0 {
		s.Logf("%s -> %s  bootstrap: %s", s, s.peer, describe(a.Send))
		wire := a.Send.Append(nil)
		s.tell(func() { s.peer.receive(wire) })
	}
	if a.CloseLinks {
		// The driver gets to it a little later, and may read more frames first.
		s.After(s.Between(0, s.delay), func() {
			s.Logf("%s closes its links", s)
			if s.link = nil; s.route.Took && s.Machine.rejoin.state != renewed {
				s.tell(s.peer.hungUp)
				s.bootstrap = nil
			}
			s.apply(s.LinksClosed(s.Now()))
		})
	}
	if a.Connect != nil {
		s.connect(a.Connect, a.Pause)
	}
	if a.Redial {
		s.redial(a.Probe)
	}
	if a.Grace > 0 {
		s.After(a.Grace, func() { s.apply(s.GraceOver(s.Now())) })
	}
	s.writeMessages(a.Resend)
	if a.Close && !s.ended {
		s.Logf("%s is down: %q", s, s.Err())
		s.link, s.ended, s.endedAt = nil, true, s.Now()
		s.tell(s.peer.hungUp)
	}
}

func describe(m Message) string {
	if m.Kind == Announce {
		return fmt.Sprintf("announce received=%d planned=%v skip=%v", m.Received, m.Planned, m.Skip)
	}
	return map[Kind]string{Ping: "ping", Pong: "pong"}[m.Kind]
}

func (s *side) receive(wire []byte) {
	s.Require(s.State() != Connecting, "%s's handshake read a message that was not for it", s)
	msg, size, err := Parse(wire)
	s.Require(err == nil && size == len(wire), "%s parsed %d of %d bytes: %v", s, size, len(wire), err)
	s.apply(s.Receive(msg))
}

func (s *side) hungUp() {
	switch s.bootstrap = nil; {
	case s.State() == Connecting:
		s.apply(s.ConnectFailed(s.Now(), io.EOF, false))
	case s.route.Took && s.Machine.rejoin.state == original:
		s.apply(s.LinkFailed(io.EOF))
	default:
		s.apply(s.HangUp(s.Now()))
	}
}

// connect is a handshake of one message each way.
func (s *side) connect(providers []string, pause time.Duration) {
	number, c := s.handshakes, s.bootstrap
	s.After(pause, func() {
		if s.State() != Connecting || s.bootstrap != c {
			return
		}
		s.Logf("%s -> %s  bootstrap: handshake %v", s, s.peer, providers)
		s.tell(func() {
			to := s.peer
			to.Require(to.State() >= Connecting, "%s got a handshake before it was ready", to)
			to.peerOffers = providers
			to.finishHandshake()
		})
		s.handshaking = providers
		s.finishHandshake()
	})
	s.After(pause+handshakeTimeout, func() {
		if s.handshakes == number && s.bootstrap == c && s.State() == Connecting {
			s.apply(s.ConnectFailed(s.Now(), errors.New("the handshake took too long"), false))
		}
	})
}

func (s *side) finishHandshake() {
	if s.handshaking == nil || s.peerOffers == nil || s.State() != Connecting {
		return
	}
	s.Require(slices.Equal(s.handshaking, s.peerOffers), "the two sides try %v and %v", s.handshaking, s.peerOffers)
	c := s.bootstrap
	if len(c.outcomes) == s.handshakes {
		var l *link
		if i := slices.IndexFunc(s.handshaking, func(name string) bool { return name == "tcp" || !s.portDown }); i >= 0 {
			l = s.newLink(s.handshaking[i])
		}
		c.outcomes = append(c.outcomes, l)
	}
	s.link, s.handshaking, s.peerOffers = c.outcomes[s.handshakes], nil, nil
	s.handshakes++
	if s.link == nil {
		s.apply(s.ConnectFailed(s.Now(), core.Errorf(core.ErrUnavailable, "the port is down"), true))
		return
	}
	s.Logf("%s is up over %s", s, s.link.provider)
	early := s.link.early[s.index]
	s.apply(s.Connected(s.link.route()))
	for _, read := range early {
		read()
	}
}
