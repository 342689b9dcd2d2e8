package fabric

import (
	"context"
	"net/netip"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core/fabric/internal/channel"
	"github.com/pinion-ps/pinion/core/fabric/internal/handshake"
	"github.com/pinion-ps/pinion/core/fabric/internal/transfer"
)

// A Message is what a peer is sent. Header and Payload are host memory, are
// copied, and stay the caller's. Each grant is in use until it ends.
type Message struct {
	Header  []byte
	Payload []byte
	Grants  []*Grant
}

// A Delivery is a [Message] as it arrives. Its slices are a private copy, which
// the sender cannot change.
type Delivery struct {
	Header  []byte
	Payload []byte
	Windows []Window // one for each grant, in order
}

// A Handler receives what one peer sends. The driver calls it.
type Handler interface {
	// Message handles one message. d and its slices are valid until it returns.
	// The handler owns the windows, and must release each, now or later.
	Message(p *Peer, d *Delivery)

	// Down is the last call. The error matches [core.ErrPeerLeft] if the peer
	// closed in good order, [core.ErrClosed] if this side did, and otherwise
	// [core.ErrPeerLost].
	Down(p *Peer, err error)
}

// A Peer is one connection. Its methods are safe for concurrent use.
type Peer struct {
	conn      channel.Conn
	transfers transfer.Engine
	node      *Node
	handler   Handler
	route     atomic.Pointer[route]
	delivery  Delivery // belongs to the driver
}

// A route is what callers may know of the links in use.
type route struct {
	provider           string
	rails, inlineLimit int
	maps               bool
}

func (p *Peer) connected(s *handshake.Session, r handshake.Route) {
	n := p.node
	p.transfers.Init(&n.transfers, &p.conn)
	p.conn.Init(n.conns, s, r, (*receiver)(p), &p.transfers)
	n.mu.Lock()
	n.peers[p] = struct{}{}
	n.countPeer(p, 1)
	n.mu.Unlock()
	n.conns.Add(&p.conn)
}

// SetName sets what errors call this peer, such as "server 1".
func (p *Peer) SetName(name string) { p.conn.Session.SetName(name) }

// String gives the peer's name and address.
func (p *Peer) String() string { return p.conn.Session.String() }

// Identity is the peer's [Node.Identity].
func (p *Peer) Identity() string { return p.conn.Session.Identity }

// Info is what the peer said of itself in the handshake.
func (p *Peer) Info() []byte { return p.conn.Session.Info }

// Addrs gives the two ends of the bootstrap connection.
func (p *Peer) Addrs() (local, remote netip.AddrPort) {
	return p.conn.Session.Local, p.conn.Session.Remote
}

// Provider names the provider in use. It is "tcp" for peers whose link is their
// bootstrap connection. It may change in a failover.
func (p *Peer) Provider() string { return p.route.Load().provider }

// Rails is how many links large transfers are spread over.
func (p *Peer) Rails() int { return p.route.Load().rails }

// InlineLimit is the size up to which a payload arrives sooner inside a message
// than under a grant. It trades copies against a round trip.
func (p *Peer) InlineLimit() int { return p.route.Load().inlineLimit }

// Maps reports whether the peer maps pool memory that it is lent.
func (p *Peer) Maps() bool { return p.route.Load().maps }

// Err says why the connection ended, or is nil.
func (p *Peer) Err() error {
	p.conn.Lock()
	defer p.conn.Unlock()
	return p.conn.Err()
}

// Post queues a message and never waits, so the driver's calls may use it. It goes
// out with the next Flush, or when the driver next gets to it. That lets many
// small messages share one write. The caller bounds what it posts.
func (p *Peer) Post(m Message) (err error) {
	p.conn.Lock()
	if len(m.Grants) == 0 {
		err = p.conn.Enqueue(m.Header, m.Payload, nil)
	} else {
		err = p.transfers.Enqueue(m.Header, m.Payload, m.Grants)
	}
	if err == nil {
		p.conn.First.Post()
	}
	p.conn.Unlock()
	return err
}

// Send sends a message now, first waiting while the peer's backlog is full.
// If it returns an error, the message was not sent.
func (p *Peer) Send(ctx context.Context, m Message) (err error) {
	p.conn.Lock()
	if p.conn.Full() {
		err = p.conn.WaitForRoom(ctx)
	}
	switch {
	case err != nil:
	case len(m.Grants) == 0:
		err = p.conn.Enqueue(m.Header, m.Payload, nil)
	default:
		err = p.transfers.Enqueue(m.Header, m.Payload, m.Grants)
	}
	if err == nil {
		p.conn.Push()
	}
	p.conn.Unlock()
	return err
}

// Flush sends what was posted, and waits while the peer's backlog is full.
func (p *Peer) Flush(ctx context.Context) error {
	p.conn.Lock()
	defer p.conn.Unlock()
	p.conn.Push()
	return p.conn.WaitForRoom(ctx)
}

// Push is Flush that never waits.
func (p *Peer) Push() {
	p.conn.Lock()
	defer p.conn.Unlock()
	p.conn.Push()
}

// Leave starts to close the connection in good order, and does not wait. Messages
// already sent are delivered. Grants and transfers fail.
func (p *Peer) Leave() {
	p.conn.Lock()
	defer p.conn.Unlock()
	p.conn.Leave()
}

// Close is Leave, and then waits until the handler's Down has returned. When ctx
// ends it stops waiting for the peer. The driver's calls must use Leave instead.
func (p *Peer) Close(ctx context.Context) {
	p.Leave()
	p.node.loop.Wake()
	select {
	case <-p.conn.Gone():
	case <-ctx.Done():
		p.Abort(context.Cause(ctx))
		p.node.loop.Wake()
		<-p.conn.Gone()
	}
}

// Abort drops the connection at once, for the given reason.
func (p *Peer) Abort(reason error) {
	p.conn.Lock()
	defer p.conn.Unlock()
	p.conn.Abort(reason)
}

// A receiver is a peer as its connection sees it. It implements [channel.Receiver].
type receiver Peer

func (r *receiver) Message(grants, header, payload []byte) (err error) {
	d := &r.delivery
	d.Header, d.Payload, d.Windows = header, payload, d.Windows[:0]
	if len(grants) > 0 {
		if d.Windows, err = r.transfers.OpenWindows(d.Windows, grants); err != nil {
			return err
		}
	}
	r.handler.Message((*Peer)(r), d)
	return nil
}

func (r *receiver) Routed(provider string) {
	limit := MaxEagerLimit
	switch {
	case r.node.eagerLimit > 0:
		limit = r.node.eagerLimit
	case r.conn.Mapper != nil:
		limit = 2 << 10
	case r.conn.First.Writer != nil:
		limit = 8 << 10
	}
	r.route.Store(&route{provider, len(r.conn.Rails), limit, r.conn.Mapper != nil})
}

func (r *receiver) Down(err error) {
	p, n := (*Peer)(r), r.node
	p.handler.Down(p, err)
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.peers, p)
	n.countPeer(p, -1)
}
