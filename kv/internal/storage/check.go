package storage

import (
	"math"
	"slices"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A checker walks through a batch as if it were applied, so that each change is checked against what those before it leave.
type checker struct {
	batches      container.Queue[Batch]
	spareChanges container.FreeList[Change]

	// These are empty outside a check.
	replaced map[string]*Entry // keys that the batch has made, or with nil has deleted
	growth   int64
	share    int64  // the cost of its largest new tensor
	grower   string // the first key that needs more memory
	newKeys  int
}

// A partPlan is what a part will hold after the changes that have been checked.
type partPlan uint8

const (
	unplanned partPlan = iota
	plannedData
	plannedState // and data
)

var errOvertaken = wire.Again(core.Errorf(core.ErrRefused, "another write changed the key while this one was being added to it"))

// Check implements [commit.Work].
func (b *Batch) Check() error {
	s := b.store
	if b.recovered { // It was within the budget when it was locked.
		defer func(was bool) { s.loading = was }(s.loading)
		s.loading = true
	} else if s.sealed != nil {
		return s.sealed
	}
	err := s.checkAll(b)
	for _, c := range b.changes {
		if e := c.entry; e != nil {
			e.planned = optimize.SGD
			for i := 0; e.table == nil && i < len(c.pieces); i++ {
				e.parts[c.first+i].planned = unplanned
			}
		}
	}
	if err == nil {
		b.promised, s.promised = s.growth, s.promised+s.growth
	} else {
		b.Uncheck()
	}
	s.replaced, s.growth, s.share, s.grower, s.newKeys = nil, 0, 0, "", 0
	if err != nil && b.recovered && s.log != nil {
		b.segment = 0 // The log must keep it open for the next start.
		s.host.Fail(core.Errorf(wire.ErrCheckpoint, "a commit in the log cannot be applied: %w", err))
	}
	return err
}

func (s *Store) checkAll(b *Batch) error {
	last := len(b.changes) - 1
	for last >= 0 && b.changes[last].Op == wire.Delete {
		last-- // Nothing comes after these, and a delete never fails.
	}
	for _, c := range b.changes[:last+1] {
		if err := s.checkChange(b, c); err != nil {
			return err
		}
	}
	for _, c := range b.changes[last+1:] {
		for _, key := range c.keys {
			s.dependOn(b, s.entries[key])
		}
	}
	for i := range b.claims {
		if err := s.reserveRows(b, &b.claims[i]); err != nil {
			return err
		}
	}
	if s.growth == 0 {
		return nil
	}
	if err := s.checkGrowth(s.grower, s.growth, s.share); err != nil {
		return err
	}
	return s.takeSpares(b)
}

// dependOn makes the batch wait for the commit that left a key as it is.
func (s *Store) dependOn(b *Batch, e *Entry) {
	if e == nil {
		b.Logged = max(b.Logged, s.lastDelete)
	} else {
		b.Logged = max(b.Logged, e.logged)
	}
}

func (s *Store) grow(key string, n int64) {
	if s.growth == 0 {
		s.grower = key
	}
	s.growth += n
}

func (s *Store) replace(key string, e *Entry) {
	if s.replaced == nil {
		s.replaced = map[string]*Entry{}
	}
	s.replaced[key] = e
}

func (s *Store) checkChange(b *Batch, c *Change) (err error) {
	for _, key := range c.keys {
		s.dependOn(b, s.entries[key])
		s.replace(key, nil)
	}
	if c.Op == wire.Delete {
		return nil
	}
	e, replaced := s.replaced[c.Name]
	if !replaced {
		e = s.entries[c.Name]
		s.dependOn(b, e)
	}
	if e == nil && c.drops() {
		return nil
	}
	if e == nil {
		if e, err = s.create(b, c); err != nil {
			return err
		}
		e.lost, c.creates = !replaced && s.mayBeLost(c.Name), true
		s.replace(c.Name, e)
	} else if err = e.check(&c.Request); err != nil {
		return err
	}
	c.entry = e
	if kind := c.Rule.Kind; c.Steps() && kind != optimize.SGD {
		if err = checkOptimizer(e.Key, max(e.kind, e.planned), kind); err != nil {
			return err
		}
		e.planned = kind
	}
	if e.table != nil {
		return s.checkRows(b, c)
	}
	return s.checkParts(c)
}

func checkOptimizer(key string, kept, given optimize.Kind) error {
	if kept != optimize.SGD && kept != given {
		return core.Errorf(wire.ErrMismatch, "key %s has the state of the optimiser %v, and these gradients are for %v", wire.Quote(key), kept, given).
			Fix("keep to one optimiser, or delete the key and push its values again")
	}
	return nil
}

func (s *Store) checkWitness(c *Change) error {
	if s.witnessed && !c.Steps() && !c.Flags.Has(wire.FlagWitnessed) {
		return wire.Again(wire.ErrNeedsWitness)
	}
	return nil
}

// create returns the entry that a change will make.
func (s *Store) create(b *Batch, c *Change) (e *Entry, err error) {
	s.newKeys++
	switch {
	case c.Op == wire.Push && c.Steps():
		return nil, s.missing(c.Name, nil)
	case len(s.entries)+s.newKeys > wire.MaxKeys && !s.loading:
		return nil, core.Errorf(core.ErrLimit, "server %d has no room for key %s: it holds %d keys, and the limit is %d",
			s.rank, wire.Quote(c.Name), len(s.entries), wire.MaxKeys).Fix("delete some, or run more servers")
	case c.Op == wire.PushRows:
		// The seed is random, and the log gives it again.
		if e, err = s.newTable(tableHead{key: c.Name, width: int(c.Shape[1]), init: c.Init, seed: b.ID.Client + b.ID.Seq<<32}); err != nil {
			return nil, s.poolFull(b, c.Name, err)
		}
	default:
		if err = s.checkWitness(c); err != nil {
			return nil, err
		}
		// The parts of a vast tensor, of which only a range has come, must not be listed before it is known that they fit.
		if n := partCount(c.Layout, s.rank); n > container.Kept {
			if err = s.checkGrowth(c.Name, s.growth+n*partHeap, 0); err != nil {
				return nil, err
			}
		}
		e, s.share = s.newTensor(c.Name, c.Spec, c.Size), max(s.share, s.shareCost(c.Layout))
	}
	s.grow(c.Name, e.heap())
	return e, nil
}

func (s *Store) checkParts(c *Change) error {
	e, sets := c.entry, c.Flags.Has(wire.FlagSet)
	for i := range c.pieces {
		p, piece := &e.parts[c.first+i], &c.pieces[i]
		if piece.data == nil {
			continue
		}
		filled := p.planned != unplanned || p.data != nil
		hasState := p.planned == plannedState || p.planned == unplanned && p.state != nil
		switch {
		case piece.base != nil && (piece.base != p.data || p.planned != unplanned):
			e.contended = math.MaxUint8
			return errOvertaken
		case !filled && (c.Steps() || e.lost && !sets):
			return s.errAbsent(c)
		case !filled:
			s.grow(e.Key, piece.data.cost())
		case sets:
			hasState = hasState && !narrow(e.DType)
		case !e.DType.Addable():
			return wire.NotSummable(e.Key, e.Spec)
		case !hasState && c.stateSize(piece) > 0:
			s.grow(e.Key, blockCost(c.stateSize(piece)))
			piece.needsState, hasState = true, true
		}
		if p.planned = plannedData; hasState {
			p.planned = plannedState
		}
	}
	return nil
}

func (s *Store) errAbsent(c *Change) error {
	if c.creates {
		return s.missing(c.Name, nil)
	}
	return s.missing(c.Name, c.entry)
}

// stateSize is the length of the state that an add or a step needs beside a part.
func (c *Change) stateSize(p *piece) int {
	switch {
	case c.Steps():
		return len(c.Rule.Kind.States()) * p.data.Len()
	case narrow(c.DType):
		return 2 * p.data.Len()
	}
	return 0
}

func (s *Store) takeSpares(b *Batch) (err error) {
	for _, c := range b.changes {
		for i := range c.pieces {
			if p := &c.pieces[i]; p.needsState {
				if p.spare, err = s.alloc(c.stateSize(p)); err != nil {
					return s.poolFull(b, c.Name, err)
				}
			}
		}
	}
	return nil
}

// Uncheck implements [commit.Work].
func (b *Batch) Uncheck() {
	s := b.store
	s.promised, b.promised = s.promised-b.promised, 0
	for _, c := range b.claims {
		if c.table.claimed = false; c.entry.serial != 0 && c.entry.table == c.table {
			s.trim(c.table)
		}
	}
	b.claims = container.Emptied(b.claims)
	for _, c := range slices.Backward(b.changes[b.done:]) {
		for i := range c.pieces {
			s.Release(c.pieces[i].spare)
			c.pieces[i].spare, c.pieces[i].needsState = nil, false
		}
		if e := c.entry; c.creates && e != nil && e.serial == 0 {
			s.dropTable(e.table)
		}
		c.entry, c.creates = nil, false
	}
}
