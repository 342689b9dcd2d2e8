package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// storeJob is a job that the test's own process can visit.
func storeJob(t *testing.T, env ...string) *job {
	return local.newJob(t, append(env, "PINION_TOKEN="+testToken)...)
}

// inParallel runs a subtest for each name. They mostly wait.
func inParallel(t *testing.T, names []string, test func(t *testing.T, name string)) {
	t.Parallel()
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, name)
		})
	}
}

var durabilities = []string{"log", "checkpoint"}

// midCall returns at some point of a client's second call, or of a later one.
func (p *process) midCall() {
	p.watch("a call", func() bool { return p.calls() > 0 })
	time.Sleep(rand.N(50 * time.Millisecond))
}

func TestAClientThatEndsInAPushLeavesAllOrNothing(t *testing.T) {
	const size = 32 << 20
	inParallel(t, localProviders, func(t *testing.T, provider string) {
		j := storeJob(t, "PINION_PROVIDER="+provider).up(1, 2)
		c, total := j.visit(), int32(0)
		for _, s := range []syscall.Signal{syscall.SIGKILL, syscall.SIGINT} {
			p := j.client("add", size, -1)
			p.midCall()
			p.signal(s)
			p.wait()
			allowed := []int32{total + p.calls()}
			if s == syscall.SIGKILL || strings.Contains(p.stdout.String(), "unknown") {
				allowed = append(allowed, allowed[0]+1)
			}
			total = j.count(c, "count", size)
			assert.Contains(t, allowed, total, s)
		}
	})
}

func TestAFileThatIsKilledHalfWayChangesNothing(t *testing.T) {
	const size = 128 << 20
	j := storeJob(t, "PINION_DATA=data").up(1, 2)
	j.write("in.safetensors", ramp("a", 3, 1), tensor{"b", dtype.Int32, []int64{size / 4}, make([]byte, size)})
	c := j.visit()
	require.NoError(t, c.Push(j.deadline(), kv.Set, filled("a", 12, 7)))
	push := j.start("push in.safetensors")
	push.underWay()
	push.signal(syscall.SIGKILL)
	require.Equal(t, -1, push.wait(), "the push ended before it was killed")
	assert.EqualValues(t, 7, j.count(c, "a", 12))
	_, err := c.Stat(j.deadline(), "b")
	assert.ErrorIs(t, err, kv.ErrUnknownKey)
}

func TestAPushOutlivesAnyEndOfItsServers(t *testing.T) {
	j := storeJob(t, "PINION_DATA=data").up(1, 2)
	c := j.visit()
	for i, signals := range [][]syscall.Signal{{syscall.SIGKILL}, {syscall.SIGTERM, syscall.SIGTERM}, {syscall.SIGHUP}} {
		require.NoError(t, c.Push(j.deadline(), kv.Add, filled("count", 4<<20, 1)))
		server := j.services[2]
		server.signal(signals[0])
		for _, s := range signals[1:] {
			time.Sleep(time.Millisecond)     // Two at once would arrive as one.
			_ = server.cmd.Process.Signal(s) // It may have exited.
		}
		if status := server.wait(); signals[0] == syscall.SIGHUP {
			assert.Zero(t, status)
		}
		j.services[2] = j.start("server --rank 1")
		j.services[2].addr()
		assert.EqualValues(t, i+1, j.count(c, "count", 4<<20), signals)
	}
	j.kill()
	assert.EqualValues(t, 3, j.count(j.up(1, 3).visit(), "count", 4<<20))
}

// stopsWithACheckpoint checks that SIGTERM saves the key "count", of 1 MiB, and returns its value.
func (j *job) stopsWithACheckpoint() (value int32) {
	j.down()
	readCheckpoint(j.t, j.path("data/checkpoint-00000001"), func(c *kv.Client) { value = j.count(c, "count", 1<<20) })
	return value
}

