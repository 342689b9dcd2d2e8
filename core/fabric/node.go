package fabric

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/channel"
	"github.com/pinion-ps/pinion/core/fabric/internal/failover"
	"github.com/pinion-ps/pinion/core/fabric/internal/handshake"
	"github.com/pinion-ps/pinion/core/fabric/internal/progress"
	"github.com/pinion-ps/pinion/core/fabric/internal/transfer"
)

// A Node is one process's side of a job. Its methods are safe for concurrent use.
type Node struct {
	loop       progress.Loop
	host       *handshake.Host
	conns      *channel.Set
	transfers  transfer.Node
	eagerLimit int
	closing    atomic.Bool

	mu         sync.Mutex
	peers      map[*Peer]struct{}
	processes  int // see SetProcesses
	localPeers int // that exchange tensors with this node, on its host
}

// New starts a node. The caller keeps the allocator, and closes it after the node.
func New(cfg Config) (*Node, error) {
	if err := cfg.complete(); err != nil {
		return nil, err
	}
	host, err := handshake.NewHost(handshake.Config{
		Job: cfg.Job, Token: cfg.Token, NoAuth: cfg.NoAuth, TLS: cfg.TLS, Providers: cfg.Providers,
		Env: core.Env{Allocator: cfg.Allocator, Logger: cfg.Logger, Network: cfg.Network, PeerTimeout: cfg.PeerTimeout},
	})
	if err != nil {
		return nil, err
	}
	n := &Node{host: host, eagerLimit: cfg.EagerLimit, peers: map[*Peer]struct{}{}}
	n.conns = channel.NewSet(&n.loop, cfg.Logger, cfg.PeerTimeout)
	n.transfers = transfer.Node{Loop: &n.loop, Allocator: cfg.Allocator, Logger: cfg.Logger}
	if err = n.loop.Start(n.conns, failover.TickInterval(cfg.PeerTimeout), cfg.SpinTime); err != nil {
		return nil, err
	}
	return n, nil
}

// Identity is random, and differs each time a node starts.
func (n *Node) Identity() string { return n.host.Identity }

// Check fails, with the cause for each, if none of the node's providers could make a link with any peer. It leaves nothing open.
func (n *Node) Check(ctx context.Context) error { return n.host.Check(ctx) }

// Expect says how many peers the node will exchange tensors with, so that providers
// opened from now on can size their queues for them. More may still connect.
func (n *Node) Expect(peers int) { n.host.Expect(min(max(peers, 0), maxPeers)) }

// SetProcesses says how many of the job's processes, at most, run on this one's cores. Where there are enough
// cores for them, the node keeps to one of its own, and stops offering that to whoever keeps it for long.
func (n *Node) SetProcesses(count int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.processes = count
	n.countProcesses()
}

// countPeer is called with the mutex held, when a peer comes or goes.
func (n *Node) countPeer(p *Peer, change int) {
	if local, remote := p.Addrs(); !p.conn.Session.Control && (local.Addr() == remote.Addr() || remote.Addr().IsLoopback()) {
		n.localPeers += change
	}
	n.countProcesses()
}

// countProcesses is called with the mutex held. A job that has one plugin is taken to have one for each process.
func (n *Node) countProcesses() {
	count := n.processes
	if count > 0 {
		count = max(count, 1+n.localPeers)
	}
	if n.host.Plugged.Load() {
		count *= 2
	}
	n.loop.SetProcesses(count)
}

// Run has the driver call f soon, after the functions given before it.
// Once the node is closed, f is not called.
func (n *Node) Run(f func()) { n.loop.Post(f) }

// Wait returns when s has fired, and resets it. Meanwhile it drives the node.
// One goroutine may wait on a signal at a time, and the driver's calls must not.
func (n *Node) Wait(ctx context.Context, s *Signal) error { return n.loop.Wait(ctx, s) }

// Prompt is for a caller that has just posted work, and may be slow to wait for it.
// If the last such caller was, the node's own goroutine starts on the work at once,
// where it would otherwise give a waiter a millisecond to turn up.
func (n *Node) Prompt() { n.loop.Prompt() }

// Stats returns the counts since the node started.
func (n *Node) Stats() Stats {
	s := n.transfers.Stats()
	s.Moves, s.Fallbacks = n.conns.Failovers.Load(), n.host.Fallbacks.Load()
	return s
}

