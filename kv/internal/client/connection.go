package client

import (
	"bytes"
	"time"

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
	marked  wire.Epoch   // the last snapshot that this peer was sent a mark for
	posted  bool         // something, since the last flush
}

// A request is one message to one server.
type request struct {
	call     *call
	server   *connection
	key      string
	first    int // the index in the call of its tensor's first request
	id       uint32
	open     bool
	src, dst fabric.Grant
	result   []byte // where an inline result goes, or a copy of the answer to a question

	// With these it can be sent again.
	header, payload []byte
	after           wire.Epoch // the last snapshot that the client had marked
	round           uint64
}

func (c *Client) addServer(rank int) *connection {
	s := &connection{client: c, rank: rank}
	s.alarm.Ring = func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		s.fail(s.session.Tick(time.Now()))
	}
	c.servers = append(c.servers, s)
	c.away++
	return s
}

// lend posts a request for a tensor, inline or under grants. Only the fabric may touch GPU memory.
func (s *connection) lend(r *request, header wire.Request, size int64, src, dst []byte, onGPU bool) {
	inline := 0
	switch {
	case header.Flags.Has(wire.FlagGivenUp):
	case size == 0 || !onGPU && size <= int64(min(s.peer.InlineLimit(), wire.MaxInline, maxInlineBytes-s.session.Inline)):
		inline, r.payload, r.result = int(size), src, dst
		if header.Op.Gives() {
			header.Flags |= wire.FlagInlineIn
		}
		if header.Op.Takes() {
			header.Flags |= wire.FlagInlineOut
		}
	default:
		r.src.Memory, r.dst.Memory = src, dst
	}
	s.post(r, &header, inline)
}

// post opens a request, and queues it if the connection is up. It leaves a failure in the request's call.
func (s *connection) post(r *request, header *wire.Request, inline int) {
	k := r.call
	id, seq, err := s.session.Begin(r, header.Op, inline)
	if err == nil {
		if header.Op.Writes() {
			header.Seq = seq
		}
		header.ID, r.id, r.after, r.round = id, id, s.client.snapshot.marked, header.Seq
		r.header = header.Append(r.header[:0], r.key)
		if err = s.send(r); err != nil {
			s.session.Cancel(id)
		}
	}
	if err != nil {
		r.src.Memory, r.dst.Memory = nil, nil
		if k.err == nil || k.refused {
			k.err, k.refused = err, false
		}
		return
	}
	r.open = true
	k.pending++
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

// notify sends a message that has no answer. A server that has gone needs no telling.
func (s *connection) notify(header wire.Request, payload []byte) {
	if s.attempt != nil {
		_ = s.peer.Post(fabric.Message{Header: header.Append(nil, ""), Payload: payload})
		s.peer.Push()
	}
}

func (s *connection) cancel(r *request, why []byte) {
	if tell := s.session.Cancel(r.id); tell {
		header := wire.Request{Op: wire.Cancel, ID: r.id}
		_ = s.peer.Post(fabric.Message{Header: header.Append(nil, ""), Payload: why}) // A server that has gone needs no telling.
	}
}

// answered takes a reply, and reports whether it is well formed.
func (s *connection) answered(id uint32, code wire.Code, d *fabric.Delivery) bool {
	r, ok := s.session.Answered(id)
	if r == nil {
		return ok
	}
	k := r.call
	k.close(r)
	switch {
	case code != 0:
		k.refuse(r, &wire.Failure{Code: code, Text: string(d.Payload)})
	case !k.op.Moves():
		r.result = bytes.Clone(d.Payload)
	case len(d.Payload) == len(r.result) || k.loose && len(d.Payload) < len(r.result):
		copy(r.result, d.Payload)
		if len(k.traces) > 0 {
			k.traces[s.rank].note(d.Header)
		}
	default:
		k.cancel(wire.Malformed("reply"))
		return false
	}
	return true
}
