// Package rows keeps one server's rows of an embedding table, all in pool memory.
//
// Rows lie in a column of values, one for each array of the optimiser's state, and one of labels. A label has the row's id,
// the time of its last write, and its neighbours in a list that is in order of those times. An index leads from an id to its row.
// When a row is removed the last takes its place, so the columns have no holes. Ids are given as little-endian bytes.
package rows

import (
	"encoding/binary"
	"math"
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

	// Run is how many rows of a large request a loop takes at a time. The loops share them because
	// a core can wait for only so many cache lines at once, and that bounds reading rows at random.
	Run = 256

	// LoopRows are worth waking another loop for.
	LoopRows = 1024
)

var le = binary.LittleEndian

// A Time is nanoseconds since 1970.
type Time = uint64

// A Table is not safe for concurrent use.
type Table struct {
	Width int
	Init  Init

	// Kind says what State holds. Steps counts the calls that have applied gradients.
	Kind  optimize.Kind
	Steps uint64

	Values Column
	State  []Column
	Gone   Graves

	// Removals counts those. Each may change the row of any id.
	Removals uint64

	pool           *mempool.Pool
	labels         Column
	index          index
	rows           int
	oldest, newest uint32
	wide           []float32 // a new row of 16 bits
}

// A Label is what is saved of one. Rows are ordered by its two fields, the time first.
type Label struct {
	ID      uint64
	Written Time
}

// Before reports whether l comes before another.
func (l Label) Before(other Label) bool {
	return l.Written < other.Written || l.Written == other.Written && l.ID < other.ID
}

type label struct {
	Label
	older, newer uint32
}

// Sizes in bytes.
const (
	LabelSize = int(unsafe.Sizeof(Label{}))
	labelSize = unsafe.Sizeof(label{})
)

// New returns an empty table. The seed decides the order of a scan.
func New(pool *mempool.Pool, width int, init Init, seed uint64) (*Table, error) {
	t := &Table{
		Width: width, Init: init, Values: newColumn(init.Bytes() * width),
		pool: pool, labels: newColumn(int(labelSize)), index: index{seed: seed}, oldest: Absent, newest: Absent,
	}
	first, err := t.index.newSegment(pool, firstBlock, 0)
	t.index.directory = []*segment{first}
	return t, err
}

// Free gives the memory back.
func (t *Table) Free() {
	for _, g := range t.index.directory {
		t.index.drop(g)
	}
	t.labels.free()
	t.Values.free()
	for i := range t.State {
		t.State[i].free()
	}
}

// Rows is how many the table has.
func (t *Table) Rows() int64 { return int64(t.rows) }

// Seed is the one that it was made with.
func (t *Table) Seed() uint64 { return t.index.seed }

// Bytes is the memory that it has.
func (t *Table) Bytes() int64 {
	total := t.index.bytes + t.labels.bytes() + t.Values.bytes() + t.Gone.bytes()
	for i := range t.State {
		total += t.State[i].bytes()
	}
	return total
}

func (t *Table) label(row uint32) *label {
	const perBlock = uint32(blockSize / labelSize)
	return (*label)(unsafe.Pointer(&t.labels.blocks[row/perBlock][uintptr(row%perBlock)*labelSize]))
}

// Label returns a row's.
func (t *Table) Label(row uint32) Label { return t.label(row).Label }

