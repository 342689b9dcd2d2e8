package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/apps/bench/internal/progress"
	"github.com/pinion-ps/pinion/apps/bench/internal/round"
	"github.com/pinion-ps/pinion/apps/bench/internal/tune"
	"github.com/pinion-ps/pinion/kv/settings"
)

const aboutTune = `Find the settings under which a job is fastest on this host.

The job is push-pull of --keys tensors of each --size, or a workload or tensor
file as for "bench workload". It is run with other values of --part-size,
--streams, --eager-limit, --spin-time, --depth and --pin-budget, in turns with
the default. A value is kept only if fresh turns show a gain beyond the noise.
A setting that you give stays as it is. One run lasts --duration (here 200ms).`

// trialDuration is short, because runs differ from each other more than the batches of one do.
const trialDuration = 200 * time.Millisecond

// tuning holds the flags of tune.
type tuning struct {
	*job
	cmd       *cobra.Command
	sizes     sizeList
	timeLimit settings.Duration
	output    string
}

func (p *program) tune() *cobra.Command {
	cmd := &cobra.Command{
		Use: "tune [NAME|FILE]", Short: "Find the fastest settings for a job, and write them for --config", Long: aboutTune, Args: workloadArgs(true),
		Example: "  bench tune --workers 4 --size 1m --keys 16 -o tuned.toml\n  bench tune model.safetensors --provider tcp --time-limit 5m -o tuned.toml",
	}
	t := &tuning{job: newJob(2, 1), cmd: cmd, sizes: sizeList{1 << 20}, timeLimit: settings.Duration(3 * time.Minute)}
	t.addSize(cmd)
	t.addKeys(cmd)
	t.addMemory(cmd)
	cmd.Flags().Var(&t.sizes, "size", "the sizes of the tensors, which count alike")
	cmd.Flags().Var(&t.timeLimit, "time-limit", "the longest that tuning may take")
	cmd.Flags().StringVarP(&t.output, "output", "o", "", "write the settings to `FILE`")
	cmd.RunE = p.Action(func(ctx context.Context, args []string) error {
		if p.Implied {
			p.Config.Scheduler, p.Config.Launch = "", nil
		}
		if p.Config.Scheduler != "" {
			return settings.Usage(errors.New("tune starts its own servers, to change their settings: leave --scheduler out, and name the job's --provider"))
		}
		if !cmd.Flags().Changed("duration") {
			p.duration = settings.Duration(trialDuration)
		}
		works, what, err := t.works(p, args)
		if err != nil {
			return err
		}
		out := p.printer()
		if tune.InTrial() {
			out.Format = measure.JSON
			return p.runJob(ctx, t.job, works, out)
		}
		if !out.Table() && out.Format != measure.JSON {
			return settings.Usage(errors.New("tune prints a table or JSON: leave --format out"))
		}
		return t.search(ctx, works, what, out.Table())
	})
	return cmd
}

// works gives the job, and some words for it.
func (t *tuning) works(p *program, args []string) (works []round.Work, what string, err error) {
	switch {
	case len(args) == 0:
		works, err = t.sized(t.sizes, round.PushPull)
		what = fmt.Sprintf("size %v, keys %v", &t.sizes, &t.keys)
	case t.cmd.Flags().Changed("size") || t.cmd.Flags().Changed("keys"):
		err = settings.Usage(fmt.Errorf("%q has its own tensors: leave --size and --keys out", args[0]))
	default:
		works, err = p.named(args[0], t.job)
		what = args[0]
	}
	if err == nil && slices.ContainsFunc(works, func(w round.Work) bool { return slices.Max(w.Sizes()) == 0 }) {
		err = settings.Usage(errors.New("empty tensors have no speed to tune: give some bytes"))
	}
	return works, fmt.Sprintf("%s, workers %v, servers %v", what, &t.workers, &t.servers), err
}

func (t *tuning) given(name string) string {
	if f := t.cmd.Flags().Lookup(name); f.Changed {
		return f.Value.String()
	}
	return ""
}

func (t *tuning) search(ctx context.Context, works []round.Work, what string, table bool) error {
	file, err := createOutput(t.output)
	if err != nil {
		return err
	}
	defer file.discard()
	job := tune.Job{Rounds: !works[0].Exchanges() && !works[0].Table(), Given: t.given}
	for _, w := range works {
		job.Calls = append(job.Calls, w.Sizes())
	}
	meter := progress.Start("tune", 0)
	defer meter.Close()
	out := meter.Steps(os.Stdout)
	search := tune.Search{
		Measure: tune.Trial, TimeLimit: time.Duration(t.timeLimit),
		Plan: func(defaults []measure.Result) []tune.Setting {
			what += ", on " + defaults[0].Provider
			return job.Plan(defaults)
		},
		Trying: func(setting, value string) { meter.Describe(fmt.Sprintf("tune: trying %s %s", setting, value)) },
		Decided: func(d tune.Decision) error {
			if !table {
				return json.NewEncoder(out).Encode(d)
			}
			_, err := fmt.Fprintln(out, d)
			return err
		},
	}
	decisions, err := search.Run(ctx)
	if err != nil {
		return err
	}
	return file.commit(tune.File(what, decisions))
}
