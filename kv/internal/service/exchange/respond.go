package exchange

import (
	"context"
	"errors"
	"fmt"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Request is one worker's part of a batch. Its slices and tensors are valid until
// it has been refused, or its response has finished.
type Request struct {
	Worker int

	// Tensors are what the worker sent, and Wanted describes what it waits for.
	Tensors []tensor.Tensor
	Wanted  []tensor.Info

	// Err is why the request has failed, as when its worker cancelled it.
	// It then has no tensors, and needs no ending.
	Err error

	request *request
	use     uint64
}

// take hands a request that has landed or failed to the user's code.
func (q *request) take() Request {
	q.service.ahead, q.early, q.state = q.service.ahead+q.early, 0, taken
	if q.err == nil {
		return Request{Worker: q.worker, Tensors: q.tensors, Wanted: q.wanted, request: q, use: q.use}
	}
	q.free()
	q.recycle()
	return Request{Worker: q.worker, Err: q.err}
}

// lock returns with the mutex held, unless it fails.
func (r Request) lock() (*request, error) {
	if r.Err != nil {
		return nil, r.Err
	}
	if q := r.request; q != nil {
		q.service.mu.Lock()
		if q.use == r.use && q.state == taken {
			return q, nil
		}
		q.service.mu.Unlock()
	}
	return nil, core.Errorf(core.ErrInvalid, "this request has already been answered, or is not from a batch")
}

// Keep returns the request's ith tensor for the caller to own and free, so that it outlasts the request.
func (r Request) Keep(i int) (tensor.Tensor, error) {
	q, err := r.lock()
	if err != nil {
		return tensor.Tensor{}, err
	}
	defer q.service.mu.Unlock()
	if i < 0 || i >= len(q.tensors) {
		return tensor.Tensor{}, core.Errorf(core.ErrInvalid, "the request has %d tensors, and so no tensor %d", len(q.tensors), i)
	}
	t, buffer := tensor.Clone(q.tensors[i : i+1])[0], q.parts[i].buffer
	q.parts[i].buffer = core.Buffer{}
	return tensor.New(t.Info, t.Data, tensor.Device(&t), buffer), nil
}

// Refuse ends a request, and makes the worker's exchange fail with why.
func (r Request) Refuse(why error) error {
	q, err := r.lock()
	if err != nil {
		return err
	}
	defer q.service.mu.Unlock()
	q.fail(core.Errorf(core.ErrRefused, "server %d refused the exchange: %s", q.conn.Host.Rank, fmt.Sprint(why)))
	q.release()
	q.push()
	q.recycle()
	return nil
}

// Respond is [Request.StartRespond] and then Wait.
func (r Request) Respond(ctx context.Context, replies ...tensor.Tensor) error {
	h, err := r.StartRespond(replies...)
	return async.Finish(ctx, h, err)
}

// StartRespond starts writing a reply into each tensor that the worker waits for. A reply
// has that tensor's type and size, and its key is not used. Its memory must stay
// unchanged until Wait has returned. If this function fails, the request is still open.
func (r Request) StartRespond(replies ...tensor.Tensor) (async.Handle, error) {
	q, err := r.lock()
	if err != nil {
		return async.Handle{}, err
	}
	defer q.service.mu.Unlock()
	if err = q.checkReplies(replies); err != nil {
		return async.Handle{}, err
	}
	q.replies = append(q.replies[:0], replies...)
	fences, err := tensor.Fence(q.service.process.Pool, q.replies)
	if err != nil {
		return async.Handle{}, err
	}
	tensor.Notice(q.service.process.Pool, replies, nil)
	q.mark(responded)
	q.state = responding
	if len(fences) == 0 {
		q.write(nil)
	} else {
		q.writeLater(&tensor.Fenced{Fences: fences})
	}
	q.push()
	return async.New(q, q.use), nil
}

func (q *request) checkReplies(replies []tensor.Tensor) error {
	if len(replies) != len(q.wanted) {
		return core.Errorf(wire.ErrMismatch, "worker %d waits for %d tensors, and the response has %d", q.worker, len(q.wanted), len(replies))
	}
	for i, p := range q.awaited() {
		t := &replies[i]
		if err := tensor.Check(t); err != nil {
			return err
		}
		if len(t.Data) > p.size || !q.flags.Has(wire.FlagLoose) && (t.DType != p.DType || len(t.Data) != p.size) {
			return core.Errorf(wire.ErrMismatch, "worker %d waits for key %s as %v, and the reply is %v", q.worker, wire.Quote(p.Key), tensor.Spec(p.Info), tensor.Spec(t.Info))
		}
	}
	return nil
}

// push sends what was posted now, and has the node see to the rest without waiting for the user's next call.
func (q *request) push() {
	q.conn.Peer.Push()
	q.service.process.Node.Prompt()
}

func (q *request) writeLater(f *tensor.Fenced) {
	f.Start = func(err error) {
		if q.fenced == f {
			q.fenced = nil
			q.write(err)
			q.push()
		}
	}
	q.fenced = f
	q.service.fenced.Add(f)
}

// write starts the replies that go under grants, unless there is an error. Those that fit in messages follow in finish.
func (q *request) write(err error) {
	for i, p := range q.awaited() {
		if err == nil && q.err == nil && p.window.Len() > 0 {
			if err = p.window.Write(&p.transfer, q.replies[i].Data, 0); err == nil {
				q.pending++
			}
		}
	}
	if err != nil {
		q.fail(err)
	}
	q.settle()
}

// finish ends a response whose transfers have ended.
func (q *request) finish() {
	s := q.service
	q.mark(replied)
	for i, p := range q.awaited() {
		t := &q.replies[i]
		var payload []byte
		if q.err == nil && p.window.Len() == 0 {
			payload = t.Data
		}
		if gpu := tensor.Device(t); gpu != nil && len(payload) > 0 {
			s.staged = container.Zeroed(s.staged, len(payload))
			payload = s.staged
			if err := gpu.Copy(payload, t.Data); err != nil {
				q.fail(err)
			}
		}
		q.answer(p, 0, payload)
	}
	q.state = finished
	q.release()
	q.signal.Fire()
}

// Await implements [async.Operation].
func (q *request) Await(ctx context.Context, use uint64) error {
	q.service.mu.Lock()
	defer q.service.mu.Unlock()
	return q.poll(ctx, use)
}

// poll drives the links until the response has finished, and drops the mutex meanwhile.
func (q *request) poll(ctx context.Context, use uint64) (err error) {
	s := q.service
	for q.use == use && q.state != finished {
		if err != nil {
			return fmt.Errorf("responding to %v: %w", q.conn.Peer, err)
		}
		s.mu.Unlock()
		err = s.process.Node.Wait(ctx, &q.signal)
		s.mu.Lock()
	}
	return nil
}

// Wait implements [async.Operation].
func (q *request) Wait(ctx context.Context, use uint64) error {
	q.service.mu.Lock()
	defer q.service.mu.Unlock()
	err := q.poll(ctx, use)
	if q.use != use {
		return async.ErrWaitedFor
	}
	if err != nil {
		q.cancel(err)
	}
	err = q.err
	if q.quarantined {
		err = errors.Join(err, core.ErrQuarantined)
	}
	q.conn.Peer.Push() // The worker need not wait for this process's next call.
	if q.pending == 0 {
		q.recycle()
	} else {
		q.use++ // The report of a transfer may be on its way, so the request is left to the collector.
	}
	return err
}

// cancel takes the replies' memory back.
func (q *request) cancel(why error) {
	if q.fenced != nil {
		q.fenced.Drop()
		q.fenced = nil
	}
	for _, p := range q.awaited() {
		q.quarantined = p.transfer.Cancel() || q.quarantined
	}
	q.fail(why)
	q.finish()
}
