package rows

import (
	"unsafe"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool"
)

// An index finds an id's row. It is extendible hashing: the low bits of a hash choose a
// segment, and the high bits a slot from which to probe. A segment doubles until it is a block,
// and then splits. So growing never moves more than a block, and 40% to 80% of the slots are used.
type index struct {
	seed      uint64
	directory []*segment
	bytes     int64
}

type segment struct {
	slots  []slot
	buffer core.Buffer
	used   int
	coming int  // counts, within reserve, the ids that will be put here
	depth  uint // how many low bits its hashes share
}

// A slot leaves the id itself to the table's column of them.
type slot struct {
	hash uint32
	next uint32 // the row plus 1, or 0 in an empty slot
}

const slotSize = int(unsafe.Sizeof(slot{}))

func (x *index) hash(id uint64) uint32 { return uint32(mix(id ^ x.seed)) }

// start is where the search for a hash begins.
func (x *index) start(hash uint32) (*segment, int) {
	g := x.directory[int(hash)&(len(x.directory)-1)]
	return g, int(uint64(hash) * uint64(len(g.slots)) >> 32)
}

// probe goes on from a slot to the next that is empty or has the hash. Slots are a power of two.
func (g *segment) probe(i int, hash uint32) int {
	for mask := len(g.slots) - 1; ; i++ {
		if s := g.slots[i&mask]; s.next == 0 || s.hash == hash {
			return i & mask
		}
	}
}

// put needs a segment with room.
func (x *index) put(s slot) {
	g, i := x.start(s.hash)
	for g.slots[i].next != 0 {
		i = (i + 1) & (len(g.slots) - 1)
	}
	g.slots[i] = s
	g.used++
}

func (x *index) newSegment(pool *mempool.Pool, size int, depth uint) (*segment, error) {
	buffer, err := pool.AllocScattered(size)
	if err != nil {
		return nil, err
	}
	clear(buffer.Bytes())
	x.bytes += int64(size)
	return &segment{slots: unsafe.Slice((*slot)(unsafe.Pointer(&buffer.Bytes()[0])), size/slotSize), buffer: buffer, depth: depth}, nil
}

func (x *index) drop(g *segment) {
	if g.slots != nil {
		x.bytes -= int64(g.buffer.Len())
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
			if err := x.grow(pool, g); err != nil {
				return err
			}
		}
	}
}

func (x *index) grow(pool *mempool.Pool, old *segment) error {
	size, depth := 2*old.buffer.Len(), old.depth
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
	if 1<<depth > len(x.directory) {
		x.directory = append(x.directory, x.directory...)
	}
	for i, g := range x.directory {
		if g == old {
			x.directory[i] = halves[i>>old.depth&1]
		}
	}
	for _, s := range old.slots {
		if s.next != 0 {
			x.put(s)
		}
	}
	x.drop(old)
	return nil
}
