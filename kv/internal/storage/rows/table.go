// Package rows keeps one server's rows of an embedding table, all in pool memory.
//
// Rows lie in order of arrival, in a column of values, one of ids, and one for each array of the
// optimiser's state. An index leads from an id to its row. Ids are given as little-endian bytes.
package rows

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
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
	t := &Table{Width: width, Init: init, IDs: newColumn(8), Values: newColumn(4 * width), pool: pool, index: index{seed: rand.Uint64()}}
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

// KeepState gives a table that has no state that of a kind, all zeros.
func (t *Table) KeepState(kind optimize.Kind) error {
	state := make([]Column, len(kind.States()))
	for i := range state {
		state[i] = newColumn(4 * t.Width)
		if err := state[i].reserve(t.pool, t.rows); err != nil {
			for j := range state {
				state[j].free()
			}
			return err
		}
		for _, block := range state[i].blocks {
			clear(block)
		}
	}
	t.Kind, t.State = kind, state
	return nil
}

// Find appends each id's row to rows, and makes those that are new. If it fails, some are [Absent].
func (t *Table) Find(rows []uint32, ids []byte) ([]uint32, error) {
	first := len(rows)
	rows = slices.Grow(rows, len(ids)/8)[:first+len(ids)/8]
	t.lookUpAll(rows[first:], ids)
	return rows, t.addAbsent(rows[first:], ids, func(int) {})
}

// lookUpAll changes nothing.
func (t *Table) lookUpAll(rows []uint32, ids []byte) {
	for i := -2 * ahead; i < len(rows); i++ {
		if later := i + 2*ahead; later < len(rows) {
			g, at := t.index.start(t.index.hash(le.Uint64(ids[8*later:])))
			prefetch(unsafe.Pointer(&g.slots[at]), 1)
		}
		if later := i + ahead; later >= 0 && later < len(rows) {
			hash := t.index.hash(le.Uint64(ids[8*later:]))
			g, at := t.index.start(hash)
			if next := g.slots[g.probe(at, hash)].next; next != 0 {
				prefetch(unsafe.Pointer(&t.IDs.cell(next - 1)[0]), 1)
			}
		}
		if i >= 0 {
			rows[i] = t.lookUp(le.Uint64(ids[8*i:]))
		}
	}
}

// addAbsent calls tried with the index of each that was absent.
func (t *Table) addAbsent(rows []uint32, ids []byte, tried func(i int)) (err error) {
	for i, row := range rows {
		if row != Absent {
			continue
		}
		// The id may have come earlier in the list too.
		id := le.Uint64(ids[8*i:])
		if rows[i] = t.lookUp(id); rows[i] == Absent && err == nil {
			rows[i], err = t.add(id)
		}
		tried(i)
	}
	return err
}

func (t *Table) lookUp(id uint64) uint32 {
	hash := t.index.hash(id)
	for g, i := t.index.start(hash); ; i++ {
		i = g.probe(i, hash)
		if row := g.slots[i].next - 1; row == Absent || le.Uint64(t.IDs.cell(row)) == id {
			return row
		}
	}
}

func (t *Table) add(id uint64) (uint32, error) {
	if t.rows == MaxRows {
		return Absent, core.Errorf(core.ErrLimit, "it has %d rows there, which is the limit", t.rows).Fix("run more servers")
	}
	row := uint32(t.rows)
	err := t.Values.reserve(t.pool, t.rows+1)
	if err == nil {
		err = t.IDs.reserve(t.pool, t.rows+1)
	}
	for i := 0; i < len(t.State) && err == nil; i++ {
		if err = t.State[i].reserve(t.pool, t.rows+1); err == nil {
			clear(t.State[i].cell(row))
		}
	}
	if err == nil {
		err = t.index.insert(t.pool, id, row)
	}
	if err != nil {
		return Absent, err
	}
	le.PutUint64(t.IDs.cell(row), id)
	t.Init.Fill(optimize.Floats(t.Values.cell(row)), id)
	t.rows++
	return row, nil
}

// warm asks for the row that comes some way after the ith.
func (c *Column) warm(rows []uint32, i int) {
	if i += ahead; i < len(rows) && rows[i] != Absent {
		prefetch(unsafe.Pointer(&c.cell(rows[i])[0]), min(uintptr(c.width), 8*cacheLine))
	}
}

// Set replaces the cells of a column.
func (c *Column) Set(rows []uint32, cells []byte) {
	for i, row := range rows {
		c.warm(rows, i)
		copy(c.change(row), cells[i*int(c.width):])
	}
}

// Apply changes rows by their gradients. With withState, the step is of the table's Kind.
func (t *Table) Apply(step optimize.Step, withState bool, rows []uint32, gradients []byte) {
	size := 4 * t.Width
	for i, row := range rows {
		var state [optimize.MaxStates][]byte
		for j := 0; withState && j < len(t.State); j++ {
			t.State[j].warm(rows, i)
			state[j] = t.State[j].change(row)
		}
		t.Values.warm(rows, i)
		step.Apply(t.Values.change(row), gradients[i*size:][:size], state)
	}
}
