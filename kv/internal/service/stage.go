package service

import (
	"github.com/pinion-ps/pinion/core/bulk"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/storage"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/reduce"
)

// A staging takes one write into its transaction's batch. It implements [pipeline.Work], with a step for each piece.
type staging struct {
	pipeline.Task
	tx      *Transaction
	request *Request
	change  *storage.Change
	node    container.Node[staging]

	land     func(int64) []byte // these are made once
	computed func(*pipeline.Step) error
}

// Stage is the [Handler] of every request that writes.
func Stage(c *Conn, r *wire.Request, d *fabric.Delivery) error {
	var layout wire.Layout
	switch r.Op {
	case wire.Push:
		layout = wire.NewLayout(r.Key, r.Size, c.Host.Servers)
	case wire.Delete:
		for rest := d.Payload; len(rest) > 0; {
			var ok bool
			if _, rest, ok = wire.CutKey(rest); !ok {
				return wire.Malformed("list of keys")
			}
		}
	}
	q, err := c.Accept(r, d, layout)
	if err != nil {
		return err
	}
	t, err := c.join(r, q)
	if t == nil {
		return err
	}
	s := c.Host.stagings.Get()
	if s.land == nil {
		s.land, s.computed = s.piece, s.filled
	}
	s.tx, s.request, s.change = t, q, t.NewChange(r, d.Payload)
	if r.Flags.Has(wire.FlagLast) {
		t.asked, t.stamp, t.carrier = wire.Commit, 0, q
	}
	first := t.unplaced.First() == nil
	t.unplaced.Push(&s.node, s)
	if first && t.place(s, d.Payload) {
		return nil
	}
	if r.Op != wire.Delete {
		q.Keep(d.Payload)
	}
	return nil
}

// place takes the memory for the first write that has none, and starts to fill it. It reports false if that has to wait.
// Otherwise the transaction may have ended.
func (t *Transaction) place(s *staging, payload []byte) bool {
	h, c := t.conn.Host, s.change
	err := h.admit(t, c)
	if err != nil && h.wait(t, c, err) {
		return false
	}
	if err == nil {
		s.node.Remove()
		t.stagings.Push(&s.node, s)
		err = s.takePayload(payload)
	}
	if err != nil || s.request.Src.Len() == 0 {
		s.Finish(err)
		return true
	}
	h.Pipeline.Init(&s.Task, &c.Request, c.Layout, 1)
	s.Key, s.Operands[0], s.Lane, s.Work, s.Computed = c.Name, &s.request.Operand, &t.conn.Lane, s, s.computed
	// A card could write there only after the memory had been pinned, so it writes to the scratch memory, which already is.
	if provider := t.conn.Peer.Provider(); !s.request.Src.Mapped() && !c.Sums() && (provider == "tcp" || provider == "shm") {
		s.Land = s.land
	}
	h.Pipeline.Start(&s.Task)
	return true
}

// takePayload stages what has come inside the message: a small tensor, or the ids of some rows.
func (s *staging) takePayload(payload []byte) error {
	c, piece := s.change, 0
	switch {
	case c.Op.Rows() && c.Size > 0:
		piece = storage.IDsPiece
	case !s.request.InlineIn || c.Size == 0:
		return nil
	}
	copy(c.Piece(piece), payload)
	return s.tx.Filled(c, piece)
}

func (s *staging) piece(offset int64) []byte { return s.change.Piece(s.change.PieceAt(offset)) }

func (s *staging) Begin() error { return nil }

func (s *staging) Prepare(st *pipeline.Step) (cost int, _ error) {
	if s.Land != nil {
		return 0, nil
	}
	return 2 * st.Size, nil
}

func (s *staging) Compute(st *pipeline.Step, local *loop.Local) error {
	i, src, large := s.change.PieceAt(st.Offset), st.Sources[0], s.Layout.Size >= bulk.Large
	dst, base := s.change.Piece(i), s.change.Base(i)
	if base == nil {
		bulk.Piece(dst, src, large)
		return nil
	}
	if !large {
		local.Slices = append(local.Slices[:0], base, src)
		return reduce.Sum(s.change.DType, dst, local.Slices)
	}
	// The sum is written around the cache, which spares reading what it replaces.
	defer bulk.Fence()
	for at := 0; at < len(src); at += len(local.Block) {
		block := local.Block[:min(len(local.Block), len(src)-at)]
		end := at + len(block)
		local.Slices = append(local.Slices[:0], base[at:end], src[at:end])
		if err := reduce.Sum(s.change.DType, block, local.Slices); err != nil {
			return err
		}
		bulk.Copy(dst[at:end], block, base[end:])
	}
	return nil
}

func (s *staging) filled(st *pipeline.Step) error {
	return s.tx.Filled(s.change, s.change.PieceAt(st.Offset))
}

func (s *staging) Finish(err error) {
	t := s.tx
	if err != nil {
		t.Abort(err)
		return
	}
	// A client that waits for this answer then locks, and should not hold its keys while the disk catches up.
	var after journal.Position
	if !t.Solo && s.change.Flags.Has(wire.FlagWait) {
		after = t.Logged
	}
	s.end(after, nil)
	t.pass()
}

// end answers the request, unless that carries the commit.
func (s *staging) end(after journal.Position, err error) {
	t := s.tx
	s.node.Remove()
	if s.request != t.carrier {
		s.request.AnswerAfter(after, nil, err)
	}
	s.tx, s.request, s.change = nil, nil, nil
	t.conn.Host.stagings.Put(s)
}
