//go:build verbs && !race

package ibverbs

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
)

// A mover fetches each window that it is lent into mem, or fills it from mem.
type mover struct {
	t        *testing.T
	mem      []byte
	transfer fabric.Transfer
}

func (m *mover) Message(_ *fabric.Peer, d *fabric.Delivery) {
	for _, w := range d.Windows {
		move := w.Fetch
		if w.Writable() {
			move = w.Write
		}
		if err := move(&m.transfer, m.mem, 0); err != nil {
			m.t.Error(err)
		}
		w.Release()
	}
}

func (*mover) Down(*fabric.Peer, error) {}

func TestVerbsSteadyStateHasNoCopiesRegistrationsOrAllocs(t *testing.T) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	start := func(device string) (*fabric.Node, *memory) {
		m := newMemory(t, 3<<20)
		node, err := fabric.New(fabric.Config{
			Allocator: m, Providers: []core.Provider{New()}, Network: core.Network{Interface: device}, Token: "test", PeerTimeout: 10 * patience,
		})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, node.Close(ctx)) })
		return node, m
	}
	client, ours := start("rxe0")
	server, theirs := start("rxe1")
	addr, err := server.Listen(ctx, "127.0.0.1:0", func(fabric.Caller) (fabric.Welcome, error) {
		return fabric.Welcome{Name: "the client", Handler: &mover{t: t, mem: theirs.data}}, nil
	})
	require.NoError(t, err)
	peer, err := client.Dial(ctx, addr.String(), fabric.DialOptions{Name: "the server", Handler: &mover{t: t}})
	require.NoError(t, err)

	want := pattern(len(ours.data))
	copy(ours.data, want)
	grant := &fabric.Grant{Memory: ours.data}
	message := fabric.Message{Header: want[:16], Payload: want[:4000], Grants: []*fabric.Grant{grant}}
	moved := 0
	lend := func(writable bool) {
		grant.Writable = writable
		if err = peer.Send(ctx, message); err == nil {
			err = grant.Wait(ctx)
		}
		if err != nil {
			t.Fatal(err)
		}
		moved += len(ours.data)
	}
	pushAndPull := func() {
		lend(false)
		clear(ours.data)
		lend(true)
	}
	for range 3 {
		pushAndPull()
	}
	assert.Zero(t, testing.AllocsPerRun(10, pushAndPull))

	assert.Equal(t, want, ours.data)
	assert.Equal(t, int64(moved), server.Stats().Direct)
	assert.Zero(t, server.Stats().Streamed+client.Stats().Streamed)
	assert.Equal(t, 2, ours.registrations+theirs.registrations)
	assert.Equal(t, 2*(3<<20/4+len(ours.data)), pinned(t), "each side's reserve, and its buffer once")
}
