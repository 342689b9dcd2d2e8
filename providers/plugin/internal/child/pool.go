package child

import (
	"context"
	"os"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/peerpool"
	"github.com/pinion-ps/pinion/providers/plugin/internal/protocol"
)

// A pool is the host's, as the provider sees it. The host decides what is pinned, and calls back to have it done.
type pool struct {
	host     *grpc.ClientConn
	registry registry
	last     atomic.Uint64 // numbers devices, claims and tasks
	tasks    sync.Map      // of func() error

	mu      sync.Mutex
	memory  peerpool.Pool
	numbers map[core.Registrar]uint64
	devices map[uint64]core.Registrar
}

func newPool(host *grpc.ClientConn) *pool {
	return &pool{
		host: host, registry: registry{entries: map[uint64]*entry{}}, memory: peerpool.Pool{Fd: protocol.FdPool},
		numbers: map[core.Registrar]uint64{}, devices: map[uint64]core.Registrar{},
	}
}

func (*pool) Fd() int { return protocol.FdPool }

func (p *pool) Locate(mem []byte) (core.Place, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.memory.Locate(mem)
}

func (p *pool) Budget() core.Budget {
	b, err := protocol.Budget.Call(context.Background(), p.host, protocol.None{})
	if err != nil { // The host has gone, and this process is about to.
		return core.Budget{PageSize: os.Getpagesize(), Node: core.NoNode}
	}
	return core.Budget(b)
}

func (p *pool) describe(r core.Registrar) protocol.Device {
	d := r.Device()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.numbers[r] == 0 {
		id := p.last.Add(1)
		p.numbers[r], p.devices[id] = id, r
	}
	return protocol.Device{ID: p.numbers[r], Name: d.Name, Node: d.Node, MaxRegion: d.MaxRegion, Least: d.Least, Free: d.Free, Acks: d.Acks}
}

// A claim is a lease or a charge. The answer to one is always waited for, so that both
// sides agree on what is held. The host ends its wait at the deadline, or with the plugin.
type claim struct {
	pool  *pool
	id    uint64
	keys  core.Keys
	bytes int64
}

func (p *pool) claim(ctx context.Context, r core.Registrar, n int64) protocol.Claim {
	return protocol.Claim{ID: p.last.Add(1), Device: p.describe(r), Bytes: n, Within: protocol.Within(ctx)}
}

func (p *pool) Reserve(ctx context.Context, r core.Registrar, n int) ([]byte, core.Lease, error) {
	request := p.claim(ctx, r, int64(n))
	made, err := protocol.Reserve.Call(context.Background(), p.host, request)
	if err != nil {
		return nil, nil, err
	}
	e := p.registry.find(made.Registration)
	if e == nil || len(e.mem) < n {
		return nil, nil, core.Errorf(core.ErrProtocol, "the host reserved memory that is not pinned")
	}
	return e.mem[:n], lease{&claim{pool: p, id: request.ID, keys: e.Keys()}}, nil
}

func (p *pool) Charge(ctx context.Context, r core.Registrar, n int64, create func() error) (core.Charge, error) {
	request := p.claim(ctx, r, n)
	request.Task = p.task(create)
	defer p.tasks.Delete(request.Task)
	made, err := protocol.Charge.Call(context.Background(), p.host, request)
	if err != nil {
		return nil, err
	}
	return &claim{pool: p, id: request.ID, bytes: made.Bytes}, nil
}

func (c *claim) Bytes() int64 { return c.bytes }

func (c *claim) Release(destroy func() error) error {
	task := c.pool.task(destroy)
	defer c.pool.tasks.Delete(task)
	_, err := protocol.Release.Call(context.Background(), c.pool.host, protocol.Ending{ID: c.id, Task: task})
	return err
}

type lease struct{ claim *claim }

func (l lease) Keys() core.Keys { return l.claim.keys }
func (l lease) Release()        { _ = l.claim.Release(nil) } // It fails only if the host has gone.

func (p *pool) task(f func() error) uint64 {
	id := p.last.Add(1)
	p.tasks.Store(id, f)
	return id
}

func (p *pool) run(_ context.Context, task protocol.Ref) (none protocol.None, _ error) {
	found, _ := p.tasks.Load(task.ID)
	if f, _ := found.(func() error); f != nil {
		return none, f()
	}
	return none, core.Errorf(core.ErrInvalid, "the plugin has no task %d", task.ID)
}

func (p *pool) Unpin(r core.Registrar) {
	p.mu.Lock()
	id := p.numbers[r]
	delete(p.numbers, r)
	delete(p.devices, id)
	p.mu.Unlock()
	_, _ = protocol.Unpin.Call(context.Background(), p.host, protocol.Ref{ID: id}) // It fails only if the host has gone.
}

func (p *pool) register(_ context.Context, region protocol.Region) (made protocol.Registration, err error) {
	e := &entry{place: core.Place(region.Place), base: region.Address}
	p.mu.Lock()
	device := p.devices[region.Device]
	e.mem, err = p.memory.Map(e.place, region.Len)
	p.mu.Unlock()
	if err == nil && device == nil {
		err = core.Errorf(core.ErrClosed, "the device is closed")
	}
	if err == nil {
		e.Registration, err = device.Register(e.mem)
	}
	if err != nil {
		return made, err
	}
	// With frames, the number is also the key that peers are given, so none can be guessed or comes again.
	made.ID = core.NewID()
	if made.Remote = made.ID; device != (framer{}) {
		made.Remote, made.Shift = e.Keys().Remote, address(e.mem)+e.Keys().Shift-e.base
	}
	p.registry.set(made.ID, e)
	return made, nil
}

func (p *pool) deregister(_ context.Context, which protocol.Ref) (none protocol.None, _ error) {
	e := p.registry.find(which.ID)
	if e == nil {
		return none, core.Errorf(core.ErrInvalid, "the plugin has no such registration")
	}
	p.registry.set(which.ID, nil)
	return none, e.Close()
}