// Reserve makes room for rows with these ids, which are absent, and for the state of a kind. That is all zeros
// if the table had none, and counts once the caller sets Kind. If Reserve fails, or the room is not used, the caller calls Trim.
func (t *Table) Reserve(ids []uint64, kind optimize.Kind) error {
	rows := t.rows + len(ids)
	if rows > MaxRows {
		return core.Errorf(core.ErrLimit, "it would have %d rows there, and the limit is %d", rows, MaxRows).Fix("run more servers")
	}
	fresh := len(t.State)
	for len(t.State) < len(kind.States()) {
		t.State = append(t.State, newColumn(4*kind.StateWidth(t.Width)))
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
	if err := t.labels.reserve(t.pool, rows); err != nil {
		return err
	}
	return t.index.reserve(t.pool, ids)
}

// Trim gives back most of the room that Reserve has made and that has not been used, or that removed rows have left.
func (t *Table) Trim() {
	t.labels.trim(t.rows)
	t.Values.trim(t.rows)
	for i := range t.State {
		if t.State[i].trim(t.rows); t.Kind == optimize.SGD {
			t.State[i].free()
		}
	}
	t.State = t.State[:len(t.Kind.States())]
	t.index.shrink(t.pool)
}

// LookUp sets each element of rows to the row of an id, or to [Absent]. It changes nothing in the table.
func (t *Table) LookUp(rows []uint32, ids []byte) {
	for i := -2 * ahead; i < len(rows); i++ {
		if later := i + 2*ahead; later < len(rows) {
			t.index.warm(le.Uint64(ids[8*later:]))
		}
		if later := i + ahead; later >= 0 && later < len(rows) {
			hash := t.index.hash(le.Uint64(ids[8*later:]))
			g, at := t.index.start(hash)
			if next := g.slots[g.probe(at, hash)].next; next != 0 {
				prefetch(unsafe.Pointer(t.label(next-1)), 1)
			}
		}
		if i >= 0 {
			rows[i] = t.Find(le.Uint64(ids[8*i:]))
		}
	}
}

// Find is LookUp for one id.
func (t *Table) Find(id uint64) uint32 {
	hash := t.index.hash(id)
	for g, i := t.index.start(hash); ; i++ {
		i = g.probe(i, hash)
		if row := g.slots[i].next - 1; row == Absent || t.label(row).ID == id {
			return row
		}
	}
}

// Add returns the row of an id that was absent, and for which room has been reserved. The id may have been added since.
// The row has no state, and with first has its first values. Touch must follow.
func (t *Table) Add(id uint64, first bool) uint32 {
	row := t.Find(id)
	if row != Absent {
		return row
	}
	row = uint32(t.rows)
	t.rows++
	t.reset(row)
	t.index.put(slot{t.index.hash(id), row + 1})
	t.label(row).ID = id
	t.link(row)
	switch cell := t.Values.Cell(row); {
	case !first:
	case t.Init.Type == 0:
		t.Init.Fill(optimize.Floats(cell), id)
	default:
		t.wide = slices.Grow(t.wide[:0], t.Width)[:t.Width]
		t.Init.Fill(t.wide, id)
		narrow(t.Init.Type, cell, t.wide)
	}
	return row
}

func (t *Table) reset(row uint32) {
	for i := range t.State {
		clear(t.State[i].Cell(row))
	}
}

// Set replaces the values of rows, some of which may be Absent, with float32. With reset it clears their state.
func (t *Table) Set(rows []uint32, values []byte, reset bool) {
	for i, row := range rows {
		if t.Values.warm(rows, i); row == Absent {
			continue
		}
		if from := values[4*t.Width*i:][:4*t.Width]; t.Init.Type == 0 {
			copy(t.Values.Cell(row), from)
		} else {
			narrow(t.Init.Type, t.Values.Cell(row), optimize.Floats(from))
		}
		if reset {
			t.reset(row)
		}
	}
}

// Apply changes rows, some of which may be Absent, by their gradients. With withState, the step is of the table's Kind.
// Rows of 16 bits are rounded by their labels, so that the log gives the same again. Calls on different rows may run at once.
func (t *Table) Apply(step optimize.Step, withState bool, rows []uint32, gradients []byte) {
	size, states := 4*t.Width, t.State
	if !withState {
		states = nil
	}
	var wide []float32
	if t.Init.Type != 0 {
		wide = make([]float32, t.Width)
	}
	for i := -ahead; i < len(rows); i++ {
		t.Values.warm(rows, i)
		for j := range states {
			states[j].warm(rows, i)
		}
		if i < 0 || rows[i] == Absent {
			continue
		}
		row, state := rows[i], [optimize.MaxStates][]byte{}
		for j := range states {
			state[j] = states[j].Cell(row)
		}
		cell, gradient := t.Values.Cell(row), gradients[i*size:][:size]
		if t.Init.Type == 0 {
			step.Apply(cell, gradient, state)
			continue
		}
		widen(t.Init.Type, wide, cell)
		step.Apply(bytesOf(wide), gradient, state)
		l := t.label(row)
		dither(t.Init.Type, wide, mix(l.ID)^l.Written)
		narrow(t.Init.Type, cell, wide)
	}
}
