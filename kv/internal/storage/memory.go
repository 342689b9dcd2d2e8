package storage

import (
	"errors"
	"math/bits"
	"runtime/debug"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

// The pool's limit is shared out like this:
//
//	stored    the present values, with what Go's heap needs for them
//	reserve   a sixteenth, or the largest tensor's share if that is more, so that a full server can take in an add
//	slack     a sixteenth, for slabs that are partly filled and for the scratch memory of rounds
//
// A key's cost depends on nothing but the key, so what was stored under a limit can be loaded under it.
// Staged writes, and values that are kept for readers, use whatever is not stored.

// These are what things take of Go's heap, doubled, since the collector lets the heap grow to twice what is live.
const (
	entryHeap  = 2 * 256 // with its place in the map and the listing
	partHeap   = 2 * 48
	blockHeap  = 2 * 88 // with the pool's record of it
	changeHeap = 2 * 1024
	keyHeap    = 2 * 48
	clientHeap = 2 * 32 << 10

	// heapStep is how far the heap's count may drift before the pool is told.
	heapStep = 128 << 10

	// tidyFrom is the least memory that is worth a pass over all keys, and a collection.
	tidyFrom = 8 << 20

	// tidyAfter lets a run of deletes end first.
	tidyAfter = time.Second
)

// A Block is pool memory that several versions of a key, readers and the log may share. It changes only while it has one owner.
type Block struct {
	core.Buffer
	owners int
}

func blockCost(n int) int64 { return mempool.Cost(n) + blockHeap }

func (b *Block) cost() int64 {
	if b == nil {
		return 0
	}
	return blockCost(b.Len())
}

// bytes is nil for no block.
func (b *Block) bytes() []byte {
	if b == nil {
		return nil
	}
	return b.Bytes()
}

func (b *Block) share() *Block {
	if b != nil {
		b.owners++
	}
	return b
}

type memory struct {
	pool  *mempool.Pool
	limit int64

	used     int64 // by all that the store has
	stored   int64 // of that, by the present values
	promised int64 // what stored will grow by when the writes that have been checked are applied
	clients  int64
	versions int64 // of stored, by the blocks of published versions
	payload  int64 // the bytes of the present values and their state

	heap, accounted      int64 // of used, what lies in Go's heap, and what the pool has been told of that
	peakHeap, peakStored int64 // since the last tidying
	freed                int64 // since the last compaction

	tidyAt time.Time // or zero

	largest [64]struct{ tensors, most int64 } // shares, by their length in bits
	blocks  container.FreeList[Block]
}

// charge counts memory of Go's heap, or with a negative n gives it back.
func (s *Store) charge(n int64) {
	s.used, s.heap = s.used+n, s.heap+n
	s.peakHeap = max(s.peakHeap, s.heap)
	if drift := s.heap - s.accounted; (drift > heapStep || drift < -heapStep) && !s.loading {
		s.account()
	}
}

// account tells the pool. If that is full, the store's own count refuses what would grow.
func (s *Store) account() {
	if s.pool.Account(s.heap-s.accounted) == nil {
		s.accounted = s.heap
	}
}

// chargeStored is charge for the present values.
func (s *Store) chargeStored(n int64) {
	s.charge(n)
	s.stored += n
}

// AddClients counts connections against the limit. It never refuses one, and leaves less room for keys.
func (s *Store) AddClients(n int) { s.clients += int64(n) * clientHeap }

func (s *Store) alloc(n int) (*Block, error) {
	buffer, err := s.pool.Alloc(n)
	if err != nil && s.compact() {
		buffer, err = s.pool.Alloc(n)
	}
	if err != nil {
		return nil, err
	}
	b := s.blocks.Get()
	*b = Block{buffer, 1}
	s.used += mempool.Cost(n)
	s.charge(blockHeap)
	return b, nil
}

// Release ends one ownership of a block, which may be nil.
func (s *Store) Release(b *Block) {
	if b == nil {
		return
	}
	s.wake()
	b.owners--
	if b.owners > 0 {
		return
	}
	cost := mempool.Cost(b.Len())
	s.used, s.freed = s.used-cost, s.freed+cost
	s.charge(-blockHeap)
	_ = b.Free() // It is freed here alone.
	s.blocks.Put(b)
}

// put makes a block, or nil, a present value in place of another.
func (s *Store) put(at **Block, b *Block) {
	s.stored += b.cost() - (*at).cost()
	s.payload += int64(len(b.bytes()) - len((*at).bytes()))
	s.Release(*at)
	*at = b
}

// own copies a present value that others share.
func (s *Store) own(at **Block) error {
	if *at == nil || (*at).owners == 1 {
		return nil
	}
	b, err := s.alloc((*at).Len())
	if err == nil {
		copy(b.Bytes(), (*at).Bytes())
		s.put(at, b)
	}
	return err
}

// compact empties sparse slabs, and reports whether it has tried. It waits until enough has been freed to pay for its pass over all keys.
func (s *Store) compact() bool {
	if s.freed <= s.limit/64 {
		return false
	}
	s.freed = 0
	s.pool.Compact(func(move func(*core.Buffer)) {
		for _, e := range s.listing {
			for i := range e.parts {
				for _, b := range [...]*Block{e.parts[i].data, e.parts[i].state} {
					if b != nil && b.owners == 1 {
						move(&b.Buffer)
					}
				}
			}
		}
	})
	return true
}

func (s *Store) untidy() bool {
	s.peakStored = max(s.peakStored, s.stored)
	return s.peakStored > 2*s.stored+tidyFrom || s.peakHeap > 2*s.heap+tidyFrom
}

// tidy gives memory back after deletes. Neither a map nor a slab shrinks by itself.
func (s *Store) tidy() {
	s.peakStored, s.peakHeap, s.freed, s.tidyAt = s.stored, s.heap, s.limit, time.Time{}
	s.sweepListing()
	s.listing, s.entries = slices.Clone(s.listing), make(map[string]*Entry, len(s.entries))
	for _, e := range s.listing {
		if !e.deleted {
			s.entries[e.Key] = e
		}
	}
	s.compact()
	s.host.Spawn(debug.FreeOSMemory)
}

// usable is the limit less the slack.
func (s *Store) usable() int64 { return s.limit - s.limit/16 }

// countShare follows the largest tensor, to within a factor of two, and the cost of versions. n is 1 or -1.
func (s *Store) countShare(e *Entry, n int64) {
	cost := s.shareCost(e.layout(s.servers))
	l := &s.largest[bits.Len64(uint64(cost))]
	if l.tensors == 0 {
		l.most = 0
	}
	l.tensors, l.most = l.tensors+n, max(l.most, cost)
	if wire.IsVersion(e.Key) {
		// The next version goes where the last but one lay, however long the trainer takes over it.
		s.versions += n * cost
		s.pool.Spare(s.versions)
	}
}

// shareCost is that of this server's blocks of a tensor.
func (s *Store) shareCost(l wire.Layout) int64 {
	share := l.Share(s.rank)
	return share/l.Part*blockCost(int(l.Part)) + blockCost(int(share%l.Part))
}

// checkGrowth refuses to store n more bytes if that would eat into the reserve. share is the cost of the largest new tensor.
func (s *Store) checkGrowth(key string, n, share int64) error {
	reserve := s.limit / 16
	keep := func(share int64) {
		if share += changeHeap; 2*share <= s.usable() { // A larger tensor can be stored, and then changed a range at a time.
			reserve = max(reserve, share)
		}
	}
	keep(share)
	for i := range s.largest {
		if l := &s.largest[i]; l.tensors > 0 {
			keep(l.most)
		}
	}
	if most := s.usable() - reserve - s.clients; s.stored+s.promised+n > most && !s.loading {
		return core.Errorf(core.ErrPoolLimit, "server %d has no room for key %s: the call needs %s more, and the server stores %s of the %s that its limit of %s allows",
			s.rank, wire.Quote(key), size(n), size(s.stored+s.promised), size(most), size(s.limit)).
			Fix("delete keys, raise --pool-limit, or run more servers")
	}
	return nil
}

// room is the memory for staged writes and for old values. A store that was loaded under a lower limit than it was saved under keeps a little.
func (s *Store) room() int64 { return max(s.usable()-s.stored, s.limit/32) }

// FitsBeside reports whether the change that Stage last refused would fit, if nothing else held memory but so many bytes.
func (b *Batch) FitsBeside(held int64) bool { return b.cost+b.wanted+held <= b.store.room() }

// checkRoom refuses to stage n more bytes of a batch. The error matches [wire.ErrAgain] if others have the room for now.
func (s *Store) checkRoom(b *Batch, key string, n int64) error {
	room := s.room()
	b.wanted = n
	switch {
	case s.loading || s.used-s.stored+n <= room:
		return nil
	case b.cost+n > room:
		return core.Errorf(core.ErrPoolLimit, "server %d has no room for key %s: the call needs at least %s beside the %s that are stored, and the limit of %s leaves %s",
			s.rank, wire.Quote(key), size(b.cost+n), size(s.stored), size(s.limit), size(room)).
			Fix("write less in one call, delete keys, raise --pool-limit, or run more servers")
	}
	s.pressHolds()
	return wire.Again(core.Errorf(core.ErrPoolLimit, "server %d has no room for key %s: the call needs %s, and other calls and readers hold %s of the %s that are free",
		s.rank, wire.Quote(key), size(b.cost+n), size(s.used-s.stored-b.cost), size(room)).Fix("try again, or raise --pool-limit"))
}

// poolFull explains a refusal by the pool itself, which also serves rounds and exchanges.
func (s *Store) poolFull(b *Batch, key string, err error) error {
	err = core.Errorf(core.ErrPoolLimit, "server %d has no room for key %s: %w", s.rank, wire.Quote(key), err)
	if s.used-s.stored > b.cost && !errors.Is(err, core.ErrLimit) {
		s.pressHolds()
		return wire.Again(err)
	}
	return err
}

func size(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }
