// Package mempool is a tiered pool of memory that peers can map and devices can pin.
//
// Allocating and pinning are separate. Memory comes from a sealed memfd, outside
// the Go heap, and costs no memlock. Pinning is a lease from a budget.
//
//	segment  a mapping of part of the memfd; the pool grows by adding one
//	region   a run of a segment, in one of three tiers:
//	           reserve  a provider's slots, pinned for as long as it is open
//	           slab     many blocks of one size class, up to 1 MiB each
//	           extent   one larger block
//	block    what a buffer refers to
//	pin      a registration of a region, or of a span of a long one, on one device
//
// An allocation of up to 1 MiB takes a block from a cache of the current processor,
// with no lock. If that is empty it takes one from its class's list, and if that
// is too, the class gets a new slab, twice the size of its last. A larger
// allocation reuses a freed extent of about its size, pages and pins included,
// or makes one; the latest is found with no lock. At the pool's limit,
// unused regions are given up to make room.
//
// A transfer takes a hold on the block, which keeps it from being reused even if
// it is freed, and asks for a lease. If the region has a pin, that is all. If not,
// it is registered, after evicting pins that have been idle, least recently used
// first. If there is still no room the transfer gets no lease, and is staged
// through the reserve. When the kernel refuses what the budget allowed, the budget
// drops to what is pinned, and is tried again later.
//
// A region that has been unused for a few seconds is deregistered, and its pages
// go back to the kernel.
package mempool

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
	"github.com/pinion-ps/pinion/mempool/internal/memlock"
)

// Config sets a pool's limits. The zero Config follows the machine.
type Config struct {
	// Limit caps the slabs and extents. The default is the machine's memory.
	Limit int64

	// PinBudget caps what is pinned. The default is the memlock limit, less what
	// others in the process have pinned and some headroom. A budget above the
	// limit does no harm.
	PinBudget int64

	Logger *slog.Logger
}

// A Pool implements [core.Allocator]. Its methods are safe for concurrent use.
type Pool struct {
	caches     []cache               // one for each processor
	lastExtent atomic.Pointer[block] // the one listed last
	closed     atomic.Bool
	segments   atomic.Pointer[[]*segment] // replaced, never changed, so that Hold takes no lock
	limit      int64
	logger     *slog.Logger
	stop       chan struct{}
	stopped    chan struct{}

	mu      sync.Mutex
	file    *memfd.File
	classes [classCount]class
	regions map[*region]struct{}
	idle    []*region // extents that were freed, smallest first; hints
	bytes   [tierCount]int64
	budget  budget
}

var _ core.Allocator = (*Pool)(nil)

// New makes an empty pool.
func New(cfg Config) (*Pool, error) {
	if cfg.Limit < 0 || cfg.PinBudget < 0 {
		return nil, core.Errorf(core.ErrInvalid, "the pool limit (%d) or the pin budget (%d) is negative", cfg.Limit, cfg.PinBudget)
	}
	file, err := memfd.Create("pinion-pool")
	if err != nil {
		return nil, fmt.Errorf("make the pool: %w", err)
	}
	p := &Pool{
		caches:  newCaches(),
		limit:   cmp.Or(cfg.Limit, memlock.Memory()),
		logger:  cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)),
		stop:    make(chan struct{}),
		stopped: make(chan struct{}),
		file:    file,
		regions: map[*region]struct{}{},
		budget:  newBudget(cfg.PinBudget),
	}
	p.segments.Store(new([]*segment))
	go p.tend()
	return p, nil
}

// Alloc returns n bytes, aligned to 64, with undefined contents. At the pool's
// limit the error matches [core.ErrPoolLimit].
func (p *Pool) Alloc(n int) (core.Buffer, error) {
	if uint(n-1) < maxClassSize && !p.closed.Load() {
		for class := classOf(n); ; {
			b := p.popCached(procPin(), class)
			procUnpin()
			if b == nil {
				break
			}
			if generation, ok := b.claim(); ok {
				return core.NewBuffer(b, generation, n), nil
			}
		}
	} else if b := p.lastExtent.Load(); b != nil && n > maxClassSize && b.region.fits(n) && !p.closed.Load() {
		if generation, ok := b.claim(); ok {
			return core.NewBuffer(b, generation, n), nil
		}
	}
	return p.allocSlow(n)
}

