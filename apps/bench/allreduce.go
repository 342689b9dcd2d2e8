package main

import (
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/apps/bench/internal/launch"
	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/apps/bench/internal/round"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/settings"
)

func (p *program) allReduce() *cobra.Command {
	w := worker{memory: measure.Heap}
	ranks := settings.Number{Least: 2, Most: kv.MaxWorkers}
	var opts round.Options
	cmd := p.command("allreduce", "Time all-reduces of a float32 tensor in place, with no server", "8,4k,1m,64m", func(ctx context.Context, sizes sizeList) error {
		if err := sizes.check(dtype.Float32); err != nil {
			return err
		}
		cfg := p.Config
		switch cfg.Rank = w.rank.Value; {
		case cfg.Scheduler != "" && cfg.Rank == nil && cfg.Launch == nil:
			return settings.Usage(errors.New("with --scheduler, each rank must know its number: give --rank, or start the ranks with a launcher"))
		case ranks.Value != nil:
			cfg.Workers = *ranks.Value
		case cfg.Scheduler == "" || cfg.Launch == nil || cfg.Launch.Count == 0:
			cfg.Workers = 2
		}
		opts.Memory, opts.Duration = w.memory, time.Duration(p.duration)
		for _, size := range sizes {
			opts.Works = append(opts.Works, round.AllReduce(size))
		}
		out, done := p.progress("allreduce", len(sizes))
		defer done()
		return launch.Group(ctx, cfg, func(ctx context.Context, cfg kv.Config, g *collective.Group) error {
			return round.RunGroup(ctx, cfg, g, opts, out)
		})
	})
	cmd.Flags().Var(&ranks, "ranks", "how many ranks there are (default: the launcher's count, or 2)")
	cmd.Flags().BoolVar(&opts.HugePages, "huge-pages", false, "ask for huge pages for a tensor on the heap")
	w.addFlags(cmd).Flag("rank").Usage = "with --scheduler, this process's rank; rank 0 listens there (default: the launcher's)"
	return cmd
}
