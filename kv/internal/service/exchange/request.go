package exchange

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A request is the server's side of one exchange.
type request struct {
	service *Service
	use     uint64 // see [async.Operation]
	signal  fabric.Signal
	done    func(error) // q.transferDone, made once

	// These keep their storage from one use to the next.
	parts   []*part // those sent, then those wanted
	tensors []tensor.Tensor
	wanted  []tensor.Info
	replies []tensor.Tensor

	requestState
}

type requestState struct {
	conn       *conn
	worker     int
	generation *generation
	state      state
	flags      wire.Flags
	bytes      int64          // of the tensors sent
	early      int64          // of those, what counts as landed ahead
	pending    int            // transfers
	fenced     *tensor.Fenced // while the replies wait for their GPU
	err        error
	times      wire.Times
	arrived    time.Duration

	quarantined bool
}

type state uint8

const (
	queued     state = iota
	landing          // its tensors are being fetched, or have been
	taken            // the user's code has it
	responding       // its replies are being written
	finished         // and the user's code has yet to wait for that
	dropped          // from its queue; it goes when its transfers have ended
)

// The places in a request's times.
const (
	arrived = iota
	landed
	responded
	replied
)

// A part is one tensor of a request.
type part struct {
	tensor.Info
	id       uint32
	size     int
	answered bool
	window   fabric.Window // empty if the tensor travels inside messages
	payload  []byte
	buffer   core.Buffer
	target   *target
	transfer fabric.Transfer
}

func (s *Service) newRequest(c *conn) *request {
	q := s.requests.Get()
	if q.done == nil {
		q.service, q.done = s, q.transferDone
	}
	q.parts, q.tensors, q.wanted, q.requestState = q.parts[:0], q.tensors[:0], q.wanted[:0], requestState{conn: c, worker: c.Hello.Rank}
	return q
}

func (q *request) recycle() {
	q.use++
	clear(q.tensors)
	clear(q.replies)
	q.service.requests.Put(q)
}

func (q *request) mark(point int) {
	if q.flags.Has(wire.FlagTrace) {
		q.times[point] = wire.Clock()
	}
}

func (q *request) sent() []*part    { return q.parts[:len(q.tensors)] }
func (q *request) awaited() []*part { return q.parts[len(q.tensors):] }

// add takes the announcement of a tensor, and reports whether it is well formed.
func (q *request) add(r *wire.Request, d *fabric.Delivery) bool {
	sends := r.Op == wire.Send
	ok := len(q.parts) < wire.MaxExchangeTensors && r.Length == r.Size && (!sends || len(q.wanted) == 0)
	var window fabric.Window
	switch {
	case r.Flags.Has(wire.FlagGivenUp):
		ok = ok && len(d.Windows) == 0
	case len(d.Windows) == 0:
		ok = ok && r.Size <= wire.MaxInline && (!sends || int64(len(d.Payload)) == r.Size)
	default:
		window = d.Windows[0]
		ok = ok && len(d.Windows) == 1 && r.Size > 0 && int64(window.Len()) == r.Size && window.Writable() != sends
	}
	if !ok {
		return false
	}
	if n := len(q.parts); n < cap(q.parts) && q.parts[:n+1][n] != nil {
		q.parts = q.parts[:n+1]
	} else {
		q.parts = append(q.parts, &part{transfer: fabric.Transfer{Done: q.done}})
	}
	p := q.parts[len(q.parts)-1]
	if p.Key != string(r.Key) {
		p.Key = string(r.Key)
	}
	p.DType, p.Shape, p.payload = r.DType, append(p.Shape[:0], r.Shape...), append(p.payload[:0], d.Payload...)
	p.id, p.size, p.answered, p.window, q.flags = r.ID, int(r.Size), false, window, r.Flags
	if sends {
		q.tensors, q.bytes = append(q.tensors, tensor.Tensor{Info: p.Info}), q.bytes+r.Size
	} else {
		q.wanted = append(q.wanted, p.Info)
	}
	return true
}

// land starts to fetch what was sent, and reports whether it did or the request has failed.
// If it is early, other requests of its worker come before it.
func (q *request) land(early bool) bool {
	if q.err == nil {
		if early && q.bytes > q.service.ahead {
			return false
		}
		placed, err := q.place()
		if err != nil && !early {
			q.fail(err)
		} else if !placed {
			q.free()
			return false
		}
	}
	q.state = landing
	if early && q.err == nil {
		q.early = q.bytes
		q.service.ahead -= q.early
	}
	for i, p := range q.sent() {
		var err error
		switch t := &q.tensors[i]; {
		case q.err != nil:
		case p.window.Len() > 0:
			p.transfer.Open = p.target == nil // A request that fails frees its own buffers, and the pool then guards them.
			if err = p.window.Fetch(&p.transfer, t.Data, 0); err == nil {
				q.pending++
			}
		case tensor.Device(t) != nil && p.size > 0:
			err = tensor.Device(t).Copy(t.Data, p.payload)
		default:
			copy(t.Data, p.payload)
		}
		if err != nil {
			q.fail(err)
		}
	}
	if q.pending == 0 {
		q.confirm()
	}
	return true
}

