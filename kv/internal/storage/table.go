package storage

import (
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A table is two sheets: its rows, and a row of one value for each id that waits to be admitted, which counts its updates.
// What happens to either depends only on the commits and on their times, which are logged.
type table struct {
	*sheet
	counts *sheet
	policy rows.Policy

	owners  int // the present entry, and a checkpoint's version of it
	cost    int64
	payload int64

	clock   rows.Time // of its last write
	claimed bool      // by a batch, from its check until it has been applied
	floor   rows.Time // while that is applied: rows that were written before it have expired

	// These are as of the last batch that has been applied wholly. Every later write or removal is after mark.
	mark  rows.Time
	shown int64 // rows

	wire.TableCounts

	frozenAt wire.Stamp
	frozen   tableHead
}

// A tableHead is what a checkpoint has of a table beside its sheets.
type tableHead struct {
	key    string
	width  int
	init   rows.Init
	seed   uint64
	policy rows.Policy
	clock  rows.Time
}

type sheet struct {
	*rows.Table
	number int
	sheetSaves
}

const sheetCount = 2

func (t *table) sheets() [sheetCount]*sheet { return [...]*sheet{t.sheet, t.counts} }

func (t *table) head(key string) tableHead {
	return tableHead{key, t.Width, t.Init, t.Seed(), t.policy, t.clock}
}

func (s *Store) newSheet(number, width int, init rows.Init, seed uint64) (*sheet, error) {
	t, err := rows.New(s.pool, width, init, seed)
	if err != nil && s.compact() {
		t, err = rows.New(s.pool, width, init, seed)
	}
	return &sheet{Table: t, number: number}, err
}

// newTable returns an entry that is not in the store yet. Its table's memory counts as stored until dropTable.
func (s *Store) newTable(h tableHead) (_ *Entry, err error) {
	t := &table{owners: 1, policy: h.policy}
	if t.sheet, err = s.newSheet(0, h.width, h.init, h.seed); err != nil {
		return nil, err
	}
	if t.counts, err = s.newSheet(1, 1, rows.Init{}, h.seed); err != nil {
		t.Free()
		return nil, err
	}
	s.recount(t)
	return &Entry{Entry: wire.Entry{Key: h.key}, table: t}, nil
}

// cellSizes are those of a row's label, its values, and each array of a kind's state.
func (sh *sheet) cellSizes(kind optimize.Kind) []int {
	state := 4 * kind.StateWidth(sh.Width)
	return []int{rows.LabelSize, sh.Init.Bytes() * sh.Width, state, state}[:2+len(kind.States())]
}

func (sh *sheet) rowSize(kind optimize.Kind) int {
	return rows.LabelSize + sh.Init.Bytes()*sh.Width + 4*kind.StateWidth(sh.Width)*len(kind.States())
}

func (sh *sheet) size() int64 { return sh.Rows() * int64(sh.rowSize(sh.Kind)) }

// recount follows a change in the memory of a present table. A byte for each row stands for its three bits, with room to grow.
func (s *Store) recount(t *table) {
	cost, payload := int64(changeHeap), int64(0)
	for _, sh := range t.sheets() {
		cost, payload = cost+sh.Bytes()+sh.Rows(), payload+sh.size()
	}
	s.used, s.stored, s.payload = s.used+cost-t.cost, s.stored+cost-t.cost, s.payload+payload-t.payload
	t.cost, t.payload = cost, payload
}

func (s *Store) reserve(t *table, sh *sheet, ids []uint64, kind optimize.Kind) error {
	err := sh.Reserve(ids, kind)
	if err != nil && s.compact() {
		sh.Trim()
		err = sh.Reserve(ids, kind)
	}
	s.recount(t)
	return err
}

// trim gives back the memory that a table does not need.
func (s *Store) trim(t *table) {
	before := t.cost
	for _, sh := range t.sheets() {
		sh.Trim()
	}
	if s.recount(t); t.cost < before {
		s.wake()
	}
}

// rest follows when no batch is half applied to a table any more.
func (s *Store) rest(t *table) {
	s.trim(t)
	t.claimed, t.floor, t.mark, t.shown = false, 0, max(t.clock, t.Gone.Last), t.Rows()
	s.clock = max(s.clock, t.mark, t.counts.Gone.Last)
	s.planSweep(t, sweepEvery)
}

// now is later than any time that the store has given.
func (s *Store) now() rows.Time {
	s.clock = max(s.clock+1, rows.Time(time.Now().UnixNano()))
	return s.clock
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
		t.counts.Free()
		s.used, s.freed = s.used-t.cost, s.freed+t.cost
		s.wake()
	}
}

