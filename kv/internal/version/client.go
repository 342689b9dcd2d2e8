package version

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/relay"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Client implements [Store] on a client of a job. It is safe for concurrent use.
type Client struct {
	*client.Client
	relay    *relay.Relay
	identify func() (process, host string)

	mu          sync.Mutex
	seen        map[string]uint64 // the highest version of each name
	unreachable string            // the last reader that could not be dialled
	retryAt     time.Time
}

// NewClient costs nothing until it is used. The caller calls Linger before it closes c.
func NewClient(c *client.Client) *Client {
	return &Client{Client: c, relay: relay.New(c.Process), seen: map[string]uint64{}, identify: sync.OnceValues(func() (string, string) {
		name, _ := os.Hostname() // The number alone still tells readers apart.
		return fmt.Sprint(name, ":", os.Getpid()), process.Host()
	})}
}

// Linger lets the readers that are fetching from this one finish, and frees what was kept for them.
func (c *Client) Linger() { c.relay.Close() }

func (c *Client) uses(match func(provider string) bool) bool {
	return slices.ContainsFunc(c.Peers(), func(p *fabric.Peer) bool { return match(p.Provider()) })
}

// remote reports whether some server is across a network.
func (c *Client) remote() bool {
	return c.uses(func(provider string) bool { return provider != "shm" })
}

// Consult implements [Store].
func (c *Client) Consult(ctx context.Context, q wire.Query) (wire.Answer, error) {
	if q.Process, q.Host = c.identify(); !c.remote() {
		q.Host = ""
	}
	c.mu.Lock()
	q.Has = c.seen[q.Name]
	c.mu.Unlock()
	return c.Client.Consult(ctx, q)
}

// Saw notes a version that this client has published or fetched.
func (c *Client) Saw(name string, number uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.seen[name] = max(c.seen[name], number)
}

// have tells the registrar. If that fails, the status is out of date until the next fetch.
func (c *Client) have(ctx context.Context, name string, number uint64) {
	c.Saw(name, number)
	ctx, cancel := context.WithTimeout(ctx, c.relay.Patience)
	defer cancel()
	if a, _ := c.Consult(ctx, wire.Query{Kind: wire.QueryHave, Name: name, After: number}); a.Followers == 0 {
		c.relay.ExpectNone(name)
	}
}

// Keys implements [Store].
func (c *Client) Keys(ctx context.Context, prefix string, exact bool) (_ []string, err error) {
	var scope client.Scope
	if exact {
		if scope.Snapshot, err = c.Snapshot(ctx); err != nil {
			return nil, err
		}
		defer c.Release(scope.Snapshot)
	}
	return c.Client.Keys(ctx, scope, prefix)
}

// Get implements [Store].
func (c *Client) Get(ctx context.Context, key string, size int64) ([]byte, error) {
	if size == 0 {
		info, err := c.Stat(ctx, client.Scope{}, key)
		if err != nil {
			return nil, err
		}
		size, _ = info.Size() // It is stored, and so valid.
	}
	t := text(key, make([]byte, size))
	h, err := c.StartPull(ctx, client.Scope{}, []tensor.Tensor{t})
	return t.Data, async.Finish(ctx, h, err)
}

// NewID implements [Store].
func (*Client) NewID() string { return rand.Text()[:wire.IDLength] }

// Begin implements [Store].
func (c *Client) Begin() Tx { return transaction{c.Client.Begin(), c.Client} }

type transaction struct {
	*client.Transaction
	client *client.Client
}

func (t transaction) StartSet(ctx context.Context, tensors ...tensor.Tensor) (async.Handle, error) {
	return t.client.StartPush(ctx, client.Scope{Tx: t.Transaction}, wire.FlagSet, tensors)
}

func (t transaction) Delete(ctx context.Context, keys []string) error {
	return t.client.Delete(ctx, client.Scope{Tx: t.Transaction}, keys)
}

func (c *Client) buffer(size int) relay.Buffer { return relay.Alloc(c.Pool, size) }

// joinChain has a transfer take its items from another reader, and offer them to the next. Whatever fails here, the servers have them too.
func (c *Client) joinChain(ctx context.Context, t *transfer, plan string) (end func()) {
	if !c.remote() || len(t.items) == 0 {
		return func() {}
	}
	// It listens where the servers already see it.
	local, _ := c.Peers()[wire.Registrar(c.Servers())].Addrs()
	q := wire.Query{Kind: wire.QuerySource, Name: t.name, After: t.Number, Plan: plan, Private: local.Addr().IsLoopback()}
	t.offer, q.Offer = c.relay.Offer(ctx, local.Addr(), t.name, plan, len(t.items))
	a, _ := c.Consult(ctx, q)
	t.offer.Expect(a.Followers)
	if a.Source.ID != "" {
		t.upstream = c.dial(ctx, a, plan)
	}
	return func() {
		t.offer.End()
		if t.upstream != nil {
			t.upstream.hangUp()
		}
	}
}

// redialAfter keeps a firewall from delaying every fetch.
const redialAfter = time.Minute

func (c *Client) dial(ctx context.Context, a wire.Answer, plan string) *upstream {
	c.mu.Lock()
	skip := c.unreachable == a.Source.ID && time.Now().Before(c.retryAt)
	c.mu.Unlock()
	if skip {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, c.relay.Patience)
	defer cancel()
	peer, hangUp, err := c.DialReader(ctx, a.Source)
	if err == nil {
		// When a reader stalls, all behind it do. Only the first of them should turn to the servers.
		return &upstream{peer, hangUp, plan, c.relay.Patience + time.Duration(a.Depth)*c.relay.Patience/8}
	}
	c.Logger.Debug("another reader could not be reached, so a version comes from the servers", "cause", err)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unreachable, c.retryAt = a.Source.ID, time.Now().Add(redialAfter)
	return nil
}
