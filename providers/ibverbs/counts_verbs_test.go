//go:build verbs

package ibverbs

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
)

// A counted is a node with one link, whose work for the device can be read.
type counted struct {
	core.Provider
	core.Endpoint
	*memory
	node *fabric.Node
	link *link

	peer     atomic.Pointer[fabric.Peer]
	messages atomic.Int64
	arrived  fabric.Signal
	transfer fabric.Transfer
}

func (c *counted) Open(env core.Env) (_ core.Endpoint, err error) {
	c.Endpoint, err = c.Provider.Open(env)
	return c, err
}

func (c *counted) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	l, err := c.Endpoint.Connect(ctx, m)
	c.link, _ = l.(*link)
	return l, err
}

func (c *counted) Close() error { return c.Endpoint.Close() }

// Hold and Pinned make the key of data go with the request.
func (c *counted) Hold([]byte) (core.Hold, error)                 { return c, nil }
func (c *counted) Pinned(r core.Registrar, mem []byte) core.Lease { return c.Pin(r, mem) }

func (c *counted) Message(p *fabric.Peer, d *fabric.Delivery) {
	for _, w := range d.Windows {
		move := w.Fetch
		if w.Writable() {
			move = w.Write
		}
		if err := move(&c.transfer, c.data[:w.Len()], 0); err != nil {
			p.Abort(err)
		}
		w.Release()
	}
	c.peer.Store(p)
	c.messages.Add(1)
	c.arrived.Fire()
}

func (*counted) Down(*fabric.Peer, error) {}

type work struct{ requests, calls int }

// posted gives what has been since the last call. The link is idle.
func (c *counted) posted() work {
	d := c.link.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	defer func() { d.chain.Sends, d.chain.Posts = 0, 0 }()
	return work{d.chain.Sends, d.chain.Posts}
}

func TestVerbsWorkForEachMessage(t *testing.T) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	t.Cleanup(cancel)
	start := func(device string) *counted {
		c := &counted{Provider: New(), memory: newMemory(t, 4<<20)}
		var err error
		c.node, err = fabric.New(fabric.Config{
			Allocator: c, Providers: []core.Provider{c}, Network: core.Network{Interface: device}, Token: "test", PeerTimeout: 100 * patience,
		})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, c.node.Close(ctx)) })
		return c
	}
	a, b := start("rxe0"), start("rxe1")
	addr, err := b.node.Listen(ctx, "127.0.0.1:0", func(fabric.Caller) (fabric.Welcome, error) { return fabric.Welcome{Handler: b}, nil })
	require.NoError(t, err)
	peer, err := a.node.Dial(ctx, addr.String(), fabric.DialOptions{Handler: a})
	require.NoError(t, err)
	await := func(count int64) {
		for b.messages.Load() < count {
			require.NoError(t, b.node.Wait(ctx, &b.arrived))
		}
		b.messages.Store(0)
	}

	// An answer returns the credits and loans that the trial has used.
	require.NoError(t, peer.Send(ctx, fabric.Message{}))
	await(1)
	require.NoError(t, b.peer.Load().Send(ctx, fabric.Message{}))
	for a.messages.Load() == 0 {
		require.NoError(t, a.node.Wait(ctx, &a.arrived))
	}

	// Together these stay under the 16 KiB at which the receiver acknowledges them.
	a.posted()
	b.posted()
	for _, size := range []int{0, 8, 200, 4000} {
		require.NoError(t, peer.Send(ctx, fabric.Message{Header: []byte("header"), Payload: a.data[:size]}))
		await(1)
		assert.Equal(t, work{1, 1}, a.posted(), "to send %d bytes", size)
		assert.Equal(t, work{}, b.posted(), "to receive %d bytes", size)
	}
	for i, size := range []int{8, 64 << 10, core.MaxPin, 8, 64 << 10, core.MaxPin} {
		g := &fabric.Grant{Memory: a.data[:size], Writable: i < 3}
		require.NoError(t, peer.Send(ctx, fabric.Message{Grants: []*fabric.Grant{g}}))
		require.NoError(t, g.Wait(ctx))
		await(1)
		assert.Equal(t, work{1, 1}, a.posted(), "to ask for %d bytes", size)
		assert.Equal(t, work{2, 2}, b.posted(), "one to write or read %d bytes, and one for the message that says so", size)
	}

	const messages, burst = 64 << 10, 64
	calls := runtime.NumCgoCall()
	for i := range messages {
		require.NoError(t, peer.Post(fabric.Message{Payload: a.data[:8]}))
		if i%burst == burst-1 {
			require.NoError(t, peer.Flush(ctx))
		}
	}
	await(messages)
	// Idle polls depend on the machine's speed, so their count is only reported.
	calls, sent := runtime.NumCgoCall()-calls, a.posted()
	t.Logf("a stream of %d messages: %d cgo calls on both sides, idle polls included, and %+v", messages, calls, sent)
	assert.Less(t, max(sent.requests, sent.calls), 2*messages/burst)
}
