package mesh

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// control is the state of the control connections. The mesh's mutex guards it.
type control struct {
	peers   []*fabric.Peer // rank 0 has one for each other rank, and they have its
	cards   int            // how many are known
	started chan struct{}  // closed once all are, or err is set
	err     error
	waits   map[uint64]*wait // by group
}

// A wait is the latest call of a group for which some rank has waited long.
type wait struct {
	Group, Call uint64
	Come        []int // the ranks that have said so
}

// A notice is a message on a control connection. It has one of its three pointers.
type notice struct {
	Rank int           `json:"rank"`
	Card *Card         `json:"card,omitempty"`
	Gone *wire.Failure `json:"gone,omitempty"`
	Wait *wait         `json:"wait,omitempty"`
}

func (n notice) send(peers ...*fabric.Peer) {
	text, _ := json.Marshal(n) // Its types cannot fail.
	for _, peer := range peers {
		if peer != nil {
			_ = peer.Post(fabric.Message{Payload: text}) // Down reports a failure.
		}
	}
}

// Host has rank 0 listen for the others, and returns its card.
func (m *Mesh) Host(ctx context.Context, a Addresses, shares bool) (Card, error) {
	card, err := m.listen(ctx, a, netip.Addr{}, shares)
	if err == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.addCard(0, card)
	}
	return card, err
}

// Join introduces any other rank to rank 0. If root has no identity, rank 0 may not be listening yet.
func (m *Mesh) Join(ctx context.Context, root Card, a Addresses, shares bool) error {
	addrs := root.addrsFrom(process.Host())
	opts := fabric.DialOptions{Handler: controlLink{m, 0}, Name: name(0), Info: m.intro(), Control: true, Others: addrs[1:], Identity: root.Identity, Remedy: reachRemedy}
	peer, err := m.Node.Dial(ctx, addrs[0], opts)
	for pause := (backoff.Backoff{Min: 5 * time.Millisecond, Max: 250 * time.Millisecond}); root.Identity == "" && notThereYet(err); {
		if ended := pause.Sleep(ctx); ended != nil {
			return fmt.Errorf("%w: %w", ended, err)
		}
		peer, err = m.Node.Dial(ctx, addrs[0], opts)
	}
	if err != nil {
		return err
	}
	local, _ := peer.Addrs()
	if a == (Addresses{}) && root.local() { // Rank 0 is out of other hosts' reach, so this rank has no cause to be within it.
		a.Listen = netip.AddrPortFrom(local.Addr(), 0).String()
	}
	card, err := m.listen(ctx, a, local.Addr(), shares)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.control.peers[0] = peer
	notice{Rank: m.Self, Card: &card}.send(peer)
	return nil
}

func notThereYet(err error) bool {
	_, unreachable := errors.AsType[*net.OpError](err)
	return unreachable || errors.Is(err, io.EOF)
}

// AwaitStart returns when all ranks have joined. If ctx ends first, the job cannot start any longer.
func (m *Mesh) AwaitStart(ctx context.Context) error {
	select {
	case <-m.control.started:
	case <-m.Life.Done():
	case <-ctx.Done():
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	switch c := &m.control; {
	case c.err != nil || c.cards == m.Size:
	case ctx.Err() == nil:
		c.fail(0, core.Errorf(core.ErrClosed, "the group was closed before all ranks had joined"))
	case m.Self > 0:
		c.fail(0, core.Errorf(context.Cause(ctx), "not all of the %d ranks have joined: %v", m.Size, context.Cause(ctx)).Fix("rank 0's error names them"))
	default:
		var missing []string
		for rank := range m.Cards {
			if m.Cards[rank].Addrs == nil {
				missing = append(missing, name(rank))
			}
		}
		c.fail(0, core.Errorf(context.Cause(ctx), "%s did not join: %v", wire.Some(missing), context.Cause(ctx)).
			Fix("check that they were started, and see their logs; if they are only slow, raise the timeout"))
	}
	return m.control.err
}

// fail ends a job that has not started. Rank 0 tells the others why.
func (c *control) fail(rank int, err error) {
	if c.err == nil {
		c.err = err
		close(c.started)
		notice{Rank: rank, Gone: wire.Fail(err)}.send(c.peers[1:]...)
	}
}

func (m *Mesh) addCard(rank int, card Card) {
	c := &m.control
	m.Cards[rank] = card
	c.cards++
	if c.cards < m.Size {
		return
	}
	for rank := range m.Cards {
		notice{Rank: rank, Card: &m.Cards[rank]}.send(c.peers[1:]...)
	}
	for _, peer := range c.peers[1:] {
		if peer != nil {
			peer.Push()
		}
	}
	m.Node.SetProcesses(m.neighbours())
	close(c.started)
}

// A controlLink is the control connection to one rank. It implements [fabric.Handler].
type controlLink struct {
	*Mesh
	rank int
}

func (l controlLink) Message(peer *fabric.Peer, d *fabric.Delivery) {
	var n notice
	if json.Unmarshal(d.Payload, &n) != nil || n.Rank < 0 || n.Rank >= l.Size || l.rank > 0 && n.Rank != l.rank || n.Card != nil && len(n.Card.Addrs) == 0 {
		peer.Abort(wire.Malformed("notice"))
		return
	}
	if n.Gone != nil {
		l.gone(n.Rank, n.Gone.Err())
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch c := &l.control; {
	case n.Wait != nil && l.Self == 0:
		notice{Wait: c.note(n.Wait.Group, n.Wait.Call, l.rank)}.send(peer)
	case n.Wait != nil:
		c.waits[n.Wait.Group] = n.Wait
	case n.Card == nil:
	case c.err != nil:
		notice{Gone: wire.Fail(c.err)}.send(peer)
	case l.Cards[n.Rank].Addrs != nil:
		notice{Gone: wire.Fail(core.Errorf(core.ErrRefused, "another process has joined as rank %d", n.Rank))}.send(peer)
	default:
		c.peers[l.rank] = peer
		l.addCard(n.Rank, *n.Card)
	}
}

func (l controlLink) Down(peer *fabric.Peer, err error) {
	l.mu.Lock()
	member := l.Self > 0 || l.control.peers[l.rank] == peer
	l.mu.Unlock()
	if member && l.Life.Err() == nil {
		l.gone(l.rank, err)
	}
}

func (m *Mesh) gone(rank int, err error) {
	m.mu.Lock()
	if c := &m.control; c.cards < m.Size {
		c.fail(rank, err)
	} else {
		notice{Rank: rank, Gone: wire.Fail(err)}.send(c.peers[1:]...)
	}
	m.mu.Unlock()
	if rank != m.Self {
		m.links[rank].lose(err)
	}
}

// note is rank 0's record of who waits.
func (c *control) note(group, call uint64, rank int) *wait {
	w := c.waits[group]
	if w == nil || w.Call < call {
		w = &wait{Group: group, Call: call}
		c.waits[group] = w
	}
	if w.Call == call && !slices.Contains(w.Come, rank) {
		w.Come = append(w.Come, rank)
	}
	return w
}

// Waiting tells rank 0 that this rank waits in a group's call. It returns the ranks that had done so by the last time, if that is known.
func (m *Mesh) Waiting(group, call uint64) []int {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := &m.control
	if m.Self == 0 {
		c.note(group, call, 0)
	} else {
		notice{Rank: m.Self, Wait: &wait{Group: group, Call: call}}.send(c.peers[0])
	}
	if w := c.waits[group]; w != nil && w.Call == call {
		return slices.Clone(w.Come)
	}
	return nil
}
