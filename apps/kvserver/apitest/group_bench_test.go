package apitest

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

	"github.com/pinion-ps/pinion/apps/kvserver/internal/collectivetest"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
)

// BenchmarkLargeGroups gives what a rank costs in groups of two sizes, all in this process. A tensor has 8 B or 1 MiB,
// and is not counted as memory. Each connection has a socket at each end, and over tcp one for each stream.
func BenchmarkLargeGroups(b *testing.B) {
	providers := []string{"shm", "tcp"}
	if devices, _ := os.ReadDir("/sys/class/infiniband"); len(devices) > 0 {
		providers = append(providers, "ibverbs")
	}
	for _, provider := range providers {
		for _, ranks := range []int{16, 160} {
			for _, size := range []int{8, 1 << 20} {
				b.Run(fmt.Sprintf("%s/ranks=%d/bytes=%d", provider, ranks, size), func(b *testing.B) { benchmarkGroup(b, provider, ranks, size) })
			}
		}
	}
}

func benchmarkGroup(b *testing.B, provider string, ranks, size int) {
	var groups []*collective.Group
	tensors := make([]kv.Tensor, ranks)
	for rank := range tensors {
		tensors[rank] = kv.Wrap("", slices.Repeat([]float32{float32(1 + rank%2*2)}, size/4))
	}
	together := func(call func(rank int) error) time.Duration {
		var group errgroup.Group
		began := time.Now()
		for rank := range ranks {
			group.Go(func() error { return call(rank) })
		}
		require.NoError(b, group.Wait())
		return time.Since(began)
	}
	mean := func(rank int) error {
		return groups[rank].AllReduce(b.Context(), collective.Mean, tensors[rank], tensors[rank])
	}
	memory, open, began := residentMemory(b), sockets(b), time.Now()
	cfg := groupConfig(provider, ranks)
	cfg.PeerTimeout = 10 * time.Minute // In the emulator, all ranks share one slow processor.
	groups = collectivetest.Start(b, cfg)
	joining := time.Since(began)
	connecting := together(mean)
	for b.Loop() {
		together(mean)
	}

	var pinned int64
	for rank, g := range groups {
		require.True(b, slices.Equal(slices.Repeat([]float32{2}, size/4), kv.Values[float32](tensors[rank])), "rank %d has a wrong mean", rank)
		pinned = max(pinned, g.Stats().Pool.PinnedPeak)
	}
	b.ReportMetric(joining.Seconds()*1000, "join-ms")
	b.ReportMetric(connecting.Seconds()*1000, "first-call-ms")
	b.ReportMetric(float64(sockets(b)-open)/float64(ranks), "sockets/rank")
	b.ReportMetric(float64(residentMemory(b)-memory)/1024/float64(ranks), "KiB/rank")
	b.ReportMetric(float64(pinned)/1024, "most-pinned-KiB")
}

func sockets(t testing.TB) (n int) {
	fds, err := filepath.Glob("/proc/self/fd/*")
	require.NoError(t, err)
	for _, fd := range fds {
		if target, _ := os.Readlink(fd); strings.HasPrefix(target, "socket:") { // It may have been closed.
			n++
		}
	}
	return n
}
