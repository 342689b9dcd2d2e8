package mempool

import (
	"cmp"
	"context"
	"errors"
	"math/bits"
	"os"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/mempool/internal/machine"
)

// Unlimited is the memlock limit of a process that has none.
const Unlimited = machine.Unlimited

// A Plan describes a process that is yet to run.
type Plan struct {
	Memlock   int64
	PinBudget int64 // as in [Config]
	PoolLimit int64 // as Limit in [Config]; it only sizes the slabs
	PageSize  int   // the default is this machine's

	// Footprint gives what the provider takes of a budget.
	Footprint func(core.Budget) core.Footprint

	// Buffers gives the sizes of those that will be sent, given [Pool.Pinnable].
	Buffers func(pinnable int64) []int64
}

// A Forecast is what a process will pin, in bytes.
type Forecast struct {
	Reserve, Queues, Slabs, Extents int64

	// Devices is how many the provider will use.
	Devices int

	// Works is false if the limit is below Least. Nothing is pinned then.
	Works bool

	// Least is the lowest memlock limit that works. From FullSpeed on, the provider
	// has all that it asks for, and no buffer is copied.
	Least, FullSpeed int64

	direct int64 // the bytes of the buffers that are pinned, once for each device
}

// Total is what the kernel will count.
func (f Forecast) Total() int64 { return f.Reserve + f.Queues + f.Slabs + f.Extents }

// Forecast runs the plan on a real pool, whose devices only count. It touches no memory.
func (p Plan) Forecast(ctx context.Context) (Forecast, error) {
	p.PageSize = cmp.Or(p.PageSize, os.Getpagesize())
	if p.Memlock < 0 || p.Footprint == nil || p.Buffers == nil {
		return Forecast{}, core.Errorf(core.ErrInvalid, "a plan needs a memlock limit, a footprint and buffers")
	}
	if p.PageSize < 4<<10 || p.PageSize > granule || bits.OnesCount(uint(p.PageSize)) != 1 {
		return Forecast{}, core.Errorf(core.ErrInvalid, "a page of %d bytes is not a power of two from 4 KiB to 64 KiB", p.PageSize)
	}
	forecast, err := p.rehearse(ctx, p.Memlock, p.PinBudget)
	if err != nil {
		return Forecast{}, err
	}
	// A budget that is given stands in for the machine's memory, which may not be the job's.
	best, err := p.rehearse(ctx, Unlimited, Unlimited)
	low, high := best.Total()/int64(p.PageSize), 8*best.Total()/int64(p.PageSize)
	for err == nil && low < high {
		middle := (low + high) / 2
		var f Forecast
		if f, err = p.rehearse(ctx, middle*int64(p.PageSize), 0); f.Reserve == best.Reserve && f.Queues == best.Queues && f.direct == best.direct {
			high = middle
		} else {
			low = middle + 1
		}
	}
	forecast.FullSpeed = high * int64(p.PageSize)
	return forecast, err
}

func (p Plan) rehearse(ctx context.Context, memlock, pinBudget int64) (f Forecast, err error) {
	pool, err := newOn(newAccount(memlock, p.PageSize, nil), Config{Limit: p.PoolLimit, PinBudget: cmp.Or(pinBudget, 1)})
	if err != nil {
		return f, err
	}
	pool.limit = Unlimited
	if pinBudget == 0 {
		pool.budget.asked, pool.budget.most = false, Unlimited
	}
	var undo []func()
	defer func() {
		for _, release := range undo {
			release()
		}
		err = errors.Join(err, pool.Close())
	}()
	footprint := p.Footprint(pool.Budget())
	f.Least = footprint.Least
	devices := make([]standIn, footprint.Devices)
	for i := range devices {
		_, lease, err := pool.Reserve(ctx, &devices[i], footprint.Reserve)
		if err != nil {
			return f, unlessPinLimit(err)
		}
		undo = append(undo, lease.Release)
	}
	if _, err = pool.Charge(ctx, new(standIn), footprint.Queues, func() error { return nil }); err != nil {
		return f, unlessPinLimit(err)
	}
	for _, n := range p.Buffers(pool.Pinnable()) {
		b, err := pool.Alloc(int(n))
		if err != nil {
			return f, err
		}
		undo = append(undo, func() { _ = b.Free() })
		f.direct += pool.rehearseSending(b.Bytes(), devices)
	}
	s := pool.Stats()
	f.Reserve, f.Queues, f.Slabs, f.Extents = s.Reserve.Pinned, s.Queues, s.Slabs.Pinned, s.Extents.Pinned
	f.Devices, f.Works = len(devices), true
	return f, nil
}

func unlessPinLimit(err error) error {
	if errors.Is(err, core.ErrPinLimit) {
		return nil
	}
	return err
}

// rehearseSending leases the end of each span of mem on each device, and returns
// the bytes that could be sent with no copy.
func (p *Pool) rehearseSending(mem []byte, devices []standIn) (direct int64) {
	hold, _ := p.Hold(mem)
	if hold == nil {
		return 0
	}
	defer hold.Release()
	for at := 0; at < len(mem); at += spanSize {
		end := min(at+spanSize, len(mem))
		for i := range devices {
			if lease := hold.Pin(&devices[i], mem[max(at, end-core.MaxPin):end]); lease != nil {
				lease.Release()
				direct += int64(end - at)
			}
		}
	}
	return direct
}

// A standIn is a device that pins nothing. It has a size, so that each has its own address.
type standIn struct{ _ byte }

func (*standIn) Device() core.Device                          { return core.Device{Name: "a card", Node: core.NoNode} }
func (s *standIn) Register([]byte) (core.Registration, error) { return s, nil }
func (*standIn) Keys() core.Keys                              { return core.Keys{} }
func (*standIn) Close() error                                 { return nil }
