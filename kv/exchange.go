package kv

import (
	"context"

	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/service/exchange"
)

// An Exchange is one worker's request to the code that runs on each server; see [Responder].
type Exchange struct {
	// Send goes to every server.
	Send []Tensor

	// Receive is cut into equal runs, the first for server 0. Each server's replies land in its run.
	Receive []Tensor

	// Loose lets a reply be of another type than its tensor, or shorter, and leave the rest unchanged.
	Loose bool

	// Traces is empty, or has a place for each server, which is filled when Wait succeeds.
	Traces []Trace
}

// A Trace is when an exchange passed each point: Started and Sent on the worker; Arrived, Landed, Responded and Replied on
// the server; and Received and Finished on the worker. Each is on its host's CLOCK_MONOTONIC, so only one host's can be compared.
type Trace = client.Trace

// Exchange is [Worker.StartExchange] and then Wait.
func (w *Worker) Exchange(ctx context.Context, e Exchange) error {
	h, err := w.StartExchange(ctx, e)
	return async.Finish(ctx, h, err)
}

// StartExchange starts an exchange, and any number may be under way. The memory of its
// tensors must be left alone until Wait has returned. With nothing to receive, it
// finishes when what it sent has landed.
//
// A worker's nth exchange is in each server's nth batch. One that fails or is
// cancelled still counts. If this function returns an error, none has started.
func (w *Worker) StartExchange(ctx context.Context, e Exchange) (Handle, error) {
	return w.client.StartExchange(ctx, e.Send, e.Receive, e.Loose, e.Traces)
}

// A Responder is a server on which the caller's own code answers the workers'
// exchanges. It also stores and sums, as any server does.
type Responder struct {
	*Service
}

// A Request is one Worker's part of a batch. Tensors are what the worker sent, and Wanted describes what it waits for.
// They are valid until the request has been refused, or its response has finished. If Err is set, the request has
// failed, as when its worker cancelled it. It then has no tensors, and needs no ending.
//
// Its methods Respond and StartRespond write a reply into each tensor that the worker waits for. Refuse makes the
// worker's exchange fail instead. Keep returns one of its tensors for the caller to own and free.
type Request = exchange.Request

// StartResponder is [StartServer] for a server that takes exchanges.
// What the workers send lands on cfg.GPU if that is set, and otherwise in host memory.
func StartResponder(ctx context.Context, cfg Config) (*Responder, error) {
	s, err := startServer(ctx, cfg, true)
	if err != nil {
		return nil, err
	}
	return &Responder{s}, nil
}

// Rank is this server's number, from 0.
func (r *Responder) Rank() int { return r.server.Placement.GroupRank() }

// Workers is how many workers the job has, and so how many requests a batch has.
func (r *Responder) Workers() int { return r.server.Placement.Size.Workers }

// Servers is how many servers the job has.
func (r *Responder) Servers() int { return r.server.Placement.Size.Servers }

// Barrier returns when every server has called it as many times, so all must be responders.
func (r *Responder) Barrier(ctx context.Context, scopes ...Scope) error {
	return r.server.Member.Barrier(ctx, scopes...)
}

// FixAddresses has each worker's key land at the same address whenever it has the same size, as a CUDA graph needs.
// A key's next tensor waits until the request with its last has ended, and then overwrites that, even if it was kept.
func (r *Responder) FixAddresses() { r.server.Exchanges.FixAddresses() }

// ReceiveInto has what a worker sends under a key land at the start of mem, which may be
// on a GPU, until it is called again for them. With nil, it lands in pool memory again.
// While one request has mem, the worker's next that needs it waits.
func (r *Responder) ReceiveInto(worker int, key string, mem []byte) error {
	return r.server.Exchanges.ReceiveInto(worker, key, mem)
}

// NextBatch waits until each worker's next request has landed, and appends them to
// batch in rank order. The caller ends each by responding or refusing, in any order,
// and may take further batches first. One goroutine may call it at a time, and a call
// that is cancelled loses nothing.
//
// When a worker has left and its requests are used up, it fails once with core.ErrPeerLeft
// or core.ErrPeerLost. It then waits for the next generation of workers.
func (r *Responder) NextBatch(ctx context.Context, batch []Request) ([]Request, error) {
	return r.server.Exchanges.NextBatch(ctx, batch)
}
