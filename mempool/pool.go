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
//	         or memory of the caller's own, from [Pool.Register] or [Pool.Notice]
//	block    what a buffer refers to
//	pin      a registration of a region, or of a span of a long one, on one device
//	account  the memlock limit, on which all pools of the process draw
//
// An allocation of up to 1 MiB takes a block from a cache of the current processor,
// with no lock. If that is empty it takes one from its class's list, and if that
// is too, the class gets a new slab, twice the size of its last. A larger
// allocation reuses a freed extent of about its size, pages and pins included,
// or makes one; the latest is found with no lock. At the pool's limit,
// unused regions are given up to make room, and then [Pool.AllocWait] waits its turn.
// A slab that a few buffers keep in use can be emptied by their owner, with [Pool.Compact].
//
// A transfer takes a hold on the block, which keeps it from being reused even if
// it is freed, and asks for a lease. If the region has a pin, that is all. If not,
// it is registered, without the pool's mutex, after evicting pins that have been idle, least recently used
// first. If there is still no room the transfer gets no lease, and is copied
// through the reserve. When the kernel refuses what the budget allowed, the budget
// drops to what is pinned, and is tried again later. Reserves and a card's queues
// come before data: they evict any pin of the process, and wait for leases to end.
//
// A region that has been unused for a few seconds, or a few minutes if it is pinned, gives its pages
// back to the kernel.
//
// GPU memory is a tier apart, whose pins count against each GPU's BAR1 space. A block
// there is one allocation of the GPU's driver, the pool's or a caller's, and is known
// by the driver's id. So a pin never outlives its memory to serve another at that address.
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
	"github.com/pinion-ps/pinion/mempool/internal/machine"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

// Config sets a pool's limits. The zero Config follows the machine.
type Config struct {
	// Limit caps the slabs, the extents and what [Pool.Account] counts. The default
	// is the machine's memory, or seven eighths of the cgroup's limit if that is less.
	Limit int64

	// PinBudget caps what is pinned. The default is the memlock limit, less what
	// others in the process have pinned and some headroom. A budget above the
	// limit does no harm.
	PinBudget int64

	// NUMANode is where memory should come from, if the kernel agrees. If it is nil,
	// each page comes from the node that first touches it.
	NUMANode *int

	// Debug records where each buffer was allocated, and makes Close fail with
	// [core.ErrLeak] if some are not freed. It makes allocation far slower.
	Debug bool

	// GPUs supplies GPU memory. If it is nil, all memory is taken to be the host's.
	GPUs core.GPUProvider

	Logger *slog.Logger
}

// The bits of Pool.detour.
const (
	closed = 1 << iota
	waiting
	tight
	debugging
)

// A Pool implements [core.Allocator]. Its methods are safe for concurrent use.
type Pool struct {
	caches     []cache                      // one for each processor
	lastExtent atomic.Pointer[block]        // the one listed last
	detour     atomic.Uint32                // why allocating and freeing must take the mutex
	segments   atomic.Pointer[[]*segment]   // replaced, never changed, so that Hold takes no lock
	own        atomic.Pointer[[]*region]    // likewise; in order of address
	watcher    atomic.Pointer[core.Watcher] // an open device that is one
	account    *account
	gpus       *deviceTier
	limit      int64
	slabLimit  int64 // of one slab's size
	node       int
	placed     bool // the user chose the node
	fills      bool // see maxFilled; a plan's pool must take no memory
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
	devices map[core.Registrar]int // the count of each one's reserves
	waiters []*waiter
	traces  map[*block]trace // nil unless debugging

	heap       int64                // counted by Account
	freed      map[*region]struct{} // while the pool is tight, the regions that may have become unused
	tightTicks int                  // until it stops being tight
	spare      int64                // see Spare

	waits, refusedHints int64
	hintsLogged         []string
}

var _ core.Allocator = (*Pool)(nil)

// New makes an empty pool. It raises the soft memlock limit to the hard one.
func New(cfg Config) (*Pool, error) {
	process.limit.Store(machine.RaiseMemlock())
	p, err := newOn(process, cfg)
	if err == nil {
		p.fills = true
		p.stop, p.stopped = make(chan struct{}), make(chan struct{})
		go p.tend()
	}
	return p, err
}

