package host

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/plugin/internal/protocol"
	"github.com/pinion-ps/pinion/providers/plugin/internal/rings"
)

// maxHeld limits a plugin's devices, and its claims.
const maxHeld = 4 * rings.MaxSlots

// A pool does a plugin's calls on the host's allocator, and remembers what it must give back.
type pool struct {
	process *process

	mu      sync.Mutex
	devices map[uint64]*device
	claims  map[uint64]claim
}

// A claim is one of the two.
type claim struct {
	lease  core.Lease
	charge core.Charge
}

func (c claim) release(destroy func() error) error {
	if c.charge != nil {
		return c.charge.Release(destroy)
	}
	c.lease.Release()
	return nil
}

func (p *pool) allocator() core.Reserver { return p.process.env.Allocator }

// device returns the same value for the same number.
func (p *pool) device(described protocol.Device) (*device, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if max(len(p.devices), len(p.claims)) >= maxHeld {
		return nil, core.Errorf(core.ErrLimit, "the plugin has %d devices and %d claims, and the limit of each is %d", len(p.devices), len(p.claims), maxHeld)
	}
	if p.devices == nil {
		p.devices, p.claims = map[uint64]*device{}, map[uint64]claim{}
	}
	d := p.devices[described.ID]
	if d == nil {
		d = &device{process: p.process}
		p.devices[described.ID] = d
	}
	d.described.Store(&described)
	return d, nil
}

func (p *pool) budget(context.Context, protocol.None) (protocol.Allowance, error) {
	return protocol.Allowance(p.allocator().Budget()), nil
}

func (p *pool) claim(ctx context.Context, request protocol.Claim, take func(context.Context, *device) (claim, error)) error {
	d, err := p.device(request.Device)
	if err != nil {
		return err
	}
	ctx, cancel := protocol.Limit(ctx, request.Within)
	defer cancel()
	c, err := take(ctx, d)
	if err == nil {
		p.keep(request.ID, c)
	}
	return err
}

func (p *pool) keep(id uint64, c claim) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.claims[id] = c
}

func (p *pool) reserve(ctx context.Context, request protocol.Claim) (made protocol.Reservation, err error) {
	err = p.claim(ctx, request, func(ctx context.Context, d *device) (c claim, err error) {
		if _, c.lease, err = p.allocator().Reserve(ctx, d, int(request.Bytes)); err == nil {
			made.Registration = c.lease.Keys().Local
		}
		return c, err
	})
	return made, err
}

func (p *pool) charge(ctx context.Context, request protocol.Claim) (made protocol.Charged, err error) {
	err = p.claim(ctx, request, func(ctx context.Context, d *device) (c claim, err error) {
		c.charge, err = p.allocator().Charge(ctx, d, request.Bytes, func() error {
			_, err := call(p.process, protocol.Run, protocol.Ref{ID: request.Task})
			return err
		})
		if err == nil {
			made.Bytes = c.charge.Bytes()
		}
		return c, err
	})
	return made, err
}

func (p *pool) release(_ context.Context, request protocol.Ending) (none protocol.None, err error) {
	p.mu.Lock()
	c, ok := p.claims[request.ID]
	delete(p.claims, request.ID)
	p.mu.Unlock()
	if !ok {
		return none, core.Errorf(core.ErrInvalid, "the lease or the charge was released already")
	}
	if err = c.release(func() error { return undo(p.process, protocol.Run, protocol.Ref{ID: request.Task}) }); err != nil {
		p.keep(request.ID, c)
	}
	return none, err
}

func (p *pool) unpin(_ context.Context, which protocol.Ref) (none protocol.None, _ error) {
	p.mu.Lock()
	d := p.devices[which.ID]
	delete(p.devices, which.ID)
	p.mu.Unlock()
	if d != nil {
		p.allocator().Unpin(d)
	}
	return none, nil
}

// giveBack is for a plugin that has ended, whose pins the kernel has dropped.
func (p *pool) giveBack() {
	for _, c := range p.claims {
		_ = c.release(func() error { return nil }) // Only that function could fail it.
	}
	for _, d := range p.devices {
		p.allocator().Unpin(d)
	}
}

// A device is the [core.Registrar] of one in the plugin.
type device struct {
	process   *process
	described atomic.Pointer[protocol.Device]
}

func (d *device) Device() core.Device {
	s := d.described.Load()
	return core.Device{Name: s.Name, Node: s.Node, MaxRegion: s.MaxRegion, Least: s.Least, Free: s.Free, Acks: s.Acks, Process: int(d.process.pid.Load())}
}

func (d *device) Register(mem []byte) (core.Registration, error) {
	place, ok := d.process.env.Allocator.Locate(mem)
	if !ok {
		return nil, core.Errorf(core.ErrInvalid, "a plugin can pin only the pool's memory")
	}
	made, err := call(d.process, protocol.Register, protocol.Region{Device: d.described.Load().ID, Place: protocol.Place(place), Len: len(mem), Address: address(mem)})
	if err != nil {
		return nil, err
	}
	return registration{d.process, made}, nil
}

type registration struct {
	process *process
	protocol.Registration
}

func (r registration) Keys() core.Keys {
	return core.Keys{Local: r.ID, Remote: r.Remote, Shift: r.Shift}
}
func (r registration) Close() error {
	return undo(r.process, protocol.Deregister, protocol.Ref{ID: r.ID})
}
