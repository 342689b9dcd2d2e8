package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// settleTime is how long a write whose context has ended waits to hear whether it has committed.
const settleTime = 100 * time.Millisecond

// A call is the requests that one method makes, and the one way in which a client waits for servers.
type call struct {
	client *Client
	use    uint64 // see [async.Operation]
	signal fabric.Signal

	// These keep their storage from one use to the next.
	requests []*request      // those of one tensor, or of one exchange, are neighbours
	located  []tensor.Tensor // copies of the caller's tensors, which say on which GPU they lie
	batch    batch
	own      transaction
	holder   commit.Holder // of its keys, among the client's calls
	onGrant  func()

	callState
}

type callState struct {
	op      wire.Op    // Send for an exchange
	epoch   wire.Epoch // the generation in which it began
	tensors int
	pending int            // open requests, and one more until the call is sealed
	fenced  *tensor.Fenced // while it waits for its GPU
	queued  bool           // behind the client's earlier calls on its keys
	tx      *transaction   // that it is, or is part of; or nil
	exposed bool           // some of its memory is the pool's or a GPU's, which a server can reach by itself
	loose   bool
	copies  *tensor.Copies
	traces  []Trace

	err         error
	refused     bool // err is a server's answer
	quarantined bool
}

// newCall returns a call, which the caller gives its requests, seals, finishes and recycles.
func (c *Client) newCall(op wire.Op, tensors int) (*call, error) {
	if c.inFlight+tensors > wire.MaxRequests {
		return nil, core.Errorf(core.ErrLimit, "a call of %d tensors, with %d already in flight, is over the limit of %d", tensors, c.inFlight, wire.MaxRequests).
			Fix("split the call, and wait for earlier ones")
	}
	c.inFlight += tensors
	k := c.calls.Get()
	k.client, k.callState = c, callState{op: op, epoch: c.generation.Generation, tensors: tensors, pending: 1}
	return k, nil
}

// admit is newCall for a user's call, which first fails with whatever the user has yet to be told.
func (c *Client) admit(op wire.Op, tensors int) (*call, error) {
	switch rollback := c.rollback; {
	case op.Collective():
		if c.generation.broken != nil {
			return nil, c.generation.broken
		}
	case c.storeLost:
		return nil, wire.ErrRestarted
	case rollback != nil:
		c.rollback = nil
		return nil, rollback
	case op.Transactional():
		if err := c.checkSlots(); err != nil {
			return nil, err
		}
	}
	c.usedStore = c.usedStore || !op.Collective()
	return c.newCall(op, tensors)
}

// newRequest adds a request. first is the index of the call's first request for the same tensor.
func (k *call) newRequest(s *connection, key string, first int) *request {
	r := k.client.requests.Get()
	r.call, r.server, r.key, r.first, r.onGPU, r.witness = k, s, key, first, false, false
	r.gpu, r.landed, r.touched = nil, container.Emptied(r.landed), false
	k.requests = append(k.requests, r)
	return r
}

// flush sends what has been posted, and drops the mutex meanwhile. A connection that
// has failed reports that through Down, and a context that has ended through Wait.
func (c *Client) flush(ctx context.Context) {
	for _, s := range c.servers {
		if s.posted {
			s.posted = false
			peer := s.peer
			c.mu.Unlock()
			_ = peer.Flush(ctx)
			c.mu.Lock()
		}
	}
}

// seal says that all of the call's requests have been posted, or have failed to be.
func (k *call) seal() {
	if k.err != nil && !k.refused && k.tx == nil {
		k.cancel(k.err)
	}
	k.settle()
}

// settle counts one thing less that the call waits for.
func (k *call) settle() {
	k.pending--
	if k.pending > 0 {
		return
	}
	k.signal.Fire()
	if k.op == wire.Round {
		k.client.lastRound = wire.Clock()
	}
	if len(k.holder.Keys) > 0 {
		k.client.locks.Unlock(&k.holder)
		k.client.locks.Wake()
	}
}

