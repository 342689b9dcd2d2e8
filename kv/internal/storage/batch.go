package storage

import (
	"slices"
	"time"

	"github.com/pinion-ps/pinion/kv/internal/commit"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/storage/journal"
	"github.com/pinion-ps/pinion/kv/internal/storage/rows"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// keptLookUps is how many changes of a batch keep the memory in which they looked up rows.
const keptLookUps = 64

// A Batch is this server's share of a transaction, whose changes lie beside the stored values until it commits.
// It implements [commit.Work] for one that writes, and keeps its storage from one use to the next.
type Batch struct {
	commit.Tx

	// Logged is how far the log must be synced before the client hears anything.
	Logged journal.Position

	store    *Store
	changes  []*Change
	claims   []claim   // that have yet to be settled
	time     rows.Time // of its commit, if it has any
	cost     int64     // of what is staged
	guessed  int64     // of the stored values that it keeps
	wanted   int64     // by the change that Stage last took or refused
	promised int64
	segment  uint64           // of the log, which has its first record; 0 if it has none
	borrowed journal.Position // up to which the log reads its blocks

	done, doneParts int    // how many changes have been applied, and how much of the next
	recovered       bool   // it comes from the log, and may have committed elsewhere
	goOn            func() // b.proceed, made once

	node, blockedNode container.Node[Batch]
}

// A Change is one request of a batch: a range of a tensor, some rows of a table, or some keys to delete.
type Change struct {
	wire.Request // without its Key
	Name         string
	Layout       wire.Layout

	index  int
	keys   []string // to delete
	pieces []piece  // one for each part here; or the rows, and their ids
	first  int      // the index of the first of those parts

	// These are set by Check.
	entry    *Entry
	creates  bool
	ids      []byte
	found    []uint32 // the row of each id
	removals uint64   // the table's, when those were found
}

type piece struct {
	data       *Block
	spare      *Block // for the part's state, if Check has found that it needs one
	needsState bool

	// base, if set, is the stored value to which data has already been added.
	base *Block
}

// Begin readies a batch, whose Tx the caller has filled in.
func (s *Store) Begin(b *Batch) {
	b.store, b.Logged, b.cost, b.promised, b.segment, b.borrowed, b.done, b.doneParts, b.recovered = s, 0, 0, 0, 0, 0, 0, 0, false
	if b.goOn == nil {
		b.goOn = b.proceed
	}
	s.batches.Push(&b.node, b)
}

// Cost is the most memory that the batch holds.
func (b *Batch) Cost() int64 { return b.cost + b.guessed }

// NewChange adds a request to the batch, in whose order it will be applied. For a Delete, the payload has been checked.
func (b *Batch) NewChange(r *wire.Request, payload []byte) *Change {
	s := b.store
	c := s.spareChanges.Get()
	shape := c.Shape[:0]
	shape = append(shape, r.Shape...)
	*c = Change{Request: *r, index: len(b.changes), pieces: c.pieces[:0], found: c.found[:0]}
	c.Key, c.Shape, b.changes = nil, shape, append(b.changes, c)
	heap := int64(changeHeap)
	if r.Op == wire.Delete {
		for key, rest, ok := wire.CutKey(payload); ok; key, rest, ok = wire.CutKey(rest) {
			c.keys, heap = append(c.keys, s.Key(key)), heap+keyHeap
		}
		b.Keys = append(b.Keys, c.keys...)
	} else {
		c.Name = s.Key(r.Key)
		c.Layout, b.Keys = wire.NewLayout(c.Name, r.Size, s.servers), append(b.Keys, c.Name)
	}
	if r.Op.Rows() {
		c.Layout = wire.Layout{Size: r.Size, Part: wire.MaxPart, Servers: 1}
	}
	b.cost += heap
	s.charge(heap)
	return c
}

// Stage takes the memory into which the caller then fetches a change, a Piece at a time. It follows NewChange in the
// same order. If the error matches [wire.ErrAgain], nothing has happened, and it may be called again when there is room.
func (b *Batch) Stage(c *Change) error {
	s := b.store
	if c.Op == wire.Push && s.entries[c.Name] == nil {
		if err := s.checkWitness(c); err != nil {
			return err
		}
	}
	count, cost := s.plan(c), int64(0)
	for i := range count {
		if n := s.pieceSize(c, i); n > 0 {
			cost += blockCost(n)
		}
	}
	if cost > 0 {
		if err := s.checkRoom(b, c.Name, cost); err != nil {
			return err
		}
	}
	c.pieces = container.Zeroed(c.pieces, count)
	var err error
	for i := 0; i < count && err == nil; i++ {
		if n := s.pieceSize(c, i); n > 0 {
			c.pieces[i].data, err = s.alloc(n)
		}
	}
	if err != nil {
		s.releasePieces(c)
		return s.poolFull(b, c.Name, err)
	}
	if err = s.logChange(b, c); err != nil {
		s.releasePieces(c)
		return err
	}
	b.cost += cost
	if s.guess(c) {
		b.guessed += cost
	}
	return nil
}

// guess has an add summed with the stored value as it comes in, and later swapped in as a set is. That spares a pass over its bytes.
// If another write then comes first, the client must send it again, so a key on which that has happened is left alone for a while.
// It reports whether it has guessed.
func (s *Store) guess(c *Change) bool {
	if c.Op != wire.Push || c.Flags&(wire.FlagRepeatable|wire.FlagInlineIn|wire.FlagSet|wire.FlagStep) != wire.FlagRepeatable || s.log != nil {
		return false
	}
	e := s.entries[c.Name]
	switch {
	case e == nil || e.table != nil || !e.Equal(c.Spec) || !e.DType.Addable() || narrow(e.DType):
	case e.contended > 0:
		e.contended--
	default:
		for i := range c.pieces {
			c.pieces[i].base = e.parts[c.first+i].data.share()
		}
		return true
	}
	return false
}

// Base returns the bytes to which the caller must add a piece as it fills it, or nil. They do not change until the batch ends.
func (c *Change) Base(i int) []byte { return c.pieces[i].base.bytes() }

// Sums reports whether any piece has a Base.
func (c *Change) Sums() bool {
	return slices.ContainsFunc(c.pieces, func(p piece) bool { return p.base != nil })
}

// plan returns how many pieces a change has.
func (s *Store) plan(c *Change) int {
	switch {
	case c.Op == wire.Push:
		var end int
		c.first, end = s.span(&c.Request, c.Layout)
		return end - c.first
	case c.Op == wire.PushRows && c.Size > 0:
		return 2
	}
	return 0
}

// The pieces of a change to a table.
const (
	RowsPiece = iota
	IDsPiece
)

// pieceSize is 0 for a part that is not being loaded.
func (s *Store) pieceSize(c *Change, i int) int {
	switch {
	case c.Op == wire.Push && s.wantsPart(c.Name, c.Layout, c.first+i):
		return s.partSize(c.Layout, c.first+i)
	case c.Op == wire.Push:
		return 0
	case i == RowsPiece && c.drops():
		return 0
	case i == RowsPiece:
		return int(c.Size)
	}
	return 8 * int(c.Shape[0])
}

// IsFirst reports whether no change comes before this one in its batch.
func (c *Change) IsFirst() bool { return c.index == 0 }

// PieceAt is the index of the piece that starts at an offset in the tensor.
func (c *Change) PieceAt(offset int64) int { return int(c.Layout.Index(offset)) - c.first }

// Piece returns the memory of one, which is valid until the batch ends. Any loop may fill it. [Batch.Filled] follows.
func (c *Change) Piece(i int) []byte { return c.pieces[i].data.bytes() }

// Filled logs a piece.
func (b *Batch) Filled(c *Change, i int) error { return b.store.logPiece(b, c, i) }

func (s *Store) releasePieces(c *Change) {
	for i := range c.pieces {
		s.Release(c.pieces[i].data)
		s.Release(c.pieces[i].spare)
		s.Release(c.pieces[i].base)
	}
	c.pieces = container.Emptied(c.pieces)
}

// End implements [commit.Work]. Nothing is being fetched into the batch any more.
func (b *Batch) End(err error) {
	s := b.store
	if err != nil && s.logEnd(b, recordDrop) {
		s.log.Sync()
	}
	b.free()
	if !s.loading && s.tidyAt.IsZero() && s.untidy() {
		s.tidyAt = time.Now().Add(tidyAfter)
		s.host.Reschedule()
	}
}

func (b *Batch) free() {
	s := b.store
	b.Uncheck()
	heap := int64(len(b.changes)) * changeHeap
	for _, c := range slices.Backward(b.changes) {
		s.releasePieces(c)
		heap, c.keys, c.ids, c.Name = heap+int64(len(c.keys))*keyHeap, nil, nil, ""
		if c.index >= keptLookUps {
			c.found = nil
		}
		s.spareChanges.Put(c)
	}
	s.charge(-heap)
	b.changes, b.Keys, b.cost, b.guessed = container.Emptied(b.changes), container.Emptied(b.Keys), 0, 0
	b.node.Remove()
	b.blockedNode.Remove()
	s.wake()
}

// wake lets what waits for memory, for a cut or for the log try again soon.
func (s *Store) wake() {
	if (s.WantsRoom || s.blocked.First() != nil) && !s.waking && !s.loading {
		s.waking = true
		s.host.Run(s.onWake)
	}
}

func (s *Store) woken() {
	s.waking = false
	if s.freedAll {
		return
	}
	for last, b := s.blocked.Last(), s.blocked.First(); b != nil; b = s.blocked.First() {
		b.blockedNode.Remove()
		b.proceed()
		if b == last {
			break
		}
	}
	if s.WantsRoom {
		s.OnRoom()
	}
}
