package fabric

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
)

// A Peer is one connection. Its methods are safe for concurrent use.
type Peer struct {
	node          *Node
	handler       Handler
	name          atomic.Pointer[string]
	way           atomic.Pointer[way]
	identity      string
	info          []byte
	local, remote netip.AddrPort
	control       bool // it carries no tensors

	// What a move needs of the first handshake.
	dialed    bool
	secret    []byte
	providers []string // that both sides allow, best first

	busy atomic.Bool // the driver should call work
	gone chan struct{}

	// These belong to the driver.
	hungUp   bool
	answered bool // a ping on the meeting's socket, since the last tick
	ended    bool

	// The driver changes these with mu held, and so may read them without.
	rails    []*rail
	first    rail
	mapper   core.Mapper // the first rail's link, or nil
	meeting  int         // the socket on which the peers met, or -1
	movable  bool        // a failed link can be replaced
	confirms bool        // puts are answered by frameLanded

	mu         sync.Mutex
	err        error // set once; nothing is sent after it
	broken     bool  // the driver is to close the links for good
	stalled    bool  // the links take nothing: the peer is broken, or moves
	letGo      bool  // the peer is known to have stopped touching our memory
	grants     grantTable
	windows    []window
	held       int    // the holds on all windows
	afterHolds func() // what tells the peer that its memory is no longer touched
	transfers
	replay replay

	unshared  bool // the two processes cannot reach each other's GPUs
	uncopied  bool // the peer cannot map this process's pool
	shareBody []byte

	move move
}

func newPeer(n *Node, over route, handler Handler, name string) *Peer {
	p := &Peer{node: n, handler: handler, gone: make(chan struct{})}
	p.SetName(name)
	p.setRails(over)
	return p
}

// SetName sets what errors call this peer, such as "server 1".
func (p *Peer) SetName(name string) { p.name.Store(&name) }

// String gives the peer's name and address.
func (p *Peer) String() string { return fmt.Sprintf("%s at %v", *p.name.Load(), p.remote) }

// Provider names the provider in use. It is "tcp" for peers that kept the
// connection on which they met. It may change when a link fails.
func (p *Peer) Provider() string { return p.way.Load().provider }

// Rails is how many links large transfers are spread over.
func (p *Peer) Rails() int { return p.way.Load().rails }

// Identity is the peer's [Node.Identity].
func (p *Peer) Identity() string { return p.identity }

// Info is what the peer said of itself in the handshake.
func (p *Peer) Info() []byte { return p.info }

// Addrs gives the two ends of the connection on which the peers met.
func (p *Peer) Addrs() (local, remote netip.AddrPort) { return p.local, p.remote }

// InlineLimit is the size up to which a payload arrives sooner inside a message
// than under a grant. It trades copies against a round trip.
func (p *Peer) InlineLimit() int { return p.way.Load().inline }

// Err says why the connection ended, or is nil.
func (p *Peer) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err
}

// Leave starts to close the connection in good order, and does not wait. Messages
// already sent are delivered. Grants and transfers fail.
func (p *Peer) Leave() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err == nil {
		// The peer answers by closing the link.
		if p.held == 0 {
			p.first.queue(frameGoodbye)
		} else {
			p.afterHolds = func() {
				p.first.outbox.bytes = appendHead(p.first.outbox.bytes, head{kind: frameGoodbye})
				p.attend()
			}
		}
		p.err = core.Errorf(core.ErrClosed, "the connection to %s was closed", p)
	}
}

// Close is Leave, and then waits until the handler's Down has returned. When ctx
// ends it stops waiting for the peer. The driver's calls must use Leave instead.
func (p *Peer) Close(ctx context.Context) {
	p.Leave()
	p.node.driver.rouse()
	select {
	case <-p.gone:
	case <-ctx.Done():
		p.Abort(context.Cause(ctx))
		p.node.driver.rouse()
		<-p.gone
	}
}

// Abort drops the connection at once, for the given reason.
func (p *Peer) Abort(reason error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lose(reason)
}

// lose fails the peer for a fault of the link or of the protocol. mu is held.
func (p *Peer) lose(cause error) {
	if hungUp(cause) && !errors.Is(cause, core.ErrUnavailable) {
		p.letGo = true
		p.fail(core.Errorf(core.ErrPeerLost, "lost %s: its connection ended without a goodbye", p).
			Fix("its process was killed, crashed, or gave this one up for dead: see its log"))
		return
	}
	p.fail(core.Errorf(core.ErrPeerLost, "lost %s (%s): %w", p, p.Provider(), cause))
}

func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
}

// fail keeps the first error, and has the driver close the link. mu is held.
func (p *Peer) fail(err error) {
	if p.err == nil {
		p.err = err
	}
	p.broken, p.stalled = true, true
	p.attend()
}

func (p *Peer) attend() {
	if !p.busy.Load() {
		p.busy.Store(true)
	}
	p.node.driver.attend()
}

// work sends, starts and finishes whatever it can, and reports whether that was anything.
func (p *Peer) work() bool {
	if p.hungUp {
		// The peer's last words may still be on the link.
		if p.Err() == nil && p.first.link != nil && p.first.receive() {
			return true
		}
		p.Abort(io.EOF)
	}
	p.mu.Lock()
	if p.broken {
		p.mu.Unlock()
		p.end()
		return true
	}
	var worked bool
	if p.stalled {
		worked = p.advanceMove()
	} else {
		worked = p.pump()
	}
	worked = p.report() || worked
	if !p.broken && (p.move.cancel != nil && p.move.found == nil || !p.stalled && p.idle()) {
		p.busy.Store(false)
	}
	worked = worked || p.broken || p.stalled && p.move.cancel == nil
	p.mu.Unlock()
	return worked
}

// end closes the links and fails all that waits on them.
func (p *Peer) end() {
	p.ended = true
	p.node.driver.remove(p)

	p.mu.Lock()
	holds, link, meeting := p.takeMappedHolds(), p.first.link, p.meeting
	if p.mapper != nil {
		p.first.link, p.meeting = nil, -1
		p.afterHolds = func() { p.logClose(unmap(link, meeting, holds)) }
	}
	err := p.closeRails()
	if p.mapper != nil && p.held == 0 {
		p.afterHolds()
	}
	if p.move.cancel != nil {
		p.move.cancel()
	}
	if p.move.found != nil {
		err = errors.Join(err, p.move.found.close())
	}
	// Only now is a device sure to have stopped, so only now may memory be reused.
	p.dropTransfers()
	p.dropGrants()
	p.replay = replay{}
	if p.held == 0 {
		p.windows = nil
	}
	p.first.outbox.wake()
	p.report()
	cause := p.err
	p.mu.Unlock()

	if p.meeting >= 0 {
		err = errors.Join(err, closeSocket(p.meeting))
	}
	p.logClose(err)
	p.handler.Down(p, cause)
	p.node.detach(p)
	close(p.gone)
}

// unmap closes a link that maps the peer's pool, and the socket beside it. The peer takes the end
// of either to mean that its memory is no longer touched. The holds last until it has let go of ours.
func unmap(link core.Link, meeting int, holds []core.Hold) (err error) {
	if len(holds) == 0 {
		err = link.Close()
	} else {
		err = link.(core.Mapper).Detach(func() {
			for _, h := range holds {
				h.Release()
			}
		})
	}
	return errors.Join(err, route{meeting: meeting}.close())
}

func (p *Peer) logClose(err error) {
	if err != nil {
		p.node.cfg.Logger.Warn("closing a link failed", "peer", p.String(), "error", err)
	}
}
