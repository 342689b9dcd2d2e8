package apitest

import (
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/kv"
)

// shapes are workers and servers. Each of the last two has 16 times the connections of the first.
var shapes = [][2]int{{16, 4}, {64, 16}, {256, 4}}

// wideRound takes the mean in place.
func (j *job) wideRound(tensors [][]kv.Tensor) {
	var group errgroup.Group
	for rank, w := range j.workers {
		group.Go(func() error { return w.PushPull(j.ctx, kv.Mean, tensors[rank], tensors[rank]) })
	}
	require.NoError(j.t, group.Wait())
}

// wideTensors give each connection 64 KiB. Their mean is the ramp of scale 2.
func (j *job) wideTensors(servers int) (tensors [][]kv.Tensor) {
	for rank := range j.workers {
		tensors = append(tensors, j.ramp(rank, true, servers*16<<10, 1+rank%2*2))
	}
	return tensors
}

func procField(t testing.TB, file, name string) (n int64) {
	text, err := os.ReadFile("/proc/self/" + file)
	require.NoError(t, err)
	_, rest, _ := strings.Cut(string(text), name+":")
	_, err = fmt.Sscan(rest, &n)
	require.NoError(t, err)
	return n << 10
}

// BenchmarkLargeJobs gives the cost of a connection, at both of its ends, in jobs of several sizes.
func BenchmarkLargeJobs(b *testing.B) {
	for _, provider := range []string{"shm", "tcp"} {
		for _, shape := range shapes {
			b.Run(fmt.Sprintf("%s/%dx%d", provider, shape[0], shape[1]), func(b *testing.B) {
				connections := float64(shape[0] * shape[1])
				before, began := residentMemory(b), time.Now()
				j := start(b, kv.Config{}, shape[1], slices.Repeat([]string{provider}, shape[0])...)
				joining := time.Since(began)
				tensors := j.wideTensors(shape[1])
				j.wideRound(tensors)
				for b.Loop() {
					j.wideRound(tensors)
				}
				j.requireRamp(tensors[0], 2)
				b.ReportMetric(float64(joining.Microseconds())/connections, "join-µs/conn")
				b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N)/connections, "round-µs/conn")
				b.ReportMetric(float64(residentMemory(b)-before)/1024/connections, "KiB/conn")
			})
		}
	}
}

// residentMemory counts a page once, however often it is mapped.
func residentMemory(t testing.TB) int64 {
	debug.FreeOSMemory()
	return procField(t, "smaps_rollup", "Pss")
}
