//go:build cgo

package ibverbs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/sendq"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

// A device holds what the links on one RDMA device share. It is their [core.Registrar].
//
// Its locks are taken in the order setupMu, pollMu, mu, and after the allocator's.
type device struct {
	name      string
	node      int
	allocator core.Reserver
	verbs     *verbs.Device
	emulated  bool
	charged   bool         // its queues count against the memlock limit
	least     atomic.Int64 // see [core.Device]
	users     int          // links, and those being made; under the endpoint's mu
	layout    layout
	lease     core.Lease // on the slots
	key       uint32     // of the slots
	sendMem   []byte
	receiver  *receiver
	cq        *verbs.CQ
	bell      *bell
	stopWatch func()
	failure   failure

	// setupMu orders the making and destroying of queue pairs, which is slow, and
	// so keeps a number from being reused while its completions are still queued.
	setupMu  sync.Mutex
	cqSize   int
	cqNeeded int           // if every slot is filled and every request is flushed
	charges  []core.Charge // of the shared queues

	// pollMu is held from polling a completion until its link has it. So a caller
	// that finds the queue empty has missed nothing that another one took.
	pollMu      sync.Mutex
	completions [64]verbs.Completion
	closed      bool // written under setupMu too

	// mu is never held across a copy or a poll, so a spinning reader does not slow a writer.
	mu        sync.Mutex
	links     map[uint32]*link // by the number of the queue pair
	sendSlots *sendq.Slots
}

// probeDevice opens a device, and finds out whether it pins its queues. It keeps nothing pinned.
func probeDevice(ctx context.Context, name string, allocator core.Reserver) (*device, error) {
	opened, err := verbs.Open(name)
	if err != nil {
		return nil, core.Errorf(core.ErrUnavailable, "open %s: %w", name, err).
			Fix("this user needs to read and write /dev/infiniband/uverbs*, and a memlock limit above 0")
	}
	host := ports.Hardware()
	d := &device{name: name, node: host.Node(name), emulated: host.Emulated(name), allocator: allocator, verbs: opened, links: map[uint32]*link{}}
	var cq *verbs.CQ
	charge, err := allocator.Charge(ctx, d, int64(allocator.Budget().PageSize), func() (err error) {
		cq, err = opened.NewCQ(1)
		return err
	})
	if err != nil {
		// The limit is too low to try. Whatever fails next says what is needed.
		d.charged = errors.Is(err, syscall.ENOMEM) || !d.emulated
		return d, nil
	}
	if d.charged = charge.Bytes() > 0; charge.Release(cq.Close) != nil {
		return nil, errors.Join(d.refusal("destroy a completion queue", syscall.EIO), d.close())
	}
	return d, nil
}

// openDevice is told how many others are open.
func openDevice(ctx context.Context, name string, env core.Env, s sizing, others int) (*device, error) {
	d, err := probeDevice(ctx, name, env.Allocator)
	if err != nil {
		return nil, err
	}
	if err := d.prepare(ctx, d.fit(s), others); err != nil {
		return nil, errors.Join(err, d.close())
	}
	env.Logger.Debug("opened an RDMA device", "device", name,
		"pinned", humanize.IBytes(uint64(d.layout.reserve)), "slot", humanize.IBytes(uint64(d.layout.slotSize)),
		"receive_slots", d.layout.receiveSlots, "send_slots", d.layout.sendSlots, "queues_pinned", d.charged)
	return d, nil
}

// fit completes a sizing with what is known of this device.
func (d *device) fit(s sizing) sizing {
	v := d.verbs
	s.most = limits{v.MaxSendDepth, v.MaxReceiveDepth, v.MaxCompletions, int(min(v.MaxRegion, int64(noLimits.region)))}
	s.cards.Charged = d.charged
	d.least.Store(s.least())
	return s
}

func (d *device) prepare(ctx context.Context, s sizing, others int) (err error) {
	if s.most.send < 1 || s.most.receive < 1 || s.most.completion < 2 {
		return core.Errorf(core.ErrUnavailable, "%s has no shared receive queues", d.name).
			Fix("name another device with --interface")
	}
	// The largest layout that the allocator and the kernel allow is kept.
	for _, d.layout = range s.layouts(others) {
		if err = d.makeQueues(ctx, s); !errors.Is(err, core.ErrPinLimit) {
			break
		}
		if failure := d.freeQueues(); failure != nil {
			return errors.Join(err, failure)
		}
	}
	if err != nil {
		return err
	}
	if d.bell, err = newBell(d.cq.Fd()); err != nil {
		return d.refusal("create a descriptor to wait", err)
	}
	if err := d.receiver.postAll(); err != nil {
		return d.refusal("post receive slots", err)
	}
	if d.stopWatch, err = d.watch(); err != nil {
		return d.refusal("watch for events", err)
	}
	return nil
}

// makeQueues pins the slots of d.layout, and makes the shared queues.
func (d *device) makeQueues(ctx context.Context, s sizing) error {
	l := d.layout
	mem, lease, err := d.allocator.Reserve(ctx, d, l.reserve)
	if err != nil {
		return err
	}
	split := l.receiveSlots * l.slotSize
	d.lease, d.key = lease, uint32(lease.Keys().Local)
	d.sendMem, d.sendSlots = mem[split:], sendq.NewSlots(l.sendSlots)
	d.cqSize, d.cqNeeded = l.completions, l.receiveSlots
	err = d.share(d.charge(ctx, "create a completion queue", s.ring(l.completions+1, completionEntry)+s.pages(doorbell), func() (err error) {
		d.cq, err = d.verbs.NewCQ(d.cqSize)
		return err
	}))
	if err != nil {
		return err
	}
	return d.share(d.charge(ctx, "create a shared receive queue", s.ring(l.receiveSlots+1, receiveEntry), func() error {
		srq, err := d.verbs.NewSRQ(mem[:split], l.slotSize, d.key)
		if err == nil {
			d.receiver = newReceiver(srq, mem[:split], l.slotSize)
		}
		return err
	}))
}

