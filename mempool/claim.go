package mempool

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/mempool/internal/machine"
	"github.com/pinion-ps/pinion/mempool/internal/memfd"
)

// A claim is for what a provider cannot do without: its reserve, or a queue. It may
// use the headroom, and takes its room from the data of any pool in the process.

// drainPause is the longest that a claim waits before it looks again whether the leases in its way have ended.
const drainPause = time.Millisecond

// errNoRoom means that the room which was made for a pin went to another pool.
var errNoRoom = errors.New("the budget has no room")

// Reserve implements [core.Allocator]. Data can never evict a reserve.
func (p *Pool) Reserve(ctx context.Context, registrar core.Registrar, n int) (mem []byte, lease core.Lease, err error) {
	if n <= 0 || n > maxSegment {
		return nil, nil, core.Errorf(core.ErrInvalid, "cannot reserve %d bytes", n)
	}
	device := registrar.Device()
	err = p.claim(ctx, device, "slots", p.account.cost(0, n), func() error {
		defer p.lockToPin()()
		if p.isClosed() {
			return errClosed
		}
		r, err := p.addRegion(reserveTier, n, 1)
		if err != nil {
			return err
		}
		if r.placed = device.Node != core.NoNode && device.Node != p.node; r.placed {
			p.hint("a NUMA node", memfd.PreferNode(r.mem, device.Node))
		}
		pin, err := p.pin(r, registrar, span{0, len(r.mem)})
		if err != nil {
			p.retire(r)
			return err
		}
		p.countReserve(registrar, 1)
		mem, lease = r.mem[:n], pin
		return nil
	})
	return mem, lease, err
}

// countReserve is called with the mutex held.
func (p *Pool) countReserve(registrar core.Registrar, n int) {
	if p.devices[registrar] += n; p.devices[registrar] == 0 {
		delete(p.devices, registrar)
	}
	var watcher *core.Watcher
	for r := range p.devices {
		if w, ok := r.(core.Watcher); ok && !r.Device().PoolOnly {
			watcher = &w
		}
	}
	p.watcher.Store(watcher)
}

