package client

import (
	"context"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// This file has the requests that package version needs beside those on tensors. Its methods take the mutex.

// Consult asks the registrar.
func (c *Client) Consult(ctx context.Context, q wire.Query) (a wire.Answer, err error) {
	err = Admin{c.servers[wire.Registrar(len(c.servers))]}.ask(ctx, wire.Consult, wire.JSON(q), &a)
	return a, err
}

// Keys lists those of versions that have a prefix.
func (c *Client) Keys(ctx context.Context, scope Scope, prefix string) (keys []string, err error) {
	err = c.readTensors(ctx, scope.reads(), prefix, func(entries []wire.Entry) {
		for _, e := range entries {
			keys = append(keys, e.Key)
		}
	})
	return keys, err
}

// Hold has every server keep the versions whose keys have these prefixes, and returns a name for Release.
func (c *Client) Hold(ctx context.Context, prefixes []string) (uint64, error) {
	order := wire.Order{Step: wire.StepKeep, Hold: c.newHold()}
	for _, prefix := range prefixes {
		order.Prefixes = append(order.Prefixes, []byte(prefix))
	}
	questions, payload := make([]question, len(c.servers)), wire.JSON(order)
	for rank, s := range c.servers {
		questions[rank] = question{server: s, payload: payload}
	}
	_, err := c.lookUp(ctx, wire.Command, questions...)
	if err != nil {
		c.Release(order.Hold)
	}
	return order.Hold, err
}

// An Extract asks a server for a selection of a key, or another reader for an item of a plan.
type Extract struct {
	Server    int
	Key       string
	Selection []byte
	Item      int

	// To is as long as the selection. It and Reply are in use until the call has been waited for.
	To    []byte
	Reply wire.Extracted
}

// StartExtracts starts some as one call. Memory on a GPU must be ready.
func (c *Client) StartExtracts(ctx context.Context, hold uint64, extracts []Extract) (async.Handle, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	k, err := c.admit(wire.Extract, len(extracts))
	if err != nil {
		return async.Handle{}, err
	}
	for i := range extracts {
		x := &extracts[i]
		size, r := int64(len(x.To)), k.newRequest(c.servers[x.Server], x.Key, i)
		r.describe(wire.Request{
			Op: wire.Extract, Flags: wire.FlagSnapshot, Stamp: wire.Stamp(hold), Seq: uint64(x.Item),
			Spec: wire.Spec{DType: dtype.Uint8, Shape: []int64{size}}, Length: size, Size: size,
		})
		r.listed, r.to, r.answer = x.Selection, x.To, x.Reply[:]
		r.post()
	}
	c.prompt = true
	k.launch(ctx)
	return k.handle(), nil
}

// DialReader returns a client whose one server is another reader, and which is good only for StartExtracts. The caller ends it with hangUp.
func (c *Client) DialReader(ctx context.Context, at wire.ServerAddr) (_ *Client, hangUp func(), _ error) {
	a, err := dialOne(ctx, c.Member, 0, at, fabric.DialOptions{Name: "a reader", Info: wire.JSON(wire.Hello{To: wire.Client})})
	if err != nil {
		return nil, nil, err
	}
	return a.server.client, a.Close, nil
}
