package main

import (
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/apps/bench/internal/launch"
	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/apps/bench/internal/publish"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/settings"
)

func (p *program) publish() *cobra.Command {
	j, changed := newJob(0, 300), 100.0
	j.memory = measure.Heap
	readers := settings.Number{Value: new(2), Least: 1, Most: kv.MaxWorkers - 1}
	cmd := p.command("publish", "Time a version from the start of its publish until all readers have it", "1g", func(ctx context.Context, sizes sizeList) error {
		switch err := sizes.check(dtype.BFloat16); {
		case err != nil:
			return err
		case j.memory == measure.CUDA:
			return settings.Usage(errors.New("this command measures host memory: give --memory pool or heap"))
		case !(changed > 0 && changed <= 100):
			return settings.Usage(errors.New("--changed is a percentage above 0, and at most 100"))
		}
		p.Config.Rank = j.rank.Value
		opts := publish.Options{Sizes: sizes, Keys: *j.keys.Value, Changed: changed, Memory: j.memory, Duration: time.Duration(p.duration)}
		out, done := p.progress("publish", len(sizes))
		defer done()
		return launch.Run(ctx, p.Config, 1+*readers.Value, *j.servers.Value, func(ctx context.Context, cfg kv.Config) error {
			return publish.Run(ctx, cfg, opts, out)
		}, launch.Serve)
	})
	cmd.Flags().Var(&readers, "readers", "how many readers to start on this host")
	cmd.Flags().Var(&j.servers, "servers", "how many servers to start on this host")
	cmd.Flags().Var(&j.keys, "keys", "how many tensors make the model")
	cmd.Flags().Float64Var(&changed, "changed", changed, "the `PERCENT` of the model's 16-bit values that each version changes")
	return j.addFlags(cmd)
}
