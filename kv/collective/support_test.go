package collective

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/pinion-ps/pinion/kv"
)

// This module names no provider, so these tests go over TCP. Those of apps/kvserver cover the others.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A world is all ranks of a job, in this process.
type world struct {
	ctx    context.Context
	groups []*Group
}

// each runs f for so many ranks at once.
func each(ranks int, f func(rank int) error) []error {
	errs := make([]error, ranks)
	var all sync.WaitGroup
	for rank := range ranks {
		all.Go(func() { errs[rank] = f(rank) })
	}
	all.Wait()
	return errs
}

func (w *world) each(f func(g *Group) error) []error {
	return each(len(w.groups), func(rank int) error { return f(w.groups[rank]) })
}

func (w *world) must(t require.TestingT, f func(g *Group) error) {
	for rank, err := range w.each(f) {
		require.NoError(t, err, "rank %d", rank)
	}
}

func start(t *testing.T, ranks int, cfg kv.Config) *world {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	t.Cleanup(cancel)
	w := &world{ctx, make([]*Group, ranks)}
	cfg.Workers, cfg.Listen = ranks, "127.0.0.1:0"
	first, invitation, err := Invite(ctx, cfg)
	require.NoError(t, err)
	errs := each(ranks, func(rank int) (err error) {
		if own := cfg; rank > 0 {
			own.Rank, own.Listen = &rank, ""
			w.groups[rank], err = Accept(ctx, own, invitation)
			return err
		}
		w.groups[0] = first
		return first.AwaitStart(ctx)
	})
	for rank, err := range errs {
		require.NoError(t, err)
		t.Cleanup(func() {
			require.NoError(t, w.groups[rank].Close())
			pool := w.groups[rank].Stats().Pool
			require.Zero(t, pool.Slabs.InUse+pool.Extents.InUse, "rank %d has kept pool memory", rank)
		})
	}
	return w
}

// place has the ranks take themselves to be on the hosts that the letters name. With shares, they stage as they do on shared memory.
func (w *world) place(hosts string, shares bool) *world {
	for _, g := range w.groups {
		cards := append(g.node.mesh.Cards[:0:0], g.node.mesh.Cards...)
		for rank := range cards {
			cards[rank].Host, cards[rank].Shares = fmt.Sprint(hosts[rank]), shares
		}
		g.layout = newLayout(cards, g.members, g.rank)
	}
	return w
}

func floats(values ...float32) kv.Tensor { return kv.Wrap("", values) }

func only(t kv.Tensor) []kv.Tensor { return []kv.Tensor{t} }
