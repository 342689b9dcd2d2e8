package storage

import (
	"math/bits"
	"slices"

	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A table's rows change in place. A checkpoint saves the graves and the rows that are newer than the last, and a commit first
// sets aside those of its rows that the checkpoint has yet to save. A sheet that has forgotten some of those graves is saved whole.
type sheetSaves struct {
	changed rowSet // since it was last frozen
	unsaved rowSet // before that, and since the last checkpoint that is whole
	pending rowSet // what the checkpoint under way has yet to save

	// The last grave when it was last frozen, and the last that a whole checkpoint has.
	cutGone, savedGone rows.Time

	frozenKind  optimize.Kind
	frozenSteps uint64
	frozenGone  rows.Graves
	told        rows.Time // the last of those that has been saved
	whole       bool
	headed      bool // some record of its graves has been saved
}

// A rowSet has a bit for each row.
type rowSet []uint64

func (r rowSet) has(row uint32) bool { return int(row/64) < len(r) && r[row/64]>>(row%64)&1 != 0 }
func (r *rowSet) add(row uint32)     { *container.At((*[]uint64)(r), int(row/64)) |= 1 << (row % 64) }

// remove reports whether the row was there.
func (r rowSet) remove(row uint32) bool {
	had := r.has(row)
	if had {
		r[row/64] &^= 1 << (row % 64)
	}
	return had
}

// take removes up to most rows from the word at *from on, and appends them to taken.
func (r rowSet) take(taken []uint32, from *int, most int) []uint32 {
	for *from < len(r) && len(taken) < most {
		if word := r[*from]; word == 0 {
			*from++
		} else {
			taken, r[*from] = append(taken, uint32(*from*64+bits.TrailingZeros64(word))), word&(word-1)
		}
	}
	return taken
}

// moved follows when a row has taken the place of one that was removed, which may be itself. Neither is pending.
func (sh *sheetSaves) moved(from, to uint32) {
	for _, set := range [...]*rowSet{&sh.changed, &sh.unsaved} {
		if set.remove(to); set.remove(from) {
			set.add(to)
		}
	}
}

func (s *Store) dirtyRows(sh *sheet, found []uint32) {
	if s.disk == nil {
		return
	}
	size := int64(sh.rowSize(sh.Kind))
	for _, row := range found {
		if row != rows.Absent && !sh.changed.has(row) {
			sh.changed.add(row)
			s.dirtyBytes += size
		}
	}
}

// saves reports whether the checkpoint under way may still need rows of a sheet.
func (s *Store) saves(t *table, sh *sheet) bool {
	return s.saving != nil && sh.pending != nil && t.frozenAt == s.saving.hold.Stamp
}

// setAside gives the checkpoint under way the rows that are about to change or to move.
func (s *Store) setAside(t *table, sh *sheet, changing []uint32) error {
	if !s.saves(t, sh) {
		return nil
	}
	taken := slices.DeleteFunc(slices.Clone(changing), func(row uint32) bool { return !sh.pending.remove(row) })
	for len(taken) > 0 {
		some := taken[:min(len(taken), sh.perRecord())]
		head := sh.appendRowsHead(nil, t.frozen.key, len(some))
		block, err := s.alloc(len(head) + len(some)*sh.rowSize(sh.frozenKind))
		if err != nil {
			for _, row := range taken {
				sh.pending.add(row)
			}
			return err
		}
		sh.appendRows(append(block.Bytes()[:0], head...), some, sh.frozenKind)
		s.saving.aside, taken = append(s.saving.aside, block), taken[len(some):]
	}
	return nil
}

func (sh *sheet) perRecord() int { return max(wire.MaxPart/sh.rowSize(sh.frozenKind), 1) }

// appendRows appends the labels of some rows, and then their cells in each column of a kind.
func (sh *sheet) appendRows(b []byte, taken []uint32, kind optimize.Kind) []byte {
	for _, row := range taken {
		b = appendLabel(b, sh.Label(row))
	}
	for _, column := range sh.columns(kind) {
		for _, row := range taken {
			b = append(b, column.Cell(row)...)
		}
	}
	return b
}

func (sh *sheet) columns(kind optimize.Kind) []*rows.Column {
	columns := []*rows.Column{&sh.Values}
	for i := range kind.States() {
		columns = append(columns, &sh.State[i])
	}
	return columns
}

// freeze fixes what is saved of a table. It comes before the first commit that the checkpoint does not hold.
func (v *saving) freeze(e *Entry) {
	t := e.table
	if t.frozenAt == v.hold.Stamp {
		return
	}
	for _, sh := range t.sheets() {
		if t.frozenAt <= v.store.saved {
			sh.unsaved, sh.savedGone = nil, sh.cutGone
		}
		for i, word := range sh.unsaved {
			*container.At((*[]uint64)(&sh.changed), i) |= word
		}
		sh.unsaved, sh.pending, sh.changed, sh.told = sh.changed, slices.Clone(sh.changed), nil, sh.savedGone
		if sh.whole = v.base == nil || sh.Gone.Horizon > sh.savedGone; sh.whole {
			sh.pending, sh.told = append(slices.Repeat(rowSet{1<<64 - 1}, int(sh.Rows()/64)), 1<<(sh.Rows()%64)-1), 0
		}
		sh.frozenKind, sh.frozenSteps, sh.frozenGone, sh.cutGone, sh.headed = sh.Kind, sh.Steps, sh.Gone.Clone(), sh.Gone.Last, false
	}
	t.frozenAt, t.frozen = v.hold.Stamp, t.head(e.Key)
}

// gatherHeads reports whether it has come to the end of a table's graves. All tables' come before any rows, so that loading frees memory first.
func (v *saving) gatherHeads(u *bundle, e *Entry) bool {
	v.freeze(e)
	for _, sh := range e.table.sheets() {
		for graves := sh.frozenGone.After(sh.told); len(graves) > 0 || !sh.headed; graves = sh.frozenGone.After(sh.told) {
			if u.full() {
				return false
			}
			u.heads = appendNumbers(e.table.frozen.append(u.heads), uint64(sh.number), number(sh.whole && !sh.headed), sh.frozenGone.Horizon)
			for _, grave := range graves {
				u.heads, sh.told = appendLabel(u.heads, grave), grave.Written
			}
			u.add(nil)
			sh.headed = true
		}
		sh.frozenGone = rows.Graves{}
	}
	return true
}

// gatherRows gives the table's own sheet at least one record, which has its optimiser.
func (v *saving) gatherRows(u *bundle, e *Entry) bool {
	for _, sh := range e.table.sheets() {
		for sh.pending != nil || !v.begun {
			if u.full() {
				return false
			}
			if v.rows = sh.pending.take(v.rows[:0], &v.next, sh.perRecord()); len(v.rows) == 0 && v.begun {
				sh.pending, v.next = nil, 0
				break
			}
			v.begun, u.heads = true, sh.appendRows(sh.appendRowsHead(u.heads, e.Key, len(v.rows)), v.rows, sh.frozenKind)
			u.add(nil)
		}
	}
	return true
}