// DialOptions describe one outgoing connection.
type DialOptions struct {
	Handler Handler

	// Name is what errors call the peer.
	Name string

	// Info is given to the peer's Accept.
	Info []byte

	// Control is for a connection that carries no tensors. It stays on TCP
	// whatever providers are allowed, and so pins nothing.
	Control bool

	// Others are further addresses at which the peer may be. They are tried together, soon after the first.
	Others []string

	// Identity, if set, is the [Node.Identity] that the peer must have. Any other process is passed over.
	Identity string

	// Remedy ends the error when no address leads to the peer.
	Remedy string
}

// Dial connects to a node that listens at addr. It tries each address once. If nothing listens
// there, or the name does not resolve, the error wraps the [net.OpError].
// If the other end hangs up, it matches [io.EOF].
func (n *Node) Dial(ctx context.Context, addr string, opts DialOptions) (*Peer, error) {
	p, party, err := n.newPeer(Welcome{opts.Handler, opts.Name, opts.Info})
	if err == nil {
		err = n.host.Dial(ctx, handshake.Target{Addrs: append([]string{addr}, opts.Others...), Identity: opts.Identity, Remedy: opts.Remedy}, opts.Control, party)
	}
	switch {
	case err == nil:
		return p, nil
	case len(opts.Others) > 0:
		return nil, fmt.Errorf("connect to %s: %w", party.Name, err)
	}
	return nil, fmt.Errorf("connect to %s at %s: %w", party.Name, addr, err)
}

// A Welcome is how a listener takes a caller.
type Welcome struct {
	// Handler gets no call at all if no link can be made.
	Handler Handler

	// Name is what errors call the peer.
	Name string

	// Info becomes the caller's [Peer.Info].
	Info []byte
}

// Accept decides on a caller, who is told the text of an error. It is called on
// the handshake's goroutine, so calls may overlap.
type Accept func(Caller) (Welcome, error)

// ErrCrossed is for two nodes that dial each other at once. An Accept returns it to turn one of the
// connections away with no warning, and the error of that Dial matches it.
var ErrCrossed = handshake.ErrCrossed

// StopAccepting leaves the descriptors that come free to a process that is about to end. Its ports stay bound.
func (n *Node) StopAccepting() { n.host.Deaf.Store(true) }

// Listen accepts peers at addr until the node is closed, and returns the address
// that it got. Connections that are not from the job are dropped.
func (n *Node) Listen(ctx context.Context, addr string, accept Accept) (netip.AddrPort, error) {
	if accept == nil {
		return netip.AddrPort{}, core.Errorf(core.ErrInvalid, "listening needs an Accept function")
	}
	return n.host.Listen(ctx, addr, func(c Caller) (party handshake.Party, err error) {
		welcome, err := accept(c)
		if err == nil {
			_, party, err = n.newPeer(welcome)
		}
		return party, err
	})
}

// newPeer returns a peer that may be used once the party's handshake has succeeded.
func (n *Node) newPeer(w Welcome) (*Peer, handshake.Party, error) {
	p := &Peer{node: n, handler: w.Handler}
	party := handshake.Party{Name: cmp.Or(w.Name, "the peer"), Info: w.Info, Connected: p.connected}
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case w.Handler == nil || len(w.Info) > MaxInfo:
		return nil, party, core.Errorf(core.ErrInvalid, "a connection needs a handler, and at most %d bytes of info", MaxInfo)
	case len(n.peers) >= maxPeers:
		return nil, party, core.Errorf(core.ErrLimit, "the process already has %d connections, which is the limit", maxPeers)
	}
	return p, party, nil
}

// Close tells every peer that this node is leaving, and frees everything. Messages
// already sent are delivered, unless ctx ends first.
func (n *Node) Close(ctx context.Context) error {
	if n.closing.Swap(true) {
		return nil
	}
	err := n.host.Stop()
	n.mu.Lock()
	peers := slices.Collect(maps.Keys(n.peers))
	n.mu.Unlock()
	for _, p := range peers {
		p.Leave()
	}
	for _, p := range peers {
		p.Close(ctx)
	}
	return errors.Join(err, n.loop.Stop(), n.transfers.Close(), n.host.Close(ctx))
}
