package fabric

import (
	"bytes"
	"context"
	"encoding/binary"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/pinion-ps/pinion/core/internal/testmem"
)

// These tests cover what comes before and around a link. Package providertest,
// which every provider runs, covers messages, grants and transfers.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var le = binary.LittleEndian

type testNode struct {
	*Node
	t      testing.TB
	addr   string
	memory *testmem.Allocator
	log    lockedBuffer
}

// startNode returns a node that listens, and sends every message back.
func startNode(t testing.TB, cfg Config) *testNode {
	memory, err := testmem.New(16 << 20)
	require.NoError(t, err)
	n := &testNode{t: t, memory: memory}
	cfg.Allocator, cfg.Logger = memory, slog.New(slog.NewTextHandler(&n.log, nil))
	if cfg.Token == "" {
		cfg.Token = "test"
	}
	n.Node, err = New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		require.NoError(t, n.Close(ctx))
		require.Zero(t, memory.Counts().Holds)
		require.NoError(t, memory.Close())
	})
	addr, err := n.Listen(context.Background(), "127.0.0.1:0", func(Caller) (Welcome, error) { return Welcome{Handler: echo{}}, nil })
	require.NoError(t, err)
	n.addr = addr.String()
	return n
}

type echo struct{}

func (echo) Down(*Peer, error) {}

func (echo) Message(p *Peer, d *Delivery) { _ = p.Post(Message{Header: d.Header}) }

// headers passes on the header of each message.
type headers chan string

func (headers) Down(*Peer, error) {}

func (h headers) Message(_ *Peer, d *Delivery) { h <- string(d.Header) }

func (n *testNode) dial(addr string) (*Peer, error) {
	return n.Dial(context.Background(), addr, DialOptions{Handler: make(headers, 1), Name: "the other"})
}

func (n *testNode) requireEcho(p *Peer) {
	n.t.Helper()
	require.NoError(n.t, p.Send(context.Background(), Message{Header: []byte("hello")}))
	select {
	case got := <-p.handler.(headers):
		require.Equal(n.t, "hello", got)
	case <-time.After(time.Minute):
		require.Fail(n.t, "no echo", "%v", p.Err())
	}
}

func (n *testNode) connect(to *testNode) *Peer {
	n.t.Helper()
	p, err := n.dial(to.addr)
	require.NoError(n.t, err)
	n.requireEcho(p)
	return p
}

type lockedBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}
