package core

// An Allocator hands out memory that providers can share and pin. Package
// mempool has the one that Pinion uses. All methods are safe for concurrent use.
type Allocator interface {
	// Alloc returns n bytes with undefined contents. The caller owns them until
	// it calls [Buffer.Free].
	Alloc(n int) (Buffer, error)

	// Hold keeps the buffer that contains mem from being reused, even if its
	// owner frees it. It returns nil and no error for memory that the allocator
	// does not own, and [ErrFreed] for its own memory outside any live buffer.
	Hold(mem []byte) (Hold, error)

	// Fd is the memfd behind all of the allocator's memory. It is sealed against
	// shrinking. The allocator keeps ownership.
	Fd() int

	// Reserve allocates n page-aligned bytes and pins them until the lease is
	// released, which also frees them. It is for a provider's own slots.
	// If the budget cannot cover it, the error matches [ErrPinLimit].
	Reserve(r Registrar, n int) ([]byte, Lease, error)

	// PinBudget is how many bytes may be pinned in all.
	PinBudget() int64

	// Unpin drops every registration made through r. Call it before closing the
	// device, when no lease on it is left.
	Unpin(r Registrar)
}

// MaxPin is the length up to which [Hold.Pin] can cover any range of a buffer.
const MaxPin = 1 << 20

// A Hold is a claim on one buffer. Its methods take a range within that buffer.
type Hold interface {
	// Place says where mem lies in the allocator's memfd.
	Place(mem []byte) Place

	// Pin returns a lease that covers mem, registering it if need be. It never
	// waits: it returns nil when the budget has no room, and the caller stages
	// the bytes instead. The lease may outlive the hold.
	Pin(r Registrar, mem []byte) Lease

	// Pinned is Pin for a lease that may be held for long. It returns nil unless
	// mem is registered already and the budget has plenty to spare.
	Pinned(r Registrar, mem []byte) Lease

	// Release ends the hold. Call it once.
	Release()
}

// A Place locates bytes in a memfd. A segment is mapped whole, and never moves.
type Place struct {
	Segment uint64 // where the segment starts in the file
	Size    uint64 // the segment's length
	Offset  uint64 // where the bytes start in the segment
}

// A Registrar pins memory for one device. Values must be comparable.
type Registrar interface {
	// Name names the device in errors.
	Name() string

	// Register pins mem for local access and remote writes. A refusal by the
	// kernel wraps its errno.
	Register(mem []byte) (Registration, error)
}

// Keys are what a device needs to reach pinned memory.
type Keys struct{ Local, Remote uint64 }

// A Registration is one pinned range.
type Registration interface {
	Keys() Keys
	Close() error
}

// A Lease keeps a registration from being evicted.
type Lease interface {
	Keys() Keys

	// Release ends the lease. Call it once.
	Release()
}

// A Block is the allocator's side of a [Buffer]. The generation tells the present
// owner of a block from earlier ones.
type Block interface {
	// Memory returns the block's bytes, or nil if that generation was freed.
	Memory(generation uint32) []byte
	Free(generation uint32) error
}

// A Buffer is a handle on allocated memory. Copies refer to the same memory.
// The zero Buffer is empty, and freeing it does nothing.
type Buffer struct {
	block      Block
	size       int
	generation uint32
}

// NewBuffer is for allocators: it makes the handle on the first size bytes of a block.
func NewBuffer(block Block, generation uint32, size int) Buffer {
	return Buffer{block: block, generation: generation, size: size}
}

// Len is the size that was asked for.
func (b Buffer) Len() int { return b.size }

// Bytes returns the memory, or nil once the buffer is freed. The slice must not
// be used after that.
func (b Buffer) Bytes() []byte {
	if b.block == nil {
		return nil
	}
	mem := b.block.Memory(b.generation)
	if mem == nil {
		return nil
	}
	return mem[:b.size:b.size]
}

// Free gives the memory back. Memory that a peer can still reach is not reused
// until it lets go. A second Free returns [ErrFreed] and changes nothing.
func (b Buffer) Free() error {
	if b.block == nil {
		return nil
	}
	return b.block.Free(b.generation)
}
