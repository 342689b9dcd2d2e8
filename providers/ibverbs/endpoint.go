//go:build cgo

package ibverbs

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

type endpoint struct {
	env core.Env

	mu      sync.Mutex
	devices []*device // a failed one stays, because the allocator may hold leases on it
	closed  bool
}

func (e *endpoint) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	port, peer, err := e.choose(ctx, m)
	if err != nil {
		return nil, err
	}
	d, err := e.device(port.Device)
	if err != nil {
		return nil, err
	}
	l, err := d.newLink(port, peer)
	if err != nil {
		return nil, err
	}
	if err := shakeHands(ctx, m, l); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	e.env.Logger.Debug("connected a queue pair", "port", port.String(), "peer", peer.String(),
		"depth", l.qp.Depth, "inline", l.qp.Inline)
	return l, nil
}

// choose agrees with the peer on a port of each.
func (e *endpoint) choose(ctx context.Context, m core.Meeting) (port ports.Port, peer ports.Address, err error) {
	// Ports come and go, so they are listed again for each peer.
	own, err := usablePorts(e.env.Interface)
	if err != nil {
		return port, peer, err
	}
	local, _ := m.Addrs()
	ours := make([]ports.Address, min(len(own), maxOffer))
	for i := range ours {
		ours[i] = own[i].Address
		ours[i].Met = own[i].Has(local.Addr())
	}
	message, err := m.Exchange(ctx, encode(stepOffer, ours...))
	if err != nil {
		return port, peer, err
	}
	theirs, err := parseOffer(message)
	if err != nil {
		return port, peer, err
	}
	var i, j int
	var ok bool
	if m.Dialed() {
		i, j, ok = ports.Choose(ours, theirs)
	} else {
		j, i, ok = ports.Choose(theirs, ours)
	}
	if !ok {
		return port, peer, core.Errorf(core.ErrUnavailable, "no RDMA port here, %v, is on a network with one of the peer's, %v", own, theirs).
			Fix("connect both to one InfiniBand subnet or one RoCE network, and check --interface on each")
	}
	return own[i], theirs[j], nil
}

// device returns the named device, and opens it if need be.
func (e *endpoint) device(name string) (*device, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return nil, errEndpointClosed
	}
	for _, d := range e.devices {
		if d.name == name && d.failure.get() == nil {
			return d, nil
		}
	}
	d, err := openDevice(name, e.env)
	if err != nil {
		return nil, err
	}
	e.devices = append(e.devices, d)
	return d, nil
}

// shakeHands connects l's queue pair, and waits until the peer's is connected too.
func shakeHands(ctx context.Context, m core.Meeting, l *link) error {
	psn := rand.Uint32N(1 << 24)
	message, err := m.Exchange(ctx, encode(stepHello, hello{
		Tag: l.tag, QP: l.qp.Number, PSN: psn, MTU: uint32(l.mtu), SlotSize: uint32(l.dev.layout.slotSize),
	}))
	if err != nil {
		return err
	}
	theirs, err := parseHello(message)
	if err != nil {
		return err
	}
	err = l.connect(theirs, verbs.Path{
		Port: l.port.Number, GIDIndex: l.port.GIDIndex, MTU: min(l.mtu, int(theirs.MTU)), PSN: psn,
		Global: l.peer.Kind != ports.InfiniBand, PeerGID: l.peer.GID, PeerLID: l.peer.LID,
		PeerQP: theirs.QP, PeerPSN: theirs.PSN,
	})
	if err != nil {
		return err
	}
	if message, err = m.Exchange(ctx, encode[byte](stepReady)); err != nil {
		return err
	}
	return parseReady(message)
}

func (e *endpoint) Close() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	var err error
	for _, d := range e.devices {
		err = errors.Join(err, d.close())
	}
	e.devices, e.closed = nil, true
	return err
}