func TestClientsCannotSpoilTheLastCheckpoint(t *testing.T) {
	inParallel(t, durabilities, func(t *testing.T, durability string) {
		start := func(t *testing.T, under ...string) *job {
			j := storeJob(t, "PINION_DATA=data", "PINION_DURABILITY="+durability, "PINION_PROVIDER=tcp", "PINION_PEER_TIMEOUT=1h")
			j.under = under
			j.up(1, 1).under = nil
			j.client("add", 1<<20, 1).succeeds()
			return j
		}
		t.Run("that never close", func(t *testing.T) {
			j := start(t)
			for range 4 {
				j.client("pull", 1<<20, 1).succeeds()
			}
			assert.EqualValues(t, 1, j.stopsWithACheckpoint())
		})
		t.Run("that use up the descriptors", func(t *testing.T) {
			j := start(t, "prlimit", "--nofile=64")
			clients := 0
			j.services[0].watch("its descriptors ran out", func() bool {
				if clients++; clients <= 64 { // Each takes one at least.
					j.client("wait", 4, 1)
				}
				return strings.Contains(j.services[0].stderr.String(), "too many open files")
			})
			assert.EqualValues(t, 1, j.stopsWithACheckpoint())
		})
		t.Run("that are stopped", func(t *testing.T) {
			j := start(t)
			p := j.client("add", 1<<20, -1)
			p.midCall()
			p.signal(syscall.SIGSTOP)
			assert.Contains(t, []int32{1, 2}, j.stopsWithACheckpoint()-p.calls())
		})
	})
}

// The stopped clients are never resumed, so the others can go on only by the servers' giving them up.
func TestAStoppedReaderOrWriterHoldsNobodyForGood(t *testing.T) {
	const size = 4 << 20
	inParallel(t, []string{"add", "pull"}, func(t *testing.T, op string) {
		j := storeJob(t).impatient().up(1, 2)
		c := j.visit()
		require.NoError(t, c.Push(j.deadline(), kv.Set, filled("count", size, 0)))
		for range 3 {
			p := j.client(op, size, -1)
			p.midCall()
			p.signal(syscall.SIGSTOP)
			start := time.Now()
			require.NoError(t, c.Push(j.deadline(), kv.Add, filled("count", size, 1)))
			j.count(c, "count", size)
			t.Log("a push and a pull took", time.Since(start))
		}
	})
}

// A server on the same host reads pool memory where it lies, and may get to it long after the call was cancelled.
func TestABufferIsNotStoredAfterItsPushHasReturned(t *testing.T) {
	const size = 8 << 20
	j := storeJob(t, "PINION_PROVIDER=shm").up(1, 2)
	c, stored := j.visit(), int32(0)
	require.NoError(t, c.Push(j.deadline(), kv.Set, filled("count", size, 0)))
	for i := range int32(12) {
		ours := filled("count", size, i+1)
		buffer, err := c.Alloc("count", ours.DType, size/4)
		require.NoError(t, err)
		copy(buffer.Data, ours.Data)
		slow, overwrite := j.services[1+i/4%2], filled("", size, -1)
		if i%4 == 0 {
			slow.signal(syscall.SIGSTOP)
		}
		ctx, cancel := context.WithTimeout(t.Context(), rand.N(5*time.Millisecond))
		err = c.Push(ctx, kv.Set, buffer)
		cancel()
		copy(buffer.Data, overwrite.Data)
		slow.signal(syscall.SIGCONT)
		allowed := []int32{i + 1}
		if errors.Is(err, kv.ErrPartial) {
			allowed = append(allowed, stored)
		} else if err != nil {
			require.ErrorIs(t, err, context.DeadlineExceeded)
			allowed[0] = stored
		}
		stored = j.count(c, "count", size)
		require.Contains(t, allowed, stored, "after %v", err)
		require.NoError(t, buffer.Free())
	}
}

