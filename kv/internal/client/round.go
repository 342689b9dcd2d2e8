package client

import (
	"bytes"
	"context"
	"encoding/binary"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/tensor"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// This file has what a worker records so that a round can outlive its server. Package round says how that is used.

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
	return c.start(ctx, &w)
}

// A roundState is the part of a request that only rounds use.
type roundState struct {
	landed  fabric.Spans // where the result has replaced the input, if it is in place
	touched bool         // some of the input may have been replaced
	stamp   wire.Stamp   // with which it was last sent
	watched bool         // its state is in the connection's ledger
	marks   []byte       // see [wire.Ledger.Marks]; nil unless the server may write to the input
	lent    *lentMarks   // if those are not in the ledger
}

type lentMarks struct {
	buffer core.Buffer
	grant  fabric.Grant
}

func (r *request) inPlace() bool { return tensor.Same(r.from, r.to) }

func (r *request) layout() wire.Layout {
	return wire.NewLayout(r.key, r.head.Size, len(r.server.client.servers))
}

// lendRound chooses how the server may reach the memory of a round that has its ID, and returns the flags that say so.
func (s *connection) lendRound(r *request) (flags wire.Flags) {
	if r.inPlace() {
		r.dst.Landed = &r.landed
	}
	if len(r.landed) > 0 {
		var held fabric.Spans
		for _, span := range r.landed {
			from := r.layout().InShare(r.head.Offset + span.From)
			held.Add(from, from+span.To-span.From)
		}
		r.payload = wire.AppendSpans(nil, held)
	}
	if !r.call.exposed || !s.peer.Maps() {
		return 0
	}
	// A server may write only where it can keep the record. If the pool has no room for that, it gets copies.
	if r.watched = s.shareLedger(); r.watched && r.inPlace() && r.gpu == nil {
		flags = wire.FlagInPlace
		if r.marks = s.ledger.Marks(r.id, r.head.Length); r.marks == nil {
			buffer, err := s.client.Pool.Alloc(wire.Blocks(r.head.Length))
			if r.marks, r.watched = buffer.Bytes(), err == nil; r.watched {
				r.lent = s.client.lentMarks.Get()
				r.lent.buffer, r.lent.grant.Memory, r.lent.grant.Writable = buffer, r.marks, true
				clear(r.marks)
			}
		}
	}
	if !r.watched {
		r.src.Private, r.dst.Private = true, true
		return 0
	}
	s.ledger.Clear(r.id)
	return flags | wire.FlagWatched
}

// shareLedger reports whether the server has one.
func (s *connection) shareLedger() bool {
	if s.ledger != nil {
		return true
	}
	buffer, err := s.client.Pool.Alloc(wire.LedgerSize(s.attempt.opened.Loops))
	if err != nil {
		return false
	}
	clear(buffer.Bytes())
	s.ledgerBuffer, s.ledger, s.ledgerGrant = buffer, buffer.Bytes(), &fabric.Grant{Memory: buffer.Bytes(), Writable: true}
	header := wire.Request{Op: wire.Share}
	_ = s.peer.Post(fabric.Message{Header: header.Append(nil, ""), Grants: []*fabric.Grant{s.ledgerGrant}}) // If the connection has broken, Down follows.
	return true
}

func (s *connection) dropLedger() {
	if s.ledger != nil {
		s.ledgerGrant.Revoke()
		_ = s.ledgerBuffer.Free() // It is freed here alone.
		s.ledger = nil
	}
}

// withdraw comes before takeBack, unless the round has succeeded. From then on the server neither begins nor finishes it.
func (r *request) withdraw() {
	if r.watched && r.server.ledger.Withdraw(r.id, r.stamp) {
		r.touched = true
	} else {
		r.marks = nil
	}
}

func (r *request) endWatch() {
	if r.lent != nil {
		r.lent.grant.Revoke()
		_ = r.lent.buffer.Free() // It is freed here alone.
		r.server.client.lentMarks.Put(r.lent)
	}
	r.watched, r.marks, r.lent = false, nil, nil
}

// salvage follows withdraw. It learns what a server that has stopped has written into the memory that it mapped, and finishes the blocks that it left torn.
func (r *request) salvage() {
	if r.marks == nil {
		return
	}
	for loop := range r.server.ledger.Loops() {
		tag, block := r.server.ledger.Slot(loop)
		if id, number := wire.ParseBlockTag(*tag); *tag != 0 && id == r.id && number < int64(len(r.marks)) {
			copy(r.to[number*wire.Block:], block)
			r.marks[number] = 1
		}
	}
	for number, mark := range r.marks {
		if from := int64(number) * wire.Block; mark != 0 {
			r.landed.Add(from, min(from+wire.Block, int64(len(r.to))))
		}
	}
}

// finished has the rounds of which the worker has its result, while another may not. Each is
// its receipt's serial, the lengths of its header and of the copy of its result, and then those two.
type finished struct {
	log  bytes.Buffer
	seen uint64 // the serial of the last receipt on this connection
}

const (
	finishedHead = 8 + 4 + 4

	// finishedRoom is what the log keeps when it is empty. It covers what a server has a worker keep.
	finishedRoom = 4 << 20
)

var le = binary.LittleEndian

func cutFinished(log []byte) (serial uint64, header, result []byte, size int) {
	headerEnd := finishedHead + int(le.Uint32(log[8:]))
	size = headerEnd + int(le.Uint32(log[12:]))
	return le.Uint64(log), log[finishedHead:headerEnd], log[headerEnd:size], size
}

// add takes the receipt of a round whose result is in its output.
func (f *finished) add(r *request, receipt wire.Receipt) (err error) {
	for f.log.Len() > 0 {
		serial, _, _, size := cutFinished(f.log.Bytes())
		if serial > receipt.Settled {
			break
		}
		f.log.Next(size)
	}
	if f.log.Len() == 0 && f.log.Cap() > finishedRoom {
		f.log = bytes.Buffer{}
	}
	var share int
	if receipt.Keep {
		share = int(r.layout().ShareOf(r.server.rank, r.head.Offset, r.head.Offset+r.head.Length))
	}
	f.log.Grow(finishedHead + len(r.header) + share)
	entry := le.AppendUint32(le.AppendUint32(le.AppendUint64(f.log.AvailableBuffer(), receipt.Serial), uint32(len(r.header))), uint32(share))
	entry = append(entry, r.header...)
	if receipt.Keep {
		for part := range r.parts(r.to) {
			if entry = entry[:len(entry)+len(part)]; err == nil {
				err = tensor.Copy(r.gpu, entry[len(entry)-len(part):], part)
			}
		}
	}
	if err == nil {
		f.log.Write(entry)
	}
	return err
}

// each gives the rounds in order. A header's Key, and a result, are valid until the next add.
func (f *finished) each(do func(header *wire.Request, result []byte)) {
	for log := f.log.Bytes(); len(log) > 0; {
		var header wire.Request
		_, encoded, result, size := cutFinished(log)
		_ = header.Parse(encoded) // This process made it.
		do(&header, result)
		log = log[size:]
	}
}

// parts gives those of the request's server, in memory that is laid out as its tensor is.
func (r *request) parts(memory []byte) func(yield func([]byte) bool) {
	return func(yield func([]byte) bool) {
		layout := r.layout()
		for at := layout.First(r.server.rank, r.head.Offset) - r.head.Offset; at < r.head.Length; at += layout.Stride() {
			if !yield(memory[at:min(at+layout.Part, r.head.Length)]) {
				return
			}
		}
	}
}
