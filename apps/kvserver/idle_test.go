package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/providers/all"
)

// BenchmarkIdle watches a job of 2 servers and 2 workers, for a second each iteration,
// after one round. Both workers are in this process.
func BenchmarkIdle(b *testing.B) {
	const token = "an idle job"
	for _, provider := range localProviders {
		b.Run(provider, func(b *testing.B) {
			j := local.newJob(b, "PINION_TOKEN="+token, "PINION_PROVIDER="+provider).up(2, 2)
			var workers errgroup.Group
			for range 2 {
				workers.Go(func() error {
					w, err := kv.Join(b.Context(), kv.Config{Scheduler: j.addr, Token: token, Providers: all.Providers()})
					if err != nil {
						return err
					}
					b.Cleanup(func() { require.NoError(b, w.Close()) })
					tensors := []kv.Tensor{kv.Wrap("w", make([]float32, 1<<20))}
					return w.PushPull(b.Context(), kv.Sum, tensors, tensors)
				})
			}
			require.NoError(b, workers.Wait())

			pids := []int{os.Getpid()}
			for _, p := range j.services {
				pids = append(pids, p.cmd.Process.Pid)
			}
			used := make([]time.Duration, len(pids))
			for i, pid := range pids {
				used[i] = -cpuTime(b, pid)
			}
			for b.Loop() {
				time.Sleep(time.Second)
			}
			for i, pid := range pids {
				used[i] += cpuTime(b, pid)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(100*slices.Max(used).Seconds()/b.Elapsed().Seconds(), "busiest-%core")
			b.ReportMetric(float64(max(residentBytes(b, pids[2]), residentBytes(b, pids[3])))/(1<<20), "server-MiB")
		})
	}
}

func cpuTime(b *testing.B, pid int) (total time.Duration) {
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
	require.NoError(b, err)
	require.NotEmpty(b, threads, "the kernel keeps no schedstat")
	for _, path := range threads {
		total += time.Duration(number(b, path, 0))
	}
	return total
}

func residentBytes(b *testing.B, pid int) int64 {
	return number(b, fmt.Sprintf("/proc/%d/statm", pid), 1) * int64(os.Getpagesize())
}

func number(b *testing.B, path string, field int) (n int64) {
	text, err := os.ReadFile(path)
	require.NoError(b, err)
	_, err = fmt.Sscan(strings.Fields(string(text))[field], &n)
	require.NoError(b, err)
	return n
}
