package client

import (
	"bytes"
	"cmp"
	"context"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/session"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// maxInlineBytes limits the tensor bytes inside unanswered messages to one server,
// which has to hold them. Beyond it, even small tensors are lent.
const maxInlineBytes = 1 << 20

// A connection is a client's side of one server. It outlasts the fabric's peers, of which it has one after another.
type connection struct {
	client  *Client
	rank    int
	session session.Client[request]
	alarm   process.Alarm

	attempt *attempt     // that succeeded; nil while the connection is not up
	peer    *fabric.Peer // the latest
	posted  bool         // something, since the last flush
	header  []byte

	// These are for rounds.
	suspended    []*request    // in order, with nil for those that were given up
	roundAlarm   process.Alarm // ends their wait
	finished     finished
	owed         bool        // it was lost just after a round, and other workers may lack their answers
	ledger       wire.Ledger // nil unless it has been shared on this peer
	ledgerBuffer core.Buffer
	ledgerGrant  *fabric.Grant
}

// A request is one message to one server.
type request struct {
	call   *call        // nil for a Lock or a Commit
	tx     *transaction // while it is open in one
	server *connection
	key    string
	first  int // the index in the call of its tensor's first request

	// These say what it is, so that it can be sent in each attempt.
	head     wire.Request
	from, to []byte
	listed   []byte   // ids, keys or a selection
	answer   []byte   // for the reply to an Extract or a PullRows
	gpu      core.GPU // that to lies on, or nil
	onGPU    bool     // from or to does
	witness  bool     // it is sent only if the key turns out to be new

	id              uint32
	open            bool
	src, dst        fabric.Grant
	result          []byte // where an inline result goes, or a copy of the answer to a question
	header, payload []byte
	shape           []int64 // the storage of head's
	suspended       int     // its place among the connection's, from 1; or 0
	roundState
}

// describe sets the request's header, and keeps no memory of the caller's in it.
func (r *request) describe(head wire.Request) {
	r.shape = append(r.shape[:0], head.Shape...)
	r.head = head
	r.head.Shape = r.shape
}

func (c *Client) addServer(rank int) *connection {
	s := &connection{client: c, rank: rank}
	s.alarm.Ring = func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		s.fail(s.session.Tick(time.Now()))
	}
	s.roundAlarm.Ring = func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(s.suspended) > 0 {
			s.giveUpRounds(s.session.Cause)
		}
	}
	c.servers = append(c.servers, s)
	c.away++
	return s
}

// storeInline is the least default limit for pushes and pulls. On shm they gain by it, and rounds do not.
const storeInline = 4 << 10

// fitsInline reports whether a tensor travels inside its request, if so many bytes do with it. Only the fabric may touch GPU memory.
func (s *connection) fitsInline(r *request, bytes int64) bool {
	size, limit := r.head.Size, min(s.peer.InlineLimit(), wire.MaxInline)
	if s.client.EagerLimit == 0 && r.head.Op.Transactional() {
		limit = max(limit, storeInline)
	}
	return size == 0 || !r.onGPU && size <= int64(limit) && bytes <= int64(maxInlineBytes-s.session.Inline)
}

// lend opens a request of a call, with its tensor inline or under grants.
func (s *connection) lend(r *request, header wire.Request) error {
	inline := 0
	r.src.Memory, r.dst.Memory, r.payload, r.result = nil, nil, r.listed, nil
	r.src.Private, r.dst.Private, r.dst.Landed = false, false, nil
	if header.Op == wire.Round {
		r.stamp = wire.Stamp(s.finished.seen)
		header.Stamp = r.stamp
	}
	switch {
	case s.attempt == nil && suspends(header.Op):
		if err := cmp.Or(s.client.generation.broken, context.Cause(s.client.Life)); err != nil {
			return err
		}
		r.open = true
		r.call.pending++
		s.suspend(r)
		return nil
	case header.Flags.Has(wire.FlagGivenUp|wire.FlagBare|wire.FlagLanded) || !header.Op.Moves():
	case header.Op == wire.Extract || header.Op == wire.PullRows:
		r.dst.Memory, r.result = r.to, r.answer
	case !header.Op.Rows() && len(r.landed) == 0 && s.fitsInline(r, header.Size):
		inline, r.payload, r.result = int(header.Size), r.from, r.to
		if header.Op.Gives() {
			header.Flags |= wire.FlagInlineIn
		}
		if header.Op.Takes() {
			header.Flags |= wire.FlagInlineOut
		}
	default:
		r.src.Memory, r.dst.Memory = r.from, r.to
	}
	err := s.open(r, &header, inline)
	if err == nil {
		r.call.pending++
	} else {
		r.endWatch()
	}
	return err
}

