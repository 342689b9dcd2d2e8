//go:build cgo

package ibverbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/slots"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

// maxPatience is about as long as a queue pair can go on sending a packet again, with a timeout that is short enough for one that was lost.
const maxPatience = 4 * time.Second

// A device holds what the links on one RDMA device share. It is their [core.Registrar].
//
// Its locks are taken in the order setupMu, pollMu, mu, and after the allocator's.
type device struct {
	name                   string
	node                   int
	allocator              core.Reserver
	verbs                  *verbs.Device
	emulated, copiesOnFork bool
	cards                  core.Cards    // what its queues pin
	least                  atomic.Int64  // see [core.Device]
	patience               time.Duration // with a port that is down
	seed                   int           // spreads the processes of a host over its interrupts
	users                  int           // links, and those being made; under the endpoint's mu
	layout                 layout
	keys                   core.Keys // of the large slots
	sendMem, receiveMem    []byte
	cqs                    *verbs.CQs // changed with setupMu and pollMu
	bell                   *bell
	stopWatch              func()
	failure                failure

	// setupMu orders the making and destroying of queue pairs, which is slow, and
	// so keeps a number from being reused while its completions are still queued.
	setupMu   sync.Mutex
	room      []int         // that is left in each completion queue, if every request is flushed
	charges   []core.Charge // of those
	leases    []core.Lease  // on the slots and mailboxes
	mailboxes mailboxes

	// pollMu is held from polling a completion until its link has it. So a caller
	// that finds the queue empty has missed nothing that another one took.
	pollMu      sync.Mutex
	completions [64]verbs.Completion
	closed      bool // written under setupMu too

	// mu is never held across a poll, so a spinning reader does not slow a writer.
	mu                      sync.Mutex
	links                   map[uint32]*link // by the number of the queue pair
	last                    *link            // of those, the one that the last completion was for, or nil
	sendSlots, receiveSlots *slots.Pool
	poster
}

// openDevice is told how many others are open.
func openDevice(ctx context.Context, name string, env core.Env, s sizing, others, seed int) (*device, error) {
	d, err := probeDevice(ctx, name, env.Allocator)
	if err != nil {
		return nil, err
	}
	d.seed, d.patience = seed, min(cmp.Or(env.PeerTimeout/8, maxPatience), maxPatience)
	if err := d.prepare(ctx, d.fit(s), others); err != nil {
		return nil, errors.Join(err, d.close())
	}
	env.Logger.Debug("opened an RDMA device", "device", name,
		"pinned", humanize.IBytes(uint64(d.layout.reserve)), "slot", humanize.IBytes(uint64(d.layout.slotSize)),
		"receive_slots", d.layout.receiveSlots, "send_slots", d.layout.sendSlots, "queues_pinned", d.cards.Charged)
	return d, nil
}

// fit completes a sizing with what is known of this device.
func (d *device) fit(s sizing) sizing {
	v := d.verbs
	s.most = limits{v.MaxDepth, v.MaxCompletions, int(min(v.MaxRegion, int64(noLimits.region)))}
	s.cards.Charged, s.cards.QueuePairs = d.cards.Charged, d.cards.QueuePairs
	d.least.Store(s.least())
	return s
}

