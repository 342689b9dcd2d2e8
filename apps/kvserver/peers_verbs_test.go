//go:build verbs

package main

import (
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/providers/ibverbs"
)

// pinnedWith runs rounds and a push of so many workers, none of which may find a receiver unready, and returns what the server's
// buffers have pinned. The workers share this process, which is root's so that each
// can have a budget of its own, as it would on its own host.
func (j *job) pinnedWith(count int) int64 {
	t := j.t
	// Hundreds of workers share one emulated CPU, so any of them may be silent for a long time.
	const patience = 10 * time.Minute
	j.env = append(j.env, "PINION_TOKEN=test", fmt.Sprint("PINION_PEER_TIMEOUT=", patience))
	j.services = []*process{j.start("scheduler --listen %s:0 --workers %d --servers 1", j.host, count)}
	j.meetAt(j.services[0].addr())
	j.services = append(j.services, j.start("server"))

	log := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	workers := make([]*kv.Worker, count)
	unready := func() int { return counter(t, "rxe0", "send_rnr_err") + counter(t, "rxe1", "send_rnr_err") }
	before := unready()
	all := func(do func(i int) error) {
		var group errgroup.Group
		for i := range workers {
			group.Go(func() error { return do(i) })
		}
		require.NoError(t, group.Wait())
	}
	all(func(i int) (err error) {
		workers[i], err = kv.Join(t.Context(), kv.Config{
			TLS:       &fabric.TLS{Off: true},
			Scheduler: j.addr, Token: "test", Providers: []core.Provider{ibverbs.New()}, PinBudget: 1 << 20, Logger: log,
			PeerTimeout: patience, JoinTimeout: patience,
		})
		return err
	})
	all(func(i int) error {
		values := make([]int32, 2<<10+1) // too long to go inside a message
		values[0], values[len(values)-1] = 1, int32(workers[i].Rank())
		tensors := []kv.Tensor{kv.Wrap("w", values)}
		if err := workers[i].PushPull(t.Context(), kv.Sum, tensors, tensors); err != nil {
			return err
		}
		assert.Equal(t, [2]int{count, count * (count - 1) / 2}, [2]int{int(values[0]), int(values[len(values)-1])})
		return workers[i].Push(t.Context(), kv.Add, kv.Wrap(fmt.Sprint("key ", i), values))
	})
	all(func(i int) error {
		var small []kv.Tensor
		for key := range min(1024/count, 32) {
			small = append(small, kv.Wrap(fmt.Sprint("small ", key), slices.Repeat([]int32{1}, 1<<10)))
		}
		err := workers[i].PushPull(t.Context(), kv.Sum, small, small)
		assert.Equal(t, kv.Wrap("small 0", slices.Repeat([]int32{int32(count)}, 1<<10)), small[0])
		return err
	})
	assert.Equal(t, before, unready())
	server := j.status().Servers[0]
	assert.Equal(t, map[string]int{"ibverbs": count}, server.Workers)
	assert.Zero(t, j.services[0].vmPin(), "the scheduler's")
	t.Logf("%d peers: %d bytes pinned at the peak, of which %d in queues", count, server.PinnedPeak, server.Queues)
	all(func(i int) error {
		assert.Zero(t, workers[i].Stats().Transport.Moves, "no link may fail under the load")
		return workers[i].Close()
	})
	j.down()
	return server.PinnedPeak - server.Queues
}

// With no limit, a server takes 512 KiB of scratch memory for each worker, and pins it on both devices.
func manyPeers(t *testing.T, env []string, limit any) {
	with := func(peers int) int64 { return verbsJob(t, env...).memlock(limit).pinnedWith(peers) }
	most := 2 * with(2)
	if limit == "unlimited" {
		most += 2 * 256 * 512 << 10
	}
	assert.LessOrEqual(t, with(256), most)
}

func TestVerbsAsRootManyPeersPinNoMoreBuffers(t *testing.T) { manyPeers(t, cards[1].env, 8<<20) }

func TestVerbsAsRootFanInFindsTheServerReady(t *testing.T) {
	assert.LessOrEqual(t, verbsJob(t).memlock(8<<20).pinnedWith(32), int64(8<<20))
}

func TestVerbsJobShapes(t *testing.T) {
	const size = 2 << 20
	for _, shape := range [][2]int{{4, 4}, {6, 2}} {
		t.Run(fmt.Sprintf("%d by %d, all 8 ranks on a node with two cards", shape[0], shape[1]), func(t *testing.T) {
			verbsJob(t, onlyVerbs).denseRound(shape[0], shape[1], size)
		})
		t.Run(fmt.Sprintf("%d by %d, across the link", shape[0], shape[1]), func(t *testing.T) {
			j := verbsJob(t, onlyVerbs, "PINION_INTERFACE=rxe0").up(shape[0], shape[1])
			j.dense(size)
			for rank := range j.round(each(shape[0], "--interface rxe1 in.npy -o sum#.npy")...) {
				j.holdsDense(fmt.Sprintf("sum%d.npy", rank), size, int32(shape[0]))
			}
			j.down()
		})
	}
}