// order has the call go on when the client's earlier calls on its keys have ended.
func (k *call) order(writes bool) {
	if k.onGrant == nil { // It is made once, so that later calls allocate nothing.
		k.onGrant = k.granted
	}
	k.pending++
	k.holder.Writes, k.queued = writes, true
	if len(k.holder.Keys) == 0 || k.client.locks.Lock(&k.holder, k.onGrant) {
		k.granted()
	}
}

// granted leaves the count that order has added to the transaction, if there is one.
func (k *call) granted() {
	k.queued = false
	switch t := k.tx; {
	case t == nil:
		for _, r := range k.requests {
			r.post()
		}
		k.seal()
	case t.explicit:
		t.Seal()
	default:
		t.attempt()
	}
}

func (k *call) handle() async.Handle { return async.New(k, k.use) }

// Wait implements [async.Operation], and takes the mutex.
func (k *call) Wait(ctx context.Context, use uint64) error {
	c := k.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if k.use != use {
		return async.ErrWaitedFor
	}
	k.use++
	if limit := c.roundTimeout; limit > 0 && k.op == wire.Round && k.pending > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, limit, fmt.Errorf("the round timeout of %v has passed: %w", limit, context.DeadlineExceeded))
		defer cancel()
	}
	err := k.finish(ctx)
	if err == nil && k.copies != nil {
		c.mu.Unlock()
		err = k.copies.Finish()
		c.mu.Lock()
	}
	if err != nil && k.op == wire.Round {
		err = k.spoil(err)
	}
	if k.batch.staged.Len() > 0 || k.batch.sums {
		c.mu.Unlock()
		k.batch.end(err == nil)
		c.mu.Lock()
	}
	for i := range k.traces {
		k.traces[i].Finished = wire.Clock()
	}
	k.recycle()
	if k.op == wire.Send && c.inFlight > 0 {
		c.Node.Prompt() // Other micro-batches go on while the caller computes.
	}
	return err
}

// Await implements [async.Operation], and takes the mutex.
func (k *call) Await(ctx context.Context, use uint64) error {
	k.client.mu.Lock()
	defer k.client.mu.Unlock()
	if k.use != use {
		return nil
	}
	return k.poll(ctx)
}

// poll drives the links until no request is open, and drops the mutex meanwhile.
func (k *call) poll(ctx context.Context) (err error) {
	c := k.client
	for k.pending > 0 {
		if err != nil {
			return err
		}
		c.mu.Unlock()
		err = c.Node.Wait(ctx, &k.signal)
		c.mu.Lock()
	}
	return nil
}

// finish is poll that cancels the call if ctx ends, and returns the call's outcome.
func (k *call) finish(ctx context.Context) error {
	if err := k.poll(ctx); err != nil {
		err = k.interrupted(err)
		if t := k.tx; t != nil && t.call == k && t.stage == txRunning && t.plan.Writes {
			t.cancelled = err
			t.Cancel(err)
			k.client.push()
			brief, cancel := context.WithTimeout(context.Background(), settleTime)
			_ = k.poll(brief) // Without an answer, it is given up.
			cancel()
		}
		if k.pending > 0 { // It may have finished meanwhile.
			k.cancel(err)
			k.client.push()
		}
	}
	err := k.err
	if err == nil && !k.quarantined {
		return nil
	}
	if k.quarantined && (err != nil || !k.op.Writes()) { // A write that has committed has been read to its end.
		err = errors.Join(err, core.ErrQuarantined)
	}
	return k.client.reported(err)
}

// reported takes note that the user is given an error, which may be the latest rollback.
func (c *Client) reported(err error) error {
	if c.rollback != nil && errors.Is(err, c.rollback) {
		c.rollback = nil
	}
	return err
}

// interrupted says what the call was waiting for when its context ended.
func (k *call) interrupted(why error) error {
	if k.fenced != nil {
		return fmt.Errorf("waiting for a GPU stream: %w", why)
	}
	if k.queued {
		return fmt.Errorf("waiting for an earlier call on the same keys: %w", why)
	}
	for _, r := range k.requests {
		if !r.open || !k.op.Moves() {
			continue
		}
		if r.suspended > 0 {
			return fmt.Errorf("waiting on key %s for %v to come back: %w", wire.Quote(r.key), r.server.peer, why)
		}
		if k.op == wire.Round && errors.Is(why, context.DeadlineExceeded) {
			if missing := k.client.missingWorkers(r); missing != "" {
				return fmt.Errorf("waiting on key %s for %s: %w", wire.Quote(r.key), missing, why)
			}
		}
		return fmt.Errorf("waiting for %v on key %s: %w", r.server.peer, wire.Quote(r.key), why)
	}
	return why
}

