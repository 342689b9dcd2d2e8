//go:build verbs && !race

package apitest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/mempool"
	"github.com/pinion-ps/pinion/providers/ibverbs"
)

const patience = 3 * time.Minute

// onCard runs the test again behind tools/guest/card.c, and is true in that run.
func onCard(t *testing.T, settings ...string) bool {
	if os.Getenv("LD_PRELOAD") != "" {
		return true
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(append(os.Environ(), settings...), "LD_PRELOAD="+filepath.Join(os.Getenv("PINION_TEST_BIN"), "card.so"))
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "PASS: "+t.Name())
	t.Logf("%s", out)
	return false
}

const (
	senders     = 64
	floodPool   = 2 << 20
	floodSize   = 32 << 10
	floodRounds = 10 * floodPool / floodSize / senders
)

// A flood is one side of a connection, whose senders all use it at once. Its pool
// holds only as many buffers as it has senders, and half are kept for what arrives.
type flood struct {
	pool     *mempool.Pool
	node     *fabric.Node
	peer     chan *fabric.Peer
	received atomic.Int64

	// These belong to the driver.
	landings []core.Buffer
	next     [senders]byte
}

func newFlood(t *testing.T, device string) *flood {
	f := &flood{peer: make(chan *fabric.Peer, 1)}
	var err error
	f.pool, err = mempool.New(mempool.Config{Limit: floodPool, Debug: true})
	require.NoError(t, err)
	f.node, err = fabric.New(fabric.Config{
		Allocator: f.pool, Providers: []core.Provider{ibverbs.New()}, Token: "test", Network: core.Network{Interface: device},
	})
	require.NoError(t, err)
	for range senders / 2 {
		b, err := f.pool.Alloc(floodSize)
		require.NoError(t, err)
		f.landings = append(f.landings, b)
	}
	t.Cleanup(func() {
		err := f.node.Close(context.Background())
		for _, b := range f.landings {
			err = errors.Join(err, b.Free())
		}
		assert.NoError(t, errors.Join(err, f.pool.Close()))
	})
	return f
}

func content(header []byte, n int) []byte { return bytes.Repeat(header, n/len(header)) }

func (*flood) Down(*fabric.Peer, error) {}

func (f *flood) Message(p *fabric.Peer, d *fabric.Delivery) {
	if len(d.Header) == 0 {
		f.peer <- p
		return
	}
	header, w, last := bytes.Clone(d.Header), d.Windows[0], len(f.landings)-1
	if header[1] != f.next[header[0]] || !bytes.Equal(d.Payload, content(header, len(d.Payload))) || last < 0 {
		p.Abort(fmt.Errorf("message %d of sender %d is out of turn, or has wrong bytes", header[1], header[0]))
		return
	}
	f.next[header[0]]++
	landing := f.landings[last]
	f.landings = f.landings[:last]
	done := func(err error) {
		if err == nil && bytes.Equal(landing.Bytes(), content(header, floodSize)) {
			f.received.Add(floodSize)
		}
		f.landings = append(f.landings, landing)
		w.Release()
	}
	if err := w.Fetch(&fabric.Transfer{Done: done}, landing.Bytes(), 0); err != nil {
		done(err)
	}
}

func (f *flood) send(ctx context.Context, p *fabric.Peer, sender, round byte) error {
	b, err := f.pool.AllocWait(ctx, floodSize)
	if err != nil {
		return err
	}
	header := []byte{sender, round}
	copy(b.Bytes(), content(header, floodSize))
	g := &fabric.Grant{Memory: b.Bytes()}
	if err = p.Send(ctx, fabric.Message{Header: header, Payload: content(header, 64*int(sender)), Grants: []*fabric.Grant{g}}); err == nil {
		err = g.Wait(ctx)
	}
	return errors.Join(err, b.Free())
}

func TestVerbsTheSmallestQueuesDoNotOverflow(t *testing.T) {
	if !onCard(t, "CARD_DEPTH=4") {
		return
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	sides := [2]*flood{newFlood(t, "rxe0"), newFlood(t, "rxe1")}
	addr, err := sides[1].node.Listen(ctx, "127.0.0.1:0", func(fabric.Caller) (fabric.Welcome, error) { return fabric.Welcome{Handler: sides[1]}, nil })
	require.NoError(t, err)
	run := func(meanwhile func(*fabric.Peer)) error {
		dialer, err := sides[0].node.Dial(ctx, addr.String(), fabric.DialOptions{Handler: sides[0]})
		require.NoError(t, err)
		require.NoError(t, dialer.Send(ctx, fabric.Message{}))
		var group errgroup.Group
		for i, p := range []*fabric.Peer{dialer, <-sides[1].peer} {
			for sender := range byte(senders) {
				group.Go(func() (err error) {
					for round := byte(0); round < floodRounds && err == nil; round++ {
						err = sides[i].send(ctx, p, sender, round)
					}
					return err
				})
			}
		}
		meanwhile(dialer)
		return group.Wait()
	}

	// The first connection is broken with its queues full.
	require.ErrorIs(t, run(func(p *fabric.Peer) {
		require.Eventually(t, func() bool { return sides[1].received.Load() > 0 }, patience, time.Millisecond)
		p.Abort(errors.New("the test breaks it"))
	}), core.ErrPeerLost)
	for _, f := range sides {
		reset := make(chan struct{})
		f.node.Run(func() { f.next = [senders]byte{}; f.received.Store(0); close(reset) })
		<-reset
	}

	require.NoError(t, run(func(*fabric.Peer) {}))
	for _, f := range sides {
		assert.Equal(t, int64(10*floodPool), f.received.Load())
		assert.Positive(t, f.pool.Stats().Waits)
		assert.Zero(t, f.node.Stats().Moves, "a move would hide an overflow")
	}
}
