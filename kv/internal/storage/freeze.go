package storage

import (
	"bytes"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// rowUnit is how much of a table is set aside when one row changes during a checkpoint.
// Less costs more book-keeping, and more makes a push of scattered rows copy more.
const rowUnit = 16 << 10

// freeze starts a snapshot of the store, in which no write is under way.
func (s *Storage) freeze(c wire.CheckpointID) *checkpoint.Snapshot {
	s.snapshot, s.taken = s.Disk.NewSnapshot(c, s.Pool), s.Store.changes
	for _, e := range s.Store.entries {
		switch {
		case !e.exists:
			continue
		case e.Table != nil:
			s.snapshot.Add(freezeTable(e.Key, e.Table))
		case len(e.parts) > 0 && bytes.Count(e.parts, []byte{partEmpty}) == len(e.parts):
			continue // It is declared, and its push comes after the snapshot.
		default:
			s.snapshot.Add(e.freeze())
		}
		e.saving, s.frozen = true, append(s.frozen, e)
	}
	return s.snapshot
}

func (s *Storage) endSnapshot() {
	if s.snapshot == nil {
		return
	}
	s.snapshot.Release()
	for _, e := range s.frozen {
		if e.saving, e.frozen = false, nil; e.Table != nil {
			e.Table.Values.Before = nil
			for i := range e.Table.State {
				e.Table.State[i].Before = nil
			}
		}
		e.reap()
	}
	s.snapshot, s.frozen = nil, nil
}

func (e *Entry) freeze() (checkpoint.Item, []*checkpoint.Array) {
	item := checkpoint.Item{Key: e.Key, DType: e.DType.String(), Shape: e.Shape, Part: e.layout.Part, Home: e.layout.Home, Parts: string(e.parts)}
	var arrays []*checkpoint.Array
	add := func(role string, t dtype.Type, b core.Buffer) *checkpoint.Array {
		spec := wire.Spec{DType: t, Shape: e.Shape}
		if int64(e.data.Len()) != e.layout.Size {
			width, err := t.Size(nil)
			if err != nil || width == 0 { // Its elements are not whole bytes.
				spec.DType, width = dtype.Uint8, 1
			}
			spec.Shape = []int64{int64(b.Len()) / width}
		}
		read := func(p []byte, offset int64) { copy(p, b.Bytes()[offset:]) }
		arrays = append(arrays, &checkpoint.Array{Role: role, Spec: spec, Unit: e.layout.Part, Read: read})
		return arrays[len(arrays)-1]
	}
	e.frozen = &frozen{data: add(checkpoint.Values, e.DType, e.data)}
	if slices.Contains(e.parts, partSummed) {
		e.frozen.sums = add(checkpoint.Sums, dtype.Float32, e.sums)
	}
	if o := e.optimizer; o != nil {
		item.Optimizer, item.Steps = o.kind, slices.Clone(o.steps)
		for i, role := range o.kind.States() {
			e.frozen.state[i] = add(role, dtype.Float32, o.state[i])
		}
	}
	return item, arrays
}

func freezeTable(key string, t *rows.Table) (checkpoint.Item, []*checkpoint.Array) {
	spec := wire.Spec{DType: dtype.Float32, Shape: []int64{t.Rows(), int64(t.Width)}}
	column := func(role string, c *rows.Column) *checkpoint.Array {
		a := &checkpoint.Array{Role: role, Spec: spec, Unit: rowUnit, Read: c.Read}
		c.Before = a.Preserve
		return a
	}
	arrays := []*checkpoint.Array{
		column(checkpoint.Values, &t.Values),
		{Role: checkpoint.IDs, Spec: wire.Spec{DType: dtype.Uint64, Shape: spec.Shape[:1]}, Unit: wire.MaxPart, Read: t.IDs.Read},
	}
	for i, role := range t.Kind.States() {
		arrays = append(arrays, column(role, &t.State[i]))
	}
	return checkpoint.Item{Key: key, DType: spec.DType.String(), Shape: spec.Shape, Init: new(t.Init), Optimizer: t.Kind, Steps: []uint64{t.Steps}}, arrays
}