var errClosed = core.Errorf(core.ErrClosed, "the pool is closed")

func (p *Pool) allocSlow(n int) (core.Buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed.Load():
		return core.Buffer{}, errClosed
	case n < 0:
		return core.Buffer{}, core.Errorf(core.ErrInvalid, "allocate %d bytes: the size is negative", n)
	case n == 0:
		return core.Buffer{}, nil
	}
	take := p.takeExtent
	if n <= maxClassSize {
		take = p.takeBlock
	}
	b, generation, err := take(n)
	if errors.Is(err, core.ErrPoolLimit) {
		p.trim(0)
		b, generation, err = take(n)
	}
	if err != nil {
		return core.Buffer{}, err
	}
	return core.NewBuffer(b, generation, n), nil
}

func (p *Pool) errLimit(n int) error {
	return core.Errorf(core.ErrPoolLimit, "allocate %s: the pool holds %s, and its limit is %s",
		size(int64(n)), size(p.bytes[slabTier]+p.bytes[extentTier]), size(p.limit)).
		Fix("raise --pool-limit, or keep fewer tensors in this process")
}

func size(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }

// Hold implements [core.Allocator].
func (p *Pool) Hold(mem []byte) (core.Hold, error) {
	if len(mem) == 0 {
		return nil, nil
	}
	s, offset := p.segmentOf(mem)
	if s == nil {
		return nil, nil
	}
	if r := s.regions[offset/granule].Load(); r != nil {
		offset -= r.offset
		if i := offset / r.blockSize; i < len(r.blocks) {
			if offset%r.blockSize+len(mem) > r.blockSize {
				return nil, core.Errorf(core.ErrInvalid, "%d bytes of pool memory run past the end of their buffer", len(mem))
			}
			if b := &r.blocks[i]; b.hold() {
				return b, nil
			}
		}
	}
	return nil, core.ErrFreed
}

// Fd implements [core.Allocator].
func (p *Pool) Fd() int { return p.file.Fd() }

// Close stops the pool and gives back all that is unused. Buffers that are still
// allocated stay valid, and the last of them to be freed takes the rest with it.
func (p *Pool) Close() error {
	if p.closed.Swap(true) {
		return nil
	}
	close(p.stop)
	<-p.stopped
	p.mu.Lock()
	defer p.mu.Unlock()
	p.trim(0)
	return p.file.Close()
}

// Stats is a pool's state, in bytes unless said otherwise.
type Stats struct {
	Reserve, Slabs, Extents int64 // held by each tier
	Limit                   int64

	Pinned, PinnedPeak, PinBudget int64

	// Counts since the pool was made.
	Registrations, Evictions, Refusals int64
}

// Stats returns the present state.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	b := &p.budget
	return Stats{
		Reserve: p.bytes[reserveTier], Slabs: p.bytes[slabTier], Extents: p.bytes[extentTier], Limit: p.limit,
		Pinned: b.pinned, PinnedPeak: b.peak, PinBudget: b.current(),
		Registrations: b.registrations, Evictions: b.evictions, Refusals: b.refusals,
	}
}

// tendEvery is how often unused regions are looked for. One is given up after
// idleTicks looks: soon enough to shrink, and late enough to outlast a training step.
const (
	tendEvery = time.Second
	idleTicks = 5
)

func (p *Pool) tend() {
	defer close(p.stopped)
	ticker := time.NewTicker(tendEvery)
	defer ticker.Stop()
	for {
		select {
		case <-p.stop:
			return
		case <-ticker.C:
			p.tick()
		}
	}
}

func (p *Pool) tick() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.budget.tick()
	p.trim(idleTicks)
}
