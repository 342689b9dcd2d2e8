//go:build cgo

package ibverbs

import (
	"context"
	"errors"
	"syscall"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/ports"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
)

// probeDevice opens a device, and finds out what its queues pin. It keeps nothing pinned.
func probeDevice(ctx context.Context, name string, allocator core.Reserver) (*device, error) {
	opened, err := verbs.Open(name)
	if err != nil {
		return nil, core.Errorf(core.ErrUnavailable, "open %s: %w", name, err).
			Fix("this user needs to read and write /dev/infiniband/uverbs*, and a memlock limit above 0")
	}
	host := ports.Hardware()
	d := &device{name: name, node: host.Node(name), emulated: host.Emulated(name), allocator: allocator, verbs: opened, links: map[uint32]*link{}}
	d.copiesOnFork = verbs.CopiesOnFork()
	if d.cqs, err = opened.NewCQs(); err != nil {
		return nil, errors.Join(d.refusal("create a completion channel", err), d.close())
	}
	d.cards.QueuePairs[0] = host.Card(name).LeastPair
	charge, err := allocator.Charge(ctx, d, int64(allocator.Budget().PageSize), func() error { return d.cqs.Add(1, 0) })
	if err != nil {
		// The limit is too low to try. Whatever fails next says what is needed.
		d.cards.Charged = errors.Is(err, syscall.ENOMEM) || !d.emulated
		return d, nil
	}
	if d.cards.Charged = charge.Bytes() > 0; d.cards.Charged {
		err = d.measurePairs(ctx)
	}
	if err = errors.Join(err, charge.Release(d.cqs.RemoveLast)); err != nil {
		return nil, errors.Join(d.refusal("destroy a queue", err), d.close())
	}
	return d, nil
}

// measurePairs makes a queue pair of each depth that the budget has room for. What one pins differs tenfold among cards and drivers.
func (d *device) measurePairs(ctx context.Context) error {
	s := sizing{Budget: d.allocator.Budget()}
	for tier, depth := range depths {
		if s.cards = d.cards; depth > d.verbs.MaxDepth || tier > 0 && s.pair(tier) > s.Bytes/4 {
			break
		}
		var qp *verbs.QP
		charge, err := d.allocator.Charge(ctx, d, s.pair(tier), func() (err error) {
			qp, err = d.verbs.NewQP(d.cqs, 0, depth)
			return err
		})
		if err != nil {
			break // The estimate stands.
		}
		d.cards.QueuePairs[tier] = charge.Bytes()
		if err = charge.Release(qp.Close); err != nil {
			return err
		}
	}
	return nil
}
