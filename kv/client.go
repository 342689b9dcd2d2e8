package kv

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/control"
	"github.com/pinion-ps/pinion/kv/internal/version"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// A Client pushes to and pulls from a job's store. Its methods are safe for
// concurrent use. One client's pushes and pulls of a key take effect in the order in
// which they were started.
//
// If a connection breaks, calls on the store wait for it to be mended, and each is applied once.
type Client struct {
	memory
	client   *client.Client
	versions *version.Client

	tx       *client.Transaction // if it is a Transaction's
	together *together
}

// A Handle is a call or a response under way. Its Wait(ctx) must be called, once. That returns when the
// call has finished, or ctx has ended and the call has been cancelled. Either way the caller's own memory
// is then out of the peers' reach. So is pool memory, unless the error matches [core.ErrQuarantined].
//
// Its Await(ctx) reports whether Wait would return at once. It waits for that until ctx ends, and cancels nothing.
type Handle = async.Handle

// A RollbackError says that a server with [DurabilityCheckpoint] was lost, and that at Time all went back to the checkpoint Version. Every write since
// then is lost. The calls on the store that were under way fail with it, or else the next one does. Later calls work.
type RollbackError = client.RollbackError

// Visit connects to a job as a plain client, which takes no worker's rank. It returns once all servers are there.
func Visit(ctx context.Context, cfg Config) (*Client, error) {
	cfg.Rank, cfg.Launch = nil, nil
	return connect(ctx, cfg, wire.Client, false)
}

// connect makes connections that pin nothing if it is told that they are for little.
func connect(ctx context.Context, cfg Config, role wire.Role, little bool) (*Client, error) {
	p, err := cfg.newProcess(ctx, role)
	if err != nil {
		return nil, err
	}
	c := client.New(control.NewMember(p, cfg.job(), wire.MemberState{}), cfg.RoundTimeout)
	c.Control = little
	if err = cfg.watch(p, c.Sample); err == nil {
		err = c.Join(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return &Client{memory: memory{p.Pool}, client: c, versions: version.NewClient(c), together: new(together)}, nil
}

// Close leaves the job. Calls that have not finished fail. Readers that are fetching a version through this one get a moment to finish.
func (c *Client) Close() error {
	c.versions.Linger()
	return c.client.Close()
}

// Retry calls attempt until its error does not match [ErrAgain], for the peer timeout. It sees a [Transaction] or a [Snapshot] through a server's restart.
func (c *Client) Retry(ctx context.Context, attempt func() error) error {
	return c.client.Retry(ctx, attempt)
}

// Servers is how many servers the job has.
func (c *Client) Servers() int { return c.client.Servers() }

// Stats is a process's use of memory and of its providers.
type Stats struct {
	// Providers names those in use, sorted, each once.
	Providers []string

	// Rails is the most links that the transfers with one server are spread over.
	Rails int

	Pool      mempool.Stats
	Transport fabric.Stats
}

// Stats returns the client's present state.
func (c *Client) Stats() Stats {
	stats := Stats{Pool: c.pool.Stats(), Transport: c.client.Node.Stats()}
	for _, peer := range c.client.Peers() {
		stats.Providers, stats.Rails = append(stats.Providers, peer.Provider()), max(stats.Rails, peer.Rails())
	}
	slices.Sort(stats.Providers)
	stats.Providers = slices.Compact(stats.Providers)
	return stats
}

// A PushMode says what a push does to the stored value.
type PushMode uint8

const (
	// Add adds to the stored value. A key that is new takes the pushed one.
	Add PushMode = iota

	// Set replaces the stored value. The type and shape must still be the same.
	Set

	// Reset is Set that also clears the optimiser's state. It is only for rows.
	Reset
)

func (m PushMode) flags() (wire.Flags, error) {
	if m > Set {
		return 0, core.Errorf(core.ErrInvalid, "%d is not a push mode of tensors", m)
	}
	return wire.Flags(m) * wire.FlagSet, nil
}

// Push is [Client.StartPush] and then Wait.
func (c *Client) Push(ctx context.Context, mode PushMode, tensors ...Tensor) error {
	h, err := c.StartPush(ctx, mode, tensors...)
	return async.Finish(ctx, h, err)
}

// StartPush starts adding tensors to the store, or setting them. Their memory must
// stay unchanged until Wait has returned. All are pushed or none is. If Wait
// fails, none was, unless its error matches [ErrPartial].
func (c *Client) StartPush(ctx context.Context, mode PushMode, tensors ...Tensor) (Handle, error) {
	scope, h := c.scope(), Handle{}
	flags, err := mode.flags()
	if err == nil {
		h, err = c.client.StartPush(ctx, scope, flags, tensors)
	}
	return h, wrote(scope, err)
}

// CheckPush returns the error that a push of such tensors would get for differing
// from the stored keys. It spares a caller who pushes in several calls the work of the first ones.
func (c *Client) CheckPush(ctx context.Context, mode PushMode, infos ...Info) error {
	flags, err := mode.flags()
	if err != nil {
		return err
	}
	return c.client.CheckPush(ctx, flags, infos)
}

// Pull is [Client.StartPull] and then Wait.
func (c *Client) Pull(ctx context.Context, tensors ...Tensor) error {
	h, err := c.StartPull(ctx, tensors...)
	return async.Finish(ctx, h, err)
}

// StartPull starts reading stored values into tensors, which must have the stored
// types and shapes. Their memory must be left alone until Wait has returned.
// They get the values as of one commit, which has every write that was acknowledged before.
func (c *Client) StartPull(ctx context.Context, tensors ...Tensor) (Handle, error) {
	return c.client.StartPull(ctx, c.scope(), tensors)
}

// Stat returns the type and shape of a stored tensor.
func (c *Client) Stat(ctx context.Context, key string) (Info, error) {
	return c.client.Stat(ctx, c.scope(), key)
}

// List returns every stored tensor, sorted by key. [Client.Tables] gives the tables.
func (c *Client) List(ctx context.Context) ([]Info, error) { return c.client.List(ctx, c.scope()) }

// Delete removes tensors and tables, with their optimisers' state. A key that is not stored is no error.
func (c *Client) Delete(ctx context.Context, keys ...string) error {
	scope := c.scope()
	return wrote(scope, c.client.Delete(ctx, scope, keys))
}

// A Checkpoint is one that is whole on disk.
type Checkpoint struct {
	Version uint64
	Bytes   int64 // that were written for it, by all servers
}

// Checkpoint has the servers save the store, while the job goes on. It holds every write that had
// finished before the call. If ctx ends first, the checkpoint may still be made.
func (c *Client) Checkpoint(ctx context.Context) (Checkpoint, error) {
	o, err := c.client.Checkpoint(ctx)
	return Checkpoint{o.Checkpoint.Version, o.Bytes}, err
}

// Origin gives the checkpoint from which the servers last began, and when. After a [RollbackError] it says the same.
func (c *Client) Origin() (version uint64, at time.Time) {
	origin := c.client.Origin()
	return origin.Version, origin.When()
}
