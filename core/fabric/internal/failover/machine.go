// Package failover is the state machine of one connection. It decides when a link or the peer
// has failed, and how the connection goes on. It has no goroutine, lock, socket or clock: each
// method is an event, and returns the [Actions] that its caller must carry out.
//
// Two peers have one or more links, which are the rails, and beside them the bootstrap connection:
// the TCP connection on which they first shook hands. Follow one failover:
//
//  1. Up. A link reports an error. Or the liveness check finds a rail silent while the peer
//     still answers on the bootstrap connection.
//  2. Stalled. Nothing more is written, and the caller closes all the links.
//  3. Announced. No further frame can arrive, so this side tells the peer how many bytes of reliable
//     frames it has received. A peer that had not noticed the failure now takes steps 2 and 3 too.
//  4. Connecting. Each side has the other's announcement, and a handshake makes new links. If no
//     provider works, both go back to step 3 and try again, for up to half the peer timeout.
//  5. Up. Each side sends what the other lacks from its [Replay], so every message arrives once and in order.
//
// The bootstrap connection can be replaced as well: see rejoin.go. That is also how a pair goes back to faster links.
//
// Any state can lead to Down, which is final. The scripts in testdata show every message of these steps.
package failover

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/core/internal/oserr"
)

// A State is one of the steps in the package's comment.
type State uint8

// The states. Links may be written only while the connection is Up.
const (
	Up State = iota
	Stalled
	Announced
	Connecting
	Down
)

const (
	// MaxFruitless is how many failovers in a row may deliver nothing, before their provider is skipped.
	MaxFruitless = 3

	// provenAfter is how long a link must last to count as good although it was idle.
	provenAfter = time.Minute

	// The pauses between handshakes trade the time to notice that a port is back against the peer's load.
	minPause, maxPause = 50 * time.Millisecond, 250 * time.Millisecond
)

// ErrHalted is the cause of a planned failover. Only the end of the links can put memory that
// is not the pool's out of a device's reach at once.
var ErrHalted = errors.New("a cancelled call took registered memory back")

// Config is what stays the same for the life of a connection.
type Config struct {
	Peer      fmt.Stringer // names the peer in errors
	Providers []string     // those that both sides allow, best first
	Timeout   time.Duration
	Dialed    bool // this side made the bootstrap connection
}

// A Route describes the links in use.
type Route struct {
	Provider string
	Rails    []string // the name of each link, which may be empty

	Took bool // a link took over the bootstrap connection
	Maps bool // it maps the peer's pool
}

// Actions is what the caller must do after an event, in the order of the fields.
type Actions struct {
	Ping, Pong RailSet // send that frame on these rails
	Send       Message // send it on the bootstrap connection, unless its Kind is 0

	CloseLinks bool // close every link, and then call LinksClosed

	// Connect asks for a handshake over these providers, after the pause. The handshake has
	// the bootstrap connection to itself, and ends with a call of Connected or ConnectFailed.
	Connect []string
	Pause   time.Duration

	// Redial asks for a new bootstrap connection, in place of any that is being made. That ends with a
	// call of Rejoined or RedialFailed. With a Probe, it fails unless it shows that better links can be had.
	Redial bool
	Probe  *Probe

	Grace time.Duration // unless it is 0, call GraceOver after so long

	Resend []byte // write these frames first on the new link; they are the caller's
	Close  bool   // close everything, and report Err
}

// A Machine is one side of a connection.
type Machine struct {
	// Log must be given the reliable frames that are sent and received while it is [Machine.Replaceable].
	Log Replay

	cfg         Config
	state       State
	route, best Route // the best is the first, unless one has had more rails
	err         error
	peerClosed  bool
	liveness    liveness
	rejoin      rejoin

	epoch     uint64 // how many failovers have begun
	fruitless int    // how many have begun since anything was delivered

	// These describe the failover under way, or the last one.
	cause        error
	ours, theirs Message // the announcements for the next handshake
	began        time.Duration
	lastAttempt  error // why the last handshake found no provider
	backoff      backoff.Backoff
}

// New returns a machine that is Up.
func New(cfg Config, route Route) Machine {
	return Machine{cfg: cfg, route: route, best: route, backoff: backoff.Backoff{Min: minPause, Max: maxPause}}
}

// State is the present state.
func (m *Machine) State() State { return m.state }

// Provider names the provider of the links in use, or of the last ones.
func (m *Machine) Provider() string { return m.route.Provider }

// Replaceable is false if the first links took over the bootstrap connection, or the present ones map the peer's pool.
func (m *Machine) Replaceable() bool { return !m.best.Took && !m.best.Maps && !m.route.Maps }

// Err is why nothing more may be sent, or nil. It is set once.
func (m *Machine) Err() error { return m.err }

// PeerClosed reports whether the peer is known to have closed its side, and so to touch no memory of ours.
func (m *Machine) PeerClosed() bool { return m.peerClosed }

// Epoch counts the failovers that have begun. A device's key from an earlier epoch is void.
func (m *Machine) Epoch() uint64 { return m.epoch }

// Cause says why the last failover began, and whether either side closed sound links on purpose.
func (m *Machine) Cause() (planned bool, cause error) {
	return m.ours.Planned || m.theirs.Planned, m.cause
}

// Delivered is the event that part of a transfer has arrived, which shows that the links work.
func (m *Machine) Delivered() { m.fruitless = 0 }

// Leave is the event that this side says goodbye. The peer will answer by closing the connection.
func (m *Machine) Leave() {
	if m.err == nil {
		m.err = core.Errorf(core.ErrClosed, "the connection to %s was closed", m.cfg.Peer)
	}
}

