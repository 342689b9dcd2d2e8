//go:build cgo

package ibverbs

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/sendq"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

// A device holds what the links on one RDMA device share. It is their [core.Registrar].
//
// Its locks are taken in the order setupMu, pollMu, mu.
type device struct {
	name      string
	allocator core.Allocator
	verbs     *verbs.Device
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
	cqNeeded int // if every slot is filled and every request is flushed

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

func openDevice(name string, env core.Env) (*device, error) {
	opened, err := verbs.Open(name)
	if err != nil {
		return nil, core.Errorf(core.ErrUnavailable, "open %s: %w", name, err).
			Fix("this user needs to read and write /dev/infiniband/uverbs*, and a memlock limit above 0")
	}
	d := &device{name: name, allocator: env.Allocator, verbs: opened, links: map[uint32]*link{}}
	if err := d.prepare(); err != nil {
		return nil, errors.Join(err, d.close())
	}
	env.Logger.Debug("opened an RDMA device", "device", name,
		"pinned", humanize.IBytes(uint64(d.layout.reserve)), "slot", humanize.IBytes(uint64(d.layout.slotSize)),
		"receive_slots", d.layout.receiveSlots, "send_slots", d.layout.sendSlots)
	return d, nil
}

func (d *device) prepare() error {
	most := limits{send: d.verbs.MaxSendDepth, receive: d.verbs.MaxReceiveDepth, completion: d.verbs.MaxCompletions}
	if most.send < 1 || most.receive < 1 || most.completion < 2 {
		return core.Errorf(core.ErrUnavailable, "%s has no shared receive queues", d.name).
			Fix("name another device with --interface")
	}
	mem, err := d.reserve(most)
	if err != nil {
		return err
	}
	split := d.layout.receiveSlots * d.layout.slotSize
	d.sendMem, d.sendSlots = mem[split:], sendq.NewSlots(d.layout.sendSlots)

	d.cqSize, d.cqNeeded = d.layout.completions, d.layout.receiveSlots
	if d.cq, err = d.verbs.NewCQ(d.cqSize); err != nil {
		return d.refusal("create a completion queue", err)
	}
	if d.bell, err = newBell(d.cq.Fd()); err != nil {
		return d.refusal("create a descriptor to wait", err)
	}
	srq, err := d.verbs.NewSRQ(mem[:split], d.layout.slotSize, d.key)
	if err != nil {
		return d.refusal("create a shared receive queue", err)
	}
	d.receiver = newReceiver(srq, mem[:split], d.layout.slotSize)
	if err := d.receiver.postAll(); err != nil {
		return d.refusal("post receive slots", err)
	}
	if d.stopWatch, err = d.watch(); err != nil {
		return d.refusal("watch for events", err)
	}
	return nil
}

// reserve pins the slots of the largest layout that the allocator and the kernel allow.
func (d *device) reserve(most limits) (mem []byte, err error) {
	for _, d.layout = range layouts(d.allocator.PinBudget(), os.Getpagesize(), most) {
		var lease core.Lease
		if mem, lease, err = d.allocator.Reserve(d, d.layout.reserve); err == nil {
			d.lease, d.key = lease, uint32(lease.Keys().Local)
			return mem, nil
		}
	}
	return nil, err
}

// makeRoom grows the completion queue for one more link, and returns the depth
// that its send queue may have. The caller holds setupMu.
func (d *device) makeRoom() (depth int, err error) {
	most := d.verbs.MaxCompletions
	depth = d.layout.linkDepth(most - d.cqNeeded)
	if depth == 0 {
		return 0, core.Errorf(core.ErrLimit, "the completion queue of %s has its most entries, %d, and no room for another peer", d.name, most).
			Fix("spread the peers over more processes or devices")
	}
	if d.cqNeeded+depth <= d.cqSize {
		return depth, nil
	}
	size := min(max(2*d.cqSize, d.cqNeeded+depth), most)
	d.pollMu.Lock()
	defer d.pollMu.Unlock()
	if err := d.cq.Resize(size); err != nil {
		return 0, d.refusal(fmt.Sprintf("grow the completion queue to %d entries", size), err)
	}
	d.cqSize = size
	return depth, nil
}

// close frees whatever prepare made, and any link whose Connect is still under way.
func (d *device) close() (err error) {
	d.setupMu.Lock()
	defer d.setupMu.Unlock()
	for _, l := range slices.Collect(maps.Values(d.links)) {
		err = errors.Join(err, l.destroy())
	}
	if d.stopWatch != nil {
		d.stopWatch()
	}
	d.pollMu.Lock()
	d.closed = true
	d.pollMu.Unlock()
	if d.receiver != nil {
		err = errors.Join(err, d.receiver.srq.Close())
	}
	if d.bell != nil {
		err = errors.Join(err, d.bell.close())
	}
	if d.cq != nil {
		err = errors.Join(err, d.cq.Close())
	}
	if d.lease != nil {
		d.lease.Release()
	}
	d.allocator.Unpin(d)
	if err = errors.Join(err, d.verbs.Close()); err != nil {
		return fmt.Errorf("close %s: %w", d.name, err)
	}
	return nil
}

func (d *device) Name() string { return d.name }

func (d *device) Register(mem []byte) (core.Registration, error) {
	region, err := d.verbs.Register(mem)
	if err != nil {
		return nil, fmt.Errorf("register %s on %s: %w", humanize.IBytes(uint64(len(mem))), d.name, err)
	}
	return &registration{region}, nil
}

type registration struct{ verbs.Region }

func (r *registration) Keys() core.Keys {
	return core.Keys{Local: uint64(r.LocalKey), Remote: uint64(r.RemoteKey)}
}
