//go:build long

package main

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
)

const keysPerCall = 1000

// numbered gives the keys of one call, which has the number call, and tensors that hold that number.
func numbered(call, size int) (keys []string, tensors []kv.Tensor) {
	values := slices.Repeat([]int32{int32(call)}, size/4)
	for i := range keysPerCall {
		keys = append(keys, fmt.Sprint("key ", call*keysPerCall+i))
		tensors = append(tensors, kv.Wrap(keys[i], values))
	}
	return keys, tensors
}

func (j *job) pushNumbered(c *kv.Client, call, size int) error {
	_, tensors := numbered(call, size)
	return c.Push(j.deadline(), kv.Set, tensors...)
}

func (j *job) deleteNumbered(c *kv.Client, call int) {
	keys, _ := numbered(call, 4)
	require.NoError(j.t, c.Delete(j.deadline(), keys...))
}

// mebibytes reads VmRSS, which is resident memory, or VmHWM, which is its peak.
func (p *process) mebibytes(field string) (n float64) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	require.NoError(p.job.t, err)
	_, rest, _ := strings.Cut(string(text), field+":")
	_, err = fmt.Sscan(rest, &n)
	require.NoError(p.job.t, err)
	return n / 1024
}

// memoryCgroup makes a child of this process's cgroup, and gives a command that starts another in it. It is nil if that is not allowed.
func memoryCgroup(t *testing.T, limit int) []string {
	text, err := os.ReadFile("/proc/self/cgroup")
	require.NoError(t, err)
	for _, version := range [][3]string{{`(?m):memory:(.*)`, "/sys/fs/cgroup/memory", "memory.limit_in_bytes"}, {`(?m)^0::(.*)`, "/sys/fs/cgroup", "memory.max"}} {
		own := regexp.MustCompile(version[0]).FindSubmatch(text)
		if own == nil {
			continue
		}
		dir, err := os.MkdirTemp(version[1]+string(own[1]), "pinion-test")
		if err != nil {
			return nil
		}
		t.Cleanup(func() { assert.NoError(t, os.Remove(dir)) })
		if os.WriteFile(filepath.Join(dir, version[2]), fmt.Append(nil, limit), 0) != nil {
			return nil
		}
		return []string{"sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$@"`, dir}
	}
	return nil
}

func TestLargeStoreIsRefusedBelowItsMemoryLimit(t *testing.T) {
	j := storeJob(t, "PINION_DATA=data")
	if j.under = memoryCgroup(t, 256<<20); j.under == nil {
		t.Log("no cgroup can be made here, so the pool is given the limit that one would")
		j.env = append(j.env, "PINION_POOL_LIMIT=224MiB")
	}
	c, calls := j.up(1, 1).visit(), 0
	err := j.pushNumbered(c, calls, 256)
	for ; err == nil; err = j.pushNumbered(c, calls, 256) {
		calls++
	}
	require.ErrorIs(t, err, core.ErrPoolLimit)
	assert.Greater(t, calls, 100)
	for _, stop := range []func(){j.kill, j.down, j.down} {
		infos, err := c.List(j.deadline())
		require.NoError(t, err)
		assert.Equal(t, calls*keysPerCall, len(infos))
		assert.EqualValues(t, calls-1, j.count(c, fmt.Sprint("key ", calls*keysPerCall-1), 256))
		peak := j.services[0].mebibytes("VmHWM")
		t.Logf("%d keys, with at most %.0f MiB resident", len(infos), peak)
		assert.Less(t, peak, 256.0)
		stop()
		c = j.up(1, 1).visit()
	}
}

func TestLargeStoreGivesMemoryBack(t *testing.T) {
	const calls = 1_000_000 / keysPerCall
	j := storeJob(t).up(1, 1)
	c, server := j.visit(), j.services[0]
	first := server.mebibytes("VmRSS")
	for call := range calls {
		require.NoError(t, j.pushNumbered(c, call, 16))
	}
	for call := range calls {
		j.deleteNumbered(c, call)
	}
	defer func() {
		t.Logf("resident MiB: %.0f at first, %.0f at most, and %.0f at last", first, server.mebibytes("VmHWM"), server.mebibytes("VmRSS"))
	}()
	j.until("the memory to be given back", func() bool { return server.mebibytes("VmRSS") < first+32 })
}

func TestLargeStoreIsSavedInLittleMemory(t *testing.T) {
	j := storeJob(t, "PINION_DATA=data", "PINION_DURABILITY=checkpoint").up(1, 1)
	c, server := j.visit(), j.services[0]
	for call := range 300_000 / keysPerCall {
		require.NoError(t, j.pushNumbered(c, call, 256))
	}
	before := server.mebibytes("VmHWM")
	saved, err := c.Checkpoint(j.deadline())
	require.NoError(t, err)
	after := server.mebibytes("VmHWM")
	t.Logf("saving %d MiB took the most resident memory from %.0f to %.0f MiB", saved.Bytes>>20, before, after)
	assert.Greater(t, saved.Bytes, int64(300_000*256))
	assert.Less(t, after, before*1.25)
}

// diskUse counts linked files once, in MiB.
func diskUse(t *testing.T, dir string) float64 {
	seen, blocks := map[uint64]bool{}, int64(0)
	require.NoError(t, filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if errors.Is(err, fs.ErrNotExist) {
			return nil // It has just been pruned.
		} else if err != nil {
			return err
		}
		if stat := info.Sys().(*syscall.Stat_t); !seen[stat.Ino] {
			seen[stat.Ino], blocks = true, blocks+stat.Blocks
		}
		return nil
	}))
	return float64(blocks) / 2048
}

// TestLargeSoak lasts for SOAK seconds. The store keeps its size, while its keys and its clients are ever new.
func TestLargeSoak(t *testing.T) {
	const liveCalls, samples = 4, 60
	length := time.Duration(setting(t, "SOAK", 15)) * time.Second
	j := storeJob(t, "PINION_DATA=data", fmt.Sprint("PINION_CHECKPOINT_INTERVAL=", max(length/200, time.Second))).up(1, 2)
	c, series, calls := j.visit(), map[string][]float64{}, 0
	env := j.env
	j.write("in.npy", ramp("tensor", 1000, 1))
	for start, sample := time.Now(), 1; sample <= samples; sample++ {
		for more := true; more; more = time.Since(start) < length/samples*time.Duration(sample) {
			// Of these two, only the second closes its connections.
			j.env = append(slices.Clip(env), "PINION_PROVIDER="+localProviders[calls%2])
			visitors := []*process{j.client("add", 1<<20, 1), j.start("push --key visitor%d in.npy", calls)}
			require.NoError(t, j.pushNumbered(c, calls, 256))
			if calls >= liveCalls {
				j.deleteNumbered(c, calls-liveCalls)
			}
			for _, p := range visitors {
				p.succeeds()
			}
			require.NoError(t, c.Delete(j.deadline(), fmt.Sprint("visitor", calls)))
			calls++
		}
		note := func(name string, value float64) { series[name] = append(series[name], value) }
		for i, name := range []string{"the scheduler", "server 0", "server 1"} {
			descriptors, _ := resources(j.services[i].cmd.Process.Pid)
			note("descriptors of "+name, float64(descriptors))
			note("resident MiB of "+name, j.services[i].mebibytes("VmRSS"))
		}
		note("MiB on disk", diskUse(t, j.path("data")))
	}
	assert.EqualValues(t, calls, j.count(c, "count", 1<<20))
	t.Logf("%d keys and %d clients in %v", calls*(keysPerCall+1), 2*calls, length)
	for _, name := range slices.Sorted(maps.Keys(series)) {
		// The first third warms up. Logs and heaps rise and fall, so the last third's median is held against the peak before it.
		thirds := slices.Collect(slices.Chunk(series[name], samples/3))
		for _, third := range thirds {
			slices.Sort(third)
		}
		median := func(third int) float64 { return thirds[third][samples/6] }
		t.Logf("%s: medians by thirds %.1f, %.1f and %.1f; peak %.1f", name, median(0), median(1), median(2), slices.Max(series[name]))
		assert.LessOrEqual(t, median(2), slices.Max(thirds[1])*1.05+2, name)
	}
	j.down()
}