func (d *device) freeQueues() (err error) {
	// The first charge's call frees every queue.
	destroy := func() (err error) {
		if d.receiver != nil {
			err = d.receiver.srq.Close()
		}
		if d.cq != nil {
			err = errors.Join(err, d.cq.Close())
		}
		d.receiver, d.cq = nil, nil
		return err
	}
	for _, c := range d.charges {
		err = errors.Join(err, c.Release(destroy))
	}
	if d.lease != nil {
		d.lease.Release()
	}
	d.charges, d.lease = nil, nil
	return err
}

// charge calls create, which makes a queue of about n bytes. The caller holds no lock.
func (d *device) charge(ctx context.Context, action string, n int64, create func() error) (c core.Charge, err error) {
	if d.charged {
		c, err = d.allocator.Charge(ctx, d, n, create)
	} else {
		c, err = noCharge{}, create()
	}
	if err != nil && !errors.As(err, new(*core.Error)) {
		err = d.refusal(action, err)
	}
	return c, err
}

type noCharge struct{}

func (noCharge) Bytes() int64                       { return 0 }
func (noCharge) Release(destroy func() error) error { return destroy() }

// share keeps a charge until the device is closed.
func (d *device) share(c core.Charge, err error) error {
	if err == nil {
		d.setupMu.Lock()
		defer d.setupMu.Unlock()
		d.charges = append(d.charges, c)
	}
	return err
}

// makeRoom takes room in the completion queue for one more link, growing it if need
// be, and returns the depth that the link's send queue may have.
func (d *device) makeRoom(ctx context.Context, s sizing) (depth int, err error) {
	most := d.verbs.MaxCompletions
	d.setupMu.Lock()
	depth = s.shape().linkDepth(most - d.cqNeeded)
	d.cqNeeded += depth
	needed, size := d.cqNeeded, d.cqSize
	d.setupMu.Unlock()
	if depth == 0 {
		return 0, core.Errorf(core.ErrLimit, "the completion queue of %s has its most entries, %d, and no room for another peer", d.name, most).
			Fix("spread the peers over more processes or devices")
	}
	if needed <= size {
		return depth, nil
	}
	size = min(ceilPowerOfTwo(needed+1)-1, most)
	err = d.share(d.charge(ctx, fmt.Sprintf("grow the completion queue to %d entries", size), s.ring(size+1, completionEntry), func() (err error) {
		d.setupMu.Lock()
		defer d.setupMu.Unlock()
		d.pollMu.Lock()
		defer d.pollMu.Unlock()
		if d.closed {
			return errEndpointClosed
		}
		if size > d.cqSize {
			if err = d.cq.Resize(size); err == nil {
				d.cqSize = size
			}
		}
		return err
	}))
	if err != nil {
		d.giveRoom(depth)
	}
	return depth, err
}

func (d *device) giveRoom(depth int) {
	d.setupMu.Lock()
	defer d.setupMu.Unlock()
	d.cqNeeded -= depth
}

// close frees whatever prepare made, and any link that was left open.
func (d *device) close() (err error) {
	d.mu.Lock()
	links := slices.Collect(maps.Values(d.links))
	d.mu.Unlock()
	for _, l := range links {
		err = errors.Join(err, l.destroy())
	}
	if d.stopWatch != nil {
		d.stopWatch()
	}
	d.setupMu.Lock()
	d.pollMu.Lock()
	d.closed = true
	d.pollMu.Unlock()
	d.setupMu.Unlock()
	if d.bell != nil {
		err = errors.Join(err, d.bell.close())
	}
	err = errors.Join(err, d.freeQueues())
	d.allocator.Unpin(d)
	if err = errors.Join(err, d.verbs.Close()); err != nil {
		return fmt.Errorf("close %s: %w", d.name, err)
	}
	return nil
}

func (d *device) Device() core.Device {
	return core.Device{Name: d.name, Node: d.node, MaxRegion: d.verbs.MaxRegion, Least: d.least.Load(), Acks: true}
}

func (d *device) Register(mem []byte) (core.Registration, error) {
	region, err := d.verbs.Register(mem)
	return d.registered(mem, region, err)
}

// RegisterDMABuf implements [core.DMABufRegistrar].
func (d *device) RegisterDMABuf(fd int, offset uint64, mem []byte) (core.Registration, error) {
	region, err := d.verbs.RegisterDMABuf(fd, offset, mem)
	return d.registered(mem, region, err)
}

func (d *device) registered(mem []byte, region verbs.Region, err error) (core.Registration, error) {
	if err != nil {
		return nil, fmt.Errorf("register %s on %s: %w", humanize.IBytes(uint64(len(mem))), d.name, err)
	}
	return &registration{region}, nil
}

type registration struct{ verbs.Region }

func (r *registration) Keys() core.Keys {
	return core.Keys{Local: uint64(r.LocalKey), Remote: uint64(r.RemoteKey)}
}
