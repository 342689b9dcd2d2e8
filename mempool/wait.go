package mempool

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/pinion-ps/pinion/core"
)

// maxWaiters limits the calls of [Pool.AllocWait] that wait at once.
const maxWaiters = 1 << 16

type waiter struct {
	size   int
	from   trace
	buffer core.Buffer
	err    error
	served chan struct{}
}

// AllocWait is Alloc that waits for room at the pool's limit. Calls are served in
// order of arrival, so small ones cannot starve a large one. A size that even the
// empty pool could not hold fails at once.
func (p *Pool) AllocWait(ctx context.Context, n int) (core.Buffer, error) {
	b, err := p.Alloc(n)
	if !errors.Is(err, core.ErrPoolLimit) || int64(n) > p.limit {
		return b, err
	}
	w, err := p.enqueue(n)
	if err != nil {
		return core.Buffer{}, err
	}
	select {
	case <-w.served:
	case <-ctx.Done():
		p.dismiss(w, context.Cause(ctx))
	}
	return w.buffer, w.err
}

func (p *Pool) enqueue(n int) (*waiter, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiters) == maxWaiters {
		return nil, core.Errorf(core.ErrLimit, "%d allocations are waiting for room, which is the limit", maxWaiters).Fix("raise --pool-limit")
	}
	w := &waiter{size: n, from: p.trace(), served: make(chan struct{})}
	p.waiters = append(p.waiters, w)
	p.waits++
	p.detour.Or(waiting)
	p.serveWaiters()
	return w, nil
}

// dismiss fails a waiter, unless it has been served.
func (p *Pool) dismiss(w *waiter, why error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if i := slices.Index(p.waiters, w); i >= 0 {
		w.err = fmt.Errorf("%w while waiting to %w", why, p.errLimit(int64(w.size)))
		if p.waiters = slices.Delete(p.waiters, i, i+1); len(p.waiters) == 0 {
			p.detour.And(^uint32(waiting))
		}
		p.serveWaiters()
	}
}

// serveWaiters is called with the mutex held, whenever room may have come free.
func (p *Pool) serveWaiters() {
	for len(p.waiters) > 0 {
		w := p.waiters[0]
		buffer, err := p.take(w.size, w.from)
		if errors.Is(err, core.ErrPoolLimit) && p.room() < p.limit {
			return
		}
		w.buffer, w.err = buffer, err
		close(w.served)
		if p.waiters[0], p.waiters = nil, p.waiters[1:]; len(p.waiters) == 0 {
			p.detour.And(^uint32(waiting))
		}
	}
}
