// Package client makes calls to a job's servers, and sees them through broken connections.
//
// A call is one or more requests, each to one server. To follow a push:
//
//  1. [Client.StartPush] checks the tensors. One that a GPU is still producing waits in a [tensor.FenceQueue].
//  2. The call waits for the client's earlier calls on its keys, and becomes a transaction; see package commit.
//  3. Each server that has a part of a tensor is sent a request. A small tensor travels inside it.
//     A large one is lent under a grant, and the server fetches its parts when it has room for them.
//  4. The caller's goroutine polls the links in Wait until the transaction has ended.
//
// If a connection breaks, package session decides which requests are sent again, and package commit which transactions.
// One mutex guards a client, with all its connections, calls and requests.
package client

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/membership"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// parallelDials is how many servers are dialled at once.
const parallelDials = 8

// A Client is a worker's or a plain client's side of a job. Its exported methods are safe for
// concurrent use. The others are called with the mutex held, unless they say that they take it.
type Client struct {
	*process.Process
	Member *control.Member // nil in an [Admin]

	// Placement is set by Join.
	Placement wire.Placement

	// Control, if set before Join, keeps the connections on TCP, where they pin nothing.
	Control bool

	roundTimeout time.Duration

	mu       sync.Mutex
	servers  []*connection
	away     int // how many of those are not up
	inFlight int // tensors
	fenced   tensor.FenceQueue

	origin   wire.Origin
	rollback error // that no call has reported yet

	// storeLost is set if a store that the client has used has gone with the scheduler, which alone could have told what was lost.
	usedStore, storeLost bool

	generation  generation
	lastRound   time.Duration        // when one last ended, on [wire.Clock]
	spoiled     map[uintptr]struct{} // the inputs that failed rounds have overwritten
	spoiledOnce atomic.Bool
	overlaps    tensor.Overlaps

	id           uint64        // names it to the servers
	epoch        time.Duration // makes [wire.Clock] the time of day, by which the servers compare the ages of transactions
	seq          uint64
	slots        uint32
	freeSlots    []uint32
	transactions container.Queue[transaction]
	locks        commit.Locks // keep its calls on each key in order
	prompt       bool         // a call has begun that needs this side to answer before it can end

	calls     container.FreeList[call]
	requests  container.FreeList[request]
	lentMarks container.FreeList[lentMarks]
	grants    []*fabric.Grant
}

// New returns a client that has yet to join. It owns the member's process from now on.
// A roundTimeout, if set, limits each wait for a round.
func New(member *control.Member, roundTimeout time.Duration) *Client {
	c := &Client{Process: member.Process, Member: member, roundTimeout: roundTimeout, id: core.NewID(), epoch: time.Duration(time.Now().UnixNano()) - wire.Clock()}
	c.fenced.Mutex = &c.mu
	return c
}

// Join returns when the client has its place in the job, and has reached every server.
func (c *Client) Join(ctx context.Context) error {
	deadline := time.Now().Add(c.Member.JoinTimeout)
	if err := c.Member.Dial(ctx, deadline, nil); err != nil {
		return err
	}
	c.Member.Start("")
	if err := c.Member.Join(ctx, deadline, func(m *membership.Member) bool { return m.Placement != nil && m.Servers != nil }); err != nil {
		return err
	}
	view := c.Member.View()
	c.Node.Expect(len(view.Servers.List))
	if c.Role == wire.Worker { // A plain client cannot tell how many others there are.
		c.Node.SetProcesses(view.Placement.Size.Workers + len(view.Servers.List))
	}
	c.mu.Lock()
	c.Placement = *view.Placement
	for rank := range view.Servers.List {
		c.addServer(rank).session.Grace = c.PeerTimeout
	}
	c.mu.Unlock()
	dials, ctx := errgroup.WithContext(ctx)
	dials.SetLimit(parallelDials)
	for _, s := range c.servers {
		dials.Go(func() error { return s.join(ctx, deadline) })
	}
	if err := dials.Wait(); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.enterGeneration()
	c.rollback = nil
	return nil
}

// Sample adds the client's readiness.
func (c *Client) Sample(_ context.Context, sample *process.Sample) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.origin == (wire.Origin{}) {
		sample.NotReady = errors.New("it has not joined the job yet")
	} else if c.away > 0 {
		sample.NotReady = fmt.Errorf("%d of its servers are away", c.away)
	}
}

// Close leaves the job. Calls that have not finished fail.
func (c *Client) Close() error {
	c.linger()
	err := c.Stop()
	c.Member.Close()
	c.fenced.Close()
	return errors.Join(err, c.ClosePool())
}

// Servers is how many servers the job has.
func (c *Client) Servers() int { return len(c.servers) }

// Peers returns the latest connection to each server.
func (c *Client) Peers() (peers []*fabric.Peer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.servers {
		peers = append(peers, s.peer)
	}
	return peers
}

// Origin is that of the store which the client last reached.
func (c *Client) Origin() wire.Origin {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.origin
}

// HasAllServers reports whether every connection is up.
func (c *Client) HasAllServers() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.away == 0
}

func (c *Client) home(key string) *connection { return c.servers[wire.Home(key, len(c.servers))] }
