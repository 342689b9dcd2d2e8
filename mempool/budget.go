package mempool

import (
	"github.com/pinion-ps/pinion/core"
)

const (
	// maxPins limits the registrations of one pool.
	maxPins = 8192

	// retryTicks is how long a refusal by the kernel keeps the budget down.
	retryTicks = 30
)

// A budget is one pool's part of an account. It counts as the kernel does: whole
// pages, once for each registration. It is guarded by the pool's mutex.
type budget struct {
	account *account
	most    int64 // whatever the memlock limit
	asked   bool  // the user set most, and wants no headroom
	ceiling int64 // what was pinned when the kernel last refused for no known reason
	retry   int   // ticks until the ceiling is lifted; 0 if there is none
	ticks   int64

	pinned, peak int64
	fixed        int64 // of pinned, the reserves and queues
	queues       int64
	pins         int
	idle         pinList

	registrations, evictions, refusals int64
}

// allowed is what the pool may pin in all, while the others keep what they have.
func (b *budget) allowed(withHeadroom bool) int64 {
	others := b.account.pinned.Load() - b.pinned
	return max(min(b.most, b.account.all(withHeadroom && !b.asked)-others), 0)
}

// current is what the pool may have pinned in all when it pins data.
func (b *budget) current() int64 {
	if b.retry > 0 {
		return min(b.allowed(true), b.ceiling)
	}
	return b.allowed(true)
}

// share is what the pool can count on. Sizing by it leaves room for the process's other pools.
func (b *budget) share() int64 {
	a := b.account
	if b.asked {
		return min(b.most, a.all(false))
	}
	return min(b.most, a.all(true)/max(a.sharers.Load(), 1))
}

// count adds to what is pinned. The account's mutex is held too.
func (b *budget) count(n int64, fixed bool) {
	b.pinned += n
	b.peak = max(b.peak, b.pinned)
	b.account.pinned.Add(n)
	if fixed {
		b.fixed += n
		b.account.fixed.Add(n)
	}
}

func (b *budget) tick() {
	b.ticks++
	b.retry = max(b.retry-1, 0)
	if b.pins > 0 {
		b.account.remeasure()
	}
}

// refused lowers the budget after the kernel turned n bytes down.
func (b *budget) refused(n int64) {
	b.refusals++
	// What another library has pinned is counted for as long as it lasts. Any other
	// cause, such as a device out of registrations, can only be tried again later.
	if b.account.measure(); b.pinned+n <= b.allowed(true) {
		b.ceiling, b.retry = b.pinned, retryTicks
	}
}

// Budget implements [core.Allocator].
func (p *Pool) Budget() core.Budget {
	p.account.measure()
	return core.Budget{Bytes: p.budget.share(), PageSize: p.account.page, Node: p.node}
}

// Pinnable is how many bytes of buffers fit the budget when each is pinned on every
// open device. While no device is open, nothing is pinned, and it is the pool's limit.
func (p *Pool) Pinnable() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.devices) == 0 {
		return p.limit
	}
	return min(max(p.budget.share()-p.budget.fixed, 0)/int64(len(p.devices)), p.limit)
}
