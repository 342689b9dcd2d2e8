package main

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/providers/all"
)

// serverTime starts a server whose workers are in this process. It returns a function that
// gives the server's processor time, in µs, for a round in which each worker has 64 KiB.
func serverTime(b *testing.B, provider string, count int) func() float64 {
	j := local.newJob(b, "PINION_TOKEN=test", "PINION_PROVIDER="+provider).up(count, 1)
	workers, tensors := make([]*kv.Worker, count), make([]kv.Tensor, count)
	each := func(f func(i int) error) {
		var group errgroup.Group
		for i := range workers {
			group.Go(func() error { return f(i) })
		}
		require.NoError(b, group.Wait())
	}
	each(func(i int) (err error) {
		if workers[i], err = kv.Join(b.Context(), kv.Config{Scheduler: j.addr, Token: "test", Providers: all.Providers()}); err == nil {
			tensors[i], err = workers[i].Alloc("w", dtype.Float32, 16<<10)
			clear(tensors[i].Data)
		}
		return err
	})
	b.Cleanup(func() { each(func(i int) error { return workers[i].Close() }) })
	server, rounds := j.services[len(j.services)-1].cmd.Process.Pid, 1600/count
	return func() float64 {
		before := cpuTime(b, server)
		each(func(i int) (err error) {
			for n := 0; n < rounds && err == nil; n++ {
				err = workers[i].PushPull(b.Context(), kv.Sum, tensors[i:][:1], tensors[i:][:1])
			}
			return err
		})
		return float64(cpuTime(b, server)-before) / float64(time.Microsecond) / float64(rounds)
	}
}

// BenchmarkWorkers sets a server's processor time for 160 workers beside that for 16, in turns.
func BenchmarkWorkers(b *testing.B) {
	const turns, outside = 31, 9 // of the 95% confidence interval, on each side
	for _, provider := range localProviders {
		b.Run(provider, func(b *testing.B) {
			few, many := serverTime(b, provider, 16), serverTime(b, provider, 160)
			var fews, manys, ratios []float64
			for turn := range turns {
				fews, manys = append(fews, few()), append(manys, many())
				ratios = append(ratios, manys[turn]/fews[turn])
			}
			slices.Sort(ratios)
			b.Logf("%s: %.2f ms, and %.2f ms for ten times the workers: %.1f times (%.1f to %.1f)",
				provider, median(fews)/1000, median(manys)/1000, median(ratios), ratios[outside], ratios[turns-1-outside])
		})
	}
}
