package storage

import (
	"slices"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Hold is this server's side of a snapshot: the store as it was before the commits with its Stamp.
// A later write first gives the hold a version of the key, which shares all blocks until they change.
type Hold struct {
	Stamp wire.Stamp // until the cut, the least that it can be

	cut     commit.Cut
	state   holdState
	pressed bool
	kept    map[string]*Entry
	ready   func(bool) // until it has been called
	saving  *saving    // if it is a checkpoint's
	only    []string   // if it is a reader's of published versions: the prefixes of their keys
}

type holdState uint8

const (
	holdEnded holdState = iota
	holdPaused
	holdCut
	holdReady
)

// Pause begins a snapshot, whose Cut must come within patience. The caller ends it with EndHold.
func (s *Store) Pause(patience time.Duration) *Hold {
	h := &Hold{state: holdPaused, kept: map[string]*Entry{}}
	h.cut.Lapsed = func() { s.endHold(h) }
	h.Stamp, s.holds = s.Commits.Pause(&h.cut, time.Now().Add(patience)), append(s.holds, h)
	s.host.Reschedule()
	return h
}

// Cut has ready called when the snapshot can be read. That is given false if the cut has come too late, or the hold has ended first.
func (s *Store) Cut(h *Hold, stamp wire.Stamp, ready func(bool)) {
	if h == nil || h.state != holdPaused || stamp < h.Stamp {
		ready(false)
		return
	}
	h.state, h.Stamp, h.ready = holdCut, stamp, ready
	if h.saving != nil {
		s.lastCut, s.cutBytes = stamp, s.dirtyBytes
	}
	s.wake()
	s.Commits.Cut(time.Now(), &h.cut, stamp, func() {
		if h.saving != nil {
			h.saving.settled()
		}
		s.WhenSynced(s.Appended(), func() { h.report(holdReady) })
	})
	s.host.Reschedule()
}

func (h *Hold) report(state holdState) {
	if ready := h.ready; ready != nil {
		h.state, h.ready = state, nil
		ready(state == holdReady)
	}
}

// EndHold ends a snapshot, which may be nil or have ended.
func (s *Store) EndHold(h *Hold) {
	if h != nil && h.state != holdEnded {
		s.endHold(h)
		s.Commits.Release(&h.cut)
	}
}

func (s *Store) endHold(h *Hold) {
	for _, e := range h.kept {
		s.dropVersion(h, e)
	}
	if h.saving != nil {
		h.saving.end()
	}
	h.report(holdEnded)
	h.state, h.kept, s.holds = holdEnded, nil, slices.DeleteFunc(s.holds, func(other *Hold) bool { return other == h })
	if !slices.ContainsFunc(s.holds, func(h *Hold) bool { return h.pressed }) {
		s.breakAt = time.Time{}
	}
	s.wake()
}

// pressHolds follows when a write has found no memory. The clients' snapshots that keep old values then have a while to end.
// Readers of versions have none, since a publisher never waits for them.
func (s *Store) pressHolds() {
	for _, h := range s.holds {
		h.pressed = h.saving == nil && len(h.kept) > 0
		if h.pressed && h.only != nil {
			s.host.Run(func() { s.EndHold(h) })
		} else if h.pressed && s.breakAt.IsZero() {
			s.breakAt = time.Now().Add(s.patience)
			s.host.Reschedule()
		}
	}
}

func (s *Store) breakHolds() {
	for _, h := range slices.Clone(s.holds) {
		if h.pressed {
			s.EndHold(h)
		}
	}
}

// CheckHold fails unless a snapshot, which may be nil, can be read.
func (s *Store) CheckHold(h *Hold) error {
	if h == nil || h.state != holdReady {
		return wire.Again(core.Errorf(core.ErrPeerLost, "server %d no longer has the snapshot: it lost this client, or needed the memory of the old values for writes", s.rank).
			Fix("read again from a new snapshot, or raise --pool-limit"))
	}
	return nil
}

// find returns a key's version in a snapshot, or with none its present one.
func (s *Store) find(key string, h *Hold) *Entry {
	if h != nil && h.kept[key] != nil {
		return h.kept[key]
	}
	if e := s.entries[key]; e != nil {
		return h.version(e)
	}
	return nil
}

// version returns what a snapshot has of an entry of the listing, or nil. With no hold, that is the entry unless it is deleted.
func (h *Hold) version(e *Entry) *Entry {
	if h != nil {
		if kept := h.kept[e.Key]; kept != nil && kept.serial == e.serial {
			return kept
		}
	}
	if e.deleted || h != nil && e.stamp >= h.Stamp {
		return nil
	}
	return e
}

// awaitsCut reports whether a commit may belong on either side of a snapshot whose stamp is not known yet.
func (s *Store) awaitsCut(stamp wire.Stamp) bool {
	return slices.ContainsFunc(s.holds, func(h *Hold) bool { return h.state == holdPaused && stamp >= h.Stamp })
}

// touch comes before a commit changes or deletes an entry.
func (s *Store) touch(e *Entry, b *Batch) {
	for _, h := range s.holds {
		if h.only == nil && e.stamp < h.Stamp && b.Stamp >= h.Stamp && (h.saving != nil && h.saving.needs(e) || h.saving == nil && e.table == nil) {
			s.keep(h, e)
		}
	}
	e.stamp, e.logged = b.Stamp, b.Logged
}

// keep gives a hold its version of an entry.
func (s *Store) keep(h *Hold, e *Entry) {
	kept := *e
	kept.parts = slices.Clone(e.parts)
	for i := range kept.parts {
		kept.parts[i].data.share()
		kept.parts[i].state.share()
	}
	if t := e.table; t != nil {
		t.owners++
		h.saving.freeze(e)
	}
	h.kept[e.Key] = &kept
	s.charge(kept.heap())
}

func (s *Store) dropVersion(h *Hold, e *Entry) {
	delete(h.kept, e.Key)
	s.charge(-e.heap())
	for i := range e.parts {
		s.Release(e.parts[i].data)
		s.Release(e.parts[i].state)
	}
	s.releaseTable(e.table)
}
