package wire

import (
	"sync/atomic"
	"unsafe"

	"github.com/pinion-ps/pinion/core/fabric"
)

// These let a round outlive its server. Package round says how.

// A Receipt follows the code in the header of a round's successful reply.
type Receipt struct {
	// Serial grows with each round that a server answers, and all workers get those answers in
	// the same order. Settled is the last that every worker is known to have received.
	Serial, Settled uint64

	// Keep says that some worker may not have the result yet. Otherwise it has landed in every output.
	Keep bool
}

const receiptSize = 8 + 8 + 1

// Append encodes r.
func (r Receipt) Append(b []byte) []byte {
	b = append(le.AppendUint64(le.AppendUint64(b, r.Serial), r.Settled), 0)
	if r.Keep {
		b[len(b)-1] = 1
	}
	return b
}

// ParseReceipt decodes it from the header of a reply, if that has one.
func ParseReceipt(header []byte) (r Receipt, ok bool) {
	if len(header) != replyHead+receiptSize {
		return r, false
	}
	b := header[replyHead:]
	return Receipt{le.Uint64(b), le.Uint64(b[8:]), b[16] != 0}, true
}

// AppendSpans encodes the payload of a round that is announced again. Its spans are in the server's share; see [Layout.InShare].
func AppendSpans(b []byte, spans fabric.Spans) []byte {
	for _, s := range spans {
		b = le.AppendUint64(le.AppendUint64(b, uint64(s.From)), uint64(s.To))
	}
	return b
}

// ParseSpans decodes it.
func ParseSpans(b []byte) (spans fabric.Spans) {
	for ; len(b) >= 16; b = b[16:] {
		spans.Add(max(int64(le.Uint64(b)), 0), int64(le.Uint64(b[8:])))
	}
	return spans
}

// Block is how much a server sums at a time into memory that it maps. It stays in the first-level cache.
const Block = 8 << 10

// A Ledger is memory that a worker shares with a server which maps its tensors. It has a state
// for each request ID, marks for the first IDs, and a slot for each of the server's loops. A slot is a word, and then a block.
type Ledger []byte

// The bits of a request's state.
const (
	Begun     = 1 << iota // the server may have written to its input
	Withdrawn             // the worker has taken its memory back
)

const (
	statesSize = MaxIDs / 4
	markedIDs  = 256
	marksSize  = 128
	slotsAt    = statesSize + markedIDs*marksSize
	slotStride = 64 + Block
)

// LedgerSize is the size for a server with so many loops.
func LedgerSize(loops int) int { return slotsAt + loops*slotStride }

func (l Ledger) state(id uint32) (*atomic.Uint32, uint32) {
	return (*atomic.Uint32)(unsafe.Pointer(&l[id/16*4:][:4][0])), id % 16 * 2
}

// State gives a request's bits.
func (l Ledger) State(id uint32) uint32 {
	word, shift := l.state(id)
	return word.Load() >> shift & (Begun | Withdrawn)
}

// Mark sets one, and returns those that were set before.
func (l Ledger) Mark(id, bit uint32) uint32 {
	word, shift := l.state(id)
	return word.Or(bit<<shift) >> shift & (Begun | Withdrawn)
}

// Clear readies an ID for its next request.
func (l Ledger) Clear(id uint32) {
	if word, shift := l.state(id); l.State(id) != 0 {
		word.And(^uint32((Begun | Withdrawn) << shift))
	}
}

// Blocks is how many a window has.
func Blocks(length int64) int { return int((length + Block - 1) / Block) }

// Marks gives a byte for each block of a round in place, which the server sets when it has written that.
// If there is no room for them here it returns nil, and the request lends them as a third grant.
func (l Ledger) Marks(id uint32, length int64) []byte {
	if id >= markedIDs || Blocks(length) > marksSize {
		return nil
	}
	return l[statesSize+id*marksSize:][:Blocks(length)]
}

// Loops is how many slots there are.
func (l Ledger) Loops() int { return (len(l) - slotsAt) / slotStride }

// Slot gives a loop's. While the word is not 0, the block holds the result that [BlockTag] names.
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