func (k *call) recycle() {
	c := k.client
	for _, r := range k.requests {
		r.src.Memory, r.dst.Memory, r.result, r.payload, r.from, r.to, r.listed, r.answer, r.key = nil, nil, nil, nil, nil, nil, nil, nil, ""
		c.requests.Put(r)
	}
	k.requests, k.located, k.holder.Keys, k.traces, k.tx, k.copies = container.Emptied(k.requests), container.Emptied(k.located), container.Emptied(k.holder.Keys), nil, nil, nil
	c.inFlight -= k.tensors
	c.calls.Put(k)
}

// cancel fails the call for a cause on this side, and gives up all that is left of it.
func (k *call) cancel(err error) {
	k.pending++
	defer k.settle()
	if k.tx != nil {
		k.tx.stop(err)
		k.err = cmp.Or(k.err, k.tx.failure)
	} else if k.queued {
		k.queued = false
		k.pending--
	}
	k.err = cmp.Or(k.err, err)
	if k.fenced != nil {
		k.fenced.Drop()
		k.fenced = nil
		k.pending--
	}
	if k.op.Collective() {
		what, kind := "round", wire.ErrAbandoned
		if k.op == wire.Send {
			what = "exchange"
		}
		if errors.Is(err, core.ErrPeerLost) {
			kind = core.ErrPeerLost
		}
		err = core.Errorf(kind, "worker %d gave up the %s: %s", k.client.Placement.GroupRank(), what, err.Error())
	}
	k.giveUp(k.requests, wire.Fail(err))
}

// cancelCalls fails the call of each request.
func cancelCalls(requests []*request, why error) {
	for _, r := range requests {
		if r.open && r.call != nil {
			r.call.cancel(why)
		}
	}
}

// refuse fails the call with a server's answer, and gives up a round's or an exchange's other requests for the same tensor.
func (k *call) refuse(r *request, f *wire.Failure) {
	if k.err == nil {
		k.err, k.refused = f.Err(), true
	}
	if !k.op.Collective() {
		return // The other servers answer by themselves, and so leave no memory in quarantine.
	}
	end := r.first
	for end < len(k.requests) && k.requests[end].first == r.first {
		end++
	}
	k.giveUp(k.requests[r.first:end], f)
}

// giveUp tells the servers why, which they pass on to the other workers of a round.
func (k *call) giveUp(requests []*request, f *wire.Failure) {
	why, g := f.AppendCause(nil), &k.client.generation
	g.failed = g.failed || k.op == wire.Round
	for _, r := range requests {
		if r.open {
			r.withdraw()
			r.server.cancel(r, why)
			r.tx = nil
			r.takeBack()
			k.settle()
		}
	}
}

// takeBack closes a request, and takes its memory back from the server. The caller then settles it.
func (r *request) takeBack() {
	k := r.call
	r.open = false
	r.endWatch()
	if r.src.Memory != nil {
		k.quarantined = r.src.Revoke() || k.quarantined
	}
	if r.dst.Memory != nil {
		k.quarantined = r.dst.Revoke() || k.quarantined
	}
}

// A question is a request that moves no tensor.
type question struct {
	server  *connection
	key     string
	header  wire.Request
	payload []byte
}

// ask sends questions of one op as one call, and returns their answers. It drops the mutex while it waits.
func (k *call) ask(ctx context.Context, questions ...question) (answers [][]byte, err error) {
	defer k.recycle()
	for i, q := range questions {
		r := k.newRequest(q.server, q.key, i)
		r.head, r.listed = q.header, q.payload
		r.head.Op = k.op
		r.post()
	}
	k.client.flush(ctx)
	k.seal()
	if err = k.finish(ctx); err != nil {
		return nil, err
	}
	for _, r := range k.requests {
		answers = append(answers, r.result)
	}
	return answers, nil
}
