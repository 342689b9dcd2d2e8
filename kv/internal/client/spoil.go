package client

import (
	"context"
	"errors"
	"fmt"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// An OverwrittenError is documented in package kv.
type OverwrittenError struct {
	Keys []string
	Err  error
}

func (e *OverwrittenError) Error() string {
	names := make([]string, len(e.Keys))
	for i, key := range e.Keys {
		names[i] = wire.Quote(key)
	}
	return fmt.Sprintf("%v\nthe input of %s has been overwritten: compute it again before you repeat the call", e.Err, wire.Some(names))
}

func (e *OverwrittenError) Unwrap() error { return e.Err }

// spoil follows a round's call that has failed. It marks the inputs that the call has overwritten, wholly or in part, and says so.
func (k *call) spoil(failure error) error {
	c, first := k.client, -1
	var keys []string
	for _, r := range k.requests {
		if r.first == first || !r.inPlace() || !r.touched && len(r.landed) == 0 || k.copies.Has(r.to) {
			continue
		}
		first, keys = r.first, append(keys, r.key)
		if len(c.spoiled) >= wire.MaxRequests || c.spoiled == nil {
			c.spoiled = map[uintptr]struct{}{}
		}
		c.spoiled[tensor.Address(r.to)] = struct{}{}
		c.spoiledOnce.Store(true)
		if err := tensor.Spoil(r.gpu, r.to); err != nil {
			failure = errors.Join(failure, err)
		}
	}
	if keys == nil {
		return failure
	}
	return &OverwrittenError{keys, failure}
}

// refuseSpoiled fails if a round's input is what such a call has left. It takes the mutex.
func (c *Client) refuseSpoiled(ctx context.Context, w *work) error {
	var known []int
	if c.spoiledOnce.Load() {
		c.mu.Lock()
		for i := range w.in {
			if _, was := c.spoiled[tensor.Address(w.in[i].Data)]; was {
				known = append(known, i)
			}
		}
		c.mu.Unlock()
	}
	refusal := func(t *tensor.Tensor) error {
		return core.Errorf(core.ErrInvalid, "the input of key %s was overwritten by a round that failed", wire.Quote(t.Key)).
			Fix("compute the input again, or give the round a separate output, which leaves it alone")
	}
	for _, i := range known {
		t := &w.in[i]
		gpu, err := tensor.Await(ctx, c.Pool, t)
		if err != nil {
			return err
		}
		if spoiled, err := tensor.Spoiled(gpu, t.Data); spoiled || err != nil {
			return errors.Join(err, refusal(t))
		}
		c.mu.Lock()
		delete(c.spoiled, tensor.Address(t.Data))
		c.mu.Unlock()
	}
	for i := 0; !w.onGPU && i < len(w.in); i++ { // It may be a copy, or come from another worker of this process.
		if t := &w.in[i]; (tensor.Same(t.Data, w.out[i].Data) || c.spoiledOnce.Load()) && tensor.StartsSpoiled(t.Data) {
			return refusal(t)
		}
	}
	return nil
}
