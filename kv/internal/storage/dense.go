package storage

import (
	"fmt"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/reduce"
)

// dense is this server's parts of one tensor, end to end.
type dense struct {
	layout wire.Layout
	data   core.Buffer
	parts  []byte // their states

	// sums holds a 16-bit key in float32 once it has been added to, so that
	// many pushes are rounded once.
	sums core.Buffer

	optimizer *optimizer // once gradients have been applied with state
	frozen    *frozen    // while it is being saved
}

const (
	partEmpty  = checkpoint.PartEmpty
	partStored = checkpoint.PartStored // data has it
	partSummed = checkpoint.PartSummed // sums has it, and data has it rounded
)

type optimizer struct {
	kind  optimize.Kind
	state [optimize.MaxStates]core.Buffer
	steps []uint64 // by part
}

type frozen struct {
	data, sums *checkpoint.Array
	state      [optimize.MaxStates]*checkpoint.Array
}

func (d *dense) free() {
	_ = d.data.Free()
	_ = d.sums.Free()
	d.optimizer.free()
}

func (o *optimizer) free() {
	for i := 0; o != nil && i < len(o.state); i++ {
		_ = o.state[i].Free()
	}
}

// part returns the stored bytes of the part at offset, and its state.
func (d *dense) part(offset int64, n int) ([]byte, *byte) {
	index := d.layout.Index(offset)
	return d.data.Bytes()[index*d.layout.Part:][:n], &d.parts[index]
}

// Part returns the stored bytes of the tensor's part at offset.
func (e *Entry) Part(offset int64, n int) []byte {
	data, _ := e.part(offset, n)
	return data
}

func narrow(t dtype.Type) bool { return t == dtype.Float16 || t == dtype.BFloat16 }

// A Change is what a push does: it adds, or with FlagSet replaces, or with FlagStep applies a gradient by the Rule.
type Change struct {
	Flags wire.Flags
	Rule  optimize.Rule
}

// Preserve comes before Apply, and sets aside what a checkpoint that is being written has yet to save.
func (e *Entry) Preserve(c Change, offset int64, n int) {
	f, at := e.frozen, e.layout.Index(offset)*e.layout.Part
	if f == nil {
		return
	}
	f.data.Preserve(at, n)
	switch {
	case c.Flags.Has(wire.FlagStep):
		for i := range c.Rule.Kind.States() {
			f.state[i].Preserve(at, n)
		}
	case !c.Flags.Has(wire.FlagSet):
		f.sums.Preserve(2*at, 2*n)
	}
}

// Apply changes one part of a tensor whose lock the caller holds. Different parts may be
// changed at the same time, on any goroutine. pair is scratch memory for two slices.
func (e *Entry) Apply(c Change, offset int64, src []byte, pair [][]byte) error {
	data, state := e.part(offset, len(src))
	index := e.layout.Index(offset)
	at := index * e.layout.Part
	switch {
	case c.Flags.Has(wire.FlagStep):
		var arrays [optimize.MaxStates][]byte
		var count uint64
		if o := e.optimizer; c.Rule.Kind != optimize.SGD {
			o.steps[index]++
			count = o.steps[index]
			for i := range o.kind.States() {
				arrays[i] = o.state[i].Bytes()[at:][:len(src)]
			}
		}
		step := c.Rule.At(count, false)
		step.Apply(data, src, arrays)
		return nil
	case c.Flags.Has(wire.FlagSet) || *state == partEmpty:
		copy(data, src)
		*state = partStored
		return nil
	case !narrow(e.DType):
		return reduce.Sum(e.DType, data, append(pair[:0], data, src))
	}
	sums := e.sums.Bytes()[2*at:][:2*len(src)]
	if *state == partStored {
		if err := reduce.Widen(e.DType, sums, data); err != nil {
			return err
		}
		*state = partSummed
	}
	return reduce.Accumulate(e.DType, sums, data, src)
}

// count says how many of this server's parts within a range are empty, and how many are not.
func (s *Store) count(e *Entry, offset, end int64) (empty, stored int) {
	for at := e.layout.First(s.rank, offset); at < end; at += e.layout.Stride() {
		if e.parts[e.layout.Index(at)] == partEmpty {
			empty++
		} else {
			stored++
		}
	}
	return empty, stored
}

// CheckComplete fails unless every part within a range has been written.
func (s *Store) CheckComplete(e *Entry, offset, end int64) error {
	if empty, _ := s.count(e, offset, end); empty > 0 {
		return incomplete(e.Key)
	}
	return nil
}

// PreparePush checks that a change can be applied to the whole of a range, and takes the memory that it needs.
func (s *Store) PreparePush(e *Entry, c Change, offset, end int64) error {
	empty, stored := s.count(e, offset, end)
	steps, adds := c.Flags.Has(wire.FlagStep), !c.Flags.Has(wire.FlagSet) && stored > 0
	switch {
	case steps && empty > 0:
		return incomplete(e.Key)
	case steps && c.Rule.Kind == optimize.SGD:
	case steps && e.optimizer == nil:
		return s.keepState(e, c.Rule.Kind)
	case steps:
		return CheckOptimizer(e.Key, e.optimizer.kind, c.Rule.Kind)
	case adds && !e.DType.Summable():
		return wire.NotSummable(e.Key, e.Spec)
	case adds && narrow(e.DType):
		return s.keepSums(e)
	}
	return nil
}

// CheckOptimizer refuses gradients for another optimiser than the one whose state a key has.
func CheckOptimizer(key string, kept, given optimize.Kind) error {
	if kept != given {
		return core.Errorf(wire.ErrMismatch, "key %s has the state of the optimiser %v, and these gradients are for %v", wire.Quote(key), kept, given).
			Fix("keep to one optimiser, or delete the key and push its values again")
	}
	return nil
}

// zeroed takes memory that a checkpoint may save before all of it has been used.
func (s *Store) zeroed(key, what string, n int) (core.Buffer, error) {
	b, err := s.pool.Alloc(n)
	if err != nil {
		return b, fmt.Errorf("server %d has no room for the %s of key %s: %w", s.rank, what, wire.Quote(key), err)
	}
	clear(b.Bytes())
	return b, nil
}

func (s *Store) keepSums(e *Entry) (err error) {
	if e.sums.Len() == 0 {
		e.sums, err = s.zeroed(e.Key, "float32 sums", 2*e.data.Len())
	}
	return err
}

func (s *Store) keepState(e *Entry, kind optimize.Kind) (err error) {
	o := &optimizer{kind: kind, steps: make([]uint64, len(e.parts))}
	for i := range kind.States() {
		if o.state[i], err = s.zeroed(e.Key, "optimiser's state", e.data.Len()); err != nil {
			o.free()
			return err
		}
	}
	e.optimizer = o
	return nil
}
