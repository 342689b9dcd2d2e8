package client

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/session"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Scope says what a call on the store is part of. The zero Scope makes it a transaction of its own.
type Scope struct {
	Tx       *Transaction
	Snapshot uint64
}

// A Transaction is made of several calls, each of which ends when the servers have staged it. The client keeps
// no copy of those, so it fails where one call would be tried again. Its methods take the mutex.
type Transaction struct {
	transaction
	written map[string]struct{}
	fenced  int  // calls that wait for their GPU
	sealed  bool // it takes no more calls
}

var (
	errEnded   = core.Errorf(core.ErrInvalid, "the transaction has already been committed or aborted")
	errAborted = core.Errorf(core.ErrInvalid, "the transaction was aborted")
)

// Begin starts a transaction, which the caller commits or aborts.
func (c *Client) Begin() *Transaction {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := &Transaction{written: map[string]struct{}{}}
	if t.client, t.failure = c, c.checkSlots(); t.failure != nil {
		return t
	}
	t.begin(c, true)
	t.explicit, t.wide, t.plan.Solo, t.age = true, true, len(c.servers) == 1, t.age&^ordinary
	t.start()
	return t
}

// Spoil fails the transaction, which may be nil, because one of its calls could not start.
func (t *Transaction) Spoil(why error) {
	if t == nil {
		return
	}
	t.client.mu.Lock()
	defer t.client.mu.Unlock()
	if !t.sealed {
		t.stop(why)
		t.client.push()
	}
}

// Abort does nothing once Commit has been called.
func (t *Transaction) Abort() { t.Spoil(errAborted) }

// Commit first waits for the transaction's calls.
func (t *Transaction) Commit(ctx context.Context) error {
	c := t.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if t.sealed {
		return errEnded
	}
	t.sealed = true
	err := c.pollUntil(ctx, func() bool { return t.fenced == 0 })
	if err = errors.Join(err, context.Cause(ctx)); err != nil {
		t.stop(err)
		c.push()
	}
	if t.stage == txOver {
		return c.reported(t.failure)
	}
	k, _ := c.newCall(wire.Commit, 0) // It adds nothing to what is in flight, and so cannot fail.
	defer k.recycle()
	k.tx, t.call, k.holder.Keys = &t.transaction, k, slices.Collect(maps.Keys(t.written))
	k.order(true)
	c.push()
	k.seal()
	return k.finish(ctx)
}

// pollUntil is for the rare waits that no signal ends. It drops the mutex meanwhile.
func (c *Client) pollUntil(ctx context.Context, done func() bool) (err error) {
	for pauses := session.Redial(); err == nil && !done(); {
		c.mu.Unlock()
		err = pauses.Sleep(ctx)
		c.mu.Lock()
	}
	return err
}

// admitTo checks a call against the transaction that it is made through, which may be nil. It may drop the mutex.
func (c *Client) admitTo(ctx context.Context, t *Transaction, op wire.Op, keys []string) error {
	switch {
	case t == nil:
		return nil
	case !op.Writes():
		for _, key := range keys {
			if _, written := t.written[key]; written && t.stage != txOver {
				return core.Errorf(core.ErrInvalid, "key %s has a write in this transaction, which no pull can see yet", wire.Quote(key)).Fix("pull it after the commit")
			}
		}
		return nil
	}
	away := func(s *connection) bool { return s.attempt == nil && s.session.Err() == nil }
	switch err := c.pollUntil(ctx, func() bool { return t.stage == txOver || !slices.ContainsFunc(c.servers, away) }); {
	case err != nil:
		return err
	case t.failure != nil:
		return c.reported(t.failure)
	case t.sealed:
		return errEnded
	}
	for _, key := range keys {
		t.written[key] = struct{}{}
	}
	return nil
}

// stageIn sends a call's requests as part of a Transaction.
func (k *call) stageIn(t *transaction) {
	for _, r := range k.requests {
		if t.Gathering() {
			t.send(r, false)
		} else {
			k.err = cmp.Or(k.err, t.failure, errors.Join(cmp.Or(t.refusal, commit.ErrAborted), errNothingApplied))
		}
	}
}

// Snapshot takes one of the whole store, and returns its name. The caller releases it.
func (c *Client) Snapshot(ctx context.Context) (uint64, error) {
	name := c.newHold()
	l := checkpoint.Leader{Servers: len(c.servers), Ask: func(ctx context.Context, rank int, order wire.Order) (wire.Outcome, error) {
		return Admin{c.servers[rank]}.Order(ctx, order)
	}}
	_, _, err := l.Snapshot(ctx, name)
	if err != nil {
		c.Release(name)
	}
	return name, err
}

// newHold returns a name for one.
func (c *Client) newHold() uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.seq++
	return c.seq
}

// leastTries is how often Retry calls its function, if that takes longer than the peer timeout.
const leastTries = 3

// Retry calls attempt until its error does not match [wire.ErrAgain], for the peer timeout.
func (c *Client) Retry(ctx context.Context, attempt func() error) error {
	var deadline time.Time
	for pauses, tries := (backoff.Backoff{Min: time.Millisecond, Max: time.Second}), 1; ; tries++ {
		err := attempt()
		if tries == 1 {
			deadline = time.Now().Add(c.PeerTimeout)
		}
		if !errors.Is(err, wire.ErrAgain) || errors.Is(err, wire.ErrPartial) || tries >= leastTries && time.Now().After(deadline) || pauses.Sleep(ctx) != nil {
			return err
		}
	}
}

// Release ends a snapshot. It does not wait for the servers.
func (c *Client) Release(snapshot uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.servers {
		s.queue(wire.Request{Op: wire.Release, Stamp: wire.Stamp(snapshot)}, "", nil)
	}
	c.push()
}