// Goodbye is the event that the peer has said goodbye.
func (m *Machine) Goodbye() Actions {
	m.peerClosed = true
	return m.down(core.Errorf(core.ErrPeerLeft, "%s has left", m.cfg.Peer))
}

// lost ends a connection whose bootstrap connection has ended for good.
func (m *Machine) lost() Actions {
	if m.lastAttempt != nil {
		return m.giveUp(m.lastAttempt) // The peer was the first to run out of time.
	}
	return m.Abort(io.EOF)
}

// Abort is any event that no failover can mend.
func (m *Machine) Abort(cause error) Actions {
	if oserr.HungUp(cause) && !errors.Is(cause, core.ErrUnavailable) {
		m.peerClosed = true
		return m.down(core.Errorf(core.ErrPeerLost, "lost %s: its connection ended without a goodbye", m.cfg.Peer).
			Fix("its process was killed, crashed, or gave this one up for dead: see its log"))
	}
	return m.down(core.Errorf(core.ErrPeerLost, "lost %s (%s): %w", m.cfg.Peer, m.route.Provider, cause))
}

func (m *Machine) giveUp(why error) Actions {
	return m.Abort(fmt.Errorf("%w\nno other way to it is left: %w", m.cause, why))
}

func (m *Machine) down(err error) Actions {
	if m.err == nil {
		m.err = err
	}
	m.state = Down
	return Actions{Close: true}
}

// LinkFailed is the event that a link has returned an error or was halted.
func (m *Machine) LinkFailed(cause error) Actions {
	switch {
	case !m.Replaceable() || errors.Is(cause, core.ErrProtocol) || m.state == Up && m.err != nil:
		return m.Abort(cause)
	case m.state != Up:
		return Actions{}
	}
	m.state, m.cause, m.theirs = Stalled, cause, Message{}
	return Actions{CloseLinks: true}
}

// Receive is the event that a message has arrived on the bootstrap connection.
func (m *Machine) Receive(msg Message) (a Actions) {
	m.liveness.answered = true
	switch {
	case msg.Kind == Ping && m.state == Up:
		// In any other state the announcement answers, and only the handshake may follow that.
		a.Send.Kind = Pong
	case msg.Kind == Announce && m.state == Announced:
		m.theirs = msg
		m.connect(&a)
	case msg.Kind == Announce:
		a = m.LinkFailed(fmt.Errorf("on the peer: %s", msg.Cause))
		m.theirs = msg
	}
	return a
}

// LinksClosed is the event that [Actions.CloseLinks] has been carried out.
func (m *Machine) LinksClosed(now time.Duration) (a Actions) {
	if m.state != Stalled {
		return a
	}
	received, planned := m.Log.Report(), errors.Is(m.cause, ErrHalted) || errors.Is(m.cause, errFaster)
	if now-m.began > provenAfter {
		m.rejoin.probes = 0
	}
	if received != m.ours.Received || planned || now-m.began > provenAfter {
		m.fruitless = 0
	}
	m.epoch++
	m.fruitless++
	m.backoff.Reset()
	m.state, m.began = Announced, now
	m.ours = Message{Kind: Announce, Received: received, Epoch: m.epoch, Planned: planned, Cause: m.cause.Error()}
	if m.fruitless > MaxFruitless {
		m.ours.Skip = uint8(slices.Index(m.cfg.Providers, m.route.Provider) + 1)
	}
	if m.route.Took && m.rejoin.state == original || m.rejoin.state == broken {
		return m.awaitRejoin(now)
	}
	a.Send = m.ours
	if m.theirs.Kind == Announce {
		m.connect(&a)
	}
	return a
}

// connect begins a handshake. Both sides have the same two announcements, so they choose the same providers.
func (m *Machine) connect(a *Actions) {
	// The providers before the best have never worked.
	skip := max(slices.Index(m.cfg.Providers, m.best.Provider), int(m.ours.Skip), int(m.theirs.Skip))
	providers := m.cfg.Providers[min(skip, len(m.cfg.Providers)):]
	if len(providers) == 0 {
		a.Close = m.giveUp(fmt.Errorf("%d new links in a row failed as well", MaxFruitless)).Close
		return
	}
	m.state, m.epoch, a.Connect = Connecting, max(m.epoch, m.theirs.Epoch), providers
	if m.lastAttempt != nil {
		a.Pause = m.backoff.Next()
	}
}

// ConnectFailed is the event that the handshake made no link. It is
// tried again for a while, because a port that went down may come back.
func (m *Machine) ConnectFailed(now time.Duration, err error, intact bool) Actions {
	if m.state != Connecting || now-m.began > m.cfg.Timeout/2 {
		return m.giveUp(err)
	}
	m.state, m.lastAttempt, m.liveness = Announced, err, liveness{}
	if !intact {
		return m.awaitRejoin(now)
	}
	return Actions{Send: m.ours}
}

// Connected is the event that the handshake has made new links.
func (m *Machine) Connected(route Route) Actions {
	if m.state != Connecting {
		return Actions{Close: m.state == Down}
	}
	if err := m.Log.Ack(m.theirs.Received); err != nil {
		return m.Abort(err)
	}
	a := Actions{Resend: slices.Clone(m.Log.Unacked())}
	m.state, m.route, m.lastAttempt, m.liveness = Up, route, nil, liveness{}
	m.rejoin.state, m.rejoin.quiet = original, 0
	if route.Provider == m.best.Provider && len(route.Rails) > len(m.best.Rails) {
		m.best = route
	}
	if !m.Replaceable() {
		m.Log = Replay{}
	}
	return a
}
