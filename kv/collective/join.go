package collective

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective/internal/mesh"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/process"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Join returns the group of all ranks, once they have joined. The caller closes it.
//
// cfg.Rank is this process's rank and cfg.Workers their number, and cfg.Launch supplies whichever is not set.
// Rank 0 listens at cfg.Scheduler, and the others dial it. All need the same token.
func Join(ctx context.Context, cfg kv.Config) (*Group, error) {
	if cfg.Scheduler == "" || cfg.InEtcd() {
		return nil, core.Errorf(core.ErrInvalid, "the ranks have no address at which to meet").Fix("give the HOST:PORT at which rank 0 is to listen as the scheduler")
	}
	g, err := open(ctx, &cfg)
	if err != nil {
		return nil, err
	}
	if g.rank > 0 {
		return g.join(ctx, &cfg, mesh.Card{Addrs: []string{cfg.Scheduler}})
	}
	cfg.Listen = cmp.Or(cfg.Listen, cfg.Scheduler)
	if _, err = g.node.mesh.Host(ctx, addresses(&cfg), shares(&cfg)); err == nil {
		err = g.AwaitStart(ctx)
	}
	return g.unless(err)
}

type invitation struct {
	mesh.Card
	Token string `json:"token,omitempty"`
}

// Invite is [Join] for a rank 0 that has a way of its own to pass some text to the others, who give it to [Accept].
// It listens on a free port, and returns at once: call [Group.AwaitStart] before any other call.
//
// Unless cfg or PINION_TOKEN has a token, the text holds a new one, so whoever can read the text can join.
func Invite(ctx context.Context, cfg kv.Config) (_ *Group, text string, err error) {
	var inv invitation
	if cfg.Token == "" && !cfg.NoAuth && strings.TrimSpace(os.Getenv("PINION_TOKEN")) == "" {
		inv.Token = rand.Text()
		cfg.Token = inv.Token
	}
	if cfg.Rank = cmp.Or(cfg.Rank, new(0)); *cfg.Rank != 0 {
		return nil, "", core.Errorf(core.ErrInvalid, "rank %d cannot invite the others: rank 0 does", *cfg.Rank)
	}
	g, err := open(ctx, &cfg)
	if err != nil {
		return nil, "", err
	}
	inv.Card, err = g.node.mesh.Host(ctx, addresses(&cfg), shares(&cfg))
	encoded, _ := json.Marshal(inv) // Its types cannot fail.
	g, err = g.unless(err)
	return g, string(encoded), err
}

// Accept is [Join] for the other ranks of a group whose rank 0 has called [Invite].
func Accept(ctx context.Context, cfg kv.Config, text string) (*Group, error) {
	var inv invitation
	if json.Unmarshal([]byte(text), &inv) != nil || len(inv.Addrs) == 0 || inv.Identity == "" {
		return nil, core.Errorf(core.ErrInvalid, "this text of %d bytes is not an invitation", len(text)).Fix("pass on what rank 0 was given, unchanged")
	}
	cfg.Token = cmp.Or(inv.Token, cfg.Token)
	g, err := open(ctx, &cfg)
	if err != nil {
		return nil, err
	}
	if g.rank == 0 {
		return g.unless(core.Errorf(core.ErrInvalid, "rank 0 cannot accept an invitation: it makes it"))
	}
	return g.join(ctx, &cfg, inv.Card)
}

func addresses(cfg *kv.Config) mesh.Addresses {
	return mesh.Addresses{Listen: cfg.Listen, Advertise: cfg.Advertise, Interface: cfg.Interface}
}

func shares(cfg *kv.Config) bool {
	return slices.ContainsFunc(cfg.Providers, func(p core.Provider) bool { return p.Name() == "shm" })
}

// open completes cfg, and returns a group that has not started.
func open(ctx context.Context, cfg *kv.Config) (*Group, error) {
	if cfg.Launch != nil {
		cfg.Rank, cfg.Workers = cmp.Or(cfg.Rank, &cfg.Launch.Rank), cmp.Or(cfg.Workers, cfg.Launch.Count)
	}
	switch {
	case cfg.Rank == nil || cfg.Workers == 0:
		return nil, core.Errorf(core.ErrInvalid, "this process does not know its rank, or how many ranks there are").Fix("set rank and workers, or start it with a launcher")
	case *cfg.Rank < 0 || *cfg.Rank >= cfg.Workers || cfg.Workers > kv.MaxWorkers:
		return nil, core.Errorf(core.ErrInvalid, "there is no rank %d of %d: ranks count from 0, and there may be %d", *cfg.Rank, cfg.Workers, kv.MaxWorkers)
	}
	transport, memory, err := cfg.Complete()
	if err != nil {
		return nil, err
	}
	p, err := process.New(ctx, process.Config{Role: wire.Worker, Rank: cfg.Rank, GPU: cfg.GPU, Pool: cfg.Pool, Memory: memory, Fabric: transport})
	if err != nil {
		return nil, err
	}
	n := &node{groups: map[uint64]*Group{}, sends: map[uint64]*call{}, joinTimeout: cfg.JoinTimeout}
	n.mesh = mesh.New(p, *cfg.Rank, cfg.Workers, n)
	n.pipeline = pipeline.New(0, pipeline.Pace{Part: int64(cfg.PartSize), Depth: cfg.Depth}, p.Pool, loop.New(1, p.Node.Run), p.Node.Run)
	n.ticker.Ring, n.drained.L = n.tick, &n.mu
	p.Node.Expect(min(cfg.Workers-1, usualPeers))
	g := n.group(worldID)
	g.rank, g.members = *cfg.Rank, make([]int, cfg.Workers)
	for rank := range g.members {
		g.members[rank] = rank
	}
	if cfg.Metrics != "" {
		err = p.Watch(cfg.Monitor, cfg.Metrics, cfg.Pprof, func(context.Context, *process.Sample) {})
	}
	return g.unless(err)
}

// usualPeers is about how many a rank has in the tree of a large group. Providers size their queues for it, and take more.
const usualPeers = 32

func (g *Group) join(ctx context.Context, cfg *kv.Config, root mesh.Card) (*Group, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, cfg.JoinTimeout, kv.ErrJoinTimeout)
	defer cancel()
	err := g.node.mesh.Join(ctx, root, addresses(cfg), shares(cfg))
	if err == nil {
		err = g.AwaitStart(ctx)
	}
	return g.unless(err)
}

// AwaitStart returns when all ranks have joined a group from [Invite]. If it fails, the group can only be closed.
func (g *Group) AwaitStart(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, g.node.joinTimeout, kv.ErrJoinTimeout)
	defer cancel()
	if err := g.node.mesh.AwaitStart(ctx); err != nil {
		return err
	}
	g.node.mu.Lock()
	defer g.node.mu.Unlock()
	if g.layout == nil {
		g.layout = newLayout(g.node.mesh.Cards, g.members, g.rank)
	}
	return nil
}

// unless closes the group if there is an error.
func (g *Group) unless(err error) (*Group, error) {
	if err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}
