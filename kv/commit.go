package kv

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/client"
)

// A Transaction makes several writes one commit. Each push, step or delete through its Client ends when the servers have
// taken it in, after which its memory is the caller's again. Nobody sees any of them until Commit, and if one fails, all do.
//
// Reads through it see the store without its writes, and a pull of a key that it has written is refused.
// The servers need memory for all of it beside what they store. If a connection breaks before the commit, it fails.
type Transaction struct{ *Client }

// Begin starts a transaction, which the caller commits or aborts. The client's own calls are no part of it.
func (c *Client) Begin() *Transaction {
	view := *c
	view.tx = c.client.Begin()
	return &Transaction{&view}
}

// Commit waits for the transaction's calls, and applies them in the order in which they started.
// If it fails, none was applied, unless its error matches [ErrPartial].
func (t *Transaction) Commit(ctx context.Context) error { return t.tx.Commit(ctx) }

// Abort drops the transaction. Once Commit has been called, it does nothing.
func (t *Transaction) Abort() { t.tx.Abort() }

type together struct {
	mu    sync.Mutex
	depth int
	tx    atomic.Pointer[client.Transaction]
}

// Together makes all writes that this client starts before end is called one [Transaction], on whatever goroutine.
// end commits it, and its error must be checked. Calls of Together that overlap share one commit, which the last end makes.
// [Client.Begin] leaves the client's other calls alone, and can abort.
func (c *Client) Together() (end func() error) {
	t := c.together
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.depth++; t.depth == 1 {
		t.tx.Store(c.client.Begin())
	}
	return sync.OnceValue(func() error {
		var last *client.Transaction
		t.mu.Lock()
		if t.depth--; t.depth == 0 {
			last = t.tx.Swap(nil)
		}
		t.mu.Unlock()
		if last == nil {
			return nil
		}
		return last.Commit(context.Background()) // The peer timeout bounds each of its waits.
	})
}

func (c *Client) scope() client.Scope {
	if c.tx != nil {
		return client.Scope{Tx: c.tx}
	}
	return client.Scope{Tx: c.together.tx.Load()}
}

// wrote fails the transaction of a write that could not start.
func wrote(scope client.Scope, err error) error {
	if err != nil {
		scope.Tx.Spoil(err)
	}
	return err
}

// A Snapshot is the stored tensors as of one commit, for a reader that needs several calls. Writers do not wait for it.
// The servers keep the old values of what changes meanwhile. If they need that memory for longer than half the peer
// timeout, or lose the client, the snapshot's calls fail.
type Snapshot struct {
	client *client.Client
	scope  client.Scope
}

// Snapshot takes one that has every write which was acknowledged before the call. The caller releases it.
func (c *Client) Snapshot(ctx context.Context) (*Snapshot, error) {
	name, err := c.client.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	return &Snapshot{c.client, client.Scope{Snapshot: name}}, nil
}

// Release lets the servers drop the old values.
func (s *Snapshot) Release() { s.client.Release(s.scope.Snapshot) }

// Pull is [Snapshot.StartPull] and then Wait.
func (s *Snapshot) Pull(ctx context.Context, tensors ...Tensor) error {
	h, err := s.StartPull(ctx, tensors...)
	return async.Finish(ctx, h, err)
}

// StartPull is as [Client.StartPull].
func (s *Snapshot) StartPull(ctx context.Context, tensors ...Tensor) (Handle, error) {
	return s.client.StartPull(ctx, s.scope, tensors)
}

// Stat is as [Client.Stat].
func (s *Snapshot) Stat(ctx context.Context, key string) (Info, error) {
	return s.client.Stat(ctx, s.scope, key)
}

// List is as [Client.List].
func (s *Snapshot) List(ctx context.Context) ([]Info, error) { return s.client.List(ctx, s.scope) }
