package core

import "context"

// An Allocator hands out memory that providers can share and pin. Package
// mempool has the one that Pinion uses. All methods are safe for concurrent use.
type Allocator interface {
	Reserver

	// Alloc returns n bytes with undefined contents. The caller owns them until
	// it calls [Buffer.Free].
	Alloc(n int) (Buffer, error)

	// Hold keeps the buffer that contains mem from being reused, even if its
	// owner frees it. It returns nil and no error for host memory that the allocator
	// does not own, and [ErrFreed] for its own memory outside any live buffer.
	// For GPU memory, whoever owns it, it returns a [GPUHold].
	Hold(mem []byte) (Hold, error)
}

// A Reserver is the part of an [Allocator] that a provider uses.
type Reserver interface {
	// Fd is the memfd behind all of the allocator's memory. It is sealed against
	// shrinking. The allocator keeps ownership.
	Fd() int

	// Locate says where mem lies in the memfd, if it does. A [Registrar] may call it.
	Locate(mem []byte) (Place, bool)

	// Budget is what a provider sizes its slots and queues by.
	Budget() Budget

	// Reserve allocates n page-aligned bytes and pins them until the lease is
	// released, which also frees them. It is for a provider's own slots.
	// It evicts data to make room, and waits its turn for leases to end.
	// If that is not enough, the error matches [ErrPinLimit].
	Reserve(ctx context.Context, r Registrar, n int) ([]byte, Lease, error)

	// Charge is Reserve for memory that a driver pins by itself, such as a queue.
	// It makes room for an estimate of n bytes, calls create, and counts what the
	// kernel charged for it. If the kernel refuses, create may be called again.
	Charge(ctx context.Context, r Registrar, n int64, create func() error) (Charge, error)

	// Unpin drops every registration of data made through r. Call it before closing
	// the device, when no link is left on it. Leases that remain are void.
	Unpin(r Registrar)
}

// A Budget is an allocator's share of what the process may pin.
type Budget struct {
	Bytes    int64
	PageSize int // the unit in which the kernel counts
	Node     int // the NUMA node of the allocator's memory, or [NoNode]
}

// NoNode stands for a NUMA node that is unknown, or for several.
const NoNode = -1

// A Charge is part of the budget that a driver has pinned by itself.
type Charge interface {
	Bytes() int64

	// Release calls destroy, which has the driver free the memory,
	// while no other charge is being measured. If that fails, the charge stays.
	Release(destroy func() error) error
}

// MaxPin is the length up to which [Hold.Pin] can cover any range of a buffer.
const MaxPin = 1 << 20

// A Hold is a claim on one buffer. Its methods take a range within that buffer.
type Hold interface {
	// Pooled is false for a caller's own memory, registered or on a GPU. No peer can
	// map that, and it cannot be kept in quarantine.
	Pooled() bool

	// Place says where pooled memory lies in the allocator's memfd.
	Place(mem []byte) Place

	// Pin returns a lease that covers mem, registering it if need be, which is too slow for a goroutine that
	// polls. It waits for no room: it returns nil when the budget has none, and the caller copies
	// the bytes instead. The lease may outlive the hold.
	Pin(r Registrar, mem []byte) Lease

	// Lease is Pin that registers nothing. If it returns nil, pinnable says whether Pin is likely to succeed.
	Lease(r Registrar, mem []byte) (_ Lease, pinnable bool)

	// Pinned is Lease for a lease that may be held for long. It returns nil unless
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
	Device() Device

	// Register pins mem for local access and remote writes, and for remote reads if its links
	// are a [RemoteQueue]. A refusal by the kernel wraps its errno.
	Register(mem []byte) (Registration, error)
}

// A Watcher is a [Registrar] that can tell when memory loses its pages. A caller's own memory
// can then stay pinned from one call to the next. Without it, such memory is copied unless the caller registers it.
type Watcher interface {
	// Watch returns nil if it cannot watch these n bytes. A watch outlasts the device.
	Watch(address uintptr, n int) Watch

	// RegisterWatched is Register for such memory, of which a slice would keep Go's heap alive.
	// The error is EFAULT for memory whose pages could change unseen.
	RegisterWatched(address uintptr, n int) (Registration, error)
}

// A Watch is on one range of addresses.
type Watch interface {
	// Intact is false for good once any page of the range may have been unmapped, moved or discarded.
	Intact() bool

	// Release ends the watch. Call it once.
	Release()
}

// A Device is what an allocator needs to know of a [Registrar].
type Device struct {
	Name      string
	Node      int   // the NUMA node that it is attached to, or [NoNode]
	MaxRegion int64 // its longest registration; 0 if there is no limit

	// Least is what the provider needs pinned in all, for errors to quote.
	Least int64

	// Process is the id of the process that pins for it, or 0 for this one. Another
	// is given only memory of the memfd, and the kernel charges that process.
	Process int

	// PoolOnly is true if it must not pin a caller's own host memory.
	PoolOnly bool

	// HugePages is true if it is faster on memory that lies on huge pages.
	HugePages bool

	// Free is true if its registrations lock no page, and so cost no budget.
	Free bool

	// Acks is true if [RemoteWriter.Written] counts a write only once the peer's device has
	// acknowledged it. Otherwise a failover could lose the write, so the fabric asks the peer.
	Acks bool
}

// Keys are what a device needs to reach pinned memory.
type Keys struct {
	Local, Remote uint64

	// Shift is added to an address in this process, to give the one that a peer
	// writes to. It wraps around, and the sum is never 0.
	Shift uint64
}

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
