package mempool

import (
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pinion-ps/pinion/mempool/internal/machine"
)

// headroom is the share of the memlock limit that data leaves to other libraries: an eighth.
const headroom = 8

// An account is a memlock limit, and what has been charged to it.
//
// The order of the locks is kernel, a pool's mutex, and mu.
type account struct {
	page    int
	charged func() int64 // what the kernel has counted; nil if there is no kernel to ask

	limit   atomic.Int64
	pinned  atomic.Int64 // by all pools
	fixed   atomic.Int64 // of that, the reserves and queues
	foreign atomic.Int64 // by other libraries, when last measured
	sharers atomic.Int64 // the pools that were given no budget
	skipped atomic.Int64 // ticks since one of them measured

	// turn is held by one claim at a time. A channel serves its waiters in order.
	turn chan struct{}

	// draining is true while a claim waits for leases to end, and no new one is given.
	draining atomic.Bool

	// kernel is held while anything is pinned, which takes long. No goroutine that polls waits for it.
	kernel sync.Mutex

	// mu is held while anything is unpinned or measured, so that a change in the
	// kernel's count has one cause.
	mu          sync.Mutex
	registering bool // the kernel may not have counted the last pin yet
	pools       []*Pool
}

// process is the account of this process.
var process = newAccount(0, os.Getpagesize(), machine.Pinned)

func newAccount(limit int64, page int, charged func() int64) *account {
	a := &account{page: page, charged: charged, turn: make(chan struct{}, 1)}
	a.limit.Store(limit)
	return a
}

func (a *account) join(p *Pool) {
	a.mu.Lock()
	a.pools = append(a.pools, p)
	a.mu.Unlock()
	if !p.budget.asked {
		a.sharers.Add(1)
	}
	a.measure()
}

func (a *account) leave(p *Pool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.pools = slices.DeleteFunc(a.pools, func(q *Pool) bool { return q == p })
	if !p.budget.asked {
		a.sharers.Add(-1)
	}
}

// members lists the pools, with first at the start.
func (a *account) members(first *Pool) []*Pool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return append([]*Pool{first}, slices.DeleteFunc(slices.Clone(a.pools), func(q *Pool) bool { return q == first })...)
}

// measure takes account of what other libraries have pinned.
func (a *account) measure() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.charged != nil && !a.registering {
		a.foreign.Store(max(a.charged()-a.pinned.Load(), 0))
	}
}

// remeasure is for each pool's tick. Together the pools measure about once in a tick.
func (a *account) remeasure() {
	if a.skipped.Add(1) >= a.sharers.Load() {
		a.skipped.Store(0)
		a.measure()
	}
}

// all is what the pools may pin together.
func (a *account) all(withHeadroom bool) int64 {
	limit := a.limit.Load()
	if withHeadroom {
		limit -= limit / headroom
	}
	return max(limit-a.foreign.Load(), 0)
}

// cost is what the kernel charges for n bytes at an address: every page that they touch.
func (a *account) cost(address uintptr, n int) int64 {
	return int64(roundUp(int(address%uintptr(a.page))+n, a.page))
}
