package storage

import (
	"math"
	"slices"
	"time"

	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
)

// Rows that have expired, or are over the cap, go at the end of each commit, so that a commit never evicts a row that it has yet to write.
// Between commits a sweep frees those that have expired, which readers and writers already take to be absent.

const (
	// turnRows is how many rows of a sheet go in one turn of the loop.
	turnRows = 8 << 10

	sweepEvery = 250 * time.Millisecond
)

// removeRows takes them in any order, which it changes. It removes none if it fails.
func (s *Store) removeRows(t *table, sh *sheet, victims []uint32, at rows.Time) error {
	if len(victims) == 0 {
		return nil
	}
	slices.Sort(victims)
	victims = slices.Compact(victims)
	if s.saves(t, sh) {
		changing := slices.Clone(victims)
		for i := range victims {
			changing = append(changing, uint32(sh.Rows())-uint32(i)-1)
		}
		if err := s.setAside(t, sh, changing); err != nil {
			return err
		}
	}
	added := sh.Gone.Horizon <= sh.cutGone
	sh.Remove(victims, at, sh.moved)
	if s.dirtyBytes += int64(rows.LabelSize * len(victims)); added && sh.Gone.Horizon > sh.cutGone {
		s.dirtyBytes += sh.size()
	}
	return nil
}

// evict removes one turn's worth of the rows that are before a label, or beyond the newest so many. It returns errTurn if there may be more.
func (s *Store) evict(e *Entry, sh *sheet, before rows.Label, keep int64, at rows.Time) error {
	t := e.table
	if s.victims = sh.Oldest(s.victims[:0], before, keep, turnRows); len(s.victims) == 0 {
		return nil
	}
	last, expired := sh.Label(s.victims[len(s.victims)-1]), 0
	for expired < len(s.victims) && sh.Label(s.victims[expired]).Before(before) {
		expired++
	}
	if err := s.removeRows(t, sh, s.victims, at); err != nil {
		return err
	}
	if sh == t.sheet {
		t.Expirations, t.Evictions = t.Expirations+int64(expired), t.Evictions+int64(len(s.victims)-expired)
	}
	if !t.claimed { // No commit has changed the table, and the next checkpoint must have it all the same.
		e.stamp, s.latest = max(e.stamp, s.lastCut), max(s.latest, s.lastCut)
	}
	s.logEviction(e.Key, sh.number, last, at)
	if s.recount(t); len(s.victims) == turnRows {
		return errTurn
	}
	return nil
}

// settle ends a batch's changes to a table.
func (s *Store) settle(b *Batch, c claim) error {
	t := c.table
	if c.entry.table != t { // A later change has deleted it.
		return nil
	}
	for _, sh := range t.sheets() {
		keep := t.policy.Share(s.rank, s.servers)
		switch {
		case s.wanted != nil: // This store has only some of the rows. The log says which went.
			keep = math.MaxInt64
		case sh == t.counts:
			keep = t.policy.Counts(t.Rows())
		}
		logged := s.Appended()
		err := s.evict(c.entry, sh, rows.Label{Written: t.floor}, keep, b.time)
		if s.Appended() > logged {
			b.Logged = s.Appended()
		}
		if err != nil {
			return err
		}
	}
	s.rest(t)
	return nil
}

// planSweep has one come when the table's next row expires, and no sooner than after a pause.
func (s *Store) planSweep(t *table, pause time.Duration) {
	if t.policy.ExpireAfter == 0 || s.loading {
		return
	}
	now, wait := time.Now(), time.Duration(math.MaxInt64)
	for _, sh := range t.sheets() {
		for _, row := range sh.Oldest(s.victims[:0], rows.Label{}, 0, 1) {
			wait = min(wait, min(t.policy.ExpireAfter, 1<<62)-now.Sub(time.Unix(0, int64(sh.Label(row).Written))))
		}
	}
	if at := now.Add(min(max(wait, pause), time.Hour)); s.sweepAt.IsZero() || at.Before(s.sweepAt) {
		s.sweepAt = at
		s.host.Reschedule()
	}
}

// sweep leaves alone what a batch or a checkpoint has a view of.
func (s *Store) sweep() {
	s.sweepAt = time.Time{}
	for e := range s.tables {
		t, pause := e.table, sweepEvery
		if t.policy.ExpireAfter > 0 && !t.claimed && !s.checkpointing && s.sealed == nil {
			now := s.now()
			for _, sh := range t.sheets() {
				if s.evict(e, sh, rows.Label{Written: t.policy.Floor(now)}, math.MaxInt64, now) != nil {
					pause = 0
				}
			}
			s.rest(t)
		}
		s.planSweep(t, pause)
	}
}
