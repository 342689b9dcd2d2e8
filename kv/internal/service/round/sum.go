package round

import (
	"cmp"

	"github.com/pinion-ps/pinion/core/bulk"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/reduce"
)

// Begin implements [pipeline.Work]. It tells the workers whose input it will overwrite where that lies, and picks one to keep the record.
func (rd *round) Begin() (err error) {
	for i := 0; i < len(rd.members) && err == nil; i++ {
		m := &rd.members[i]
		q := m.request
		if q == nil || !m.flags.Has(wire.FlagInPlace) || !m.flags.Has(wire.FlagWatched) || !q.Dst.Mapped() {
			continue
		}
		if q.Conn.Ledger != nil {
			q.Conn.Ledger.Begin(q.ID, m.stamp, rd.End-rd.Offset)
		}
		if err = m.check(); err != nil || rd.keeper != nil {
			continue
		}
		if rd.keeper, rd.marks = q, q.Conn.Ledger.Marks(q.ID, rd.End-rd.Offset); rd.marks == nil {
			if rd.marks, err = q.Progress.Memory(); rd.marks == nil {
				err = cmp.Or(err, wire.Malformed("round"))
			}
		}
	}
	return err
}

// Prepare implements [pipeline.Work].
func (rd *round) Prepare(st *pipeline.Step) (cost int, err error) {
	if q := rd.keeper; q != nil {
		_, err = q.Progress.Memory() // The worker may have taken it back.
	}
	return st.Size * (len(st.Sources) + len(st.Mapped)), err
}

// Compute implements [pipeline.Work]. It adds the sources in rank order, element by element,
// so the bits of the result depend neither on how the tensor is cut nor on which loop adds it.
func (rd *round) Compute(st *pipeline.Step, local *loop.Local) error {
	if len(st.Mapped) == 0 && rd.held == nil {
		return rd.combine(st.Result, st.Sources)
	}
	// Large destinations that summing has not brought into the cache are written around it.
	bypass := st.Result == nil && rd.Layout.Size*int64(len(st.Sources)) >= bulk.Large && &st.Mapped[0][0] != &st.Sources[0][0]
	if bypass {
		defer bulk.Fence()
	}
	// The stores to a ledger need no fence. It is read only after this process has stopped.
	room, tag := local.Block, new(uint64)
	if rd.keeper != nil {
		tag, room = rd.keeper.Conn.Ledger.Slot(local.Loop)
	}
	local.Slices = container.Zeroed(local.Slices, len(st.Sources))
	for at := 0; at < st.Size; at += len(room) {
		block, number := room[:min(len(room), st.Size-at)], (st.Offset-rd.Offset+int64(at))/wire.Block
		for i, source := range st.Sources {
			local.Slices[i] = source[at:][:len(block)]
		}
		if err := rd.combine(block, local.Slices); err != nil {
			return err
		}
		if rd.held != nil {
			rd.repair(block, local.Slices, rd.Layout.InShare(st.Offset)+int64(at))
		}
		if rd.keeper != nil {
			*tag = wire.BlockTag(rd.keeper.ID, number)
		}
		for i, dst := range st.Mapped {
			if bypass {
				bulk.Copy(dst[at:], block, st.Sources[i][at+len(block):])
			} else {
				copy(dst[at:], block)
			}
		}
		if rd.keeper != nil {
			rd.marks[number] = 1
			*tag = 0
		}
		if st.Result != nil {
			copy(st.Result[at:], block)
		}
	}
	return nil
}

func (rd *round) combine(result []byte, sources [][]byte) error {
	if rd.Flags.Has(wire.FlagMean) {
		return reduce.Mean(rd.spec.DType, result, sources)
	}
	return reduce.Sum(rd.spec.DType, result, sources)
}

// repair replaces the sums of a block, which starts at an offset in the server's share, wherever a worker holds the result.
func (rd *round) repair(block []byte, sources [][]byte, offset int64) {
	for i, held := range rd.held {
		if rd.members[i].request == nil {
			continue
		}
		for _, span := range held {
			if from, to := max(span.From-offset, 0), min(span.To-offset, int64(len(block))); from < to {
				copy(block[from:to], sources[0][from:to])
			}
		}
		sources = sources[1:]
	}
}
