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

// flushEvery is how many tensors are announced in one go. It bounds the backlog of
// a call with many keys, and lets the servers start on the first ones.
const flushEvery = 256

// work is the tensors that a call moves.
type work struct {
	op      wire.Op // Send for an exchange
	flags   wire.Flags
	rule    optimize.Rule
	in, out []tensor.Tensor
	traces  []Trace
	onGPU   bool // some tensor is
}

// StartPush starts adding tensors to the store or, with FlagSet, setting them.
func (c *Client) StartPush(ctx context.Context, flags wire.Flags, tensors []tensor.Tensor) (async.Handle, error) {
	w := work{op: wire.Push, flags: flags, in: tensors}
	return c.start(ctx, &w, func() error { return c.declare(ctx, flags, tensors) })
}

// StartPull starts reading stored tensors.
func (c *Client) StartPull(ctx context.Context, tensors []tensor.Tensor) (async.Handle, error) {
	w := work{op: wire.Pull, out: tensors}
	return c.start(ctx, &w, func() error { return c.checkStored(ctx, tensors, false) })
}

// StartStep starts applying gradients to stored tensors.
func (c *Client) StartStep(ctx context.Context, rule optimize.Rule, gradients []tensor.Tensor) (async.Handle, error) {
	for i := range gradients {
		if t := &gradients[i]; t.DType != dtype.Float32 {
			return async.Handle{}, core.Errorf(core.ErrInvalid, "key %s is %v, and an optimiser takes only float32", wire.Quote(t.Key), tensor.Spec(t.Info))
		}
	}
	w := work{op: wire.Push, flags: wire.FlagStep, rule: rule, in: gradients}
	return c.start(ctx, &w, func() error { return c.checkStored(ctx, gradients, true) })
}

// StartRound starts a round for each tensor of in, whose result goes to the tensor of out at the same index.
func (c *Client) StartRound(ctx context.Context, flags wire.Flags, in, out []tensor.Tensor) (async.Handle, error) {
	for i := range in {
		a, b := &in[i], &out[i]
		from, _ := tensor.Offset(a)
		to, _ := tensor.Offset(b)
		if !tensor.Spec(a.Info).Equal(tensor.Spec(b.Info)) || from != to || len(a.Data) != len(b.Data) {
			return async.Handle{}, core.Errorf(wire.ErrMismatch, "key %s: the input is %v in %d bytes, but the output is %v in %d",
				wire.Quote(a.Key), tensor.Spec(a.Info), len(a.Data), tensor.Spec(b.Info), len(b.Data))
		}
	}
	w := work{op: wire.Round, flags: flags, in: in, out: out}
	return c.start(ctx, &w, func() error { return c.awaitGeneration(ctx) })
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
			gpu, _, err := tensor.Find(c.Pool, t.Key, t.Data)
			if err != nil {
				return err
			}
			w.onGPU = w.onGPU || gpu != nil
		}
	}
	return context.Cause(ctx)
}

// start checks work, calls prepare, and announces the work now or when its GPU is ready. It takes the mutex.
func (c *Client) start(ctx context.Context, w *work, prepare func() error) (async.Handle, error) {
	err := c.check(ctx, w)
	if err == nil {
		err = prepare()
	}
	if err != nil {
		return async.Handle{}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	count := max(len(w.in), len(w.out))
	switch g := &c.generation; {
	case w.op == wire.Send && len(g.ranks) < c.Placement.Size.Workers:
		return async.Handle{}, core.Errorf(core.ErrInvalid, "an exchange needs all %d workers, and the generation has %d", c.Placement.Size.Workers, len(g.ranks))
	case w.op == wire.Send:
		count = len(w.in) + len(w.out)/len(c.servers)
	case w.op == wire.Round && len(g.rounds)+count > wire.MaxKeys:
		return async.Handle{}, core.Errorf(core.ErrLimit, "this worker's rounds have used nearly %d keys, which is the limit", wire.MaxKeys).
			Fix("use the same keys from one step to the next")
	}
	k, err := c.admit(w.op, count)
	if err != nil {
		return async.Handle{}, err
	}
	k.loose, k.traces = w.flags.Has(wire.FlagLoose), w.traces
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
		k.postLater(work{op: w.op, flags: w.flags, rule: w.rule, in: tensor.Clone(w.in), out: tensor.Clone(w.out)}, fences)
	default:
		c.snapshot.together++
		k.post(w, func() { c.flush(ctx) })
		c.snapshot.together--
		c.mark()
		c.flush(ctx)
		k.seal()
	}
	return k.handle(), nil
}

// postLater leaves the call in the fence queue.
func (k *call) postLater(w work, fences []core.Fence) {
	c, f, epoch := k.client, &tensor.Fenced{Fences: fences}, k.client.generation.Generation
	f.Start = func(err error) {
		g := &c.generation
		stale := w.op.Collective() && (epoch != g.Generation || g.broken != nil)
		if stale {
			err = cmp.Or(g.broken, error(core.Errorf(wire.ErrRegrouping, "the workers regrouped while the call waited for its GPU")))
		}
		if k.fenced == f && err != nil {
			k.cancel(err)
			k.signal.Fire()
		}
		switch {
		case stale:
			return
		case k.fenced == f:
			// Without a flush the mutex stays held, so Wait finds the call either fenced or sealed.
			k.fenced = nil
			k.post(&w, nil)
			k.seal()
			if k.pending == 0 {
				k.signal.Fire()
			}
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
		onGPU := false
		if w.op.Takes() {
			t = &w.out[i]
			dst, onGPU = t.Data, tensor.Device(t) != nil
		}
		if w.op.Gives() {
			t = &w.in[i]
			src, onGPU = t.Data, onGPU || tensor.Device(t) != nil
		}
		k.postTensor(t, w, src, dst, onGPU)
		if i%flushEvery == flushEvery-1 && flush != nil {
			flush()
		}
	}
}

// postTensor posts a request to each server that has a part of t.
func (k *call) postTensor(t *tensor.Tensor, w *work, src, dst []byte, onGPU bool) {
	c := k.client
	size, _ := t.DType.Size(t.Shape)
	offset, _ := tensor.Offset(t)
	header := wire.Request{Op: k.op, Flags: w.flags, Rule: w.rule, Offset: offset, Length: int64(len(t.Data)), Spec: tensor.Spec(t.Info)}
	if k.op == wire.Round {
		header.Seq = c.generation.nextRound(t.Key)
	}
	layout := wire.NewLayout(t.Key, size, len(c.servers))
	first := len(k.requests)
	for rank, s := range c.servers {
		// The home server hears of every round, so that it can compare all workers' tensors.
		home := rank == layout.Home && (size == 0 || k.op == wire.Round)
		if home || layout.First(rank, offset) < offset+header.Length {
			s.lend(k.newRequest(s, t.Key, first), header, size, src, dst, onGPU)
		}
	}
}
