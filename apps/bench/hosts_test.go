package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/apps/bench/internal/round"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/providers/all"
)

// inNamespaces marks the run of the test that has a network of its own.
const inNamespaces = "BENCH_TEST_IN_NAMESPACES"

// network makes two hosts. Each has a cable to this one, which routes between them.
const network = `
	mount -t tmpfs none /run; ip link set lo up; ip addr add 198.18.0.1/32 dev lo; echo 1 >/proc/sys/net/ipv4/ip_forward
	for n in 1 2; do
		ip netns add node$n; ip link add name to$n type veth peer name eth0 netns node$n
		ip addr add 198.18.$n.1/24 dev to$n; ip link set to$n up
		ip -n node$n addr add 198.18.$n.2/24 dev eth0; ip -n node$n link set lo up; ip -n node$n link set eth0 up
		ip -n node$n route add default via 198.18.$n.1
	done`

// isolated runs the test again as the root of new namespaces, and reports whether this is that run.
func isolated(t *testing.T) bool {
	if os.Getenv(inNamespaces) != "" {
		return true
	}
	path := "PATH=" + os.Getenv("PATH") + ":/usr/sbin:/sbin"
	unshare := func(words ...string) ([]byte, error) {
		cmd := exec.CommandContext(t.Context(), "unshare", append([]string{"--map-root-user", "--net", "--mount"}, words...)...)
		cmd.Env, cmd.SysProcAttr = append(os.Environ(), path, inNamespaces+"=1"), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		return cmd.CombinedOutput()
	}
	if out, err := unshare("sh", "-ec", network); err != nil {
		t.Skipf("this user cannot make a network in namespaces, for which it needs unshare, ip and veth: %v: %s", err, out)
	}
	out, err := unshare("sh", "-ec", network+`; exec "$@"`, "sh", os.Args[0], "-test.v", "-test.run", "^"+t.Name()+"$")
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
	return false
}

func TestAcrossHosts(t *testing.T) {
	if !isolated(t) {
		return
	}
	cfg := kv.Config{Token: "test", Providers: all.Providers(), Listen: "198.18.0.1:0"}
	scheduler, err := kv.StartScheduler(t.Context(), cfg, 2, 1)
	require.NoError(t, err)
	defer func() { require.NoError(t, scheduler.Close()) }()
	cfg.Scheduler = scheduler.Addr()
	ctx, stop := context.WithCancel(t.Context())
	var server errgroup.Group
	server.Go(func() error { return round.Echo(ctx, cfg) })
	defer func() { stop(); require.NoError(t, server.Wait()) }()

	ip, err := exec.LookPath("ip")
	require.NoError(t, err)
	file := tensorFile(t, "model.safetensors", dtype.Float32, dtype.BFloat16)
	for _, args := range []string{
		"latency --size 8", "bandwidth --size 1m", "pushpull --size 1m", "workload " + file, "workload embedding", "workload afd",
		"allreduce --size 1m --scheduler 198.18.1.2:7070",
	} {
		var outs [2]string
		var workers errgroup.Group
		for rank := range outs {
			workers.Go(func() (err error) {
				outs[rank], err = benchUnder(t, []string{ip, "netns", "exec", fmt.Sprint("node", rank+1)},
					fmt.Sprintf("%s --json --rank %d", args, rank), "PINION_TOKEN=test", "PINION_SCHEDULER="+cfg.Scheduler)
				return err
			})
		}
		require.NoError(t, workers.Wait(), args)
		require.Empty(t, outs[1])
		got := parse(t, outs[0])
		require.Len(t, got, 1)
		require.Equal(t, "tcp", got[0].Provider, args)
	}
	status, err := kv.Status(t.Context(), cfg)
	require.NoError(t, err)
	require.Zero(t, int64(status.Servers[0].Keys)+status.Servers[0].Rows, "the table was left behind")
}
