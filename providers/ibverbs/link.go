//go:build cgo

package ibverbs

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/sendq"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

var _ interface {
	core.Link
	core.Polled
	core.RemoteWriter
} = (*link)(nil)

type link struct {
	dev             *device
	qp              *verbs.QP
	port            ports.Port
	peer            ports.Address
	mtu, maxMessage int
	tag, peerTag    uint64 // see receiver.stranded
	destroyed       bool   // under the device's setupMu

	// Under the device's mu.
	queue   *sendq.Queue // nil until the link is connected
	inbox   chain
	garbled bool // a message was dropped, so none after it may be read

	// Written under the device's mu, and read without it by a caller that spins.
	hasMail atomic.Bool
	written atomic.Uint64
	failure failure

	// The reader's.
	reading chain
	offset  int // into the payload of reading's head

	// The writer's.
	batch [verbs.MaxSends]sendq.Request
}

func (l *link) String() string { return fmt.Sprintf("%s to %s", l.port, l.peer) }

// newLink makes a link that is not connected yet.
func (d *device) newLink(port ports.Port, peer ports.Address) (*link, error) {
	d.setupMu.Lock()
	defer d.setupMu.Unlock()
	if d.closed {
		return nil, errEndpointClosed
	}
	l := &link{dev: d, port: port, peer: peer, tag: rand.Uint64() | 1, inbox: emptyChain, reading: emptyChain}
	var err error
	if l.mtu, l.maxMessage, err = d.verbs.Port(port.Number); err != nil {
		return nil, d.refusal(fmt.Sprintf("query port %d", port.Number), err)
	}
	depth, err := d.makeRoom()
	if err != nil {
		return nil, err
	}
	if l.qp, err = d.verbs.NewQP(d.cq, d.receiver.srq, depth); err != nil {
		return nil, d.refusal("create a queue pair", err)
	}
	d.cqNeeded += l.qp.Depth
	d.mu.Lock()
	defer d.mu.Unlock()
	d.links[l.qp.Number] = l
	if err := d.failure.get(); err != nil {
		l.failure.set(err)
	}
	return l, nil
}

func (l *link) connect(theirs hello, path verbs.Path) error {
	d := l.dev
	d.setupMu.Lock()
	defer d.setupMu.Unlock()
	if err := l.failure.get(); err != nil {
		return err
	}
	if err := l.qp.Connect(path); err != nil {
		return core.Errorf(core.ErrUnavailable, "connect %s: %w", l, err).
			Fix("check that the two addresses reach each other, or choose other ports with --interface")
	}
	l.peerTag = theirs.Tag
	slotSize := min(d.layout.slotSize, int(theirs.SlotSize))
	d.mu.Lock()
	defer d.mu.Unlock()
	l.queue = sendq.New(d.sendSlots, l.qp.Depth, max(0, l.qp.Inline-tagSize), slotSize-tagSize)
	return nil
}

func (l *link) Close() error {
	l.dev.setupMu.Lock()
	defer l.dev.setupMu.Unlock()
	return l.destroy()
}

// destroy is Close for a caller that holds the device's setupMu.
func (l *link) destroy() error {
	if l.destroyed {
		return nil
	}
	l.destroyed = true
	l.failure.set(errLinkClosed)
	d := l.dev

	// Some drivers discard completions along with their queue pair, so it is
	// stopped and polled first. Others leave them, so it is polled again after.
	stopErr := l.qp.Stop()
	d.poll()
	closeErr := l.qp.Close()
	d.poll()
	d.cqNeeded -= l.qp.Depth

	d.mu.Lock()
	delete(d.links, l.qp.Number)
	if l.queue != nil {
		l.queue.Abandon()
	}
	d.mu.Unlock()
	for l.fetch() {
		d.repost(l.reading)
		l.reading = emptyChain
	}
	if closeErr != nil {
		return fmt.Errorf("destroy the queue pair of %s: %w", l, errors.Join(stopErr, closeErr))
	}
	d.repost(d.receiver.stranded(l.tag))
	d.bell.ring() // Another link may be waiting for the send slots.
	return nil
}
