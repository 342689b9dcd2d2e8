//go:build cgo

package ibverbs

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/sendq"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

var _ interface {
	core.Link
	core.Polled
	core.RemoteWriter
	core.Striped
} = (*link)(nil)

type link struct {
	endpoint        *endpoint
	dev             *device
	qp              *verbs.QP
	port            ports.Port
	peer            ports.Address
	mtu, maxMessage int
	retryDelay      time.Duration
	tag, peerTag    uint64 // see receiver.stranded
	charge          core.Charge
	room            int // that it has in the completion queue
	rails           []core.Link
	counted         bool // among the endpoint's peers

	// lifeMu is taken before the allocator's locks and the device's.
	lifeMu            sync.Mutex
	halted, destroyed bool
	haltErr           error

	// Under the device's mu.
	queue   *sendq.Queue // nil until the link is connected
	inbox   chain
	garbled bool // a message was dropped, so none after it may be read

	// Written under the device's mu, and read without it by a caller that spins.
	hasMail atomic.Bool
	written atomic.Uint64
	failure failure

	// The reader's.
	reading  chain
	offset   int   // into the payload of reading's head
	emptied  chain // read, and not yet posted again
	unposted int   // the bytes that were in those

	// The writer's.
	batch [verbs.MaxSends]sendq.Request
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
	l := &link{endpoint: e, dev: d, port: port, peer: peer, tag: core.NewID(), inbox: emptyChain, reading: emptyChain, emptied: emptyChain}
	if err = l.create(ctx, d.fit(s)); err != nil {
		e.release(d)
		return nil, err
	}
	return l, nil
}

func (l *link) create(ctx context.Context, s sizing) (err error) {
	d := l.dev
	l.retryDelay = s.retryDelay(d.emulated)
	if l.mtu, l.maxMessage, err = d.verbs.Port(l.port.Number); err != nil {
		return d.refusal(fmt.Sprintf("use port %d", l.port.Number), err)
	}
	if l.room, err = d.makeRoom(ctx, s); err != nil {
		return err
	}
	l.charge, err = d.charge(ctx, "create a queue pair", s.ring(l.room, sendEntry), func() (err error) {
		d.setupMu.Lock()
		defer d.setupMu.Unlock()
		if d.closed {
			return errEndpointClosed
		}
		if l.qp, err = d.verbs.NewQP(d.cq, d.receiver.srq, l.room); err != nil {
			return err
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		d.links[l.qp.Number] = l
		if err := d.failure.get(); err != nil {
			l.failure.set(err)
		}
		return nil
	})
	if err != nil {
		d.giveRoom(l.room)
		return err
	}
	// Now and then a queue pair also takes a new page of doorbells.
	l.endpoint.surplus.Store(max(l.charge.Bytes()-s.ring(l.room, sendEntry)-s.pages(doorbell), 0))
	return nil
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
	l.peerTag = theirs.Tag
	slotSize := min(d.layout.slotSize, int(theirs.SlotSize))
	d.mu.Lock()
	defer d.mu.Unlock()
	l.queue = sendq.New(d.sendSlots, l.qp.Depth, max(0, l.qp.Inline-tagSize), slotSize-tagSize)
	return nil
}

// Halt destroys the queue pair, which alone is sure to stop a write that has begun.
func (l *link) Halt() {
	l.lifeMu.Lock()
	defer l.lifeMu.Unlock()
	if l.halted {
		return
	}
	l.halted = true
	l.failure.set(errLinkClosed)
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
	d.cqNeeded -= l.room

	d.mu.Lock()
	delete(d.links, l.qp.Number)
	if l.queue != nil {
		l.queue.Abandon()
	}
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

// destroy gives the link's slots back to its device.
func (l *link) destroy() error {
	l.Halt()
	l.destroyed = true
	d := l.dev
	for d.repost(l.emptied); l.fetch(); l.reading = emptyChain {
		d.repost(l.reading)
	}
	if l.emptied = emptyChain; l.haltErr != nil {
		return l.haltErr
	}
	d.repost(d.receiver.stranded(l.tag))
	return nil
}
