package mempool

import (
	"errors"
	"log/slog"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

// maxGPUBlocks limits the callers' allocations that are remembered. Further ones go through bounce buffers.
const maxGPUBlocks = 1 << 14

// The deviceTier knows the pool's GPU memory, and the callers' allocations that have been used.
type deviceTier struct {
	provider core.GPUProvider
	logger   *slog.Logger

	pinning sync.Mutex // held, before mu, for as long as a registration takes
	mu      sync.Mutex
	blocks  map[uint64]*gpuBlock // by the driver's id
	idle    map[gpuClass][]*gpuBlock
	windows map[core.GPU]*window
	ticks   int64
	closed  bool
	path    string

	registrations, evictions, refusals int64
}

type gpuClass struct {
	gpu  core.GPU
	size int
}

// A gpuBlock is one allocation. It implements [core.Block] and [core.GPUHold].
type gpuBlock struct {
	tier       *deviceTier
	allocation core.GPUAllocation
	pooled     bool
	generation atomic.Uint32

	// These are guarded by the tier's mutex.
	owned    bool
	holds    int
	lastUsed int64
	pins     []*gpuPin
	rhythm
}

func newDeviceTier(provider core.GPUProvider, logger *slog.Logger) *deviceTier {
	return &deviceTier{
		provider: provider, logger: logger,
		blocks: map[uint64]*gpuBlock{}, idle: map[gpuClass][]*gpuBlock{}, windows: map[core.GPU]*window{},
	}
}

// GPU returns the nth GPU that the process may use.
func (p *Pool) GPU(n int) (core.GPU, error) {
	if p.gpus.provider == nil {
		return nil, core.Errorf(core.ErrUnavailable, "GPU %d was asked for, and no provider supplies GPU memory", n).
			Fix("add gdr to the providers: all.Providers() has it")
	}
	gpus, err := p.gpus.provider.GPUs()
	if err != nil {
		return nil, err
	}
	if n < 0 || n >= len(gpus) {
		return nil, core.Errorf(core.ErrInvalid, "there is no GPU %d: this process sees GPUs 0 to %d", n, len(gpus)-1).
			Fix("count among those that CUDA_VISIBLE_DEVICES allows")
	}
	return gpus[n], nil
}

// AllocGPU is Alloc in a GPU's memory, which only that GPU's size limits.
// The processor cannot touch the buffer's bytes; see [Pool.Copy].
func (p *Pool) AllocGPU(gpu core.GPU, n int) (core.Buffer, error) {
	switch {
	case p.isClosed():
		return core.Buffer{}, errClosed
	case n < 0 || n > maxGPUSize || gpu == nil:
		return core.Buffer{}, core.Errorf(core.ErrInvalid, "allocate %d bytes of GPU memory: the size is impossible, or no GPU is given", n)
	case n == 0:
		return core.Buffer{}, nil
	}
	t, class := p.gpus, gpuClass{gpu, gpuSize(n)}
	b := t.reuse(class)
	if b == nil {
		a, err := gpu.Alloc(class.size)
		if errors.Is(err, core.ErrPoolLimit) {
			t.trim(0)
			a, err = gpu.Alloc(class.size)
		}
		if err != nil {
			return core.Buffer{}, err
		}
		b = &gpuBlock{tier: t, allocation: a, pooled: true, owned: true}
		t.mu.Lock()
		t.add(b)
		t.mu.Unlock()
	}
	return core.NewBuffer(b, b.generation.Load(), n), nil
}

// maxGPUSize keeps the rounding of sizes from overflowing.
const maxGPUSize = 1 << 50

// gpuSize rounds up by at most an eighth, so that tensors of varying length share blocks.
// A granule is also the unit in which GPU memory is pinned.
func gpuSize(n int) int { return roundUp(n, max(granule, 1<<max(bits.Len(uint(n))-4, 0))) }

func (t *deviceTier) reuse(class gpuClass) *gpuBlock {
	t.mu.Lock()
	defer t.mu.Unlock()
	list := t.idle[class]
	if len(list) == 0 {
		return nil
	}
	b := list[len(list)-1]
	t.idle[class], b.owned = list[:len(list)-1], true
	return b
}

// Copy copies src to dst, which have the same length. Each may lie on the host or on
// a GPU. It waits for no stream.
func (p *Pool) Copy(dst, src []byte) error {
	if len(dst) != len(src) {
		return core.Errorf(core.ErrInvalid, "copy %d bytes into %d: the lengths differ", len(src), len(dst))
	}
	var gpu core.GPU
	for _, mem := range [][]byte{src, dst} {
		hold, err := p.Hold(mem)
		if err != nil {
			return err
		}
		if hold != nil {
			defer hold.Release()
		}
		if g := core.GPUOf(hold); g != nil {
			gpu = g
		}
	}
	if gpu != nil {
		return gpu.Copy(dst, src)
	}
	copy(dst, src)
	return nil
}

// hold returns nil for host memory. The driver is asked every time, because a
// caller may have freed an allocation, and been given its address again.
func (t *deviceTier) hold(mem []byte) (core.Hold, error) {
	if t.provider == nil || len(mem) == 0 {
		return nil, nil
	}
	a, err := t.provider.Find(mem)
	if err != nil || a.GPU == nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	b := t.blocks[a.ID]
	if b == nil {
		b = &gpuBlock{tier: t, allocation: a, owned: true}
		if len(t.blocks) < maxGPUBlocks && !t.closed {
			t.add(b)
		}
	}
	if !b.owned {
		return nil, core.ErrFreed
	}
	b.holds++
	b.lastUsed = t.ticks
	return b, nil
}

// add forgets the allocations that were freed to make room for b. The mutex is held.
func (t *deviceTier) add(b *gpuBlock) {
	mem := b.allocation.Memory
	start := memfd.Address(mem)
	for _, old := range t.blocks {
		if at := memfd.Address(old.allocation.Memory); at < start+uintptr(len(mem)) && start < at+uintptr(len(old.allocation.Memory)) {
			t.forget(old)
		}
	}
	t.blocks[b.allocation.ID] = b
}

// forget reports whether no pin of b is left. Those in use go when their leases end. The mutex is held.
func (t *deviceTier) forget(b *gpuBlock) bool {
	delete(t.blocks, b.allocation.ID)
	t.unpinIf(b, func(pin *gpuPin) bool { return pin.leases == 0 })
	return len(b.pins) == 0
}

func (b *gpuBlock) GPU() core.GPU           { return b.allocation.GPU }
func (b *gpuBlock) Pooled() bool            { return b.pooled }
func (b *gpuBlock) Place([]byte) core.Place { return core.Place{} }

func (b *gpuBlock) Memory(generation uint32) []byte {
	if b.generation.Load() != generation {
		return nil
	}
	return b.allocation.Memory
}

func (b *gpuBlock) Free(generation uint32) error {
	if !b.generation.CompareAndSwap(generation, generation+1) {
		return core.ErrFreed
	}
	b.settle(func() { b.owned = false })
	return nil
}

func (b *gpuBlock) Release() { b.settle(func() { b.holds-- }) }

// settle makes a change, and recycles the block if nobody has it then.
func (b *gpuBlock) settle(change func()) {
	t := b.tier
	t.mu.Lock()
	change()
	unused := !b.owned && b.holds == 0
	if unused {
		class := gpuClass{b.GPU(), len(b.allocation.Memory)}
		t.idle[class], b.lastUsed = append(t.idle[class], b), t.ticks
	}
	last := unused && t.closed
	t.mu.Unlock()
	if last {
		t.trim(0)
	}
}

func (t *deviceTier) tick() {
	t.mu.Lock()
	t.ticks++
	for _, b := range t.blocks {
		if b.pooled || b.holds > 0 {
			continue
		}
		// A registration can keep memory that its caller has freed from being used again.
		if len(b.pins) == 0 {
			t.forget(b)
		} else if now, err := t.provider.Find(b.allocation.Memory[:1]); err != nil || now.ID != b.allocation.ID {
			t.forget(b)
		}
	}
	t.mu.Unlock()
	t.trim(idleTicks)
}

// trim frees the pool's blocks that have been unused for so many ticks. Unless that is 0, pinned ones stay for longer.
func (t *deviceTier) trim(ticks int64) {
	var unused []core.GPUAllocation
	t.mu.Lock()
	for class, list := range t.idle {
		list = slices.DeleteFunc(list, func(b *gpuBlock) bool {
			if idle := t.ticks - b.lastUsed; idle < ticks || ticks > 0 && len(b.pins) > 0 && idle < pinnedTicks {
				return false
			}
			// Memory that a device can still reach must not go to anyone else.
			if t.forget(b) {
				unused = append(unused, b.allocation)
			}
			return true
		})
		if t.idle[class] = list; len(list) == 0 {
			delete(t.idle, class)
		}
	}
	t.mu.Unlock()
	// Freeing is slow, so it is done without the mutex.
	for _, a := range unused {
		if err := a.GPU.Free(a); err != nil {
			t.logger.Warn("freeing GPU memory failed", "error", err)
		}
	}
}

func (t *deviceTier) close() {
	t.mu.Lock()
	t.closed = true
	for _, b := range t.blocks {
		if !b.pooled {
			t.forget(b)
		}
	}
	t.mu.Unlock()
	t.trim(0)
}

// GPUStats is the state of the device tier. Its pins count against BAR1 space, not memlock.
type GPUStats struct {
	// TierStats is of the pool's own memory, but for Pinned and Pins, which include the callers'.
	TierStats

	// Path is how memory was last pinned, such as "dma-buf". It is empty if none has been.
	Path string

	Registrations, Evictions, Refusals int64
}

func (t *deviceTier) stats() GPUStats {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := GPUStats{Path: t.path, Registrations: t.registrations, Evictions: t.evictions, Refusals: t.refusals}
	for _, w := range t.windows {
		s.Pinned, s.Pins = s.Pinned+w.pinned, s.Pins+w.pins.Len()
	}
	for _, b := range t.blocks {
		if !b.pooled {
			continue
		}
		n := int64(len(b.allocation.Memory))
		s.Regions, s.Held = s.Regions+1, s.Held+n
		if b.owned {
			s.InUse += n
		} else if b.holds > 0 {
			s.Quarantined += n
		}
	}
	return s
}