func (d *device) prepare(ctx context.Context, s sizing, others int) (err error) {
	if s.most.depth < depths[0] || s.most.completion < 2*min(s.most.depth, depths[len(depths)-1]) || d.verbs.MaxReads < 1 {
		return core.Errorf(core.ErrUnavailable, "%s has queues that are too short, or cannot read", d.name).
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
	if d.bell, err = newBell(d.cqs.Fd()); err != nil {
		return d.refusal("create a descriptor to wait", err)
	}
	d.refused = d.failPost
	if d.stopWatch, err = d.watch(); err != nil {
		return d.refusal("watch for events", err)
	}
	return nil
}

// makeQueues pins the slots of d.layout, and makes the first completion queue.
func (d *device) makeQueues(ctx context.Context, s sizing) error {
	l := d.layout
	mem, lease, err := d.allocator.Reserve(ctx, d, l.reserve)
	if err != nil {
		return err
	}
	d.leases, d.keys = append(d.leases, lease), lease.Keys()
	d.receiveMem, d.receiveSlots, mem = mem[:l.receiveSlots*l.slotSize], slots.NewPool(l.receiveSlots), mem[l.receiveSlots*l.slotSize:]
	d.sendMem, d.sendSlots, mem = mem[:l.sendSlots*l.slotSize], slots.NewPool(l.sendSlots), mem[l.sendSlots*l.slotSize:]
	d.mailboxes.put(mailbox{mem, uint32(d.keys.Local)})
	return d.addCQ(ctx, l.completions, s.completionQueue(l.completions)+s.pages(doorbell))
}

// addCQ is given an estimate of what it pins.
func (d *device) addCQ(ctx context.Context, entries int, bytes int64) error {
	c, err := d.charge(ctx, "create a completion queue", bytes, func() error {
		d.setupMu.Lock()
		defer d.setupMu.Unlock()
		d.pollMu.Lock()
		defer d.pollMu.Unlock()
		if d.closed {
			return errEndpointClosed
		}
		err := d.cqs.Add(entries, d.seed)
		if err == nil {
			d.room = append(d.room, entries)
			err = d.cqs.Arm() // The caller may be asleep, and have armed only the others.
		}
		return err
	})
	if err == nil {
		d.setupMu.Lock()
		defer d.setupMu.Unlock()
		d.charges = append(d.charges, c)
	}
	return err
}

func (d *device) freeQueues() (err error) {
	// The first charge's call frees every queue.
	destroy := func() (err error) {
		for ; len(d.room) > 0; d.room = d.room[1:] {
			err = errors.Join(err, d.cqs.RemoveLast())
		}
		return err
	}
	for _, c := range d.charges {
		err = errors.Join(err, c.Release(destroy))
	}
	for _, lease := range d.leases {
		lease.Release()
	}
	d.charges, d.leases, d.mailboxes = nil, nil, nil
	return errors.Join(err, destroy())
}

// charge calls create, which makes a queue of about n bytes. The caller holds no lock.
func (d *device) charge(ctx context.Context, action string, n int64, create func() error) (c core.Charge, err error) {
	if d.cards.Charged {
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

// takeRoom takes n entries of a completion queue, adding one if need be, and says which.
func (d *device) takeRoom(ctx context.Context, s sizing, n int) (cq int, err error) {
	for {
		d.setupMu.Lock()
		count := len(d.room)
		if cq = slices.IndexFunc(d.room, func(room int) bool { return room >= n }); cq >= 0 {
			d.room[cq] -= n
		}
		d.setupMu.Unlock()
		if cq >= 0 {
			return cq, nil
		}
		// Each is as long as all before it, so that few must be polled, unless the budget has no room for that.
		least := min(ceilPowerOfTwo(n+1)-1, s.most.completion)
		for entries := max(min((d.layout.completions+1)<<min(count-1, 16)-1, s.most.completion), least); ; entries = least {
			if err = d.addCQ(ctx, entries, s.completionQueue(entries)); entries == least || !errors.Is(err, core.ErrPinLimit) {
				break
			}
		}
		if err != nil {
			return 0, err
		}
	}
}

// takeMailbox pins more memory if the peers are more than were expected.
func (d *device) takeMailbox(ctx context.Context, s sizing, size int) (mailbox, error) {
	for {
		d.setupMu.Lock()
		b, ok := d.mailboxes.take(size)
		d.setupMu.Unlock()
		if ok {
			return b, nil
		}
		mem, lease, err := d.allocator.Reserve(ctx, d, int(s.pages(max(size, d.layout.reserve/8))))
		if err != nil {
			return b, err
		}
		d.setupMu.Lock()
		d.leases = append(d.leases, lease)
		d.mailboxes.put(mailbox{mem, uint32(lease.Keys().Local)})
		d.setupMu.Unlock()
	}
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
	if err = errors.Join(err, d.freeQueues()); d.cqs != nil {
		err = errors.Join(err, d.cqs.Close())
	}
	d.allocator.Unpin(d)
	if err = errors.Join(err, d.verbs.Close()); err != nil {
		return fmt.Errorf("close %s: %w", d.name, err)
	}
	return nil
}
