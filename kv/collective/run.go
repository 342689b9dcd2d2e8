package collective

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
)

// A call is a [Call] under way. One goroutine runs it from start to end, and drives the node while it waits.
// Calls are reused, with their storage.
type call struct {
	node  *node
	group *Group
	ctx   context.Context

	signature
	number  uint64
	peer    int
	source  *int
	refusal error // why it is invalid
	behind  bool  // it has been queued
	head    [headerSize]byte

	operands
	agreement
	stage

	signal fabric.Signal
	nudge  chan struct{} // takes the signal's place until it is the call's turn
	ticks  atomic.Int64
	watch  watch

	// The node's mutex guards these.
	inNode, inLine container.Node[call]
	queued         bool                     // it waits for its turn
	held           container.Queue[message] // that it has taken, until it ends
	match          *message                 // the offer for a receive, or the receipt for a send
	lost           error                    // a member has been lost, and the call has waited long enough since; or its match was withdrawn
}

// Do makes a call, and returns when it has finished, or ctx has ended and it has been cancelled. Either way the caller's
// own memory is then out of the peers' reach. So is pool memory, unless the error matches [core.ErrQuarantined].
//
// If ctx has a method Poll(), a call that waits invokes it about 20 times a second on the calling goroutine, and then looks at ctx.Err.
func (g *Group) Do(ctx context.Context, given Call) error {
	c, err := g.begin(ctx, &given)
	if err != nil {
		return err
	}
	return c.run()
}

// Start starts a call, and does not wait. Its tensors must be left alone until the handle's Wait has returned.
// A group's collectives run in the order of Do and Start. Those of other groups, sends and receives run beside them.
func (g *Group) Start(given Call) (kv.Handle, error) {
	s := &started{done: make(chan struct{})}
	ctx, cancel := context.WithCancelCause(context.Background())
	c, err := g.begin(ctx, &given)
	if s.cancel = cancel; err != nil {
		cancel(nil)
		return kv.Handle{}, err
	}
	go func() {
		s.err = c.run()
		close(s.done)
	}()
	return async.New(s, 0), nil
}

// A started is the other side of a handle. It implements [async.Operation].
type started struct {
	cancel context.CancelCauseFunc
	done   chan struct{}
	err    error
	waited atomic.Bool
}

func (s *started) Await(ctx context.Context, _ uint64) error {
	select {
	case <-s.done:
	case <-ctx.Done():
	}
	select {
	case <-s.done:
		return nil
	default:
		return context.Cause(ctx)
	}
}

func (s *started) Wait(ctx context.Context, use uint64) error {
	if again := s.waited.Swap(true); again {
		return async.ErrWaitedFor
	}
	s.cancel(s.Await(ctx, use))
	<-s.done
	return s.err
}

// begin gives a call its place in the order. A collective that is invalid takes its turn too, so that the other ranks learn of it.
func (g *Group) begin(ctx context.Context, given *Call) (*call, error) {
	n := g.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := g.usable(); err != nil {
		return nil, err
	}
	c := n.spare.Get()
	if c.node == nil {
		c.node, c.nudge, c.start, c.caughtUp = n, make(chan struct{}, 1), c.startSums, c.oneLess
	}
	c.group, c.ctx = g, ctx
	c.refusal = c.prepare(given)
	switch {
	case c.kind.collective():
		c.number = g.next
		g.next++
		c.enter(&g.line)
	case c.refusal != nil:
	case c.kind == Send:
		c.enter(&g.peer(g.members[c.peer]).sends)
	default:
		c.claim()
	}
	c.behind = c.queued
	n.calls.Push(&c.inNode, c)
	n.startTicking()
	return c, nil
}

func (c *call) enter(line *container.Queue[call]) {
	c.queued = line.First() != nil
	line.Push(&c.inLine, c)
}

// leave lets the next call of the line run, if it was this one's turn.
func (c *call) leave(line *container.Queue[call]) {
	c.inLine.Remove()
	if next := line.First(); next != nil && next.queued {
		next.wake()
		next.queued = false
	}
}

func (c *call) wake() {
	c.signal.Fire()
	if c.queued {
		select {
		case c.nudge <- struct{}{}:
		default:
		}
	}
}

func (c *call) run() (err error) {
	switch {
	case c.kind.collective():
		err = c.collective()
	case c.refusal != nil:
		err = c.refusal
	case c.kind == Send:
		err = c.send()
	default:
		err = c.receive()
	}
	return c.finish(err)
}

