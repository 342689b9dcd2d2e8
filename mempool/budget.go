package mempool

import (
	"fmt"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/memlock"
)

const (
	// headroom is the share of the memlock limit that is left to the card's queues
	// and to other libraries: an eighth.
	headroom = 8

	// maxPins limits the registrations of one pool.
	maxPins = 8192

	// retryTicks is how long a refusal by the kernel keeps the budget down.
	retryTicks = 30
)

// A budget counts pinned bytes as the kernel does: whole pages, once for each
// registration. It is guarded by the pool's mutex.
type budget struct {
	asked   int64 // by the user, or 0
	memlock int64
	allowed int64 // by those two
	ceiling int64 // what was pinned when the kernel last refused
	retry   int   // ticks until the ceiling is lifted; 0 if there is none
	ticks   int64

	pinned, peak int64
	pins         int
	idle         pinList

	registrations, evictions, refusals int64
}

func newBudget(asked int64) budget {
	b := budget{asked: asked, memlock: memlock.Limit()}
	b.measure()
	return b
}

// measure takes account of what others in the process have pinned.
func (b *budget) measure() {
	b.allowed = b.asked
	if b.asked == 0 {
		// Pinned memory cannot be reclaimed, so even with no limit half is left alone.
		b.allowed = memlock.Memory() / 2
	}
	if b.memlock != memlock.Unlimited {
		left := b.memlock - max(memlock.Pinned()-b.pinned, 0)
		if b.asked == 0 {
			left -= b.memlock / headroom
		}
		b.allowed = min(b.allowed, max(left, 0))
	}
}

func (b *budget) current() int64 {
	if b.retry > 0 {
		return min(b.allowed, b.ceiling)
	}
	return b.allowed
}

func (b *budget) tick() {
	b.ticks++
	b.retry = max(b.retry-1, 0)
	if b.pins > 0 {
		b.measure()
	}
}

func (b *budget) refused() {
	b.refusals++
	b.ceiling, b.retry = b.pinned, retryTicks
	b.measure()
}

// explain says why n bytes cannot be pinned. cause is the device's error, if it was asked.
func (b *budget) explain(n int64, device string, cause error) error {
	tried := fmt.Sprintf("pin %s for the slots of %s", size(n), device)
	need := size(2 * (b.pinned + n))
	switch {
	case cause == nil && b.asked > 0 && b.pinned+n > b.asked:
		return core.Errorf(core.ErrPinLimit, "%s: the pin budget is %s, and %s is pinned", tried, size(b.asked), size(b.pinned)).
			Fix("raise --pin-budget to at least %s", need)
	case b.memlock == memlock.Unlimited && cause != nil:
		return core.Errorf(core.ErrPinLimit, "%s: memlock is unlimited and %s is pinned, but the device refused: %w", tried, size(b.pinned), cause).
			Fix("see the kernel's log (dmesg): the device may have run out of registrations")
	case b.memlock == memlock.Unlimited:
		return core.Errorf(core.ErrPinLimit, "%s: %s is pinned, which is all that the machine allows", tried, size(b.pinned))
	}
	return core.Errorf(core.ErrPinLimit, "%s: the memlock limit is %s, and %s is pinned",
		tried, size(b.memlock), size(max(b.pinned, memlock.Pinned()))).
		Fix("raise it to at least %s: ulimit -l in a shell, LimitMEMLOCK= in a systemd service, --ulimit memlock= for Docker", need)
}
