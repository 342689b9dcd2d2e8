package storage

import (
	"errors"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// This file checks and applies the changes to tables.

// A claim is a table that a batch changes.
type claim struct {
	entry *Entry
	table *table

	// These are for the check: the ids for which each sheet may need room.
	absent [sheetCount][]uint64
}

// rowWriter has the scratch memory of one change.
type rowWriter struct {
	counted, victims []uint32
	updates          []float32

	// These are for the loops that share its rows.
	change              *Change
	step                optimize.Step
	lookUpRun, applyRun func(int) // s.lookUp and s.applyStep, made once
}

// spread has the loops call work for each run of a change's rows, which all differ.
func (s *Store) spread(c *Change, work func(run int)) {
	s.change = c
	if runs := (len(c.found) + rows.Run - 1) / rows.Run; len(c.found) >= rows.LoopRows && !s.loading {
		s.host.Each(runs, len(c.found)/rows.LoopRows, work)
	} else {
		for run := range runs {
			work(run)
		}
	}
}

func (c *Change) run(run int) []uint32 {
	return c.found[run*rows.Run : min((run+1)*rows.Run, len(c.found))]
}

func (s *Store) lookUp(run int) {
	c := s.change
	c.entry.table.LookUp(c.run(run), c.ids[8*run*rows.Run:])
}

func (s *Store) applyStep(run int) {
	c, t := s.change, s.change.entry.table
	t.Apply(s.step, c.Steps() && c.Rule.Kind != optimize.SGD, c.run(run), c.Piece(RowsPiece)[4*t.Width*run*rows.Run:])
}

func (c *Change) drops() bool { return c.Op == wire.PushRows && c.Flags.Has(wire.FlagDrop) }

// gated is true if an id with no row is only counted, until that has happened often enough.
func (c *Change) gated() bool {
	return c.Policy.AdmitAfter > 1 && !c.Flags.Has(wire.FlagSet|wire.FlagDrop)
}

func (c *Change) id(i int) uint64 { return le.Uint64(c.ids[8*i:]) }

func (s *Store) checkRows(b *Batch, c *Change) error {
	e, t := c.entry, c.entry.table
	if !t.claimed {
		t.claimed, b.claims = true, append(b.claims, claim{entry: e, table: t})
	}
	if c.found, c.removals = c.found[:0], t.Removals; len(c.pieces) == 0 {
		return nil
	}
	c.found, c.ids = container.Zeroed(c.found, int(c.Shape[0])), c.Piece(IDsPiece)
	s.spread(c, s.lookUpRun)
	i := len(b.claims) - 1
	for b.claims[i].table != t {
		i--
	}
	absent, gated := &b.claims[i].absent, c.gated()
	for i, row := range c.found {
		if c.drops() || row != rows.Absent && !gated || !s.wantsRow(c.id(i)) {
			continue
		}
		if gated { // Even a row that is there now may have expired, or have been deleted, by its turn.
			absent[1] = append(absent[1], c.id(i))
		}
		if row != rows.Absent {
			continue
		}
		if e.lost && !c.Flags.Has(wire.FlagSet) {
			return s.errAbsent(c)
		}
		absent[0] = append(absent[0], c.id(i))
	}
	return nil
}

// reserveRows takes the memory at once, since only the table knows how much that is.
func (s *Store) reserveRows(b *Batch, c *claim) (err error) {
	e, before := c.entry, s.stored
	kinds := [sheetCount]optimize.Kind{max(e.kind, e.planned)}
	for i, sh := range c.table.sheets() {
		ids := c.absent[i]
		if c.absent[i] = nil; len(b.changes) > 2*len(b.claims) { // Otherwise they can be repeated only once.
			slices.Sort(ids)
			ids = slices.Compact(ids)
		}
		if err == nil && (ids != nil || sh.Kind < kinds[i]) {
			err = s.reserve(c.table, sh, ids, kinds[i])
		}
	}
	grown := s.stored - before
	if grown <= 0 && err == nil {
		return nil
	}
	s.stored -= grown
	full := s.checkGrowth(e.Key, grown+s.growth, 0)
	s.stored += grown
	switch {
	case full != nil:
		return full
	case errors.Is(err, core.ErrLimit):
		return core.Errorf(core.ErrLimit, "server %d has no room for more rows of table %s: %w", s.rank, wire.Quote(e.Key), err)
	case err != nil:
		return s.poolFull(b, e.Key, err)
	}
	return nil
}

// applyRows may be called again if it fails, which is only for want of memory to set rows aside.
func (s *Store) applyRows(b *Batch, c *Change) error {
	t := c.entry.table
	if t.clock < b.time {
		if t.clock == 0 {
			t.Gone.Forget(b.time)
		}
		t.clock, t.floor = b.time, t.policy.Floor(b.time)
	}
	t.policy, t.floor = c.Policy, max(t.floor, c.Policy.Floor(b.time))
	if len(c.found) > 0 {
		if err := s.placeRows(b, c); err != nil {
			return err
		}
	}
	t.Kind = c.entry.kind
	if c.Steps() && c.Rule.Kind != optimize.SGD && c.Flags.Has(wire.FlagFirst) {
		t.Steps++ // Adam counts a step even on a server that has none of its rows.
	}
	if len(c.found) > 0 && !c.drops() {
		s.touchRows(t, t.sheet, c.found)
		t.clock += rows.Time(len(c.found))
		switch {
		case c.Steps():
			s.step = c.Rule.At(t.Steps, true)
			s.spread(c, s.applyRun)
		case c.Flags.Has(wire.FlagSet):
			t.Set(c.found, c.Piece(RowsPiece), c.Flags.Has(wire.FlagReset))
		default: // Adding is a step of SGD with the learning rate -1.
			s.step = optimize.Rule{LearningRate: -1}.At(1, true)
			s.spread(c, s.applyRun)
		}
	}
	s.recount(t)
	return nil
}

// placeRows removes the rows of a change that are dropped or have expired, and makes those that are admitted.
func (s *Store) placeRows(b *Batch, c *Change) error {
	t := c.entry.table
	c.refresh()
	s.victims = s.victims[:0]
	for i := 0; i < len(c.found) && (c.drops() || t.floor > 0); i++ {
		if row := c.found[i]; row != rows.Absent && (c.drops() || t.Label(row).Written < t.floor) {
			s.victims = append(s.victims, row)
		}
	}
	err := s.removeRows(t, t.sheet, s.victims, b.time)
	if err == nil && !c.drops() {
		t.Expirations += int64(len(s.victims))
		c.refresh()
		err = s.setAside(t, t.sheet, c.found)
	}
	if err == nil {
		err = s.takeCounts(b, c)
	}
	if err != nil || c.drops() {
		return err
	}
	gated, first := c.gated(), !c.Flags.Has(wire.FlagSet)
	for i, row := range c.found {
		switch s.counted[i] = rows.Absent; {
		case row != rows.Absent || !s.wantsRow(c.id(i)):
		case gated && s.updates[i] < float32(c.Policy.AdmitAfter):
			s.counted[i] = t.counts.Add(c.id(i), false)
			optimize.Floats(t.counts.Values.Cell(s.counted[i]))[0] = s.updates[i]
		default:
			c.found[i] = t.Add(c.id(i), first)
			t.Admissions++
		}
	}
	if gated {
		s.touchRows(t, t.counts, s.counted)
	}
	return nil
}

// refresh brings the rows that the check has found up to date with the changes since.
func (c *Change) refresh() {
	t := c.entry.table
	if c.removals != t.Removals {
		c.removals = t.Removals
		t.LookUp(c.found, c.ids)
		return
	}
	for i := 0; i < len(c.found) && c.index > 0; i++ {
		if c.found[i] == rows.Absent {
			c.found[i] = t.Find(c.id(i))
		}
	}
}

// takeCounts sets s.updates to how many each id has had with this one, and removes the counts that are not needed after it.
func (s *Store) takeCounts(b *Batch, c *Change) error {
	t := c.entry.table
	s.counted, s.updates, s.victims = container.Zeroed(s.counted, len(c.found)), s.updates[:0], s.victims[:0]
	if !c.gated() && t.counts.Rows() == 0 {
		return nil
	}

	t.counts.LookUp(s.counted, c.ids)
	for _, row := range s.counted {
		updates := float32(1)
		if row != rows.Absent && t.counts.Label(row).Written >= t.floor {
			updates += optimize.Floats(t.counts.Values.Cell(row))[0]
		}
		if s.updates = append(s.updates, updates); row != rows.Absent && (!c.gated() || updates >= float32(c.Policy.AdmitAfter)) {
			s.victims = append(s.victims, row)
		}
	}
	if err := s.setAside(t, t.counts, s.counted); err != nil {
		return err
	}
	return s.removeRows(t, t.counts, s.victims, b.time)
}

func (s *Store) touchRows(t *table, sh *sheet, found []uint32) {
	sh.Touch(found, t.clock+1)
	s.dirtyRows(sh, found)
}
