package version

import (
	"sync"

	"github.com/pinion-ps/pinion/core/bulk"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/delta"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/service"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// An extraction sends what a reader has selected of one part. It implements [pipeline.Work], and has one step.
type extraction struct {
	pipeline.Task
	wire.Selection
	host    *service.Host
	request *service.Request

	block, base *storage.Block // base is nil unless a delta is wanted, and can be made
	from        int64          // the first byte of the box that lies in the part
	reply       wire.Extracted
}

func extract(c *service.Conn, r *wire.Request, d *fabric.Delivery) error {
	h, layout, store := c.Host, wire.Layout{Size: r.Size, Part: wire.MaxPart, Servers: 1}, c.Host.Storage.Store
	selection, err := wire.ParseSelection(d.Payload)
	if err != nil || r.Flags != wire.FlagSnapshot {
		return wire.Malformed("selection")
	}
	q, err := c.Accept(r, d, layout)
	if err != nil {
		return err
	}
	x := &extraction{Selection: selection, host: h, request: q, from: selection.Box.Before(selection.Part)}
	h.Pipeline.Init(&x.Task, r, layout, 1)
	x.Key, x.Operands[0], x.Lane, x.Work, q.Task = store.Key(r.Key), &q.Operand, &c.Lane, x, x
	hold := c.Caller.Hold(uint64(r.Stamp))
	if err = store.CheckHold(hold); err == nil {
		x.block = store.Part(x.Key, x.Part, hold)
	}
	if x.block == nil || x.Box.Before(x.Part+int64(x.block.Len()))-x.from != r.Size {
		x.Finish(err)
		return nil
	}
	if name, _, leaf, _ := wire.ParseVersionKey(x.Key); x.Base != "" {
		x.base = store.Part(wire.VersionKey(name, x.Base, leaf), x.Part, hold)
	}
	if x.base != nil && x.base.Len() != x.block.Len() {
		store.Release(x.base)
		x.base = nil
	}
	if x.base == nil && x.contiguous() {
		x.Op = wire.Pull // It is sent from where it lies.
	}
	h.Pipeline.Start(&x.Task)
	return nil
}

func (x *extraction) contiguous() bool { return x.Box.Contiguous(x.from, int(x.End)) }

// selected returns the bytes that are wanted of a block: where they lie if they are contiguous, and otherwise in room.
func (x *extraction) selected(b *storage.Block, room []byte) []byte {
	part := b.Bytes()
	if x.contiguous() {
		return part[x.Box.Offset(x.from)-x.Part:][:x.End]
	}
	for offset, run := range x.Box.Runs(x.from, room[:x.End]) {
		copy(run, part[offset-x.Part:])
	}
	return room[:x.End]
}

func (x *extraction) Begin() error { return nil }

func (x *extraction) Prepare(st *pipeline.Step) (cost int, _ error) {
	x.reply = wire.NewExtracted(wire.Raw, st.Size, 0)
	if x.Op == wire.Pull && len(st.Mapped) == 0 {
		st.Result = x.selected(x.block, nil)
		return 0, nil
	}
	return 2 * st.Size, nil
}

var rooms = sync.Pool{New: func() any { return new([2][wire.MaxPart]byte) }}

func (x *extraction) Compute(st *pipeline.Step, _ *loop.Local) error {
	out := st.Result
	if len(st.Mapped) > 0 {
		out = st.Mapped[0]
	}
	if x.base == nil {
		if now := x.selected(x.block, out); x.contiguous() {
			bulk.Piece(out, now, false)
		}
		return nil
	}
	var room [2][]byte
	if !x.contiguous() {
		both := rooms.Get().(*[2][wire.MaxPart]byte)
		defer rooms.Put(both)
		room = [2][]byte{both[0][:], both[1][:]}
	}
	now, n, ok := x.selected(x.block, room[0]), 0, true
	if x.base != x.block {
		n, ok = delta.Encode(out, x.selected(x.base, room[1]), now)
	}
	if !ok {
		copy(out, now)
		return nil
	}
	x.reply = wire.NewExtracted(wire.Delta, n, delta.Sum(now))
	if st.Result != nil {
		st.Result = out[:n]
	}
	return nil
}

func (x *extraction) Abort(why error) {
	x.host.Pipeline.Stop(&x.Task)
	x.Finish(why)
}

func (x *extraction) Finish(err error) {
	_, length, _, _ := x.reply.Parse(int(x.End)) // It was made here.
	x.request.Sends(length)
	x.request.Answer(x.reply[:], err)
	x.host.Storage.Store.Release(x.block)
	x.host.Storage.Store.Release(x.base)
}
