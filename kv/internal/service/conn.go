package service

import (
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Conn is the server's side of a connection from a worker, a plain client, or a server that leads a checkpoint.
type Conn struct {
	Host  *Host
	Peer  *fabric.Peer
	Hello wire.Hello

	// Client is 0 until the client has opened its session. Only then may it use a service.
	Client uint64
	Caller storage.Caller

	// Membership is zero while the client is in no generation.
	Membership wire.Membership

	// Lane is for its pushes and pulls.
	Lane pipeline.Lane

	// Ledger is set if a worker has shared one that this process maps. Its window is held until the connection has ended.
	Ledger       wire.Ledger
	LedgerWindow fabric.Window

	requests []*Request // by ID
	provider string
	traffic  *wire.Traffic // of that provider
}

// Reply answers a request, with the error if there is one.
func (c *Conn) Reply(id uint32, payload []byte, err error) { c.reply(id, nil, payload, err) }

// ReplyAfter replies once the log is synced up to a position, so that no crash undoes what the reply says. It keeps the payload.
func (c *Conn) ReplyAfter(logged journal.Position, id uint32, payload []byte, err error) {
	c.Host.Storage.Store.WhenSynced(logged, func() { c.Reply(id, payload, err) })
}

func (c *Conn) reply(id uint32, receipt *wire.Receipt, payload []byte, err error) {
	var code wire.Code
	if err != nil {
		f := wire.Fail(err)
		code, payload = f.Code, []byte(f.Text)
	}
	h := c.Host
	h.header = wire.AppendReply(h.header[:0], id, code)
	if receipt != nil {
		h.header = receipt.Append(h.header)
	}
	_ = c.Peer.Post(fabric.Message{Header: h.header, Payload: payload}) // If the connection has broken, Down follows.
}

// Cancel gives up a request. It finds none if the cancellation crossed the answer.
func (c *Conn) Cancel(id uint32, why error) {
	if int(id) < len(c.requests) && c.requests[id] != nil {
		c.requests[id].Task.Abort(why)
	}
}

// CancelAll gives up every request.
func (c *Conn) CancelAll(why error) {
	for id := range c.requests {
		c.Cancel(uint32(id), why)
	}
}

// A Request is a push, a pull, a round or a deletion that has not been answered. Its Answer ends it.
type Request struct {
	pipeline.Operand

	// Task is set by the service, unless it answers at once.
	Task interface{ Abort(why error) }

	Arrived time.Duration // on [wire.Clock]

	// Receipt, if set, goes with the answer.
	Receipt *wire.Receipt

	Conn           *Conn
	ID             uint32
	buffer         core.Buffer // that has the payload, unless the pool is full
	received, sent int64
}

// Accept checks a request's grants and payload against its header, and keeps the grants until it is answered.
func (c *Conn) Accept(r *wire.Request, d *fabric.Delivery, layout wire.Layout) (*Request, error) {
	h, slot := c.Host, container.At(&c.requests, int(r.ID))
	o := pipeline.Operand{InlineIn: r.Flags.Has(wire.FlagInlineIn), InlineOut: r.Flags.Has(wire.FlagInlineOut)}
	windows, ok := d.Windows, *slot == nil
	take := func(writable bool) (w fabric.Window) {
		if len(windows) > 0 {
			w, windows = windows[0], windows[1:]
		}
		ok = ok && r.Length > 0 && int64(w.Len()) == r.Length && w.Writable() == writable
		return w
	}
	givenUp := r.Flags.Has(wire.FlagGivenUp | wire.FlagLanded)
	lends := !givenUp && !r.Flags.Has(wire.FlagBare) && (!r.Op.Rows() || r.Size > 0 && !r.Flags.Has(wire.FlagDrop))
	if r.Op.Gives() && !o.InlineIn && lends {
		o.Src = take(false)
	}
	if r.Op.Takes() && !o.InlineOut && lends {
		o.Dst = take(true)
	}
	if r.Op == wire.Round && r.Flags.Has(wire.FlagInPlace) && len(windows) == 1 {
		o.Progress, windows = windows[0], nil
		ok = ok && o.Progress.Writable() && int64(o.Progress.Len())*wire.Block >= r.Length
	}
	if o.InlineIn || o.InlineOut {
		ok = ok && r.Length == r.Size && r.Size <= wire.MaxInline && layout.Home == h.Rank && !r.Op.Rows() &&
			(!o.InlineIn || r.Op.Gives() && int64(len(d.Payload)) == r.Length) && (!o.InlineOut || r.Op.Takes())
	}
	if r.Flags.Has(wire.FlagBare) {
		ok = ok && r.Op <= wire.Pull && layout.First(h.Rank, r.Offset) >= r.Offset+r.Length
	}
	if ok && r.Op.Rows() {
		_, _, _, ok = r.Lists(d.Payload)
	}
	if !ok || len(windows) > 0 || givenUp && r.Op != wire.Round {
		return nil, wire.Malformed("request")
	}

	q := h.requests.Get()
	o.Answer = q.Answer
	if o.Answer == nil { // It is made once, so that later requests allocate nothing.
		o.Answer = q.answer
	}
	*q, *slot = Request{Operand: o, Conn: c, ID: r.ID, Arrived: wire.Clock()}, q
	share := layout.ShareOf(h.Rank, r.Offset, r.Offset+r.Length)
	if r.Flags.Has(wire.FlagLanded | wire.FlagDrop) {
		share = 0
	}
	if r.Op.Gives() {
		q.received = share
	}
	if r.Op.Takes() {
		q.sent = share
	}
	return q, nil
}

// Sends says how many bytes the request is sent, if that is not its length.
func (q *Request) Sends(n int) { q.sent = int64(n) }

// Keep copies the request's payload, which lasts only while its message is handled.
func (q *Request) Keep(payload []byte) {
	q.buffer, _ = q.Conn.Host.Pool.Alloc(len(payload)) // A full server goes on serving, from Go's memory.
	q.Payload = q.buffer.Bytes()[:0]
	q.Payload = append(q.Payload, payload...)
}

// answer ends the request's grants before its reply arrives.
func (q *Request) answer(result []byte, err error) {
	c := q.Conn
	q.Src.Release()
	q.Dst.Release()
	q.Progress.Release()
	c.reply(q.ID, q.Receipt, result, err)
	_ = q.buffer.Free() // It is freed here alone.
	c.count(q, err)
	c.requests[q.ID] = nil
	*q = Request{Operand: pipeline.Operand{Answer: q.Answer}}
	c.Host.requests.Put(q)
}

// count adds a request to the traffic of the provider that the connection is on now.
func (c *Conn) count(q *Request, err error) {
	if provider := c.Peer.Provider(); provider != c.provider {
		if c.Host.Traffic[provider] == nil {
			c.Host.Traffic[provider] = new(wire.Traffic)
		}
		c.provider, c.traffic = provider, c.Host.Traffic[provider]
	}
	if err != nil {
		c.traffic.Failures++
	} else {
		c.traffic.Add(q.received, q.sent, wire.Clock()-q.Arrived)
	}
}