// Charge implements [core.Allocator].
func (p *Pool) Charge(ctx context.Context, registrar core.Registrar, n int64, create func() error) (core.Charge, error) {
	a, c, device := p.account, &charge{pool: p}, registrar.Device()
	err := p.claim(ctx, device, "queues", n, func() error {
		// Making a queue takes long, so the estimate stands in for it meanwhile.
		if !c.set(n) {
			return errNoRoom
		}
		actual, err := a.watch(device.Process, n, create)
		c.set(actual)
		return err
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

// watch returns what the kernel charged a process for create. 0 is this one.
func (a *account) watch(pid int, estimate int64, create func() error) (int64, error) {
	a.kernel.Lock()
	defer a.kernel.Unlock()
	a.mu.Lock()
	defer a.mu.Unlock()
	charged, before := a.charged, int64(0)
	if pid != 0 {
		charged = machine.PinnedBy(pid)
	}
	if charged != nil {
		before = charged()
	}
	switch err := create(); {
	case err != nil:
		return 0, err
	case charged == nil:
		return estimate, nil
	}
	// Far more than the estimate is another library's doing, and is counted as that.
	return min(max(charged()-before, 0), 4*(estimate+granule)), nil
}

type charge struct {
	pool  *Pool
	bytes int64
}

func (c *charge) Bytes() int64 { return c.bytes }

func (c *charge) Release(destroy func() error) error {
	c.pool.account.mu.Lock()
	err := destroy()
	c.pool.account.mu.Unlock()
	if err == nil {
		c.set(0)
	}
	return err
}

// set fails only for a new charge that does not fit.
func (c *charge) set(n int64) bool {
	p, b := c.pool, &c.pool.budget
	p.mu.Lock()
	defer p.mu.Unlock()
	p.account.mu.Lock()
	defer p.account.mu.Unlock()
	if c.bytes == 0 && n > 0 && b.pinned+n > b.allowed(false) {
		return false
	}
	b.count(n-c.bytes, true)
	b.queues += n - c.bytes
	c.bytes = n
	return true
}

// claim makes room for n bytes, and calls take.
func (p *Pool) claim(ctx context.Context, device core.Device, what string, n int64, take func() error) error {
	a := p.account
	tried := fmt.Sprintf("pin %s for the %s of %s", size(n), what, device.Name)
	select {
	case a.turn <- struct{}{}:
	case <-ctx.Done():
		return fmt.Errorf("%s: %w", tried, context.Cause(ctx))
	}
	defer func() { a.draining.Store(false); <-a.turn }()
	retry := backoff.Backoff{Min: drainPause / 8, Max: drainPause}
	for refused := false; ; {
		a.measure()
		if err := p.shortfall(tried, device, n); err != nil {
			return err
		}
		p.clearWay(n, refused)
		switch err := take(); {
		case errors.Is(err, errNoRoom):
		case !exhausted(err):
			return err
		case !refused:
			refused = true
			continue
		default:
			return p.errRefused(tried, device, n, err)
		}
		if !a.draining.Swap(true) {
			p.mu.Lock()
			p.waits++
			p.mu.Unlock()
		}
		if err := retry.Sleep(ctx); err != nil {
			return core.Errorf(core.ErrPinLimit, "%s: transfers under way hold the budget: %w", tried, err).
				Fix("raise --pin-budget or the memlock limit")
		}
	}
}

// exhausted is true of the ways in which drivers say that something has run out.
func exhausted(err error) bool {
	for _, errno := range []syscall.Errno{syscall.ENOMEM, syscall.EAGAIN, syscall.ENOSPC, syscall.EBUSY, syscall.EPERM} {
		if errors.Is(err, errno) && !errors.Is(err, core.ErrPoolLimit) {
			return true
		}
	}
	return false
}

// clearWay evicts idle pins, the pool's own first, until n more bytes leave the
// headroom free. After a refusal there is no telling what is short, so all go.
func (p *Pool) clearWay(n int64, refused bool) {
	a := p.account
	for _, q := range a.members(p) {
		q.mu.Lock()
		over := a.pinned.Load() + n - a.all(!p.budget.asked)
		switch {
		case refused:
			over = q.budget.idle.bytes
		case q == p:
			over = max(over, p.budget.pinned+n-p.budget.most)
		}
		q.evict(over)
		q.mu.Unlock()
	}
}

// shortfall is the error of a claim that would not fit even if no data were pinned.
func (p *Pool) shortfall(tried string, device core.Device, n int64) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	a, b := p.account, &p.budget
	need := max(b.fixed+n, device.Least)
	others := a.foreign.Load() + a.fixed.Load() - b.fixed
	switch limit := a.limit.Load(); {
	case others+b.fixed+n > limit:
		rest := ""
		if others > 0 {
			rest = fmt.Sprintf(" (%s of it for others in this process)", size(others))
		}
		return core.Errorf(core.ErrPinLimit, "%s: the process needs %s pinned%s, and the memlock limit is %s", tried, size(others+need), rest, size(limit)).
			Fix("%s", raiseTo(others+need))
	case b.fixed+n <= b.most:
		return nil
	case b.asked:
		return core.Errorf(core.ErrPinLimit, "%s: the process needs %s pinned, and the pin budget is %s", tried, size(need), size(b.most)).
			Fix("raise --pin-budget to at least %s", atLeast(need))
	}
	return core.Errorf(core.ErrPinLimit, "%s: the process needs %s pinned, which is over half of its memory", tried, size(need)).
		Fix("give it more memory, or set --pin-budget")
}

// atLeast gives a size that can be set as it is printed: rounding down would be too little.
func atLeast(n int64) string { return fmt.Sprint((n+1<<10-1)>>10, " KiB") }

func raiseTo(need int64) string {
	return fmt.Sprintf("raise it to at least %s: %s (\"kvserver plan\" gives the size for full speed)", atLeast(need), machine.Host.Launcher().Raise(need))
}

// errRefused explains a refusal of what the budget allowed.
func (p *Pool) errRefused(tried string, device core.Device, n int64, cause error) error {
	a := p.account
	a.measure()
	limit, pinned := a.limit.Load(), a.pinned.Load()+a.foreign.Load()
	// A card may round a queue up to several times its estimate.
	if need := pinned + 4*n; need > limit {
		return core.Errorf(core.ErrPinLimit, "%s: the memlock limit is %s, and %s is pinned: %w", tried, size(limit), size(pinned), cause).
			Fix("%s", raiseTo(max(need, device.Least)))
	}
	return core.Errorf(core.ErrPinLimit, "%s: only %s is pinned, and memlock has room, but the device refused: %w", tried, size(pinned), cause).
		Fix("the device has run out of registrations or queues: \"rdma resource\" shows how many are in use, and a cgroup's rdma.max may limit them")
}
