package wire

import (
	"sync/atomic"
	"unsafe"
)

// Block is how much a server sums at a time into memory that it maps. It stays in the first-level cache.
const Block = 8 << 10

// A Ledger is memory that a worker shares with a server which maps its tensors. It has a state
// for each request ID, a cell for each of the first IDs, and a slot for each of the server's loops.
//
// A round in place has a mark for each block, which the server sets when it has written that. A small round has them in its
// cell, which the worker does not touch unless the round fails, and so stays in the server's cache. Another lends them as a third grant.
type Ledger []byte

// The bits of a request's state.
const (
	begun = 1 << iota
	withdrawn
)

const (
	statesSize = MaxIDs / 4
	cells      = 128
	cellSize   = 256 // a stamp, and marks
	slotsAt    = statesSize + cells*cellSize
	slotStride = 64 + Block
)

// LedgerSize is the size for a server with so many loops.
func LedgerSize(loops int) int { return slotsAt + loops*slotStride }

func (l Ledger) state(id uint32) (*atomic.Uint32, uint32) {
	return (*atomic.Uint32)(unsafe.Pointer(&l[id/16*4:][:4][0])), id % 16 * 2
}

func (l Ledger) bits(id uint32) uint32 {
	word, shift := l.state(id)
	return word.Load() >> shift & (begun | withdrawn)
}

func (l Ledger) set(id, bit uint32) {
	word, shift := l.state(id)
	word.Or(bit << shift)
}

func (l Ledger) cellStamp(id uint32) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&l[statesSize+id*cellSize:][:8][0]))
}

// Marks gives those of a request's cell, or nil if it has none that is large enough.
func (l Ledger) Marks(id uint32, length int64) []byte {
	if id >= cells || Blocks(length) > cellSize-8 {
		return nil
	}
	return l[statesSize+id*cellSize+8:][:Blocks(length)]
}

// Begin says that the server may write to a request's input, unless it then finds that withdrawn. No two successive requests
// of an ID have the same stamp, unless the first was withdrawn.
func (l Ledger) Begin(id uint32, stamp Stamp, length int64) {
	if marks := l.Marks(id, length); marks != nil {
		clear(marks)
		l.cellStamp(id).Store(uint64(stamp) + 1)
	} else {
		l.set(id, begun)
	}
}

// Withdraw says that the worker takes a request's memory back, and reports whether the server has begun. Only then are the marks its own.
func (l Ledger) Withdraw(id uint32, stamp Stamp) (hasBegun bool) {
	l.set(id, withdrawn)
	return l.bits(id)&begun != 0 || id < cells && l.cellStamp(id).Load() == uint64(stamp)+1
}

// Withdrawn reports whether it has.
func (l Ledger) Withdrawn(id uint32) bool { return l.bits(id)&withdrawn != 0 }

// Clear readies an ID for its next request.
func (l Ledger) Clear(id uint32) {
	if word, shift := l.state(id); l.bits(id) != 0 {
		word.And(^uint32((begun | withdrawn) << shift))
		if id < cells {
			l.cellStamp(id).Store(0)
		}
	}
}

// Blocks is how many a window has.
func Blocks(length int64) int { return int((length + Block - 1) / Block) }

// Loops is how many slots there are.
func (l Ledger) Loops() int { return (len(l) - slotsAt) / slotStride }

// Slot gives a loop's word and block. While the word is not 0, the block holds the result that [BlockTag] names.
func (l Ledger) Slot(loop int) (word *uint64, block []byte) {
	slot := l[slotsAt+loop*slotStride:][:slotStride]
	return (*uint64)(unsafe.Pointer(&slot[0])), slot[slotStride-Block:]
}

// BlockTag names a block of a request's window.
func BlockTag(id uint32, block int64) uint64 { return uint64(id+1)<<32 | uint64(block) }

// ParseBlockTag is its inverse.
func ParseBlockTag(tag uint64) (id uint32, block int64) {
	return uint32(tag>>32) - 1, int64(uint32(tag))
}
