package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/reduce"
)

// A loader fills a store with this server's share of what any number of servers saved.
type loader struct {
	*Store
	ctx     context.Context
	filling map[*Entry]*filling
	buffer  []byte
}

// filling follows a tensor's parts, each of which may come in several pieces.
type filling struct {
	bytes    []int64 // by part
	unsummed [][2]int64
}

func (l *loader) take(from checkpoint.Source) error {
	if from.Init != nil {
		return l.takeRows(from)
	}
	r := wire.Request{Op: wire.Push, Spec: from.Spec(), Key: []byte(from.Key)}
	old := from.Layout(from.Servers)
	now := wire.NewLayout(from.Key, old.Size, l.servers)
	if now.Share(l.rank) == 0 && now.Home != l.rank {
		return nil
	}
	e, err := l.Find(&r, now, true)
	if err != nil {
		return err
	}
	if l.list(e); l.filling[e] == nil {
		l.filling[e] = &filling{bytes: make([]int64, len(e.parts))}
	}
	if from.Optimizer != optimize.SGD && e.optimizer == nil {
		err = l.keepState(e, from.Optimizer)
	}
	// Parts are powers of two, so a piece of the smaller size lies within one part of each layout.
	piece := min(old.Part, now.Part)
	for i, start := int64(0), old.First(from.Rank, 0); start < old.Size; i, start = i+1, start+old.Stride() {
		for at := start; at < min(start+old.Part, old.Size) && err == nil; at += piece {
			if from.Parts[i] != partEmpty && now.Owner(at) == l.rank {
				err = l.takePiece(from, e, i, i*old.Part+at-start, now.Index(at)*now.Part+at%now.Part, min(piece, old.Size-at))
			}
		}
	}
	return err
}

// takePiece moves n bytes of the saved part, from an offset in the saved share to one in the entry's.
func (l *loader) takePiece(from checkpoint.Source, e *Entry, part, offset, to, n int64) error {
	f, index := l.filling[e], to/e.layout.Part
	f.bytes[index] += n
	err := from.Read(checkpoint.Values, e.data.Bytes()[to:][:n], offset)
	switch {
	case !narrow(e.DType):
	case from.Parts[part] != partSummed:
		f.unsummed = append(f.unsummed, [2]int64{to, n})
	case err == nil:
		if err = l.keepSums(e); err == nil {
			err = from.Read(checkpoint.Sums, e.sums.Bytes()[2*to:][:2*n], 2*offset)
		}
	}
	if from.Optimizer == optimize.SGD || err != nil {
		return err
	}
	o := e.optimizer
	if err = CheckOptimizer(e.Key, o.kind, from.Optimizer); err != nil {
		return err
	}
	o.steps[index] = max(o.steps[index], from.Steps[part])
	for i, role := range o.kind.States() {
		err = errors.Join(err, from.Read(role, o.state[i].Bytes()[to:][:n], offset))
	}
	return err
}

func (l *loader) finish() (err error) {
	for e, f := range l.filling {
		state := byte(partStored)
		if e.sums.Len() > 0 {
			state = partSummed
			for _, piece := range f.unsummed {
				err = errors.Join(err, reduce.Widen(e.DType, e.sums.Bytes()[2*piece[0]:][:2*piece[1]], e.data.Bytes()[piece[0]:][:piece[1]]))
			}
		}
		for i, n := range f.bytes {
			if n == min(e.layout.Part, int64(e.data.Len())-int64(i)*e.layout.Part) {
				e.parts[i] = state
			}
		}
	}
	return err
}

func (l *loader) takeRows(from checkpoint.Source) error {
	r := wire.Request{Op: wire.PushRows, Spec: wire.Spec{DType: dtype.Float32, Shape: from.Shape}, Init: *from.Init, Key: []byte(from.Key)}
	e, err := l.Find(&r, wire.Layout{}, true)
	if err != nil {
		return err
	}
	l.list(e)
	t := e.Table
	if from.Optimizer != optimize.SGD && t.Kind == optimize.SGD {
		err = t.KeepState(from.Optimizer)
	} else if from.Optimizer != optimize.SGD {
		err = CheckOptimizer(e.Key, t.Kind, from.Optimizer)
	}
	t.Steps = max(t.Steps, from.Steps[0])
	size := 4 * int64(t.Width)
	batch := min(wire.MaxRows, wire.MaxPart/size)
	if l.buffer == nil {
		l.buffer = make([]byte, wire.MaxPart)
	}
	var rows []uint32
	for first, ids := int64(0), make([]byte, 8*batch); first < from.Shape[0] && err == nil; first += batch {
		n := min(batch, from.Shape[0]-first)
		if err = cmp.Or(l.ctx.Err(), from.Read(checkpoint.IDs, ids[:8*n], 8*first)); err != nil {
			break
		}
		var own []int64
		for i := range n {
			if wire.RowHome(le.Uint64(ids[8*i:]), l.servers) == l.rank {
				copy(ids[8*len(own):][:8], ids[8*i:])
				own = append(own, i)
			}
		}
		if rows, err = t.Find(rows[:0], ids[:8*len(own)]); err != nil {
			return fmt.Errorf("server %d has no room for the rows of table %s: %w", l.rank, wire.Quote(e.Key), err)
		}
		for i, role := range append([]string{checkpoint.Values}, from.Optimizer.States()...) {
			column := &t.Values
			if i > 0 {
				column = &t.State[i-1]
			}
			err = errors.Join(err, from.Read(role, l.buffer[:n*size], first*size))
			for to, at := range own {
				copy(l.buffer[int64(to)*size:][:size], l.buffer[at*size:])
			}
			column.Set(rows, l.buffer)
		}
	}
	return err
}
