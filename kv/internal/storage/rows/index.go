package rows

import (
	"math/bits"
	"slices"
	"unsafe"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool"
)

// An index finds an id's row. It is extendible hashing: the high bits of a hash choose a
// segment, and the next a slot from which to probe. A segment doubles until it is a block,
// and then splits. So growing never moves more than a block, and leaves 40% to 80% of the slots used.
type index struct {
	seed      uint64
	directory []*segment
	depth     uint // the directory has two to the power of it
	bytes     int64
	sparse    bool // some segment may be worth shrinking
}

type segment struct {
	slots  []slot
	recent []Time // for each group of slots: no id whose search begins there was written later
	buffer core.Buffer
	used   int
	coming int  // counts, within reserve, the ids that will be put here
	depth  uint // how many high bits its hashes share
}

// A slot leaves the id itself to the table's column of them.
type slot struct {
	hash uint32
	next uint32 // the row plus 1, or 0 in an empty slot
}

const (
	slotSize  = int(unsafe.Sizeof(slot{}))
	groupSize = 32

	// A segment shrinks when fewer than one in so many of its slots are used.
	sparseness = 8
)

// cost has the times doubled, as they lie in Go's heap.
func (g *segment) cost() int64 { return int64(slotSize*len(g.slots) + 2*8*len(g.recent)) }

func (x *index) hash(id uint64) uint32 { return uint32(mix(id ^ x.seed)) }

// start is where the search for a hash begins.
func (x *index) start(hash uint32) (*segment, int) {
	g := x.directory[uint64(hash)<<(x.depth&31)>>32]
	return g, g.home(hash)
}

func (g *segment) home(hash uint32) int {
	return int(uint64(hash<<(g.depth&31)) * uint64(len(g.slots)) >> 32)
}

func (x *index) warm(id uint64) {
	g, i := x.start(x.hash(id))
	prefetch(unsafe.Pointer(&g.slots[i]), 1)
}

func (x *index) recent(id uint64) *Time {
	g, i := x.start(x.hash(id))
	return &g.recent[i/groupSize]
}

// slotOf needs an id that has the row.
func (x *index) slotOf(id uint64, row uint32) (*segment, int) {
	g, i := x.start(x.hash(id))
	for g.slots[i].next != row+1 {
		i = (i + 1) & (len(g.slots) - 1)
	}
	return g, i
}

// remove closes the gap with the slots whose search would have passed it.
func (x *index) remove(id uint64, row uint32) {
	g, gap := x.slotOf(id, row)
	mask := len(g.slots) - 1
	for i := (gap + 1) & mask; g.slots[i].next != 0; i = (i + 1) & mask {
		if (i-g.home(g.slots[i].hash))&mask >= (i-gap)&mask {
			g.slots[gap], gap = g.slots[i], i
		}
	}
	g.slots[gap] = slot{}
	g.used--
	x.sparse = x.sparse || g.sparse()
}

func (g *segment) sparse() bool {
	return g.used*sparseness < len(g.slots) && g.buffer.Len() > firstBlock
}

// between appends the rows whose hashes are from one up to another. It may leave out those that were not written after a time.
func (x *index) between(rows []uint32, from, to uint64, after Time) []uint32 {
	for from < to {
		g, first := x.start(uint32(from))
		end := min(to, (from|(1<<(32-g.depth)-1))+1)
		last := g.home(uint32(end - 1))
		for i := first; i < first+len(g.slots) && (i > first || slices.Max(g.recent[first/groupSize:last/groupSize+1]) > after); i++ {
			if s := g.slots[i&(len(g.slots)-1)]; s.next == 0 && i >= last {
				break
			} else if s.next != 0 && uint64(s.hash) >= from && uint64(s.hash) < end {
				rows = append(rows, s.next-1)
			}
		}
		from = end
	}
	return rows
}

// probe goes on from a slot to the next that is empty or has the hash. Slots are a power of two.
func (g *segment) probe(i int, hash uint32) int {
	for mask := len(g.slots) - 1; ; i++ {
		if s := g.slots[i&mask]; s.next == 0 || s.hash == hash {
			return i & mask
		}
	}
}

// put needs a segment with room. It returns where the search begins.
func (x *index) put(s slot) (*segment, int) {
	g, home := x.start(s.hash)
	i := home
	for g.slots[i].next != 0 {
		i = (i + 1) & (len(g.slots) - 1)
	}
	g.slots[i] = s
	g.used++
	return g, home
}

func (x *index) newSegment(pool *mempool.Pool, size int, depth uint) (*segment, error) {
	buffer, err := pool.Alloc(size)
	if err != nil {
		return nil, err
	}
	clear(buffer.Bytes())
	g := &segment{slots: unsafe.Slice((*slot)(unsafe.Pointer(&buffer.Bytes()[0])), size/slotSize), buffer: buffer, depth: depth}
	g.recent = make([]Time, len(g.slots)/groupSize)
	x.bytes += g.cost()
	return g, nil
}

func (x *index) drop(g *segment) {
	if g.slots != nil {
		x.bytes -= g.cost()
		g.slots = nil
		_ = g.buffer.Free() // It is freed here alone.
	}
}

// reserve makes room to put ids that are absent.
func (x *index) reserve(pool *mempool.Pool, ids []uint64) error {
	for {
		for _, id := range ids {
			g, _ := x.start(x.hash(id))
			g.coming++
		}
		var full []*segment
		for _, id := range ids {
			g, _ := x.start(x.hash(id))
			if g.coming > 0 && 5*(g.used+g.coming) > 4*len(g.slots) {
				full = append(full, g)
			}
			g.coming = 0
		}
		if full == nil {
			return nil
		}
		for _, g := range full {
			if err := x.resize(pool, g, 2*g.buffer.Len()); err != nil {
				return err
			}
		}
	}
}

// shrink leaves as it is what it finds no memory for.
func (x *index) shrink(pool *mempool.Pool) {
	for i := 0; x.sparse && i < len(x.directory); i++ {
		if g := x.directory[i]; g.sparse() {
			_ = x.resize(pool, g, max(2*slotSize<<bits.Len(uint(g.used)), firstBlock))
		}
	}
	x.sparse = false
}

// resize splits a segment that would be larger than a block.
func (x *index) resize(pool *mempool.Pool, old *segment, size int) error {
	depth := old.depth
	if size > blockSize {
		size, depth = blockSize, depth+1
	}
	even, err := x.newSegment(pool, size, depth)
	if err != nil {
		return err
	}
	halves := [2]*segment{even, even}
	if depth > old.depth {
		if halves[1], err = x.newSegment(pool, size, depth); err != nil {
			x.drop(even)
			return err
		}
	}
	if depth > x.depth {
		var doubled []*segment
		for _, g := range x.directory {
			doubled = append(doubled, g, g)
		}
		x.directory, x.depth = doubled, depth
	}
	for i, g := range x.directory {
		if g == old {
			x.directory[i] = halves[i>>(x.depth-depth)&1]
		}
	}
	for _, s := range old.slots {
		if s.next != 0 {
			g, i := x.put(s)
			g.recent[i/groupSize] = max(g.recent[i/groupSize], old.recent[old.home(s.hash)/groupSize])
		}
	}
	x.drop(old)
	return nil
}
