// Package rows keeps one server's rows of an embedding table, all in pool memory.
//
// Rows lie in order of arrival, in a column of values, one of ids, and one for each array of the
// optimiser's state. An index leads from an id to its row. Ids are given as little-endian bytes.
package rows

import (
	"encoding/binary"
	"math"
	"unsafe"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/mempool"
)

const (
	// MaxRows limits the rows of a table on one server.
	MaxRows = math.MaxInt32

	// Absent is the row of an id that has none.
	Absent = math.MaxUint32

	// ahead is how many look-ups are on their way from memory at once.
	ahead = 16

	cacheLine = 64
)

var le = binary.LittleEndian

// A Table is not safe for concurrent use.
type Table struct {
	Width int
	Init  Init

	// Kind says what State holds. Steps counts the calls that have applied gradients.
	Kind  optimize.Kind
	Steps uint64

	IDs, Values Column
	State       []Column

	pool  *mempool.Pool
	index index
	rows  int
}

// New returns an empty table, whose rows have so many float32.
func New(pool *mempool.Pool, width int, init Init) (*Table, error) {
	t := &Table{Width: width, Init: init, IDs: newColumn(8), Values: newColumn(4 * width), pool: pool, index: index{seed: core.NewID()}}
	first, err := t.index.newSegment(pool, firstBlock, 0)
	t.index.directory = []*segment{first}
	return t, err
}

// Free gives the memory back.
func (t *Table) Free() {
	for _, g := range t.index.directory {
		t.index.drop(g)
	}
	t.IDs.free()
	t.Values.free()
	for i := range t.State {
		t.State[i].free()
	}
}

// Rows is how many the table has.
func (t *Table) Rows() int64 { return int64(t.rows) }

// Bytes is the pool memory that it has.
func (t *Table) Bytes() int64 {
	total := t.index.bytes + t.IDs.bytes() + t.Values.bytes()
	for i := range t.State {
		total += t.State[i].bytes()
	}
	return total
}

// Reserve makes room for rows with these ids, which are absent, and for the state of a kind. That is all zeros
// if the table had none, and counts once the caller sets Kind. If Reserve fails, or the room is not used, the caller calls Trim.
func (t *Table) Reserve(ids []uint64, kind optimize.Kind) error {
	rows := t.rows + len(ids)
	if rows > MaxRows {
		return core.Errorf(core.ErrLimit, "it would have %d rows there, and the limit is %d", rows, MaxRows).Fix("run more servers")
	}
	fresh := len(t.State)
	for len(t.State) < len(kind.States()) {
		t.State = append(t.State, newColumn(4*t.Width))
	}
	for i := range t.State {
		if err := t.State[i].reserve(t.pool, rows); err != nil {
			return err
		}
		for j := 0; i >= fresh && j < len(t.State[i].blocks); j++ {
			clear(t.State[i].blocks[j])
		}
	}
	if err := t.Values.reserve(t.pool, rows); err != nil {
		return err
	}
	if err := t.IDs.reserve(t.pool, rows); err != nil {
		return err
	}
	return t.index.reserve(t.pool, ids)
}

// Trim gives back most of the room that Reserve has made, and that has not been used.
func (t *Table) Trim() {
	t.IDs.trim(t.rows)
	t.Values.trim(t.rows)
	for i := range t.State {
		if t.State[i].trim(t.rows); t.Kind == optimize.SGD {
			t.State[i].free()
		}
	}
	t.State = t.State[:len(t.Kind.States())]
}

// LookUp sets each element of rows to the row of an id, or to [Absent]. It changes nothing in the table.
func (t *Table) LookUp(rows []uint32, ids []byte) {
	for i := -2 * ahead; i < len(rows); i++ {
		if later := i + 2*ahead; later < len(rows) {
			g, at := t.index.start(t.index.hash(le.Uint64(ids[8*later:])))
			prefetch(unsafe.Pointer(&g.slots[at]), 1)
		}
		if later := i + ahead; later >= 0 && later < len(rows) {
			hash := t.index.hash(le.Uint64(ids[8*later:]))
			g, at := t.index.start(hash)
			if next := g.slots[g.probe(at, hash)].next; next != 0 {
				prefetch(unsafe.Pointer(&t.IDs.Cell(next - 1)[0]), 1)
			}
		}
		if i >= 0 {
			rows[i] = t.lookUp(le.Uint64(ids[8*i:]))
		}
	}
}

// AddAbsent completes LookUp: it makes the rows that were absent, for which room has been reserved.
func (t *Table) AddAbsent(rows []uint32, ids []byte) {
	for i, row := range rows {
		if row != Absent {
			continue
		}
		// The id may have come earlier too.
		id := le.Uint64(ids[8*i:])
		if rows[i] = t.lookUp(id); rows[i] == Absent {
			rows[i] = t.add(id)
		}
	}
}

func (t *Table) lookUp(id uint64) uint32 {
	hash := t.index.hash(id)
	for g, i := t.index.start(hash); ; i++ {
		i = g.probe(i, hash)
		if row := g.slots[i].next - 1; row == Absent || le.Uint64(t.IDs.Cell(row)) == id {
			return row
		}
	}
}

func (t *Table) add(id uint64) uint32 {
	row := uint32(t.rows)
	for i := range t.State {
		clear(t.State[i].Cell(row))
	}
	t.index.put(slot{t.index.hash(id), row + 1})
	le.PutUint64(t.IDs.Cell(row), id)
	t.Init.Fill(optimize.Floats(t.Values.Cell(row)), id)
	t.rows++
	return row
}

// warm asks for the row that comes some way after the ith.
func (c *Column) warm(rows []uint32, i int) {
	if i += ahead; i < len(rows) && rows[i] != Absent {
		prefetch(unsafe.Pointer(&c.Cell(rows[i])[0]), min(uintptr(c.width), 8*cacheLine))
	}
}

// Set replaces the cells of a column.
func (c *Column) Set(rows []uint32, cells []byte) {
	for i, row := range rows {
		c.warm(rows, i)
		copy(c.Cell(row), cells[i*int(c.width):])
	}
}

// Apply changes rows by their gradients. With withState, the step is of the table's Kind.
func (t *Table) Apply(step optimize.Step, withState bool, rows []uint32, gradients []byte) {
	size := 4 * t.Width
	for i, row := range rows {
		var state [optimize.MaxStates][]byte
		for j := 0; withState && j < len(t.State); j++ {
			t.State[j].warm(rows, i)
			state[j] = t.State[j].Cell(row)
		}
		t.Values.warm(rows, i)
		step.Apply(t.Values.Cell(row), gradients[i*size:][:size], state)
	}
}
