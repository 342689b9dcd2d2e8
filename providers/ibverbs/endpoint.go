//go:build cgo

package ibverbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
)

// sweepPause is how often the open devices are checked for removal.
const sweepPause = time.Second

type endpoint struct {
	env     core.Env
	node    int           // of the memory
	seed    int           // spreads the processes of a host over its devices
	peers   atomic.Int64  // that are connected
	opening chan struct{} // held while a device is opened, which may wait for the budget

	mu       sync.Mutex
	devices  []*device
	cards    *core.Cards               // what the queues of the last device that was probed pin, or nil
	suspects map[addressPair]time.Time // when each failed its trial
	closed   bool

	sweeper   sync.WaitGroup // runs from the first device until closing is closed
	sweepOnce sync.Once
	closing   chan struct{}
}

func newEndpoint(env core.Env) *endpoint {
	return &endpoint{
		env: env, node: env.Allocator.Budget().Node, seed: int(core.NewID() % (1 << 20)), suspects: map[addressPair]time.Time{},
		opening: make(chan struct{}, 1), closing: make(chan struct{}),
	}
}

func (e *endpoint) usable() ([]ports.Port, error) {
	return hostPorts.usable(e.env.Network, e.node)
}

// Check implements [core.Checker]. One port that can have a queue pair is enough. If none can, the error is the best one's.
func (e *endpoint) Check(ctx context.Context) error {
	own, failure := e.usable()
	for _, port := range own {
		l, err := e.newLink(ctx, own, port, port.Address)
		if err == nil {
			return l.Close()
		}
		failure = cmp.Or(failure, err)
	}
	return failure
}

// sizing is for the next peer.
func (e *endpoint) sizing(own []ports.Port) sizing {
	s := sizing{e.env.Allocator.Budget(), ports.Cards(own), max(e.env.Peers, int(e.peers.Load())+1), noLimits}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.cards != nil {
		s.cards.Charged, s.cards.QueuePairs = e.cards.Charged, e.cards.QueuePairs
	}
	return s
}

// survey finds out what a real card's queues cost before the first offer, so that the first peer gets no more rails than the last can.
func (e *endpoint) survey(ctx context.Context, own []ports.Port) {
	e.mu.Lock()
	known := e.cards != nil
	e.mu.Unlock()
	if known || ports.Hardware().Emulated(own[0].DeviceName) {
		return
	}
	if cards, err := survey(ctx, own, e.env); err == nil { // Otherwise making the link reports the failure.
		e.mu.Lock()
		defer e.mu.Unlock()
		e.cards = &cards
	}
}

// offer describes the ports to a peer whose bootstrap connection has the given local address. All but as
// many of the nearest devices as the budget can keep busy are spares.
func (e *endpoint) offer(own []ports.Port, bootstrap netip.Addr) []ports.Address {
	s := e.sizing(own)
	sh, nearest := s.shape(), ports.Nearest(own)
	s.cards.Members = core.MaxRails
	affordable := s.shape().members
	chosen := slices.Concat(nearest, nearest)[e.seed%len(nearest):][:sh.devices]
	offer := make([]ports.Address, min(len(own), maxOffer))
	for i, p := range own[:len(offer)] {
		offer[i] = p.Address
		offer[i].Bootstrap, offer[i].Spare = p.Has(bootstrap), !slices.Contains(chosen, p.DeviceName)
		if affordable > 1 || sh.members > 1 {
			offer[i].QueuePairs = uint8(min(p.Members, sh.members))
		}
	}
	return offer
}

// acquire returns the named device, and opens it if need be. The caller releases it.
func (e *endpoint) acquire(ctx context.Context, name string, s sizing) (*device, error) {
	if d, err := e.find(name); d != nil || err != nil {
		return d, err
	}
	select {
	case e.opening <- struct{}{}:
		defer func() { <-e.opening }()
	case <-ctx.Done():
		return nil, fmt.Errorf("open %s: %w", name, context.Cause(ctx))
	}
	if d, err := e.find(name); d != nil || err != nil {
		return d, err
	}
	// The reserves of devices that no peer uses any more make room for this one.
	open := e.closeUnused(func(*device) bool { return true })
	d, err := openDevice(ctx, name, e.env, s, open, e.seed)
	if err != nil {
		return nil, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return nil, errors.Join(errEndpointClosed, d.close())
	}
	d.users, e.devices, e.cards = 1, append(e.devices, d), &d.cards
	e.sweepOnce.Do(func() { e.sweeper.Go(e.sweep) })
	return d, nil
}

// sweep lets go of devices that have failed, or that someone is waiting to remove.
func (e *endpoint) sweep() {
	ticker := time.NewTicker(sweepPause)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-e.closing:
			return
		}
		e.mu.Lock()
		for _, d := range e.devices {
			if d.verbs.Removed() {
				hostPorts.stale.Store(true)
				d.fail("all traffic stopped", syscall.ENODEV)
			}
		}
		e.mu.Unlock()
		e.closeUnused((*device).failed)
	}
}

func (e *endpoint) find(name string) (*device, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return nil, errEndpointClosed
	}
	for _, d := range e.devices {
		if d.name == name && !d.failed() {
			d.users++
			return d, nil
		}
	}
	return nil, nil
}

// release keeps a working device open for the next peer.
func (e *endpoint) release(d *device) {
	e.mu.Lock()
	d.users--
	e.mu.Unlock()
	e.closeUnused((*device).failed)
}

// closeUnused closes those devices without a user that match, and counts the others.
func (e *endpoint) closeUnused(match func(*device) bool) (open int) {
	var unused []*device
	e.mu.Lock()
	e.devices = slices.DeleteFunc(e.devices, func(d *device) bool {
		if d.users == 0 && match(d) {
			unused = append(unused, d)
		}
		return slices.Contains(unused, d)
	})
	open = len(e.devices)
	e.mu.Unlock()
	for _, d := range unused {
		if err := d.close(); err != nil {
			e.env.Logger.Warn("closing an RDMA device failed", "error", err)
		}
	}
	return open
}

func (e *endpoint) Close() (err error) {
	e.mu.Lock()
	devices := e.devices
	if !e.closed {
		close(e.closing)
	}
	e.devices, e.closed = nil, true
	e.mu.Unlock()
	e.sweeper.Wait()
	for _, d := range devices {
		err = errors.Join(err, d.close())
	}
	return err
}
