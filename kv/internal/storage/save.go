package storage

import (
	"errors"
	"math"

	"github.com/pinion-ps/pinion/kv/internal/storage/checkpoint"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

const (
	// bundleSize is about how much a checkpoint takes from the store in one turn of the loop.
	bundleSize = 4 << 20

	// maxFiles limits a shard's files. The next checkpoint then saves the whole store.
	maxFiles = 64

	// keyRecords is about what a key takes in a checkpoint, beside its values.
	keyRecords = 64
)

// changes is what a store knows of how it differs from its last checkpoint.
type changes struct {
	disk    *checkpoint.Dir   // nil if nothing is saved
	base    *checkpoint.Shard // to which the next checkpoint can add, or nil
	saved   wire.Stamp        // the last whole checkpoint has the commits below this
	lastCut wire.Stamp        // of any checkpoint that was begun
	latest  wire.Stamp        // of a commit

	dirtyBytes, cutBytes int64 // that have changed since the last whole checkpoint, and of those before lastCut
	graves               []grave
	lastDelete           journal.Position
	saving               *saving // or nil
	checkpointing        bool    // from the pause until the checkpoint is whole, or has failed
}

// A grave is a key that a checkpoint may have, and that has been deleted since.
type grave struct {
	key   string
	stamp wire.Stamp
}

func (g grave) heap() int64 { return keyHeap + 2*int64(len(g.key)) }

// Unsaved reports whether the store has changed since the last checkpoint.
func (s *Store) Unsaved() bool { return s.latest >= s.saved }

func (s *Store) dirty(p *part, stamp wire.Stamp) {
	if p.stamp < s.lastCut {
		s.dirtyBytes += int64(p.data.Len() + len(p.state.bytes()))
	}
	p.stamp = stamp
}

// bury notes a deletion for the next checkpoint. When there are many, saving the whole store is cheaper.
func (s *Store) bury(e *Entry) {
	switch {
	case s.disk == nil || e.born >= s.lastCut:
	case !s.checkpointing && (s.base == nil || len(s.graves) > len(s.entries)+scanLength):
		s.base = nil
		s.forgetGraves(math.MaxUint64)
	default:
		s.graves = append(s.graves, grave{e.Key, e.stamp})
		s.chargeStored(s.graves[len(s.graves)-1].heap())
	}
}

func (s *Store) forgetGraves(below wire.Stamp) {
	var kept []grave
	for _, g := range s.graves {
		if g.stamp >= below {
			kept = append(kept, g)
		} else {
			s.chargeStored(-g.heap())
		}
	}
	s.graves = kept
}

// A saving is a checkpoint's pass over the store. All but write belongs to the first loop.
type saving struct {
	store *Store
	hold  *Hold
	base  *checkpoint.Shard // nil if the whole store is saved
	since wire.Stamp        // what has a lower stamp is in that

	log     checkpoint.LogPlace
	carried []carried
	marked  bool // the log has the record of its cut

	// It saves the graves, the heads of the tables, and then the listing. These say how far it has come.
	grave  int
	headed uint64
	serial uint64
	next   int // a part, or a word of a table's pending rows
	begun  bool
	aside  []*Block // records of rows that commits have set aside
	rows   []uint32
	bundle bundle // that write has
}

// A carried is a transaction that has records before the cut, and may commit after it.
type carried struct {
	id      wire.TxID
	stamp   wire.Stamp
	segment uint64
}

// size is about that of a checkpoint of the whole store.
func (s *Store) size() int64 { return s.payload + keyRecords*int64(len(s.entries)) }

// nextCheckpoint reports whether that adds to the last, and has the log leave it room among so many free bytes. The whole store
// is written anew when about half of the last one's files is out of date, or before additions would take the room for that.
func (s *Store) nextCheckpoint(free int64) (adds bool) {
	whole, dirty := s.size(), min(s.dirtyBytes, s.size())
	free -= min(whole/8, leastLog) // The log starts another segment first.
	needs, spare := whole, free
	if s.log != nil {
		spare += s.log.bytes
	}
	switch {
	case s.base == nil:
	case spare < whole+whole/8:
		// The disk can never hold the store twice. It keeps the room to do so after half has been deleted.
		adds, needs = true, dirty+2*whole/3
	case free < whole+whole/32:
		adds, needs = true, dirty
	default:
		adds = len(s.base.Files) < maxFiles && 10*(s.base.Size()+dirty) < 19*whole && spare-dirty > whole+whole/2
	}
	if s.log != nil {
		// What is logged may add as much to the checkpoint, and the log takes its room a little ahead.
		s.log.ceiling = (spare - needs) * 2 / 5
	}
	return adds
}

// beginSaving makes a hold that has just paused a checkpoint's.
func (s *Store) beginSaving(h *Hold) {
	v := &saving{store: s, hold: h}
	if adds := s.nextCheckpoint(s.disk.Free()); adds {
		v.base, v.since = s.base, s.saved
	}
	h.saving, s.saving, s.checkpointing = v, v, true
}

func (v *saving) committed(b *Batch) {
	if v.log.Segment == 0 && b.segment != 0 {
		v.carried = append(v.carried, carried{b.ID, b.Stamp, b.segment})
	}
}

// settled follows when every commit that the checkpoint holds has been applied. The log before this point is then needed only for what is carried over.
func (v *saving) settled() {
	s := v.store
	if s.log == nil {
		v.marked = true
		return
	}
	_ = s.log.Rotate() // On a full disk, the log is shortened by the next checkpoint.
	v.log.Segment, v.marked = s.log.Segment(), s.logNote(recordCut, uint64(v.hold.Stamp))
	s.log.cutBytes, s.log.cutWeight = s.log.bytes, s.log.weight
	for b := range s.batches.All() {
		if b.segment != 0 {
			v.carried = append(v.carried, carried{b.ID, v.hold.Stamp, b.segment})
		}
	}
	for _, c := range v.carried {
		if c.stamp >= v.hold.Stamp {
			v.log.Segment, v.log.Carried = min(v.log.Segment, c.segment), append(v.log.Carried, c.id)
		}
	}
}

func (v *saving) end() {
	for _, b := range v.aside {
		v.store.Release(b)
	}
	v.aside, v.store.saving = nil, nil
}

// needs reports whether an entry as it is now has yet to be saved.
func (v *saving) needs(e *Entry) bool { return e.stamp >= v.since && e.serial >= v.serial }

// A bundle is the records that one turn has gathered. Each is a run of heads, and then a block that the bundle owns, or none.
type bundle struct {
	heads   []byte
	records []bundled
	bytes   int
}

type bundled struct {
	end  int // in heads
	body *Block
}

func (u *bundle) add(body *Block) {
	u.records, u.bytes = append(u.records, bundled{len(u.heads), body}), u.bytes+len(body.bytes())+recordWeight
}

func (u *bundle) full() bool { return len(u.heads)+u.bytes >= bundleSize }

func (u *bundle) release(s *Store) {
	for _, r := range u.records {
		s.Release(r.body)
	}
	*u = bundle{heads: u.heads[:0], records: u.records[:0]}
}

// gather fills a bundle, and reports whether that is the last.
func (v *saving) gather(u *bundle) bool {
	s := v.store
	for ; v.base != nil && v.grave < len(s.graves) && !u.full(); v.grave++ {
		if g := s.graves[v.grave]; g.stamp < v.hold.Stamp {
			u.heads = appendText(append(u.heads, recordDeleted), g.key)
			u.add(nil)
		}
	}
	for i, listed := range s.from(v.headed) {
		e := v.hold.version(listed)
		if u.full() || i == scanLength || e != nil && e.table != nil && e.stamp >= v.since && !v.gatherHeads(u, e) {
			return false
		}
		v.headed = listed.serial + 1
	}
	if u.full() {
		return false
	}
	for _, b := range v.aside {
		u.add(b)
	}
	v.aside = nil
	for i, listed := range s.from(v.serial) {
		e := v.hold.version(listed)
		if u.full() || i == scanLength || e != nil && e.stamp >= v.since && !v.gatherEntry(u, e) {
			return false
		}
		if e != nil && e != listed {
			s.dropVersion(v.hold, e)
		}
		v.serial, v.next, v.begun = listed.serial+1, 0, false
	}
	return true
}

// gatherEntry reports whether it has come to the end of the entry.
func (v *saving) gatherEntry(u *bundle, e *Entry) bool {
	if e.table != nil {
		return v.gatherRows(u, e)
	}
	if !v.begun {
		v.begun, u.heads = true, appendText(appendSpec(appendText(append(u.heads, recordTensor), e.Key), e.Spec), e.kind.String())
		u.add(nil)
	}
	for ; v.next < len(e.parts) && !u.full(); v.next++ {
		p := &e.parts[v.next]
		if p.data == nil || p.stamp < v.since {
			continue
		}
		u.heads = appendNumbers(append(u.heads, recordValues), uint64(v.next), p.steps)
		u.add(p.data.share())
		if p.state != nil {
			u.heads = appendNumbers(append(u.heads, recordState), uint64(v.next))
			u.add(p.state.share())
		}
	}
	return v.next == len(e.parts)
}

// write is for a goroutine of its own. It reads the store a bundle at a time, through the first loop.
func (v *saving) write(f *journal.File) (records int, err error) {
	s, u := v.store, &v.bundle
	for last := false; ; {
		held := false
		ran := s.host.Call(func() {
			u.release(s)
			if held = v.hold.state == holdReady; held && !last && err == nil {
				last = v.gather(u)
			}
		})
		switch {
		case !ran || !held:
			return 0, errGivenUp
		case err != nil || last && len(u.records) == 0:
			return records, err
		}
		start := 0
		for _, r := range u.records {
			if err == nil {
				err = f.Append(u.heads[start:r.end], r.body.bytes())
			}
			start = r.end
		}
		records += len(u.records)
	}
}

var errGivenUp = errors.New("it was given up")

// savedAs takes the word that a checkpoint is whole.
func (s *Store) savedAs(shard *checkpoint.Shard) {
	s.base, s.saved = shard, shard.Stamp
	s.dirtyBytes, s.cutBytes = s.dirtyBytes-s.cutBytes, 0
	s.forgetGraves(shard.Stamp)
	if l := s.log; l != nil {
		l.bytes, l.weight, l.nextLook = l.bytes-l.cutBytes, l.weight-l.cutWeight, 0
	}
}
