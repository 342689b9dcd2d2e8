package storage

import (
	"cmp"
	"context"
	"encoding/binary"
	"slices"
	"strings"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/optimize"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

var le = binary.LittleEndian

// scanLength is how many keys are looked at in one turn of the loop.
const scanLength = 8 << 10

// A Store is one server's share of every key, and the transactions on them.
type Store struct {
	Commits *commit.Participant

	// OnRoom is called soon after memory has come free, if WantsRoom is set.
	OnRoom    func()
	WantsRoom bool

	host          Host
	life          context.Context // ends when it is freed
	end           context.CancelFunc
	patience      time.Duration // of a write for the memory of a client's snapshot
	rank, servers int
	loading       bool // it is not the first loop's yet, and nothing is refused for the budget's sake
	freedAll      bool
	witnessed     bool  // a new key needs its witness
	sealed        error // why it takes no write

	entries map[string]*Entry
	listing []*Entry // in order of arrival, so that it can be read a page at a time while keys come and go
	deleted int      // of those
	serials uint64

	tables  map[*Entry]struct{}
	clock   rows.Time // see now
	sweepAt time.Time // or zero

	holds   []*Hold
	breakAt time.Time              // when the clients' snapshots give way to the writes that wait for memory, or zero
	blocked container.Queue[Batch] // they have committed, and wait to go on applying
	waking  bool
	onWake  func()
	checker
	applier

	memory
	changes
	losses
	log    *commitLog // or nil
	wanted *placement // while another number of servers' files are read

	follower Follower // nil except on the registrar
}

// An Entry is this server's share of one key: parts of a tensor, or rows of a table. A witness has one with no part.
type Entry struct {
	wire.Entry
	size  int64
	parts []part
	table *table

	kind    optimize.Kind // whose state it has
	planned optimize.Kind // within a check: whose it will have
	lost    bool          // a part or a row that it lacks was held by a server that has gone
	deleted bool

	contended uint8 // for so many more adds; see [Store.guess]

	serial      uint64
	born, stamp wire.Stamp       // of the commits that made it, and that last changed it
	logged      journal.Position // of the second
}

type part struct {
	data *Block // nil until it has been written

	// state is the optimiser's arrays, end to end. For a 16-bit key that has been added to, it is the values in float32, so that many pushes are rounded once.
	state *Block
	steps uint64

	stamp   wire.Stamp
	planned partPlan
}

func newStore(cfg *Config, rank, servers int) *Store {
	s := &Store{host: cfg.Host, rank: rank, servers: servers, loading: true, entries: map[string]*Entry{}, tables: map[*Entry]struct{}{}, witnessed: cfg.Disk == nil && servers > 1}
	s.memory, s.changes = memory{pool: cfg.Pool, limit: cfg.Pool.Limit()}, changes{disk: cfg.Disk, saved: 1, lastCut: 1}
	s.life, s.end = context.WithCancel(cfg.Life)
	s.patience = cfg.PeerTimeout / 2
	// A client redials for one peer timeout, and may take as long again to notice that it has to.
	s.Commits = commit.NewParticipant(commitHost{s}, rank, servers, 2*cfg.PeerTimeout)
	s.onWake, s.runJob, s.lookUpRun, s.applyRun = s.woken, s.run, s.lookUp, s.applyStep
	return s
}

func narrow(t dtype.Type) bool { return t == dtype.Float16 || t == dtype.BFloat16 }

func (e *Entry) layout(servers int) wire.Layout { return wire.NewLayout(e.Key, e.size, servers) }

func (e *Entry) heap() int64 {
	return entryHeap + 2*int64(len(e.Key)+8*len(e.Shape)) + partHeap*int64(len(e.parts))
}

func partCount(l wire.Layout, rank int) int64 { return (l.Share(rank) + l.Part - 1) / l.Part }

// newTensor returns an entry that is not in the store yet.
func (s *Store) newTensor(key string, spec wire.Spec, size int64) *Entry {
	e := &Entry{Entry: wire.Entry{Key: key, Spec: spec.Clone()}, size: size}
	e.parts = make([]part, partCount(e.layout(s.servers), s.rank))
	return e
}

func (s *Store) insert(e *Entry, stamp wire.Stamp) {
	s.serials++
	e.serial, e.born, e.stamp = s.serials, stamp, stamp
	s.entries[e.Key], s.listing = e, append(s.listing, e)
	s.chargeStored(e.heap())
	s.countShare(e, 1)
	if e.table != nil {
		s.tables[e] = struct{}{}
	}
}

func (s *Store) remove(e *Entry) {
	delete(s.entries, e.Key)
	delete(s.tables, e)
	s.chargeStored(-e.heap())
	s.countShare(e, -1)
	for i := range e.parts {
		s.put(&e.parts[i].data, nil)
		s.put(&e.parts[i].state, nil)
	}
	s.dropTable(e.table)
	e.parts, e.table, e.deleted = nil, nil, true
	s.deleted++
	if 2*s.deleted > len(s.listing) {
		s.sweepListing()
	}
}

// sweepListing keeps a deleted key that a snapshot still has.
func (s *Store) sweepListing() {
	s.deleted, s.listing = 0, slices.DeleteFunc(s.listing, func(e *Entry) bool {
		return e.deleted && !slices.ContainsFunc(s.holds, func(h *Hold) bool { return h.version(e) != nil })
	})
}

// from returns the listing from a serial number on.
func (s *Store) from(serial uint64) []*Entry {
	i, _ := slices.BinarySearchFunc(s.listing, serial, func(e *Entry, serial uint64) int { return cmp.Compare(e.serial, serial) })
	return s.listing[i:]
}

// Deadline is when Tick is next due, or the zero time.
func (s *Store) Deadline() time.Time {
	due := slices.DeleteFunc([]time.Time{s.Commits.Deadline(), s.tidyAt, s.breakAt, s.sweepAt}, time.Time.IsZero)
	if len(due) == 0 {
		return time.Time{}
	}
	return slices.MinFunc(due, time.Time.Compare)
}

// Tick does what has become due.
func (s *Store) Tick(now time.Time) {
	s.Commits.Tick(now)
	if !s.tidyAt.IsZero() && !now.Before(s.tidyAt) {
		s.tidy()
	}
	if !s.sweepAt.IsZero() && !now.Before(s.sweepAt) {
		s.sweep()
	}
	if !s.breakAt.IsZero() && !now.Before(s.breakAt) {
		s.breakAt = time.Time{}
		s.breakHolds()
	}
}

// free gives all memory back, and leaves the log as it is.
func (s *Store) free() {
	if s == nil || s.freedAll {
		return
	}
	s.freedAll, s.loading = true, true
	s.end()
	for len(s.holds) > 0 {
		s.endHold(s.holds[0])
	}
	for b := range s.batches.All() {
		b.free()
	}
	for _, e := range s.entries {
		s.remove(e)
	}
	if s.log != nil {
		s.releaseLogged(s.log.appended)
	}
	s.heap = 0
	s.account()
}

// page gives the next cursor and then entries, or nothing at the end. With a hold, they are its versions.
func (s *Store) page(cursor uint64, h *Hold, describe func(*Entry, []byte) []byte) []byte {
	rest := s.from(cursor)
	if len(rest) == 0 {
		return nil
	}
	page := make([]byte, 8)
	for i := 0; i < min(len(rest), scanLength) && len(page) < wire.PageSize; i++ {
		if e := h.version(rest[i]); e != nil {
			page = describe(e, page)
		}
		le.PutUint64(page, rest[i].serial+1)
	}
	return page
}

// Tensors returns a page of the tensors whose home is this server, or with all of every one that it knows; see [wire.List].
func (s *Store) Tensors(cursor uint64, h *Hold, prefix string, all bool) []byte {
	return s.page(cursor, h, func(e *Entry, b []byte) []byte {
		if e.table != nil || !strings.HasPrefix(e.Key, prefix) || !all && (wire.IsVersion(e.Key) && prefix == "" || wire.Home(e.Key, s.servers) != s.rank) {
			return b
		}
		return e.Append(b)
	})
}

// Key returns a key as a string, with no allocation if it is stored.
func (s *Store) Key(key []byte) string {
	if e := s.entries[string(key)]; e != nil {
		return e.Key
	}
	return string(key)
}

// Stat returns a tensor's encoded [wire.Entry], or nil.
func (s *Store) Stat(key string, h *Hold) ([]byte, error) {
	switch e := s.find(key, h); {
	case e == nil && s.mayBeLost(key):
		return nil, s.errLost(key, false)
	case e == nil || e.table != nil:
		return nil, nil
	default:
		return e.Append(nil), nil
	}
}

// check compares a request's tensor or table with the stored one.
func (e *Entry) check(r *wire.Request) error {
	switch t := e.table; {
	case r.Op.Rows():
		return e.checkTable(int(r.Shape[1]), r.Init)
	case t != nil:
		return wire.NotTensor(e.Key)
	case !e.Equal(r.Spec):
		return wire.StoredMismatch(e.Key, e.Spec, r.Spec)
	}
	return nil
}

// missing is the error for reading or stepping a part that has no value. e is nil for a key that this server does not know.
func (s *Store) missing(key string, e *Entry) error {
	switch {
	case e == nil && s.mayBeLost(key), e != nil && e.lost:
		return s.errLost(key, e != nil)
	case e == nil && wire.Home(key, s.servers) == s.rank:
		return wire.UnknownKey(key)
	}
	return core.Errorf(wire.ErrIncomplete, "key %s is incomplete: only some of its ranges have been pushed", wire.Quote(key)).Fix("push the rest")
}

// span gives the indexes of this server's parts within a request's range.
func (s *Store) span(r *wire.Request, l wire.Layout) (first, end int) {
	start, last := l.First(s.rank, r.Offset), r.Offset+r.Length
	if start >= last {
		return 0, 0
	}
	first = int(l.Index(start))
	return first, first + int((last-start+l.Stride()-1)/l.Stride())
}

// partSize is the length of this server's ith part.
func (s *Store) partSize(l wire.Layout, i int) int {
	return int(min(l.Part, l.Size-l.First(s.rank, 0)-int64(i)*l.Stride()))
}

// Pin appends this server's parts of a pull's range to blocks, as they are now or in a snapshot. The caller releases
// each, and sends nothing until the log is synced up to logged, even if there is an error.
func (s *Store) Pin(blocks []*Block, key string, r *wire.Request, l wire.Layout, h *Hold) (_ []*Block, logged journal.Position, err error) {
	e := s.find(key, h)
	first, end := s.span(r, l)
	if e == nil {
		return blocks, s.lastDelete, s.missing(key, nil)
	}
	if err = e.check(r); err != nil {
		return blocks, e.logged, err
	}
	for i := first; i < end; i++ {
		if e.parts[i].data == nil {
			return blocks, e.logged, s.missing(key, e)
		}
		blocks = append(blocks, e.parts[i].data.share())
	}
	return blocks, e.logged, nil
}

// Describe adds the store's figures to a report, with up to most of the largest keys.
// A tensor's whole size is given on its home server, and a table's share on each server.
func (s *Store) Describe(r *wire.ServerReport, most int) {
	const keyLength = 256
	if s.log != nil {
		r.LogBytes = s.log.bytes
	}
	for _, e := range s.entries {
		if wire.IsMetadata(e.Key) || leafless(e.Key) {
			continue
		}
		size, home := e.size, wire.Home(e.Key, s.servers) == s.rank && !wire.IsVersion(e.Key)
		for i := range e.parts {
			r.Bytes += int64(len(e.parts[i].data.bytes()))
		}
		if t := e.table; t != nil {
			size = t.shown * int64(t.Init.Bytes()*t.Width)
			r.Rows, r.Bytes, r.HasTables, r.Tables = r.Rows+t.shown, r.Bytes+size, true, append(r.Tables, e.tableEntry())
		}
		if e.lacks() {
			r.Lost++
		}
		if home {
			r.Keys++
		}
		if (home || e.table != nil) && (len(r.Largest) < most || size > r.Largest[most-1].Bytes) {
			i, _ := slices.BinarySearchFunc(r.Largest, size, func(k wire.KeySize, size int64) int { return cmp.Compare(size, k.Bytes) })
			r.Largest = slices.Insert(r.Largest, i, wire.KeySize{Key: []byte(e.Key[:min(len(e.Key), keyLength)]), Bytes: size, Table: e.table != nil})
			r.Largest = r.Largest[:min(len(r.Largest), most)]
		}
	}
}
