package kv

import (
	"math/bits"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// The bounds of [Tuning].
const (
	MinPartSize = pipeline.MinStep
	MaxPartSize = wire.MaxPart
	MaxDepth    = 256
	MaxThreads  = loop.MaxLoops
)

// Tuning changes speed, and never a result. Processes of one job may differ in it. The zero
// Tuning has the defaults, and "bench tune" finds out whether other values are faster.
type Tuning struct {
	// EagerLimit is the largest tensor that a client sends inside its request; see [fabric.Config].
	EagerLimit int

	// PartSize is the most that a server takes from each worker, sums and gives back in one step
	// of a round. It is a power of two, and the default is the largest.
	PartSize int

	// Depth is how many parts of that size a server has on their way for the rounds, and for each client. The default is 8.
	Depth int

	// Threads is how many event loops a server runs. By default it has one for each core, up to 8,
	// and uses those beyond the first only for large tensors, and while their cores are free.
	Threads int

	// SpinTime is how long a waiter polls in vain before it sleeps.
	SpinTime time.Duration
}

func (t Tuning) check() error {
	if n := t.PartSize; n != 0 && (n < MinPartSize || n > MaxPartSize || bits.OnesCount(uint(n)) != 1) {
		return core.Errorf(core.ErrInvalid, "the part size is %d, and must be a power of two from %d to %d", n, MinPartSize, MaxPartSize)
	}
	if t.Depth < 0 || t.Depth > MaxDepth {
		return core.Errorf(core.ErrInvalid, "the depth is %d, and must be from 1 to %d", t.Depth, MaxDepth)
	}
	if t.Threads < 0 || t.Threads > MaxThreads {
		return core.Errorf(core.ErrInvalid, "a server cannot run %d threads: Tuning.Threads must be from 1 to %d", t.Threads, MaxThreads)
	}
	return nil
}

func (t Tuning) pace() pipeline.Pace { return pipeline.Pace{Part: int64(t.PartSize), Depth: t.Depth} }

// ScratchSize is the memory in which a server of so many workers sums, when its pool
// has the given limit and can pin the given bytes. It is all that rounds and pushes make a server pin.
func (t Tuning) ScratchSize(poolLimit, pinnable int64, workers int) int64 {
	return t.pace().ScratchSize(poolLimit, pinnable, workers)
}
