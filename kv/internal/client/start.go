package client

import (
	"cmp"
	"context"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// flushEvery is how many rounds are announced in one go. It bounds the backlog of
// a call with many keys, and lets the servers start on the first ones.
const flushEvery = 256

// work is the tensors that a call moves.
type work struct {
	op      wire.Op // Send for an exchange
	scope   Scope
	flags   wire.Flags
	rule    optimize.Rule
	in, out []tensor.Tensor
	traces  []Trace
	onGPU   bool // some tensor is
	exposed bool // some is there, or in the pool
}

// StartPush starts adding tensors to the store or, with FlagSet, setting them.
func (c *Client) StartPush(ctx context.Context, scope Scope, flags wire.Flags, tensors []tensor.Tensor) (async.Handle, error) {
	w := work{op: wire.Push, scope: scope, flags: flags, in: tensors}
	return c.start(ctx, &w)
}

// StartPull starts reading stored tensors.
func (c *Client) StartPull(ctx context.Context, scope Scope, tensors []tensor.Tensor) (async.Handle, error) {
	w := work{op: wire.Pull, scope: scope, out: tensors}
	return c.start(ctx, &w)
}

// StartStep starts applying gradients to stored tensors.
func (c *Client) StartStep(ctx context.Context, scope Scope, rule optimize.Rule, gradients []tensor.Tensor) (async.Handle, error) {
	if rule.Kind == optimize.RowWiseAdagrad {
		return async.Handle{}, core.Errorf(core.ErrInvalid, "row-wise Adagrad is only for tables").Fix("use Adagrad")
	}
	for i := range gradients {
		if t := &gradients[i]; t.DType != dtype.Float32 {
			return async.Handle{}, core.Errorf(core.ErrInvalid, "key %s is %v, and an optimiser takes only float32", wire.Quote(t.Key), tensor.Spec(t.Info))
		}
	}
	w := work{op: wire.Push, scope: scope, flags: wire.FlagStep, rule: rule, in: gradients}
	return c.start(ctx, &w)
}

// check finds what is wrong with a call before any of it is sent. It needs no mutex.
func (c *Client) check(ctx context.Context, w *work) error {
	for _, tensors := range [...][]tensor.Tensor{w.in, w.out} {
		for i := range tensors {
			t := &tensors[i]
			if err := tensor.Check(t); err != nil {
				return err
			}
			if _, ranged := tensor.Offset(t); ranged && w.op == wire.Send {
				return core.Errorf(core.ErrInvalid, "key %s: an exchange takes whole tensors, and no ranges", wire.Quote(t.Key))
			}
			gpu, pooled, err := tensor.Find(c.Pool, t.Key, t.Data)
			if err != nil {
				return err
			}
			w.onGPU, w.exposed = w.onGPU || gpu != nil, w.exposed || gpu != nil || pooled
		}
	}
	tensor.Notice(c.Pool, w.in, w.out)
	return context.Cause(ctx)
}

// start checks work, and announces it now or when its GPU is ready. It takes the mutex.
func (c *Client) start(ctx context.Context, w *work) (async.Handle, error) {
	err := c.check(ctx, w)
	if err == nil && w.op == wire.Round {
		err = c.refuseSpoiled(ctx, w)
	}
	var copies *tensor.Copies
	if err == nil && (w.op != wire.Send || len(w.out) > 1) { // One server has read what was sent before it replies.
		copies, err = c.overlaps.Separate(ctx, c.Pool, w.op, w.in, w.out)
	}
	if copies != nil {
		w.in, w.out = copies.In, copies.Out
	}
	if err == nil && w.op.Collective() {
		err = c.awaitGeneration(ctx)
	}
	if err != nil {
		return async.Handle{}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	count := max(len(w.in), len(w.out))
	switch g := &c.generation; {
	case w.op == wire.Send && len(g.ranks) < c.Placement.Size.Workers:
		err = core.Errorf(core.ErrInvalid, "an exchange needs all %d workers, and the generation has %d", c.Placement.Size.Workers, len(g.ranks))
	case w.op == wire.Send:
		count = len(w.in) + len(w.out)/len(c.servers)
	case w.op == wire.Round && count <= wire.MaxRequests && g.broken == nil:
		var recalled *counts
		recalled, err = c.recallCounts(ctx, w.in)
		defer func() { recalled.users-- }()
	case w.op == wire.Round:
	case w.scope.Tx != nil:
		c.catchUp(ctx)
		err = c.admitTo(ctx, w.scope.Tx, w.op, w.keys())
	default:
		c.catchUp(ctx)
	}
	var k *call
	if err == nil {
		k, err = c.admit(w.op, count)
	}
	if err != nil {
		return async.Handle{}, err
	}
	k.loose, k.traces, k.exposed, k.copies = w.flags.Has(wire.FlagLoose), w.traces, w.exposed, copies
	c.generation.exchanges = c.generation.exchanges || w.op == wire.Send
	var fences []core.Fence
	if w.onGPU {
		k.located = append(append(k.located, w.in...), w.out...)
		w.in, w.out = k.located[:len(w.in)], k.located[len(w.in):]
		fences, err = tensor.Fence(c.Pool, k.located)
	}
	switch {
	case err != nil:
		k.recycle()
		return async.Handle{}, err
	case len(fences) > 0 || c.fenced.Busy():
		k.postLater(work{op: w.op, scope: w.scope, flags: w.flags, rule: w.rule, in: tensor.Clone(w.in), out: tensor.Clone(w.out)}, fences)
	default:
		k.post(w, func() { c.flush(ctx) })
		k.launch(ctx)
	}
	return k.handle(), nil
}

// keys returns a copy of them, which keeps the tensors of other calls off the heap.
func (w *work) keys() (keys []string) {
	for i := range w.in {
		keys = append(keys, w.in[i].Key)
	}
	for i := range w.out {
		keys = append(keys, w.out[i].Key)
	}
	return keys
}

// launch sends what a call has posted, and seals it.
func (k *call) launch(ctx context.Context) {
	c := k.client
	c.flush(ctx)
	k.seal()
	if c.prompt {
		c.prompt = false
		c.Node.Prompt()
	}
}

// startListed starts a call on the store that names its rows or its keys in lists. describe gives it its requests. It takes the mutex.
func (c *Client) startListed(ctx context.Context, scope Scope, op wire.Op, requests int, keys []string, describe func(*call) error) (async.Handle, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.catchUp(ctx)
	var k *call
	err := cmp.Or(context.Cause(ctx), c.admitTo(ctx, scope.Tx, op, keys))
	if err == nil {
		k, err = c.admit(op, requests)
	}
	if err != nil {
		return async.Handle{}, err
	}
	if err = describe(k); err != nil {
		k.recycle()
		return async.Handle{}, err
	}
	k.holder.Keys = append(k.holder.Keys, keys...)
	k.submit(scope)
	k.launch(ctx)
	return k.handle(), nil
}

// submit sends the requests of a call on the store, which has its keys, when their turn has come.
func (k *call) submit(scope Scope) {
	switch {
	case scope.Tx != nil && k.op.Writes():
		k.tx, k.holder.Keys = &scope.Tx.transaction, k.holder.Keys[:0]
		k.stageIn(k.tx)
		return
	case scope.Snapshot != 0:
		k.holder.Keys = k.holder.Keys[:0]
	case k.op != wire.PullRows:
		k.tx = &k.own
		k.own.begin(k.client, k.op.Writes())
		k.own.call = k
	}
	k.order(k.op.Writes())
}

// postLater leaves the call in the fence queue.
func (k *call) postLater(w work, fences []core.Fence) {
	c, f, epoch := k.client, &tensor.Fenced{Fences: fences}, k.epoch
	tx := w.scope.Tx
	if tx != nil && w.op.Writes() {
		k.tx = &tx.transaction
		tx.fenced++
	}
	f.Start = func(err error) {
		if tx != nil && w.op.Writes() {
			tx.fenced--
		}
		g := &c.generation
		stale := w.op.Collective() && (epoch != g.Generation || g.broken != nil)
		if stale {
			err = cmp.Or(g.broken, error(core.Errorf(wire.ErrRegrouping, "the workers regrouped while the call waited for its GPU")))
		}
		if k.fenced == f && err != nil {
			k.cancel(err)
		}
		switch {
		case stale:
			return
		case k.fenced == f:
			// Without a flush the mutex stays held, so Wait finds the call either fenced or sealed.
			k.fenced = nil
			k.post(&w, nil)
			k.seal()
		case w.op.Collective():
			c.postGivenUp(w)
		}
		c.flush(context.Background())
		c.Node.Prompt()
	}
	k.fenced = f
	c.fenced.Add(f)
}

// postGivenUp announces a round or an exchange that was cancelled while it waited for its GPU. It still counts, so that the workers stay in step.
func (c *Client) postGivenUp(w work) {
	k, _ := c.newCall(w.op, 0) // It adds nothing to what is in flight, and so cannot fail.
	w.flags |= wire.FlagGivenUp
	k.post(&w, nil)
	k.cancel(context.Canceled)
	k.recycle()
}

// post posts the call's requests, and calls flush now and then if it is not nil.
func (k *call) post(w *work, flush func()) {
	if w.op == wire.Send {
		k.postExchange(w)
		return
	}
	for i := range max(len(w.in), len(w.out)) {
		var t *tensor.Tensor
		var src, dst []byte
		var gpu core.GPU
		if w.op.Takes() {
			t = &w.out[i]
			dst, gpu = t.Data, tensor.Device(t)
		}
		onGPU := gpu != nil
		if w.op.Gives() {
			t = &w.in[i]
			src, onGPU = t.Data, onGPU || tensor.Device(t) != nil
		}
		k.describeTensor(t, w, src, dst, gpu, onGPU)
		if w.op != wire.Round {
			k.holder.Keys = append(k.holder.Keys, t.Key)
		} else if i%flushEvery == flushEvery-1 && flush != nil {
			flush()
		}
	}
	if w.op != wire.Round {
		k.submit(w.scope)
	}
}

// describeTensor adds a request to each server that has a part of t, or has to know of it.
func (k *call) describeTensor(t *tensor.Tensor, w *work, src, dst []byte, gpu core.GPU, onGPU bool) {
	c := k.client
	header := w.scope.reads()
	header.Op, header.Flags, header.Rule, header.Length, header.Spec = k.op, header.Flags|w.flags, w.rule, int64(len(t.Data)), tensor.Spec(t.Info)
	header.Size, _ = t.DType.Size(t.Shape)
	header.Offset, _ = tensor.Offset(t)
	if k.op == wire.Round {
		header.Seq = c.generation.counts.next(t.Key)
	}
	layout, first := wire.NewLayout(t.Key, header.Size, len(c.servers)), len(k.requests)
	witnessed := k.op == wire.Push && !header.Steps() && !c.servers[0].session.Durable()
	if witnessed && header.Size > layout.Part {
		header.Flags |= wire.FlagWitnessed
	}
	for rank, s := range c.servers {
		// The home server hears of every call, so that it can compare the tensor with the stored one, or with the other workers'.
		holds, home := layout.First(rank, header.Offset) < header.Offset+header.Length, rank == layout.Home
		if !holds && !home && (!witnessed || rank != layout.Witness()) {
			continue
		}
		r := k.newRequest(s, t.Key, first)
		r.describe(header)
		if holds || home && (header.Size == 0 || k.op == wire.Round) {
			r.from, r.to, r.gpu, r.onGPU = src, dst, gpu, onGPU
		} else {
			r.head.Flags |= wire.FlagBare
			r.witness = !home && !header.Flags.Has(wire.FlagWitnessed)
		}
		if k.op == wire.Round {
			r.post()
		}
	}
}