// View returns what a pull of rows reads. It is valid within this turn of the loop.
func (s *Store) View(key string, width int, init rows.Init) (rows.View, error) {
	e, v := s.entries[key], rows.View{Width: width, Init: init}
	switch {
	case e == nil && s.mayBeLost(key):
		return v, s.errLost(key, false)
	case e == nil:
		return v, nil
	}
	if err := e.checkTable(width, init); err != nil {
		return v, err
	}
	t := e.table
	if v.Table, v.Floor = t.Table, t.floor; t.policy.ExpireAfter > 0 {
		v.Floor = max(v.Floor, t.policy.Floor(rows.Time(time.Now().UnixNano())))
	}
	return v, nil
}

func (e *Entry) checkTable(width int, init rows.Init) error {
	switch t := e.table; {
	case t == nil:
		return wire.NotTable(e.Key, e.Spec)
	case t.Width != width || t.Init != init:
		return core.Errorf(wire.ErrMismatch, "table %s has rows of %d %v from %v, but this call gives %d %v from %v",
			wire.Quote(e.Key), t.Width, t.Init.DType(), t.Init, width, init.DType(), init).Fix("describe the table the same way everywhere, or use another key")
	}
	return nil
}

// Logged is how far the log must be synced before anybody hears of what a key has now.
func (s *Store) Logged(key string) journal.Position {
	if e := s.entries[key]; e != nil {
		return e.logged
	}
	return s.lastDelete
}

// Missed counts the ids for which a pull of a stored table has found no row. It fails if those may have been lost.
func (s *Store) Missed(key string, found []uint32) error {
	e := s.entries[key]
	if e.lost && slices.Contains(found, rows.Absent) {
		return s.errLost(key, true)
	}
	for _, row := range found {
		if row == rows.Absent {
			e.table.Misses++
		}
	}
	return nil
}

func (e *Entry) tableEntry() wire.TableEntry {
	t := e.table
	return wire.TableEntry{
		Key: []byte(e.Key), Width: t.Width, Init: t.Init, Policy: t.policy,
		Rows: t.shown, Bytes: t.cost, Waiting: t.counts.Rows(), TableCounts: t.TableCounts,
	}
}

// Tables returns a page of the tables; see [wire.Tables].
func (s *Store) Tables(cursor uint64) []byte {
	if cursor == 0 {
		s.sweep()
	}
	return s.page(cursor, nil, func(e *Entry, b []byte) []byte {
		if e.table == nil {
			return b
		}
		return append(append(b, wire.JSON(e.tableEntry())...), '\n')
	})
}

// Scan returns a page of a table's ids. Its History is only the table's part of that.
func (s *Store) Scan(key string, q wire.ScanQuery) (wire.ScanPage, error) {
	v, err := s.View(key, q.Width, q.Init)
	if err != nil || v.Table == nil {
		return wire.ScanPage{Done: true}, err
	}
	e := s.entries[key]
	if e.lost {
		return wire.ScanPage{}, s.errLost(key, true)
	}
	if q.Most == 0 {
		s.sweep()
	}
	t := e.table
	page, ids := wire.ScanPage{History: t.Seed(), Mark: t.mark, Horizon: t.Gone.Horizon, At: q.At}, []uint64(nil)
	graves := t.Gone.After(q.At.Grave)
	switch {
	case q.Most == 0:
	case q.Since > 0 && q.At.Grave < q.Until:
		page.At.Grave, page.Gone = q.Until, true
		for _, grave := range graves {
			if page.At.Grave = grave.Written; t.Find(grave.ID) == rows.Absent {
				ids = append(ids, grave.ID)
			}
		}
	default:
		ids, page.Done = t.Scan(&page.At.Place, q.Since, q.Most)
	}
	for _, id := range ids {
		page.IDs = le.AppendUint64(page.IDs, id)
	}
	return page, nil
}
