package rows

import (
	"math/bits"
	"slices"
	"sort"
	"unsafe"
)

// This file keeps the rows in the order of their last writes, and removes them.

// join makes two rows neighbours. Absent stands for an end of the list.
func (t *Table) join(older, newer uint32) {
	if older == Absent {
		t.oldest = newer
	} else {
		t.label(older).newer = newer
	}
	if newer == Absent {
		t.newest = older
	} else {
		t.label(newer).older = older
	}
}

func (t *Table) link(row uint32) {
	t.join(t.newest, row)
	t.join(row, Absent)
}

// Touch says that rows, some of which may be Absent, have been written: the first at a time that is later than any
// before, and each other a nanosecond after the last.
func (t *Table) Touch(rows []uint32, at Time) {
	for i, row := range rows {
		if later := i + ahead; later < len(rows) && rows[later] != Absent {
			l := t.label(rows[later])
			prefetch(unsafe.Pointer(t.label(min(l.older, uint32(t.rows-1)))), labelSize)
			prefetch(unsafe.Pointer(t.label(min(l.newer, uint32(t.rows-1)))), labelSize)
			prefetch(unsafe.Pointer(t.index.recent(l.ID)), 1)
		}
		if row != Absent {
			l := t.label(row)
			t.join(l.older, l.newer)
			t.link(row)
			l.Written = at + Time(i)
			*t.index.recent(l.ID) = l.Written
		}
	}
}

// Restore gives a row the time that was saved with it. Order must follow the last.
func (t *Table) Restore(row uint32, written Time) {
	l := t.label(row)
	recent := t.index.recent(l.ID)
	l.Written, *recent = written, max(*recent, written)
}

// Order makes the list anew. It needs no memory, since it sorts in the links: older has a row, and newer the high bits of its time.
func (t *Table) Order() {
	least, most, rows := ^Time(0), Time(0), uint32(t.rows)
	for row := range rows {
		least, most = min(least, t.label(row).Written), max(most, t.label(row).Written)
	}
	shift := max(bits.Len64(most-least)-32, 0)
	for row := range rows {
		l := t.label(row)
		l.older, l.newer = row, uint32((l.Written-least)>>shift)
	}
	sort.Sort(byAge{t})
	t.newest = Absent
	for place := range rows {
		row := t.label(place).older
		if t.newest == Absent {
			t.oldest = row
		} else {
			t.label(t.newest).newer = row
		}
		t.newest = row
	}
	t.join(t.newest, Absent)
	for older, row := uint32(Absent), t.oldest; row != Absent; older, row = row, t.label(row).newer {
		t.label(row).older = older
	}
}

type byAge struct{ *Table }

func (t byAge) Len() int { return t.rows }

func (t byAge) Less(i, j int) bool {
	a, b := t.label(uint32(i)), t.label(uint32(j))
	return a.newer < b.newer || a.newer == b.newer && t.label(a.older).Before(t.Label(b.older))
}

func (t byAge) Swap(i, j int) {
	a, b := t.label(uint32(i)), t.label(uint32(j))
	a.older, a.newer, b.older, b.newer = b.older, b.newer, a.older, a.newer
}

// Oldest appends up to most rows, from the oldest on, for as long as they come before a label or would leave more than keep.
func (t *Table) Oldest(rows []uint32, before Label, keep int64, most int) []uint32 {
	over := int64(t.rows) - keep
	for row := t.oldest; row != Absent && most > 0 && (over > 0 || t.label(row).Before(before)); row = t.label(row).newer {
		rows, over, most = append(rows, row), over-1, most-1
	}
	return rows
}

// Remove takes rows in rising order, and digs their graves from a time on. The last so many rows then move, and moved hears of each.
func (t *Table) Remove(rows []uint32, at Time, moved func(from, to uint32)) {
	for i, row := range slices.Backward(rows) {
		if i >= ahead {
			t.index.warm(t.label(rows[i-ahead]).ID)
		}
		l, last := t.label(row), uint32(t.rows-1)
		if at != 0 {
			t.Gone.Add(l.ID, at)
		}
		t.join(l.older, l.newer)
		t.index.remove(l.ID, row)
		if row != last {
			*l = *t.label(last)
			t.join(l.older, row)
			t.join(row, l.newer)
			g, slot := t.index.slotOf(l.ID, last)
			g.slots[slot].next = row + 1
			copy(t.Values.Cell(row), t.Values.Cell(last))
			for j := range t.State {
				copy(t.State[j].Cell(row), t.State[j].Cell(last))
			}
		}
		t.rows--
		moved(last, row)
	}
	t.Removals += uint64(len(rows))
	if at != 0 {
		t.Gone.limit(t.rows)
	}
}