func TestAServerWithoutDataCanBeReplaced(t *testing.T) {
	const size = 1 << 20
	j := storeJob(t).up(1, 2)
	c, ctx, table := j.visit(), j.deadline(), kv.Table{Key: "rows", Width: 1}
	ids, rows := counterRows, make([]float32, len(counterRows))
	require.NoError(t, c.Push(ctx, kv.Set, filled("set", size, 1), filled("deleted", size, 1)))
	require.NoError(t, c.PushRows(ctx, table, kv.Set, ids, rows))
	j.services[2].signal(syscall.SIGKILL)
	j.services[2].wait()
	j.services[2] = j.start("server --rank 1")
	j.services[2].addr()

	j.until("the client to reach it", func() bool { return !errors.Is(c.Pull(ctx, filled("set", size, 0)), core.ErrPeerLost) })
	assert.ErrorIs(t, c.Pull(ctx, filled("set", size, 0)), kv.ErrLost)
	assert.ErrorIs(t, c.Push(ctx, kv.Add, filled("set", size, 1)), kv.ErrLost)
	assert.ErrorIs(t, c.PullRows(ctx, table, ids, rows), kv.ErrLost)
	j.start("pull --key set -o out.npy").fails(`"set" was lost`, "server 1")

	require.NoError(t, c.Push(ctx, kv.Set, filled("set", size, 2)))
	require.NoError(t, c.Delete(ctx, "deleted", "rows"))
	require.NoError(t, c.Push(ctx, kv.Add, filled("deleted", size, 2), filled("new", size, 2)))
	require.NoError(t, c.PullRows(ctx, table, ids, rows))
	for _, key := range []string{"set", "deleted", "new"} {
		assert.EqualValues(t, 2, j.count(c, key, size), key)
	}
	j.down()
}

// The disk has room for two checkpoints and a little more. It lies in the scheduler's namespace, and so outlives the server.
func TestASmallDiskLosesNothing(t *testing.T) {
	t.Parallel()
	const size, keys = 256 << 10, 12
	j := storeJob(t)
	require.NoError(t, os.Mkdir(j.path("data"), 0o700))
	j.under = onTmpfs("8m")
	scheduler := j.start("scheduler --listen %s:0 --workers 1 --servers 1", j.host)
	j.under = nil
	j.meetAt(scheduler.addr())
	data := fmt.Sprintf("/proc/%d/root%s", scheduler.cmd.Process.Pid, j.path("data"))
	server := j.start("server --rank 0 --data %s", data)
	c, want := j.visit(), map[string]int32{}
	add := func(key int) bool {
		err := c.Push(j.deadline(), kv.Add, filled(fmt.Sprint(key), size, 1))
		if err == nil {
			want[fmt.Sprint(key)]++
			return true
		}
		require.ErrorIs(t, err, core.ErrLimit)
		require.NotErrorIs(t, err, kv.ErrPartial)
		return false
	}
	restart := func(s syscall.Signal) {
		server.signal(s)
		server.wait()
		server = j.start("server --rank 0 --data %s", data)
		server.addr()
		infos, err := c.List(j.deadline())
		require.NoError(t, err)
		require.Len(t, infos, len(want))
		for key, count := range want {
			require.Equal(t, count, j.count(c, key, size), key)
		}
	}
	remove := func(key int) {
		require.NoError(t, c.Delete(j.deadline(), fmt.Sprint(key)))
		delete(want, fmt.Sprint(key))
	}

	// These would fill the disk several times over.
	for i := range 8 * keys {
		require.True(t, add(i%keys), "add %d", i)
	}
	restart(syscall.SIGKILL)
	last := keys
	for add(last) {
		last++
	}
	restart(syscall.SIGKILL)
	restart(syscall.SIGTERM)
	require.ErrorIs(t, os.WriteFile(data+"/other", make([]byte, 8<<20), 0o600), syscall.ENOSPC)
	remove(0)
	require.NoError(t, os.Remove(data+"/other"))
	for key := keys / 2; key < last; key++ {
		remove(key)
	}
	for i := range 4 * keys {
		j.until("room after the deletes", func() bool { return add(i % (keys / 2)) })
	}
	restart(syscall.SIGKILL)
}
