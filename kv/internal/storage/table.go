package storage

import (
	"math/bits"
	"slices"

	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A table's rows change in place. A checkpoint saves those that have changed since the last,
// and a commit first sets aside those of its rows that the checkpoint has yet to save.
type table struct {
	*rows.Table
	owners  int // the present entry, and a checkpoint's version of it
	cost    int64
	payload int64

	changed rowSet // since it was last frozen
	unsaved rowSet // before that, and since the last checkpoint that is whole
	pending rowSet // what the checkpoint under way has yet to save

	frozenAt    wire.Stamp
	frozenKind  optimize.Kind
	frozenSteps uint64
}

// A rowSet has a bit for each row.
type rowSet []uint64

func (r rowSet) has(row uint32) bool { return int(row/64) < len(r) && r[row/64]>>(row%64)&1 != 0 }
func (r rowSet) remove(row uint32)   { r[row/64] &^= 1 << (row % 64) }
func (r *rowSet) add(row uint32)     { *container.At((*[]uint64)(r), int(row/64)) |= 1 << (row % 64) }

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

// newTable returns an entry that is not in the store yet. Its table's memory counts as stored until dropTable.
func (s *Store) newTable(key string, width int, init rows.Init) (*Entry, error) {
	t, err := rows.New(s.pool, width, init)
	if err != nil && s.compact() {
		t, err = rows.New(s.pool, width, init)
	}
	if err != nil {
		return nil, err
	}
	e := &Entry{Entry: wire.Entry{Key: key}, table: &table{Table: t, owners: 1}}
	s.recount(e.table)
	return e, nil
}

// rowSize is that of a row's id, values and state.
func rowSize(width int, kind optimize.Kind) int { return 8 + 4*width*(1+len(kind.States())) }

// recount follows a change in the memory of a present table. A byte for each row stands for its three bits, with room to grow.
func (s *Store) recount(t *table) {
	cost, payload := t.Bytes()+t.Rows()+changeHeap, t.Rows()*int64(rowSize(t.Width, t.Kind))
	s.used, s.stored, s.payload = s.used+cost-t.cost, s.stored+cost-t.cost, s.payload+payload-t.payload
	t.cost, t.payload = cost, payload
}

func (s *Store) reserve(t *table, ids []uint64, kind optimize.Kind) error {
	err := t.Reserve(ids, kind)
	if err != nil && s.compact() {
		t.Trim()
		err = t.Reserve(ids, kind)
	}
	s.recount(t)
	return err
}

// dropTable ends the present version of a table, which may be nil.
func (s *Store) dropTable(t *table) {
	if t != nil {
		s.stored, s.payload = s.stored-t.cost, s.payload-t.payload
		s.releaseTable(t)
	}
}

func (s *Store) releaseTable(t *table) {
	if t == nil {
		return
	}
	t.owners--
	if t.owners == 0 {
		t.Free()
		s.used, s.freed = s.used-t.cost, s.freed+t.cost
		s.wake()
	}
}

// Table returns the table that a pull of rows reads, or nil if none has been written. It is valid within this turn of the loop.
func (s *Store) Table(key string, r *wire.Request) (*rows.Table, error) {
	e := s.entries[key]
	switch {
	case e == nil && s.mayBeLost(key):
		return nil, s.errLost(key, false)
	case e == nil:
		return nil, nil
	}
	if err := e.check(r); err != nil {
		return nil, err
	}
	return e.table.Table, nil
}

// Logged is how far the log must be synced before anybody hears of what a key has now.
func (s *Store) Logged(key string) journal.Position {
	if e := s.entries[key]; e != nil {
		return e.logged
	}
	return s.lastDelete
}

// CheckRows fails if a pull of a stored table has not found rows that may have been lost.
func (s *Store) CheckRows(key string, found []uint32) error {
	if s.entries[key].lost && slices.Contains(found, rows.Absent) {
		return s.errLost(key, true)
	}
	return nil
}

// applyRows changes no value if it fails.
func (s *Store) applyRows(c *Change) error {
	t := c.entry.table
	if err := s.setAside(c); err != nil {
		return err
	}
	stateful := c.Steps() && c.Rule.Kind != optimize.SGD
	t.Kind = c.entry.kind
	if stateful && c.Flags.Has(wire.FlagFirst) {
		t.Steps++ // Adam counts a step even on a server that has none of its rows.
	}
	if len(c.pieces) > 0 {
		t.AddAbsent(c.found, c.Piece(IDsPiece))
		s.dirtyRows(t, c.found)
		switch src := c.Piece(RowsPiece); {
		case c.Steps():
			t.Apply(c.Rule.At(t.Steps, true), stateful, c.found, src)
		case c.Flags.Has(wire.FlagSet):
			t.Values.Set(c.found, src)
		default: // Adding is a step of SGD with the learning rate -1.
			t.Apply(optimize.Rule{LearningRate: -1}.At(1, true), false, c.found, src)
		}
	}
	s.recount(t)
	return nil
}

func (s *Store) dirtyRows(t *table, found []uint32) {
	if s.disk == nil {
		return
	}
	size := int64(rowSize(t.Width, t.Kind))
	for _, row := range found {
		if !t.changed.has(row) {
			t.changed.add(row)
			s.dirtyBytes += size
		}
	}
}

// setAside gives the checkpoint under way the rows that a change is about to overwrite.
func (s *Store) setAside(c *Change) error {
	t, v := c.entry.table, s.saving
	if v == nil || t.pending == nil || t.frozenAt != v.hold.Stamp {
		return nil
	}
	taken := slices.DeleteFunc(slices.Clone(c.found), func(row uint32) bool { return !t.pending.has(row) })
	if len(taken) == 0 {
		return nil
	}
	head := t.appendHead(nil, c.Name, len(taken))
	block, err := s.alloc(len(head) + len(taken)*rowSize(t.Width, t.frozenKind))
	if err != nil {
		return err
	}
	t.appendRows(append(block.Bytes()[:0], head...), taken)
	for _, row := range taken {
		t.pending.remove(row)
	}
	v.aside = append(v.aside, block)
	return nil
}

// appendRows appends the ids of some rows, and then their cells in each column that the table had when it was frozen.
func (t *table) appendRows(b []byte, taken []uint32) []byte {
	for _, column := range t.columns(t.frozenKind) {
		for _, row := range taken {
			b = append(b, column.Cell(row)...)
		}
	}
	return b
}

func (t *table) columns(kind optimize.Kind) []*rows.Column {
	columns := []*rows.Column{&t.IDs, &t.Values}
	for i := range kind.States() {
		columns = append(columns, &t.State[i])
	}
	return columns
}