// place finds memory for each tensor. It returns false and no error if it must wait for some.
func (q *request) place() (placed bool, err error) {
	s := q.service
	for i, p := range q.sent() {
		var t *target
		if len(s.targets) > 0 || s.fixes {
			t = s.target(targetKey{q.worker, p.Key})
		}
		switch {
		case t == nil || t.user == q:
			p.buffer, err = tensor.Alloc(s.process.Pool, s.process.GPU, p.size)
		case t.mem != nil && p.size > len(t.mem):
			return false, core.Errorf(wire.ErrMismatch, "key %s is %v, which is %d bytes, but server %d has named %d for it",
				wire.Quote(p.Key), tensor.Spec(p.Info), p.size, q.conn.Host.Rank, len(t.mem)).Fix("give the server a buffer for the largest tensor of that key")
		case t.user != nil:
			return false, nil
		case t.mem == nil:
			t.user, p.target = q, t
			p.buffer, err = s.fix(t, p.size)
		default:
			t.user, p.target, q.tensors[i] = q, t, tensor.New(p.Info, t.mem[:p.size], t.gpu, core.Buffer{})
			continue
		}
		if err != nil {
			return false, fmt.Errorf("server %d has no room for key %s: %w", q.conn.Host.Rank, wire.Quote(p.Key), err)
		}
		q.tensors[i] = tensor.New(p.Info, p.buffer.Bytes(), s.process.GPU, core.Buffer{})
	}
	return true, nil
}

// confirm tells the worker that what it sent has landed.
func (q *request) confirm() {
	if q.err != nil {
		q.free()
		return
	}
	q.mark(landed)
	if len(q.wanted) == 0 {
		q.times[responded], q.times[replied] = q.times[landed], q.times[landed]
	}
	for _, p := range q.sent() {
		q.answer(p, 0, nil)
	}
}

// transferDone takes the mutex.
func (q *request) transferDone(err error) {
	q.service.mu.Lock()
	defer q.service.mu.Unlock()
	q.pending--
	if errors.Is(err, core.ErrRevoked) {
		err = core.Errorf(wire.ErrAbandoned, "worker %d gave up the exchange: %w", q.worker, err)
	}
	if err != nil {
		q.fail(err)
	}
	q.settle()
}

// settle does what follows a failure, or the end of a transfer.
func (q *request) settle() {
	switch {
	case q.pending > 0:
	case q.state == queued || q.state == landing:
		if q.state == landing {
			q.confirm()
		}
		q.service.advance(q.generation, q.worker)
		if q.err != nil {
			q.service.signal.Fire() // Its worker may have left.
		}
	case q.state == dropped:
		q.release()
		q.recycle()
	case q.state == responding && q.fenced == nil:
		q.finish()
	}
}

// answer ends one tensor. Its grant ends before the reply arrives.
func (q *request) answer(p *part, code wire.Code, payload []byte) {
	if p.answered {
		return
	}
	s := q.service
	p.answered, q.conn.open[p.id] = true, nil
	p.window.Release()
	s.header = wire.AppendReply(s.header[:0], p.id, code)
	if q.flags.Has(wire.FlagTrace) && p == q.parts[len(q.parts)-1] {
		s.header = q.times.Append(s.header)
	}
	if p == q.parts[len(q.parts)-1] {
		q.count(code == 0)
	}
	_ = q.conn.Peer.Post(fabric.Message{Header: s.header, Payload: payload}) // If the connection has broken, Down follows.
}

// count adds an exchange that has ended to the traffic.
func (q *request) count(succeeded bool) {
	s, provider := q.service, q.conn.Peer.Provider()
	t := s.traffic[provider]
	if t == nil {
		t = new(wire.Traffic)
		s.traffic[provider] = t
	}
	if !succeeded {
		t.Failures++
		return
	}
	var sent int64
	for _, reply := range q.replies[:len(q.wanted)] {
		sent += int64(len(reply.Data))
	}
	t.Exchanges++
	t.Add(q.bytes, sent, wire.Clock()-q.arrived)
}

// fail keeps the first error, and answers with it whatever the worker still waits for.
func (q *request) fail(err error) {
	q.err = cmp.Or(q.err, err)
	f := wire.Fail(q.err)
	for _, p := range q.parts {
		q.answer(p, f.Code, []byte(f.Text))
	}
}

// free gives the tensors' memory back, and reports whether some of it was a target.
func (q *request) free() (hadTarget bool) {
	for _, p := range q.sent() {
		_ = p.buffer.Free() // It is freed here alone.
		if p.target != nil {
			p.target.user, hadTarget = nil, true
		}
		p.buffer, p.target = core.Buffer{}, nil
	}
	return hadTarget
}

// release is free for a request that later ones may have been waiting behind.
func (q *request) release() {
	s := q.service
	s.ahead, q.early = s.ahead+q.early, 0
	if hadTarget := q.free(); hadTarget {
		for _, g := range s.generations {
			s.advance(g, q.worker)
		}
	}
}
