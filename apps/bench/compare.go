package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/pinion-ps/pinion/apps/bench/internal/compare"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/kv/settings"
)

var comparedSizes = map[string][]int64{
	compare.Latency:   {8, 256, 4 << 10},
	compare.Bandwidth: {64 << 10, 1 << 20, 64 << 20},
	compare.PushPull:  {1 << 20, 8 << 20, 64 << 20},
	compare.AllReduce: {8, 256, 4 << 10, 32 << 10, 256 << 10, 1 << 20, 8 << 20, 64 << 20},
}

// A choice is the value of a flag that takes some of its names.
type choice struct{ all, chosen []string }

func choose(all ...string) *choice { return &choice{all, all} }

func (c *choice) Set(text string) (err error) {
	c.chosen, err = parseList(text, func(name string) (string, error) {
		if !slices.Contains(c.all, name) {
			return "", fmt.Errorf("write any of %s", strings.Join(c.all, ", "))
		}
		return name, nil
	})
	return err
}

func (c *choice) String() string { return strings.Join(c.chosen, ",") }
func (*choice) Type() string     { return "LIST" }

func (p *program) compare() *cobra.Command {
	var sizes sizeList
	var prefixes []string
	tests, peers := choose(compare.Latency, compare.Bandwidth, compare.PushPull, compare.AllReduce), choose(compare.Peers()...)
	turns := settings.Number{Value: new(31), Least: 1, Most: 1000}
	cmd := &cobra.Command{Use: "compare", Short: "Run Pinion and each installed peer on the same work, in turns", Args: cobra.NoArgs}
	flags := cmd.Flags()
	flags.Var(tests, "test", "what to compare")
	flags.Var(&sizes, "size", "the sizes to measure (default: several for each test)")
	flags.Var(peers, "peer", "the peers, and the machine's limits, to run")
	flags.StringSliceVar(&prefixes, "prefix", nil, "also look for the peers in `DIR`/bin, as of a conda environment")
	flags.Var(&turns, "turns", "how often each takes its turn, of a twentieth of --duration")
	cmd.RunE = p.Action(func(ctx context.Context, _ []string) error {
		if p.stayIfAlone(); p.Config.Scheduler != "" {
			return settings.Usage(errors.New("compare runs on one host: leave --scheduler out"))
		}
		if slices.Contains(sizes, 0) {
			return settings.Usage(errors.New("the peers take no --size 0"))
		}
		if err := sizes.check(dtype.Float32); err != nil && (slices.Contains(tests.chosen, compare.PushPull) || slices.Contains(tests.chosen, compare.AllReduce)) {
			return err
		}
		self, err := os.Executable()
		if err != nil {
			return err
		}
		// With no list, RDMA is compared if it works here.
		providers, optional := strings.Split(flags.Lookup("provider").Value.String(), ","), ""
		if !flags.Changed("provider") {
			providers, optional = []string{"shm", "tcp", "ibverbs"}, "ibverbs"
		}
		var works []compare.Work
		for _, provider := range providers {
			for _, test := range tests.chosen {
				for _, size := range firstOf(sizes, comparedSizes[test]) {
					works = append(works, compare.Work{Test: test, Provider: provider, Bytes: size})
				}
			}
		}
		opts := compare.Options{
			Pinion: append([]string{self}, passedOn(flags)...), Peers: peers.chosen, Prefixes: prefixes,
			Turns: *turns.Value, Duration: time.Duration(p.duration) / 20,
		}
		if _, err = os.Stat("/sys/class/infiniband/" + p.Config.Interface); err == nil {
			opts.Device = p.Config.Interface
		}
		return p.runComparison(ctx, opts, works, optional)
	})
	return cmd
}

func firstOf(given, otherwise []int64) []int64 {
	if len(given) > 0 {
		return given
	}
	return otherwise
}

// passedOn lists the common flags that were given, and that say nothing of what to measure or how to print it.
func passedOn(flags *pflag.FlagSet) (args []string) {
	flags.Visit(func(f *pflag.Flag) {
		if !slices.Contains([]string{"test", "size", "peer", "prefix", "turns", "provider", "duration", "json", "format", "cpus", "metrics", "pprof"}, f.Name) {
			args = append(args, "--"+f.Name+"="+f.Value.String())
		}
	})
	return args
}

func (p *program) runComparison(ctx context.Context, opts compare.Options, works []compare.Work, optional string) (err error) {
	out, done := p.progress("compare", 0)
	defer done()
	show := out.Print
	if out.Table() {
		show = (&compare.Table{Out: out.Out}).Print
	}
	opts.Note = func(text string) { fmt.Fprintf(os.Stderr, "\rbench: %s\n", text) }
	c, err := compare.New(opts)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	for i, w := range works {
		results, err := c.Run(ctx, w)
		if err != nil && ctx.Err() == nil && w.Provider == optional && works[i-1].Provider != optional {
			opts.Note(fmt.Sprintf(`%s is left out, because it does not work here: "kvserver doctor" says why`, optional))
			return nil
		}
		for i := 0; i < len(results) && err == nil; i++ {
			err = show(results[i])
		}
		if err != nil {
			return err
		}
	}
	return nil
}