// newOn makes a pool for which time passes only by tick.
func newOn(a *account, cfg Config) (*Pool, error) {
	if cfg.Limit < 0 || cfg.PinBudget < 0 || cfg.NUMANode != nil && *cfg.NUMANode < 0 {
		return nil, core.Errorf(core.ErrInvalid, "the pool limit (%d), the pin budget (%d) or the NUMA node is negative", cfg.Limit, cfg.PinBudget)
	}
	file, err := memfd.Create("pinion-pool")
	if err != nil {
		return nil, fmt.Errorf("make the pool: %w", err)
	}
	memory := machine.Host.Memory().Usable()
	p := &Pool{
		caches:  newCaches(),
		account: a,
		limit:   cmp.Or(cfg.Limit, memory),
		node:    machine.Host.Node(),
		logger:  cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)),
		file:    file,
		regions: map[*region]struct{}{},
		devices: map[core.Registrar]int{},
		// Pinned memory cannot be reclaimed, so even with no limit half is left alone.
		budget: budget{account: a, asked: cfg.PinBudget > 0, most: cmp.Or(cfg.PinBudget, memory/2)},
	}
	p.slabLimit = p.limit / slabsInLimit
	p.gpus = newDeviceTier(cfg.GPUs, p.logger)
	if cfg.NUMANode != nil {
		p.node, p.placed = *cfg.NUMANode, true
	}
	if cfg.Debug {
		p.traces = map[*block]trace{}
		p.detour.Store(debugging)
	}
	p.segments.Store(new([]*segment))
	p.own.Store(new([]*region))
	a.join(p)
	return p, nil
}

func (p *Pool) isClosed() bool { return p.detour.Load()&closed != 0 }

// Alloc returns n bytes, aligned to 64, with undefined contents. At the pool's
// limit, or while others wait for room, the error matches [core.ErrPoolLimit].
func (p *Pool) Alloc(n int) (core.Buffer, error) {
	if uint(n-1) < maxClassSize && p.detour.Load() == 0 {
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
	} else if b := p.lastExtent.Load(); b != nil && n > maxClassSize && b.region.fits(n) && p.detour.Load() == 0 {
		if generation, ok := b.claim(); ok {
			return core.NewBuffer(b, generation, n), nil
		}
	}
	return p.allocSlow(n)
}

var errClosed = core.Errorf(core.ErrClosed, "the pool is closed")

// maxFilled is the largest new buffer that takes its pages at once, as huge ones, which Linux otherwise
// withholds from shared memory by default. That takes about 0.1 s, and small pages would take longer later.
const maxFilled = 1 << 30

func (p *Pool) allocSlow(n int) (core.Buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiters) > 0 && n > 0 {
		return core.Buffer{}, p.errLimit(int64(n))
	}
	b, err := p.take(n, p.trace())
	if err == nil && p.fills && n >= memfd.HugePage && n <= maxFilled {
		s, offset := p.segmentOf(b.Bytes())
		if r := s.regions[offset/granule].Load(); !r.filled {
			r.filled = true
			p.mu.Unlock()
			refusal := memfd.Collapse(r.mem)
			p.mu.Lock()
			p.hint("huge pages", refusal)
		}
	}
	return b, err
}

// take is called with the mutex held.
func (p *Pool) take(n int, from trace) (core.Buffer, error) {
	switch {
	case p.isClosed():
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
	if errors.Is(err, core.ErrPoolLimit) && p.tighten() {
		b, generation, err = take(n)
	}
	if errors.Is(err, core.ErrPoolLimit) && p.reclaim() {
		b, generation, err = take(n)
	}
	if err != nil {
		return core.Buffer{}, err
	}
	p.record(b, generation, n, from)
	return core.NewBuffer(b, generation, n), nil
}

func size(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }

// Hold implements [core.Allocator].
func (p *Pool) Hold(mem []byte) (core.Hold, error) {
	if len(mem) == 0 {
		return nil, nil
	}
	s, offset := p.segmentOf(mem)
	if s == nil {
		if hold := p.holdOwn(mem); hold != nil {
			return hold, nil
		}
		return p.gpus.hold(mem)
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
	if p.detour.Or(closed)&closed != 0 {
		return nil
	}
	if p.stop != nil {
		close(p.stop)
		<-p.stopped
	}
	p.account.leave(p)
	p.gpus.close()
	p.dropWatched(func(*region) bool { return true })
	p.mu.Lock()
	defer p.mu.Unlock()
	p.serveWaiters()
	p.spare = 0
	p.trim(0)
	return errors.Join(p.leaks(), p.file.Close())
}

// tendEvery is how often unused regions are looked for. One is given up after
// idleTicks looks, which is soon enough to shrink. Pinning it again would cost
// more than its pages do, so a pinned one stays for pinnedTicks, which outlast a long training step.
const (
	tendEvery   = time.Second
	idleTicks   = 5
	pinnedTicks = 180

	spareTicks = 600
)

// Spare has up to n bytes of unused memory stay for ten minutes, for an owner that will want them again.
// The kernel takes several times as long to supply a page as a copy takes to fill it. At the limit they are given up all the same.
func (p *Pool) Spare(n int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.spare = n
}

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
	defer p.gpus.tick()
	p.dropWatched(p.outlived)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.budget.tick()
	// Another library may have pinned more, and be short of room.
	p.evict(p.budget.pinned - p.budget.current())
	p.trim(idleTicks)
	p.relax()
}
