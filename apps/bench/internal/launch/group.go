package launch

import (
	"cmp"
	"context"
	"errors"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
)

// Group calls body as one of the ranks that meet at cfg.Scheduler. If there is none, it makes
// a group of cfg.Workers, in which this process is rank 0. body gets cfg with the group's pool.
func Group(ctx context.Context, cfg kv.Config, body func(context.Context, kv.Config, *collective.Group) error) (err error) {
	role, own := place(&cfg)
	if cfg.Pool, err = kv.NewPool(cfg); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cfg.Pool.Close()) }()
	var g *collective.Group
	switch {
	case !own:
		g, err = collective.Join(ctx, cfg)
	case role != "":
		g, err = collective.Accept(ctx, cfg, cfg.Scheduler)
	default:
		cfg.Listen, cfg.Rank = cmp.Or(cfg.Listen, "127.0.0.1:0"), new(0)
		g, cfg.Scheduler, err = collective.Invite(ctx, cfg)
	}
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, g.Close()) }()
	rank := func(ctx context.Context, cfg kv.Config) error {
		err := g.AwaitStart(ctx)
		if err == nil {
			err = body(ctx, cfg, g)
		}
		return err
	}
	if own && role == "" {
		return lead(ctx, cfg, cfg.Workers, 0, rank)
	}
	return rank(ctx, cfg)
}
