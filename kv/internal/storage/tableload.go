package storage

import (
	"cmp"
	"context"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// declareTable returns the entry of a table, which it makes if need be.
func (s *Store) declareTable(h tableHead) (e *Entry, err error) {
	if e = s.entries[h.key]; e == nil {
		if e, err = s.newTable(h); err != nil {
			return nil, s.errLoading(h.key, err)
		}
		s.insert(e, 0)
	}
	if err = e.checkTable(h.width, h.init); err == nil {
		e.table.policy, e.table.clock = h.policy, max(e.table.clock, h.clock)
	}
	return e, err
}

func (l *loader) takeHead(d *decoder) error {
	head, number, clears, horizon := d.tableHead(), int(d.below(sheetCount)), d.number() != 0, d.number()
	if d.require(len(d.rest)%rows.LabelSize == 0); d.bad {
		return nil
	}
	e, err := l.declareTable(head)
	if err != nil {
		return err
	}
	t, sh := e.table, e.table.sheets()[number]
	if clears {
		empty, err := l.newSheet(number, sh.Width, sh.Init, sh.Seed())
		if err != nil {
			return l.errLoading(head.key, err)
		}
		sh.Free()
		*sh = *empty
	}
	sh.Gone.Forget(horizon)
	for cell := range slices.Chunk(d.rest, rows.LabelSize) {
		grave := parseLabel(cell)
		sh.Gone.Add(grave.ID, grave.Written)
		if row := sh.Find(grave.ID); row != rows.Absent {
			sh.Remove([]uint32{row}, 0, sh.moved)
		}
	}
	sh.cutGone = sh.Gone.Last
	l.trim(t)
	return nil
}

func (l *loader) takeRows(d *decoder) error {
	e, number, kind, steps, count := l.entries[string(d.text())], d.below(sheetCount), d.optimizer(), d.number(), int(d.below(wire.MaxPart))
	if d.require(e != nil && e.table != nil && (number == 0 || kind == optimize.SGD)); d.bad {
		return nil
	}
	sh := e.table.sheets()[number]
	if d.require(len(d.rest) == count*sh.rowSize(kind)); d.bad {
		return nil
	}
	return l.putRows(e, sh, kind, steps, d.rest)
}

// putRows stores rows as [sheet.appendRows] gives them, which it may change.
func (l *loader) putRows(e *Entry, sh *sheet, kind optimize.Kind, steps uint64, saved []byte) error {
	if err := e.adopt(kind); err != nil {
		return err
	}
	var columns [][]byte
	count := len(saved) / sh.rowSize(kind)
	for _, size := range sh.cellSizes(kind) {
		columns, saved = append(columns, saved[:count*size]), saved[count*size:]
	}
	count, l.ids, l.absent = l.keepRows(columns), l.ids[:0], l.absent[:0]
	label := func(i int) rows.Label { return parseLabel(columns[0][i*rows.LabelSize:]) }
	for i := range count {
		l.ids = le.AppendUint64(l.ids, label(i).ID)
	}
	l.found = container.Zeroed(l.found, count)
	sh.LookUp(l.found, l.ids)
	for i, row := range l.found {
		if row == rows.Absent {
			l.absent = append(l.absent, label(i).ID)
		}
	}
	all := max(sh.Kind, kind)
	if err := l.reserve(e.table, sh, l.absent, all); err != nil {
		return l.errLoading(e.Key, err)
	}
	sh.Kind, sh.Steps = all, max(sh.Steps, steps)
	for i, row := range l.found {
		if row == rows.Absent {
			l.found[i] = sh.Add(label(i).ID, false)
		}
		sh.Restore(l.found[i], label(i).Written)
	}
	for i, column := range sh.columns(kind) {
		column.Set(l.found, columns[1+i])
	}
	l.recount(e.table)
	return nil
}

// orderTables follows when rows have been loaded.
func (s *Store) orderTables() {
	for e := range s.tables {
		for _, sh := range e.table.sheets() {
			sh.Order()
		}
		s.rest(e.table)
	}
}

// takeTable takes one of format 1, whose rows all count as written when that was.
func (l *loader) takeTable(ctx context.Context, from checkpoint.Source) error {
	e, err := l.declareTable(tableHead{key: from.Key, width: int(from.Shape[1]), init: *from.Init, seed: core.NewID(), clock: l.savedAt})
	if err != nil {
		return err
	}
	var ids, saved []byte
	cell := 4 * from.Shape[1]
	for first, each := int64(0), wire.MaxPart/cell; err == nil && (first == 0 || first < from.Shape[0]); first += each {
		count := int(min(each, from.Shape[0]-first))
		ids, saved = container.Zeroed(ids, 8*count), saved[:0]
		err = from.Read(checkpoint.IDs, ids, 8*first)
		for i := range count {
			saved = appendLabel(saved, rows.Label{ID: le.Uint64(ids[8*i:]), Written: l.savedAt})
		}
		for _, role := range append([]string{checkpoint.Values}, from.Optimizer.States()...) {
			saved = append(saved, make([]byte, count*int(cell))...)
			err = cmp.Or(err, from.Read(role, saved[len(saved)-count*int(cell):], first*cell))
		}
		if err = cmp.Or(err, ctx.Err()); err == nil {
			err = l.putRows(e, e.table.sheet, from.Optimizer, from.Steps[0], saved)
		}
	}
	return err
}
