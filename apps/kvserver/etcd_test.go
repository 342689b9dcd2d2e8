//go:build deploy

package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	kvetcd "github.com/pinion-ps/pinion/kv/etcd"
	"github.com/pinion-ps/pinion/providers/all"
)

// startEtcd starts a cluster of three, and has the job meet there.
func (j *job) startEtcd() (members []*process) {
	var clients, peers, cluster []string
	for i := range 3 {
		clients, peers = append(clients, vacantAddr(j.t)), append(peers, "http://"+vacantAddr(j.t))
		cluster = append(cluster, fmt.Sprint(i, "=", peers[i]))
	}
	for i := range 3 {
		members = append(members, j.program("etcd", strings.Fields(fmt.Sprintf(
			"--name %d --data-dir etcd%[1]d --listen-client-urls http://%s --advertise-client-urls http://%[2]s --listen-peer-urls %s --initial-advertise-peer-urls %[3]s --initial-cluster %s",
			i, clients[i], peers[i], strings.Join(cluster, ",")))...).launch())
	}
	j.meetAt("etcd://" + strings.Join(clients, ","))
	return members
}

func together(workers []*kv.Worker, f func(*kv.Worker) error) error {
	var group errgroup.Group
	for _, w := range workers {
		group.Go(func() error { return f(w) })
	}
	return group.Wait()
}

func TestDeployInEtcdNoProcessIsNeeded(t *testing.T) {
	j := local.newJob(t, "PINION_TOKEN=test", "PINION_PEER_TIMEOUT=18")
	etcd := j.startEtcd()
	server := func(rank int) *process { return j.start("server --rank %d --workers 2 --servers 2 --data data", rank) }
	servers := []*process{server(0), server(1)}
	j.write("in.npy", ramp("tensor", 1<<18, 1))
	j.round(each(2, "in.npy -o sum#.npy")...)
	j.holds("sum1.npy", ramp("tensor", 1<<18, 2))
	j.start("status --token-file %s", j.path("in.npy")).fails("token")

	ctx, cancel := context.WithTimeout(t.Context(), j.patience)
	defer cancel()
	workers := make([]*kv.Worker, 2)
	join := func(rank int) {
		w, err := kv.Join(ctx, kv.Config{Etcd: kvetcd.Dial, Scheduler: j.addr, Token: "test", Rank: &rank, Providers: all.Providers()})
		if workers[rank] = w; assert.NoError(t, err) {
			t.Cleanup(func() { assert.NoError(t, w.Close()) })
		}
	}
	var joining sync.WaitGroup
	joining.Go(func() { join(0) })
	join(1)
	joining.Wait()
	step := func(w *kv.Worker) error {
		sum := []int32{int32(w.Rank() + 1)}
		err := errors.Join(w.PushPull(ctx, kv.Sum, []kv.Tensor{kv.Wrap("x", sum)}, []kv.Tensor{kv.Wrap("x", sum)}), w.Barrier(ctx))
		assert.Equal(t, []int32{3}, sum)
		return err
	}
	regroup := func(w *kv.Worker) error { _, err := w.Regroup(ctx); return errors.Join(err, step(w)) }
	require.NoError(t, together(workers, step))
	require.ErrorContains(t, together(workers, func(w *kv.Worker) error { return w.CompareKeys(ctx, kv.Wrap(fmt.Sprint(w.Rank()), []int32{1}).Info) }), "differ")

	etcd[0].signal(syscall.SIGKILL)
	require.NoError(t, together(workers, step))

	// The elected server dies while one worker waits at a barrier, which the next one passes.
	j.start("push in.npy").succeeds()
	j.start("checkpoint").succeeds()
	elected := slices.IndexFunc(servers, func(p *process) bool { return strings.Contains(p.stderr.String(), "has been elected") })
	var waiting errgroup.Group
	waiting.Go(func() error { return workers[0].Barrier(ctx) })
	servers[elected].signal(syscall.SIGKILL)
	servers[elected].wait()
	require.NoError(t, errors.Join(workers[1].Barrier(ctx), waiting.Wait()))
	servers[elected] = server(elected)
	require.NoError(t, together(workers, regroup))
	_, err := workers[0].List(ctx)
	require.NoError(t, err, "nothing is rolled back")

	require.NoError(t, workers[1].Close())
	require.ErrorIs(t, workers[0].Barrier(ctx), core.ErrPeerLeft)
	join(1)
	require.NoError(t, together(workers, regroup))
	j.start("pull -o out.npy").succeeds()
	j.holds("out.npy", ramp("tensor", 1<<18, 1))
	assert.Equal(t, 2, j.status().Present)
	j.services = servers
	j.down()
}
