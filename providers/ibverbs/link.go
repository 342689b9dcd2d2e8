//go:build cgo

package ibverbs

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/flow"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/sendq"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/slots"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

var _ interface {
	core.Link
	core.Polled
	core.RemoteQueue
	core.Striped
} = (*link)(nil)

type link struct {
	endpoint  *endpoint
	dev       *device
	qp        *verbs.QP
	port      ports.Port
	attr      verbs.Port
	peer      ports.Address
	terms     flow.Terms
	theirs    hello
	mailbox   mailbox
	charge    core.Charge
	depth, cq int // of its queues, and which completion queue they report to
	rails     []core.Link
	counted   bool // among the endpoint's peers

	// lifeMu is taken before the allocator's locks and the device's.
	lifeMu            sync.Mutex
	halted, destroyed bool
	haltErr           error

	// Under the device's mu.
	sendSlots, receiveSlots *slots.Holder
	queue                   *sendq.Queue
	flow                    *flow.Flow // nil until the link is connected
	lastInChain             int        // the index of its last request, or -1
	isDue                   bool
	garbled                 bool // a message was dropped, so none after it may be read

	// Written under the device's mu, and read without it by a caller that spins.
	arrived atomic.Uint32
	written atomic.Uint64
	failure failure

	// The messages from read up to arrived are the reader's.
	inbox [flow.MaxWindow]message
	read  uint32
}

func (l *link) String() string { return fmt.Sprintf("%s to %s", l.port, l.peer) }

func (l *link) Rails() []core.Link { return l.rails }

// newLink makes a link that is not connected yet, on one of the given ports.
func (e *endpoint) newLink(ctx context.Context, own []ports.Port, port ports.Port, peer ports.Address) (*link, error) {
	s := e.sizing(own)
	d, err := e.acquire(ctx, port.DeviceName, s)
	if err != nil {
		return nil, err
	}
	l := &link{endpoint: e, dev: d, port: port, peer: peer, cq: -1, lastInChain: -1}
	if err = l.create(ctx, d.fit(s)); err != nil {
		l.giveBack()
		e.release(d)
		return nil, err
	}
	return l, nil
}

func (l *link) create(ctx context.Context, s sizing) (err error) {
	d, sh := l.dev, s.shape()
	if l.attr, err = d.verbs.Port(l.port.Number); err != nil {
		return d.refusal(fmt.Sprintf("use port %d", l.port.Number), err)
	}
	window, small := s.mailbox(sh, d.layout.reserve)
	if l.mailbox, err = d.takeMailbox(ctx, s, window*small); errors.Is(err, core.ErrPinLimit) {
		window, small = flow.MinWindow, minSmall
		l.mailbox, err = d.takeMailbox(ctx, s, minMailbox)
	}
	if err != nil {
		return err
	}
	l.depth, l.terms = depths[sh.tier], flow.Terms{Window: uint16(window), Small: uint16(small), Slots: uint8(d.layout.receiveSlots), Large: uint32(d.layout.slotSize)}
	cq, err := d.takeRoom(ctx, s, l.depth+window)
	if err != nil {
		return err
	}
	l.cq = cq
	l.charge, err = d.charge(ctx, "create a queue pair", s.pair(sh.tier), func() (err error) {
		d.setupMu.Lock()
		defer d.setupMu.Unlock()
		if d.closed {
			return errEndpointClosed
		}
		if l.qp, err = d.verbs.NewQP(d.cqs, l.cq, l.depth); err != nil {
			return err
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		d.links[l.qp.Number] = l
		l.sendSlots, l.receiveSlots = d.sendSlots.Join(0, func() { d.handedOn = true }), d.receiveSlots.Join(s.standing(sh, d.layout, window), l.markDue)
		l.queue, l.terms.Standing = sendq.New(l.sendSlots, l.depth), uint8(l.receiveSlots.Standing())
		if err := d.failure.get(); err != nil {
			l.failure.set(err)
		}
		return nil
	})
	return err
}

// giveBack is for when the link has no queue pair.
func (l *link) giveBack() {
	d := l.dev
	d.setupMu.Lock()
	defer d.setupMu.Unlock()
	if l.cq >= 0 {
		d.room[l.cq] += l.depth + int(l.terms.Window)
	}
	if l.mailbox.mem != nil {
		d.mailboxes.put(l.mailbox)
	}
}

func (l *link) connect(theirs hello, path verbs.Path) error {
	l.lifeMu.Lock()
	defer l.lifeMu.Unlock()
	if err := l.failure.get(); err != nil {
		return err
	}
	if err := l.qp.Connect(path); err != nil {
		return core.Errorf(core.ErrUnavailable, "connect %s: %w", l, err).
			Fix("check that the two addresses reach each other, or choose other ports with --interface")
	}
	d := l.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	l.theirs, l.flow = theirs, flow.New(l.terms, theirs.Terms, d.receiveSlots, l.receiveSlots, d.layout.slotSize)
	for slot := range uint8(l.terms.Window) {
		l.addReceives([]uint8{slot})
	}
	d.postChain()
	return l.failure.get()
}

// greet lends the standing slots, once the peer can receive.
func (l *link) greet() {
	l.dev.mu.Lock()
	defer l.dev.mu.Unlock()
	l.markDue()
	l.dev.postAll()
}

// Halt destroys the queue pair, which alone is sure to stop a write that has begun.
func (l *link) Halt() {
	l.lifeMu.Lock()
	defer l.lifeMu.Unlock()
	if l.halted {
		return
	}
	l.halted = true
	// From here on the chain has no request of this link's.
	l.dev.mu.Lock()
	l.dev.postChain()
	l.failure.set(errLinkClosed)
	l.dev.mu.Unlock()
	l.haltErr = l.charge.Release(l.destroyQueuePair)
}

func (l *link) destroyQueuePair() (err error) {
	d := l.dev
	d.setupMu.Lock()
	defer d.setupMu.Unlock()

	// Some drivers discard completions along with their queue pair, so it is
	// stopped and polled first. Others leave them, so it is polled again after.
	stopErr := l.qp.Stop()
	d.poll()
	if err = l.qp.Close(); err != nil {
		err = fmt.Errorf("destroy the queue pair of %s: %w", l, errors.Join(stopErr, err))
	}
	d.poll()

	d.mu.Lock()
	delete(d.links, l.qp.Number)
	d.last = nil
	l.queue.Abandon()
	d.mu.Unlock()
	d.bell.ring() // Another link may be waiting for the send slots.
	return err
}

func (l *link) Close() error {
	if l.destroyed {
		return nil
	}
	defer l.endpoint.release(l.dev)
	if l.counted {
		l.endpoint.peers.Add(-1)
	}
	if l.failure.get() != nil {
		hostPorts.stale.Store(true)
	}
	return l.destroy()
}

// destroy gives the link's slots back to its device, unless the peer may still write to them.
func (l *link) destroy() error {
	l.Halt()
	if l.destroyed = true; l.haltErr != nil {
		return l.haltErr
	}
	d := l.dev
	d.mu.Lock()
	if l.flow == nil {
		l.receiveSlots.Close()
	} else {
		l.empty(l.arrived.Load())
		l.flow.Close()
	}
	d.postAll()
	d.mu.Unlock()
	l.giveBack()
	return nil
}
