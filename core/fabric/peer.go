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
	identity      string
	info          []byte
	provider      string
	local, remote netip.AddrPort
	control       bool // it carries no tensors
	meeting       int  // the socket on which the peers met, or -1 if the link took it

	link   core.Link
	polled core.Polled       // the same link, or nil
	mapper core.Mapper       // the same link, or nil
	writer core.RemoteWriter // the same link, or nil

	busy atomic.Bool // the driver should call work
	gone chan struct{}

	// These belong to the driver.
	inbox    inbox
	readable bool
	heard    bool
	hungUp   bool
	ended    bool
	silence  int

	mu      sync.Mutex
	err     error // set once; nothing is sent after it
	broken  bool  // the driver is to close the link
	letGo   bool  // the peer is known to have stopped touching our memory
	outbox  outbox
	landing landing
	grants  grantTable
	windows []window
	moves   moves
}

func newPeer(n *Node, link core.Link, handler Handler, name string) *Peer {
	p := &Peer{node: n, link: link, handler: handler, meeting: -1, gone: make(chan struct{})}
	p.SetName(name)
	p.polled, _ = link.(core.Polled)
	p.mapper, _ = link.(core.Mapper)
	p.writer, _ = link.(core.RemoteWriter)
	return p
}

// SetName sets what errors call this peer, such as "server 1".
func (p *Peer) SetName(name string) { p.name.Store(&name) }

// String gives the peer's name and address.
func (p *Peer) String() string { return fmt.Sprintf("%s at %v", *p.name.Load(), p.remote) }

// Provider names the provider in use. It is "tcp" for peers that kept the
// connection on which they met.
func (p *Peer) Provider() string { return p.provider }

// Identity is the peer's [Node.Identity].
func (p *Peer) Identity() string { return p.identity }

// Info is what the peer said of itself in the handshake.
func (p *Peer) Info() []byte { return p.info }

// Addrs gives the two ends of the connection on which the peers met.
func (p *Peer) Addrs() (local, remote netip.AddrPort) { return p.local, p.remote }

// InlineLimit is the size up to which a payload arrives sooner inside a message
// than under a grant. It trades copies against a round trip.
func (p *Peer) InlineLimit() int {
	switch {
	case p.mapper != nil:
		return 2 << 10
	case p.writer != nil:
		return 8 << 10
	}
	return 32 << 10
}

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
		p.queue(frameGoodbye)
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
	if errors.Is(cause, io.EOF) || errors.Is(cause, unix.ECONNRESET) || errors.Is(cause, unix.EPIPE) {
		p.letGo = true
		p.fail(core.Errorf(core.ErrPeerLost, "lost %s: its connection ended without a goodbye", p).
			Fix("its process was killed, crashed, or gave this one up for dead: see its log"))
		return
	}
	p.fail(core.Errorf(core.ErrPeerLost, "lost %s (%s): %w", p, p.provider, cause))
}

// fail keeps the first error, and has the driver close the link. mu is held.
func (p *Peer) fail(err error) {
	if p.err == nil {
		p.err = err
	}
	p.broken = true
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
		if p.Err() == nil && p.receive() {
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
	worked := p.pump()
	worked = p.report() || worked
	if !p.broken && p.outbox.backlog() == 0 && p.moves.idle() {
		p.busy.Store(false)
	}
	worked = worked || p.broken
	p.mu.Unlock()
	return worked
}

// end closes the link and fails all that waits on it.
func (p *Peer) end() {
	p.ended = true
	p.node.driver.remove(p)

	p.mu.Lock()
	var err error
	if holds := p.takeMappedHolds(); len(holds) > 0 {
		err = p.mapper.Detach(func() {
			for _, h := range holds {
				h.Release()
			}
		})
	} else {
		err = p.link.Close()
	}
	// Only now is a device sure to have stopped, so only now may memory be reused.
	p.dropMoves()
	p.dropGrants()
	p.windows, p.landing = nil, landing{}
	p.outbox.drop()
	p.report()
	cause := p.err
	p.mu.Unlock()

	if p.meeting >= 0 {
		err = errors.Join(err, unix.Close(p.meeting))
	}
	if err != nil {
		p.node.cfg.Logger.Warn("closing a link failed", "peer", p.String(), "error", err)
	}
	p.handler.Down(p, cause)
	p.node.detach(p)
	close(p.gone)
}