// ready waits for the call's turn, and for the GPU streams that produce its tensors.
func (c *call) ready() (err error) {
	if c.behind {
		err = c.await(func() (bool, error) { return !c.queued, nil })
	}
	for i := 0; i < len(c.fences) && err == nil; i++ {
		err = tensor.Pass(c.ctx, c.fences[i])
	}
	return err
}

// await returns when done, which is called with the node's mutex, says so or fails, or when the call cannot go on.
func (c *call) await(done func() (bool, error)) error {
	n, g := c.node, c.group
	for {
		n.mu.Lock()
		var ok bool
		var err error
		switch {
		case g.closed || n.closed:
			err = errClosed
		case c.number >= g.brokenFrom && c.kind.collective():
			err = g.broken
		default:
			if ok, err = done(); !ok && err == nil {
				err = c.lost
			}
		}
		queued := c.queued
		n.mu.Unlock()
		if ok || err != nil {
			return err
		}
		if err = c.sleep(queued); err != nil {
			return err
		}
	}
}

// sleep leaves the node to the calls that can use it, if this one is queued.
func (c *call) sleep(queued bool) error {
	if queued {
		select {
		case <-c.nudge:
		case <-c.ctx.Done():
			return c.gaveUp(context.Cause(c.ctx))
		}
	} else if err := c.node.mesh.Node.Wait(c.ctx, &c.signal); err != nil {
		return c.gaveUp(err)
	}
	if ticks := c.ticks.Load(); ticks != c.watch.seen {
		return c.onTick(ticks, queued)
	}
	return nil
}

// reach returns the connection to a rank of the group.
func (c *call) reach(rank int) (peer *fabric.Peer, err error) {
	m, member := c.node.mesh, c.group.members[rank]
	if peer = m.Peer(member); peer != nil {
		return peer, nil
	}
	m.Connect(member)
	err = c.await(func() (bool, error) {
		peer = m.Peer(member)
		return peer != nil, m.Gone(member)
	})
	return peer, err
}

// post sends a message about this call to a rank of the group.
func (c *call) post(rank int, what subject, payload []byte, grants []*fabric.Grant) error {
	peer, err := c.reach(rank)
	if err != nil {
		return err
	}
	h := header{what, c.group.id, c.number, c.signature}
	return peer.Send(c.ctx, fabric.Message{Header: h.encode(&c.head), Payload: payload, Grants: grants})
}

// hold moves a message from its queue to the call.
func (c *call) hold(m *message) *message {
	m.node.Remove()
	c.held.Push(&m.node, m)
	return m
}

// finish gives back all that the call has, and returns the error for the caller.
func (c *call) finish(err error) error {
	n, g := c.node, c.group
	if err != nil {
		err = c.fail(err)
	}
	c.releaseMemory()
	n.mu.Lock()
	for m := range c.held.All() {
		n.recycle(m)
	}
	if c.kind.collective() {
		if c.number == g.turn {
			g.turn++
		}
		if err != nil {
			g.dropUnwanted()
		}
		c.leave(&g.line)
	}
	c.inNode.Remove()
	c.ticks.Store(0)
	c.ctx, c.source, c.match, c.lost, c.queued, c.exposed, c.watch = nil, nil, nil, nil, false, false, watch{}
	c.forgetVotes()
	n.spare.Put(c)
	if n.closed {
		n.drained.Broadcast()
	}
	n.mu.Unlock()
	return err
}

// fail breaks the group if the other ranks may not know of the failure, and takes back the call's memory.
func (c *call) fail(err error) error {
	n, g := c.node, c.group
	what := c.describe(g.members)
	if c.kind.collective() && c.state != rejected {
		n.mu.Lock()
		cause := err
		switch {
		case c.number >= g.brokenFrom && c.ctx.Err() == nil:
			err = g.broken
		case !errors.Is(err, core.ErrPeerLost) && !errors.Is(err, core.ErrPeerLeft):
			cause = core.Errorf(kv.ErrAbandoned, "rank %d has given up %s: %v", n.mesh.Self, what, err)
		}
		g.breakFrom(c.number, cause, cause)
		n.mu.Unlock()
	}
	if !errors.Is(err, kv.ErrMismatch) {
		err = fmt.Errorf("%s: %w", what, err)
	}
	if quarantined := c.stopStage(); quarantined && c.state != rejected {
		err = errors.Join(err, core.ErrQuarantined)
	}
	return err
}