// post is lend outside a transaction. It leaves a failure in the request's call.
func (r *request) post() {
	if err, k := r.server.lend(r, r.head), r.call; err != nil && (k.err == nil || k.refused) {
		k.err, k.refused = err, false
	}
}

// open gives a request its ID, and queues it if the connection is up.
func (s *connection) open(r *request, header *wire.Request, inline int) (err error) {
	if r.id, err = s.session.Begin(r, header.Op, inline); err != nil {
		return err
	}
	if header.ID = r.id; header.Op == wire.Round && r.src.Memory != nil {
		header.Flags |= s.lendRound(r)
	}
	r.header = header.Append(r.header[:0], r.key)
	if err = s.send(r); err != nil {
		s.session.Cancel(r.id)
	}
	r.open = err == nil
	return err
}

// send does nothing while the connection is down, and leaves a peer that has just broken to Down.
func (s *connection) send(r *request) error {
	c := s.client
	if s.attempt == nil {
		return nil
	}
	c.grants, r.dst.Writable = c.grants[:0], true
	if r.src.Memory != nil {
		c.grants = append(c.grants, &r.src)
	}
	if r.dst.Memory != nil {
		c.grants = append(c.grants, &r.dst)
	}
	if r.lent != nil {
		c.grants = append(c.grants, &r.lent.grant)
	}
	if err := s.peer.Post(fabric.Message{Header: r.header, Payload: r.payload, Grants: c.grants}); err != nil {
		if s.peer.Err() != nil {
			return nil
		}
		return err
	}
	s.session.Sent(r.id)
	s.posted = true
	return nil
}

// queue posts a message that has no answer. A server that has gone needs no telling.
func (s *connection) queue(header wire.Request, key string, payload []byte) {
	if s.attempt != nil {
		s.header = header.Append(s.header[:0], key)
		_ = s.peer.Post(fabric.Message{Header: s.header, Payload: payload})
		s.posted = true
	}
}

// push sends what has been posted, as far as it can without waiting.
func (c *Client) push() {
	for _, s := range c.servers {
		if s.posted {
			s.posted = false
			s.peer.Push()
		}
	}
}

func (s *connection) cancel(r *request, why []byte) {
	if r.suspended > 0 {
		s.unsuspend(r)
	} else if tell := s.session.Cancel(r.id); tell {
		s.queue(wire.Request{Op: wire.Cancel, ID: r.id}, "", why)
	}
}

// answered takes a reply, and reports whether it is well formed.
func (s *connection) answered(id uint32, code wire.Code, d *fabric.Delivery) bool {
	r, ok := s.session.Answered(id)
	if r == nil {
		return ok
	}
	var failure *wire.Failure
	var err error
	if code != 0 {
		failure = &wire.Failure{Code: code, Text: string(d.Payload)}
		err = failure.Err()
	}
	k := r.call
	if k == nil {
		r.open = false
		return r.tx.answered(r, err, d)
	}
	if err != nil {
		r.withdraw()
	}
	r.takeBack()
	defer k.settle()
	switch {
	case err != nil && r.tx == nil:
		k.refuse(r, failure)
	case err != nil:
	case !k.op.Moves():
		r.result = bytes.Clone(d.Payload)
	case k.op == wire.Round:
		receipt, ok := wire.ParseReceipt(d.Header)
		if !ok || len(d.Payload) != len(r.result) && receipt.Keep { // Without a result, an earlier server has written it.
			k.cancel(wire.Malformed("reply"))
			return false
		}
		copy(r.result, d.Payload)
		r.touched, s.finished.seen = true, receipt.Serial
		if k.epoch == s.client.generation.Generation {
			if err = s.finished.add(r, receipt); err != nil {
				k.cancel(err)
			}
		}
	case len(d.Payload) == len(r.result) || k.loose && len(d.Payload) < len(r.result):
		copy(r.result, d.Payload)
		if len(k.traces) > 0 {
			k.traces[s.rank].note(d.Header)
		}
	default:
		k.cancel(wire.Malformed("reply"))
		return false
	}
	if r.tx != nil {
		r.tx.ended(r, err)
	}
	return true
}
