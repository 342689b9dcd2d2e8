package fabric

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/handshake"
	"github.com/pinion-ps/pinion/core/internal/testnet"
)

// A gate holds up each connection that its node is making, until it is opened.
type gate struct {
	core.Provider
	core.Endpoint
	held atomic.Int64
	open chan struct{}
}

func (g *gate) Open(env core.Env) (_ core.Endpoint, err error) {
	g.Endpoint, err = g.Provider.Open(env)
	return g, err
}

func (g *gate) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	g.held.Add(1)
	<-g.open
	return g.Endpoint.Connect(ctx, m)
}

func TestCallersWaitInLine(t *testing.T) {
	t.Parallel()
	network := new(testnet.Network)
	g := &gate{Provider: network, open: make(chan struct{})}
	server := startNode(t, Config{Providers: []core.Provider{g}, PeerTimeout: time.Hour})
	client := startNode(t, Config{Providers: []core.Provider{network}, PeerTimeout: time.Hour})
	var callers sync.WaitGroup
	for range 2 * handshake.MaxAdmitted {
		callers.Go(func() {
			_, err := client.dial(server.addr)
			assert.NoError(t, err)
		})
	}
	require.Eventually(t, func() bool { return g.held.Load() >= handshake.MaxAdmitted }, time.Minute, time.Millisecond)

	// A connection that needs no link does not wait, and one that gives up leaves the line.
	p, err := client.Dial(t.Context(), server.addr, DialOptions{Handler: make(headers, 1), Control: true})
	require.NoError(t, err)
	client.requireEcho(p)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err = client.Dial(ctx, server.addr, DialOptions{Handler: make(headers, 1)})
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.Equal(t, int64(handshake.MaxAdmitted), g.held.Load())

	close(g.open)
	callers.Wait()
	client.connect(server)
}
