//go:build verbs

package main

import (
	"bytes"
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
	"github.com/pinion-ps/pinion/providers/plugin"
)

func verbsPluginDir(t *testing.T) string {
	return pluginDir(t, filepath.Join(binDir, "bench"), "ibverbs")
}

func verbsPlugin(t *testing.T) []core.Provider {
	providers, err := plugin.Load(nil, verbsPluginDir(t), "")
	require.NoError(t, err)
	return providers
}

// verbsPluginJob has ibverbs as a plugin. Each process may pin 8 MiB.
func verbsPluginJob(t *testing.T, env ...string) *job {
	return verbsJob(t, append(env, "PINION_PLUGIN_DIR="+verbsPluginDir(t))...)
}

// plugin is the only one of a process.
func (p *process) plugin() *process {
	pids := children(p.cmd.Process.Pid)
	require.Len(p.job.t, pids, 1)
	found, err := os.FindProcess(pids[0])
	require.NoError(p.job.t, err)
	return &process{job: p.job, cmd: &exec.Cmd{Process: found}}
}

// The client is this process, and its plugin and the server's do all the pinning.
func TestVerbsAPluginHasBudgetEvictionAndStaging(t *testing.T) {
	const limit = 8 << 20
	j := verbsPluginJob(t, append(card("CARD_PAGE=4096"), "PINION_TOKEN=test")...).up(1, 1)
	c, err := kv.Visit(t.Context(), kv.Config{Scheduler: j.addr, Token: "test", TLS: &fabric.TLS{Off: true}, Providers: verbsPlugin(t)})
	require.NoError(t, err)
	defer func() { assert.NoError(t, c.Close()) }()
	push := func(key string, size int64) kv.Tensor {
		tensor, err := c.Alloc(key, dtype.Int32, size/4)
		require.NoError(t, err)
		_, _ = rand.Read(tensor.Data)
		require.NoError(t, c.Push(t.Context(), kv.Set, tensor))
		return tensor
	}

	large := push("large", 2*limit)
	assert.Equal(t, int64(2*limit), c.Stats().Transport.Streamed, "what does not fit the budget is staged")
	j.until("new tensors to evict old ones", func() bool {
		push("small", 2<<20)
		return c.Stats().Pool.Evictions > 0
	})
	moved := c.Stats().Transport
	assert.Positive(t, moved.Direct, "what fits is not copied")
	pulled := kv.Wrap("large", make([]int32, 2*limit/4))
	require.NoError(t, c.Pull(t.Context(), pulled))
	assert.True(t, bytes.Equal(large.Data, pulled.Data))
	pool := c.Stats().Pool
	assert.LessOrEqual(t, pool.PinnedPeak, int64(limit))
	assert.Zero(t, pool.Refusals, "the kernel refused what the budget allowed")
	t.Logf("%d bytes direct and %d staged; %d pinned at most; %d evictions", moved.Direct, moved.Streamed, pool.PinnedPeak, pool.Evictions)

	server := j.services[0]
	j.until("the server's count to be the kernel's for its plugin", func() bool {
		s := j.status().Servers[0]
		assert.Positive(t, s.Queues)
		assert.LessOrEqual(t, s.PinnedPeak, int64(limit))
		return s.Pinned == server.plugin().vmPin()
	})
	assert.Zero(t, server.vmPin())
}

func TestVerbsAPluginIsKilledAndItsBudgetComesBack(t *testing.T) {
	const size = 32 << 20
	j := verbsPluginJob(t, "PINION_PROVIDER=ibverbs,tcp")
	j.dense(size)
	server := j.up(1, 1).services[0]
	linkedIn := j.start("pushpull --json --plugin-dir %s in.npy -o sum.npy", t.TempDir())
	linkedIn.watch("the transfer", func() bool { return linkedIn.read() > size/2 })
	server.plugin().signal(syscall.SIGKILL)
	assert.Contains(t, linkedIn.succeeds(), `"providers":["tcp"]`)
	j.holdsDense("sum.npy", size, 1)
	server.logs("was ended by SIGKILL")
	j.until("the budget to come back", func() bool { return j.status().Servers[0].Pinned == 0 })
	assert.Positive(t, j.status().Servers[0].PinnedPeak)
	j.down()
}
