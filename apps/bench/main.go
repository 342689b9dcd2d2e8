// Command bench measures Pinion on this machine, or in a running job.
package main

import (
	"context"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/apps/bench/internal/launch"
	"github.com/pinion-ps/pinion/apps/bench/internal/link"
	"github.com/pinion-ps/pinion/apps/bench/internal/local"
	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/settings"
	"github.com/pinion-ps/pinion/mempool"
	"github.com/pinion-ps/pinion/providers/all"
	"github.com/pinion-ps/pinion/providers/plugin"
)

const about = `bench measures Pinion, and checks the bytes that arrive. It starts its own
processes on this host. With --scheduler it is one worker of that job instead:
run it once for each worker, and rank 0 prints the results.`

const example = `  bench latency --provider shm
  bench bandwidth --provider tcp --size 64k,1m,64m --json
  bench pushpull --workers 2 --servers 2 --size 4m --keys 8
  bench allreduce --ranks 4 --size 4k,1m
  bench workload resnet50 --workers 4`

type program struct {
	*settings.Program
	duration settings.Duration
	format   measure.Format
}

func main() {
	serveAsPlugin()
	root := &cobra.Command{Use: "bench", Long: about, Example: example}
	p := &program{Program: settings.NewProgram(root, settings.Providers{BuiltIn: all.Providers(), Plugins: plugin.Load}), duration: settings.Duration(time.Second)}
	root.PersistentFlags().Var(&p.duration, "duration", "how long to measure each size, after warming up")
	p.addFormat(root)
	os.Exit(p.Main(
		p.link("latency", "Time half a round trip between two processes", "8,1k,64k,1m", false),
		p.link("bandwidth", "Time a stream into another process's own buffer", "4k,64k,1m,64m", true),
		p.pushPull(), p.allReduce(), p.exchange(), p.workload(), p.store(), p.publish(),
		p.pool(), p.reduce(), p.compare(), p.tune(), p.report(), p.conformance(),
	))
}

// command makes a command that takes --size.
func (p *program) command(name, short, defaultSizes string, body func(ctx context.Context, sizes sizeList) error) *cobra.Command {
	var sizes sizeList
	_ = sizes.Set(defaultSizes) // They are well-formed.
	cmd := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs}
	cmd.Flags().Var(&sizes, "size", "the sizes to measure")
	cmd.RunE = p.Action(func(ctx context.Context, _ []string) error {
		p.stayIfAlone()
		return body(ctx, sizes)
	})
	return cmd
}

// stayIfAlone has the only process of a launcher's allocation measure its own host.
func (p *program) stayIfAlone() {
	if launch := p.Config.Launch; p.Implied && (launch == nil || launch.Count == 1) {
		p.Config.Scheduler, p.Config.Launch = "", nil
	}
}

// worker holds the flags of a command that runs in a job.
type worker struct {
	rank   settings.Number
	memory measure.Memory
}

func (w *worker) addFlags(cmd *cobra.Command) *cobra.Command {
	w.rank.Most = kv.MaxWorkers - 1
	cmd.Flags().Var(&w.rank, "rank", "with --scheduler, this worker's rank (default: the scheduler chooses)")
	w.addMemory(cmd)
	return cmd
}

func (w *worker) addMemory(cmd *cobra.Command) {
	cmd.Flags().Var(&w.memory, "memory", "where the buffers lie: in the pool, on Go's heap, or on the GPU that --gpu names")
}

func (p *program) link(name, short, defaultSizes string, stream bool) *cobra.Command {
	var w worker
	behind := sizeList{0}
	cmd := p.command(name, short, defaultSizes, func(ctx context.Context, sizes sizeList) error {
		p.Config.Rank = w.rank.Value
		opts := link.Options{Stream: stream, Behind: slices.Max(behind), Memory: w.memory, Sizes: sizes, Duration: time.Duration(p.duration)}
		out, done := p.progress(name, len(sizes))
		defer done()
		return launch.Run(ctx, p.Config, 2, 1, func(ctx context.Context, cfg kv.Config) error { return link.Run(ctx, cfg, opts, out) }, launch.Serve)
	})
	if !stream {
		cmd.Flags().Func("behind", "time whole round trips while a transfer of this `SIZE` is under way", behind.Set)
	}
	return w.addFlags(cmd)
}

func (p *program) poolConfig() mempool.Config {
	return mempool.Config{Limit: p.Config.PoolLimit, PinBudget: p.Config.PinBudget, Logger: p.Config.Logger}
}

func (p *program) pool() *cobra.Command {
	return p.command("pool", "Time an allocation and its free, beside sync.Pool", "64,4k,1m,16m", func(ctx context.Context, sizes sizeList) error {
		out, done := p.progress("pool", len(sizes))
		defer done()
		for _, size := range sizes {
			r, err := local.Pool(ctx, p.poolConfig(), size, time.Duration(p.duration))
			if err == nil {
				err = out.Print(r)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func (p *program) reduce() *cobra.Command {
	types := typeList{dtype.Float32, dtype.Float64, dtype.Float16, dtype.BFloat16, dtype.Int32, dtype.Int64}
	inputs := settings.Number{Value: new(2), Least: 1, Most: local.MaxInputs}
	cmd := p.command("reduce", "Time the summing kernels", "8k,64m", func(ctx context.Context, sizes sizeList) error {
		if err := sizes.check(types...); err != nil {
			return err
		}
		out, done := p.progress("reduce", len(types)*len(sizes))
		defer done()
		for _, t := range types {
			for _, size := range sizes {
				r, err := local.Reduce(ctx, p.poolConfig(), t, *inputs.Value, size, time.Duration(p.duration))
				if err == nil {
					err = out.Print(r)
				}
				if err != nil {
					return err
				}
			}
		}
		return nil
	})
	cmd.Flags().Var(&types, "type", "the types to sum")
	cmd.Flags().Var(&inputs, "inputs", "how many tensors make one sum")
	return cmd
}
