package kv

import (
	"context"
	"errors"
	"fmt"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// flushEvery is how many tensors are announced in one go. It bounds the backlog of
// a call with many keys, and lets the servers start on the first ones.
const flushEvery = 256

// A Handle is a call under way. Wait must be called on it, once.
type Handle struct {
	call       *call
	generation uint64
}

// A call is the requests of one Start. It is guarded by the client's mutex.
type call struct {
	client     *Client
	generation uint64
	op         wire.Op
	tensors    int
	requests   []*request // those of one tensor are neighbours
	pending    int
	signal     fabric.Signal

	err         error
	refused     bool // err is a server's answer
	quarantined bool
}

// Wait returns when the call has finished, or ctx has ended and the call has been
// cancelled. Either way the caller's own memory is then out of the servers' reach.
// So is pool memory, unless the error matches [core.ErrQuarantined].
func (h Handle) Wait(ctx context.Context) error {
	k := h.call
	if k == nil {
		return core.Errorf(core.ErrInvalid, "this handle is not from a call that started")
	}
	c := k.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if k.generation != h.generation {
		return core.Errorf(core.ErrInvalid, "this handle has already been waited for")
	}
	k.generation++
	err := k.await(ctx)
	k.recycle()
	return err
}

// await is called with the mutex held, and drops it while it waits.
func (k *call) await(ctx context.Context) error {
	c := k.client
	for k.pending > 0 {
		c.mu.Unlock()
		err := c.node.Wait(ctx, &k.signal)
		c.mu.Lock()
		if err != nil && k.pending > 0 {
			k.cancel(k.interrupted(err))
		}
	}
	err := k.err
	if err != nil && k.op == wire.Push && (len(k.requests) > 1 || !k.refused) {
		err = errors.Join(err, ErrPartial)
	}
	if k.quarantined {
		err = errors.Join(err, core.ErrQuarantined)
	}
	return err
}

// interrupted says what a call was waiting for when its context ended.
func (k *call) interrupted(why error) error {
	for _, r := range k.requests {
		if r.open && k.op <= wire.Round {
			return fmt.Errorf("waiting for %v on key %s: %w", r.server.peer, wire.Quote(r.key), why)
		}
	}
	return why
}

// Everything below is called with the client's mutex held, unless it takes it.

// newCall returns a call that counts as pending until it is sealed.
func (c *Client) newCall(op wire.Op, tensors int) (*call, error) {
	if c.inFlight+tensors > MaxInFlight {
		return nil, core.Errorf(core.ErrLimit, "a call of %d tensors, with %d already in flight, is over the limit of %d", tensors, c.inFlight, MaxInFlight).
			Fix("split the call, and wait for earlier ones")
	}
	c.inFlight += tensors
	k := reuse(&c.calls)
	k.client, k.op, k.tensors, k.pending, k.err, k.refused, k.quarantined = c, op, tensors, 1, nil, false, false
	return k, nil
}

func reuse[T any](free *[]*T) *T {
	last := len(*free) - 1
	if last < 0 {
		return new(T)
	}
	item := (*free)[last]
	*free = (*free)[:last]
	return item
}

func (k *call) recycle() {
	c := k.client
	for _, r := range k.requests {
		r.src.Memory, r.dst.Memory, r.result = nil, nil, nil
	}
	c.requests = append(c.requests, k.requests...)
	k.requests = k.requests[:0]
	c.inFlight -= k.tensors
	c.calls = append(c.calls, k)
}

// flush sends what has been posted, with the mutex dropped. A connection that has
// failed reports through Down, and a context that has ended through Wait.
func (c *Client) flush(ctx context.Context) {
	for _, s := range c.servers {
		if s.posted {
			s.posted = false
			c.mu.Unlock()
			_ = s.peer.Flush(ctx)
			c.mu.Lock()
		}
	}
}

// seal says that all of a call's requests have been posted, or have failed to be.
func (k *call) seal(ctx context.Context) {
	k.client.flush(ctx)
	if k.err != nil && !k.refused {
		k.cancel(k.err)
	}
	k.pending--
}

// start takes the mutex, and announces tensors that have been checked.
func (c *Client) start(ctx context.Context, op wire.Op, flags uint8, in, out []Tensor) (Handle, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	count := max(len(in), len(out))
	if op == wire.Round && len(c.rounds)+count > MaxKeys {
		return Handle{}, core.Errorf(core.ErrLimit, "this worker's rounds have used nearly %d keys, which is the limit", MaxKeys).
			Fix("use the same keys from one step to the next")
	}
	k, err := c.newCall(op, count)
	if err != nil {
		return Handle{}, err
	}
	for i := range count {
		var t *Tensor
		var src, dst []byte
		if op != wire.Push {
			t, dst = &out[i], out[i].Data
		}
		if op != wire.Pull {
			t, src = &in[i], in[i].Data
		}
		k.announce(t, flags, src, dst)
		if i%flushEvery == flushEvery-1 {
			c.flush(ctx)
		}
	}
	k.seal(ctx)
	return Handle{k, k.generation}, nil
}

// announce sends a request to each server that has a part of t.
func (k *call) announce(t *Tensor, flags uint8, src, dst []byte) {
	c := k.client
	size, _ := t.DType.Size(t.Shape)
	header := wire.Request{Op: k.op, Flags: flags, Offset: t.offset, Length: int64(len(t.Data)), Spec: t.spec()}
	if k.op == wire.Round {
		count := c.rounds[t.Key]
		if count == nil {
			count = new(uint64)
			c.rounds[t.Key] = count
		}
		header.Seq = *count
		*count++
	}
	layout := wire.NewLayout(t.Key, size, len(c.servers))
	first := len(k.requests)
	for rank, s := range c.servers {
		// The home hears of every round, so that it can compare all workers' tensors.
		home := rank == layout.Home && (size == 0 || k.op == wire.Round)
		if home || layout.First(rank, t.offset) < t.offset+header.Length {
			s.lend(k.newRequest(s, t.Key, first), header, size, src, dst)
		}
	}
}

func (k *call) newRequest(s *connection, key string, first int) *request {
	r := reuse(&k.client.requests)
	r.call, r.server, r.key, r.first = k, s, key, first
	k.requests = append(k.requests, r)
	return r
}

// siblings returns the requests for the same tensor as r.
func (k *call) siblings(r *request) []*request {
	end := r.first
	for end < len(k.requests) && k.requests[end].first == r.first {
		end++
	}
	return k.requests[r.first:end]
}

// cancel fails the call for a cause on this side, and gives up all that is left of it.
func (k *call) cancel(err error) {
	if k.err == nil {
		k.err = err
	}
	if k.op == wire.Round {
		kind := ErrAbandoned
		if errors.Is(err, core.ErrPeerLost) {
			kind = core.ErrPeerLost
		}
		err = core.Errorf(kind, "worker %d gave up the round: %s", k.client.welcome.Rank, err.Error())
	}
	k.giveUp(k.requests, wire.Fail(err))
}

// refuse fails the call with a server's answer, and gives up the rest of that tensor.
func (k *call) refuse(r *request, f *wire.Failure) {
	if k.err == nil {
		k.err, k.refused = f.Err(), true
	}
	k.giveUp(k.siblings(r), f)
}

// giveUp tells the servers why, which they pass on to the other workers of a round.
func (k *call) giveUp(requests []*request, f *wire.Failure) {
	why := append([]byte{byte(f.Code)}, f.Text...)
	for _, r := range requests {
		if r.open {
			r.server.cancel(r, why)
			k.close(r)
		}
	}
}

// close takes a request's memory back, and counts it as finished.
func (k *call) close(r *request) {
	r.open = false
	if r.src.Memory != nil && r.src.Revoke() {
		k.quarantined = true
	}
	if r.dst.Memory != nil && r.dst.Revoke() {
		k.quarantined = true
	}
	if k.pending--; k.pending == 0 {
		k.signal.Fire()
	}
}
