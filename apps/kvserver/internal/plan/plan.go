// Package plan says what each role of a job will pin, before it runs.
package plan

import (
	"cmp"
	"context"
	"errors"
	"os"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/stream"
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/mempool"
)

// A Job is what is planned for. What is left zero or nil is taken from this machine.
type Job struct {
	Workers, Servers int
	Memlock          *int64
	PageSize         int

	// Cards is how many real ones each host has.
	Cards int

	// Tensors are the sizes of those that a worker keeps in pool memory. Without
	// any, it is kvserver, which streams a file through its own buffers.
	Tensors []int64
}

// Make touches this machine's devices only to see whether they pin their queues.
func Make(ctx context.Context, cfg kv.Config, job Job) (*Report, error) {
	memlock := mempool.Memlock()
	if job.Memlock != nil {
		memlock = *job.Memlock
	}
	r := &Report{Workers: job.Workers, Servers: job.Servers, PageSize: cmp.Or(job.PageSize, os.Getpagesize()), Works: true}
	if memlock != mempool.Unlimited {
		r.Memlock = &memlock
	}
	planner := firstPlanner(cfg.Providers)
	if planner == nil {
		r.Roles = []role{{Role: "scheduler", Works: true}, {Role: "server", Works: true}, {Role: "worker", Works: true}}
		return r, nil
	}
	cards, err := r.survey(ctx, cfg, planner, job.Cards)
	if err != nil {
		return nil, err
	}
	forecast := func(name string, peers int, buffers func(pinnable int64) []int64) error {
		f, err := mempool.Plan{
			Memlock: memlock, PinBudget: cfg.PinBudget, PoolLimit: cfg.PoolLimit, PageSize: r.PageSize, Buffers: buffers,
			Footprint: func(b core.Budget) core.Footprint { return planner.Footprint(cards, b, peers) },
		}.Forecast(ctx)
		r.add(name, f)
		return err
	}
	limit := cmp.Or(cfg.PoolLimit, mempool.Unlimited)
	r.add("scheduler", mempool.Forecast{Works: true})
	if err = forecast("server", job.Workers, func(pinnable int64) []int64 {
		return []int64{cfg.ScratchSize(limit, pinnable, job.Workers)}
	}); err != nil {
		return nil, err
	}
	err = forecast("worker", job.Servers, func(pinnable int64) []int64 {
		if len(job.Tensors) > 0 {
			return job.Tensors
		}
		return stream.Buffers(limit, pinnable)
	})
	r.pinBudget = cfg.PinBudget
	return r, err
}

func firstPlanner(providers []core.Provider) core.Planner {
	for _, p := range providers {
		if planner, ok := p.(core.Planner); ok {
			return planner
		}
	}
	return nil
}

// survey takes a host without cards, such as a login node, to plan for one real card.
func (r *Report) survey(ctx context.Context, cfg kv.Config, planner core.Planner, count int) (core.Cards, error) {
	cards := core.Cards{Count: max(count, 1), Charged: true}
	if count == 0 {
		pool, err := mempool.New(mempool.Config{NUMANode: cfg.NUMANode})
		if err != nil {
			return cards, err
		}
		found, err := planner.Survey(ctx, core.Env{Allocator: pool, Logger: cfg.Logger, Network: cfg.Network})
		if r.CardsFound = err == nil; r.CardsFound {
			cards = found
		} else if errors.Is(err, core.ErrUnavailable) && cfg.Interface == "" {
			err = nil
		}
		if err = errors.Join(err, pool.Close()); err != nil {
			return cards, err
		}
	}
	r.Cards, r.QueuesCharged = cards.Count, cards.Charged
	return cards, nil
}
