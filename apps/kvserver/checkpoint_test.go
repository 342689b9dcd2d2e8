package main

import (
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/providers/all"
)

// readCheckpoint starts a server on a copy of one checkpoint's folder, with no log.
func readCheckpoint(t testing.TB, folder string, read func(*kv.Client)) {
	cfg := kv.Config{Token: testToken, Data: t.TempDir(), Durability: kv.DurabilityCheckpoint, Providers: all.Providers(), Logger: slog.New(slog.DiscardHandler)}
	require.NoError(t, os.CopyFS(filepath.Join(cfg.Data, filepath.Base(folder)), os.DirFS(folder)))
	server, err := kv.Serve(t.Context(), cfg, 1)
	require.NoError(t, err)
	defer func() { assert.NoError(t, server.Close()) }()
	c, err := kv.Visit(t.Context(), kv.Config{Scheduler: server.Addr(), Token: testToken, Providers: cfg.Providers})
	require.NoError(t, err)
	defer func() { assert.NoError(t, c.Close()) }()
	read(c)
}

// checkpointSizes gives the bytes of each key in a checkpoint.
func checkpointSizes(t testing.TB, folder string) map[string]int64 {
	sizes := map[string]int64{}
	readCheckpoint(t, folder, func(c *kv.Client) {
		infos, err := c.List(t.Context())
		require.NoError(t, err)
		for _, info := range infos {
			sizes[info.Key] = 4 * info.Shape[0]
		}
	})
	return sizes
}

// stallCheckpoint starts a checkpoint, and stops server 1 before that has written its shard, so that the checkpoint
// cannot finish. It returns the command that waits for it, and the checkpoint's folder.
func (j *job) stallCheckpoint(version int) (saving *process, folder string) {
	for range 5 {
		saving, folder = j.start("checkpoint"), fmt.Sprintf("data/checkpoint-%08d", version)
		saving.watch("the checkpoint's folder", func() bool { return j.exists(folder) })
		j.services[2].signal(syscall.SIGSTOP)
		if !j.exists(folder + "/shard-1-of-2.json") {
			return saving, folder
		}
		// The server was faster than this test, so the job is brought back to where it was.
		j.services[2].signal(syscall.SIGCONT)
		saving.succeeds()
		j.start("push --set in.npy").succeeds()
		j.start("checkpoint").succeeds()
		j.start("push in.npy").succeeds()
		version += 2
	}
	require.FailNow(j.t, "every checkpoint was written before its server could be stopped")
	return nil, ""
}

func (j *job) exists(name string) bool {
	_, err := os.Stat(j.path(name))
	return err == nil
}

// Checkpoint 1 holds one push. The next has two, and without a log counts only if it was finished when the job is killed.
func TestAKillDuringACheckpoint(t *testing.T) {
	t.Parallel()
	const size = 32 << 20
	oneShard := func(j *job) {
		saving, folder := j.stallCheckpoint(2)
		saving.watch("the shard of server 0", func() bool { return j.exists(folder + "/shard-0-of-2.json") })
		assert.Empty(j.t, saving.stdout.String())
	}
	for _, c := range []struct {
		when, durability string
		reach            func(j *job)
		pushes           int32
	}{
		{"as it begins", "checkpoint", func(j *job) { j.stallCheckpoint(2) }, 1},
		{"with one shard written", "checkpoint", oneShard, 1},
		{"with one shard written and a log", "log", oneShard, 2},
		{"once it is acknowledged", "checkpoint", func(j *job) { j.start("checkpoint").succeeds() }, 2},
	} {
		t.Run(c.when, func(t *testing.T) {
			j := local.newJob(t, "PINION_DATA=data", "PINION_DURABILITY="+c.durability)
			j.dense(size)
			j.up(1, 2).start("push in.npy").succeeds()
			j.start("checkpoint").succeeds()
			j.start("push in.npy").succeeds()
			c.reach(j)
			j.kill()
			j.up(1, 1).start("pull -o out.npy").succeeds()
			j.holdsDense("out.npy", size, c.pushes)
			// The unfinished checkpoint is not in the way of the next.
			j.start("push in.npy").succeeds()
			j.down()
		})
	}
}

// onTmpfs starts a process in a user namespace, in which the folder "data" is a file system of that size.
func onTmpfs(size string) []string {
	return []string{"unshare", "--user", "--map-root-user", "--mount", "sh", "-c", `mount -t tmpfs -o "size=$0" small data && exec "$@"`, size}
}

func TestAFullDiskLeavesTheLastCheckpoint(t *testing.T) {
	j := local.newJob(t, "PINION_DURABILITY=checkpoint")
	require.NoError(t, os.Mkdir(j.path("data"), 0o700))
	j.write("small.npy", ramp("tensor", 1000, 1))
	j.write("large.npy", ramp("tensor", 1<<20, 1))
	j.under = onTmpfs("1m")
	server := j.start("serve --listen %s:0 --data data", j.host)
	j.under = nil
	j.meetAt(server.addr())
	j.start("push small.npy").succeeds()
	assert.Contains(t, j.start("checkpoint").succeeds(), "checkpoint 1 is whole")

	j.start("push --key large large.npy").succeeds()
	j.start("checkpoint").fails("no space left on device", "checkpoint 1 is still whole")
	data := fmt.Sprintf("/proc/%d/root%s", server.cmd.Process.Pid, j.path("data"))
	assert.Equal(t, map[string]int64{"tensor": 4000}, checkpointSizes(t, data+"/checkpoint-00000001"))
	left, _ := filepath.Glob(data + "/checkpoint-00000002/*")
	assert.Empty(t, left)

	j.start("delete --key lrage").fails("unknown key")
	assert.Equal(t, "deleted \"large\"\n", j.start("delete --key large").succeeds())
	assert.Contains(t, j.start("checkpoint --json").succeeds(), `"version":2`)
	j.start("push --key large large.npy").succeeds()
	server.signal(syscall.SIGTERM)
	server.fails("written after the last checkpoint is lost", "checkpoint 2 is still whole")
}

func TestAFileIsPushedWhollyBeforeOrAfterACheckpoint(t *testing.T) {
	const size = 96 << 20
	j := local.newJob(t, "PINION_DATA=data")
	j.dense(size)
	push := j.up(1, 2).start("push --provider tcp in.npy")
	push.underWay()
	j.start("checkpoint").succeeds()
	push.succeeds()
	j.kill()
	j.up(1, 1).start("pull -o out.npy").succeeds()
	j.holdsDense("out.npy", size, 1)
}

// The servers run in a namespace whose sysfs has three NUMA nodes, of which node 1 has memory but no CPU.
func TestOneServerForEachNode(t *testing.T) {
	j := local.newJob(t)
	var allowed unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &allowed))
	var cpus []string
	for cpu := 0; len(cpus) < allowed.Count(); cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, fmt.Sprint(cpu))
		}
	}
	cpuOf := map[string]string{"0": cpus[0], "1": "", "2": cpus[len(cpus)-1]}
	for node, cpu := range cpuOf {
		require.NoError(t, os.MkdirAll(j.path("nodes/node"+node), 0o700))
		require.NoError(t, os.WriteFile(j.path("nodes/node"+node+"/cpulist"), []byte(cpu+"\n"), 0o600))
	}
	start := func() *process {
		j.meetAt(j.start("scheduler --listen %s:0 --workers 1 --servers 2", j.host).addr())
		j.under = []string{"unshare", "--user", "--map-root-user", "--mount", "sh", "-c", `mount --bind nodes /sys/devices/system/node && exec "$@"`, "sh"}
		parent := j.start("server --per-numa-node --data data")
		j.under = nil
		parent.watch("the addresses of two servers", func() bool { return strings.Count(parent.stdout.String(), j.host) == 2 })
		return parent
	}
	// serversOf gives the process of each node's server, and checks that it keeps to that node's CPU.
	serversOf := func(parent *process) map[string]int {
		pids := map[string]int{}
		for _, pid := range children(parent.cmd.Process.Pid) {
			arguments, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
			require.NoError(t, err)
			node := regexp.MustCompile(`--numa-node=(\d)`).FindSubmatch(arguments)
			require.NotNil(t, node, "%q", arguments)
			status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
			require.NoError(t, err)
			assert.Contains(t, string(status), "Cpus_allowed_list:\t"+cpuOf[string(node[1])]+"\n")
			pids[string(node[1])] = pid
		}
		require.Equal(t, []string{"0", "2"}, slices.Sorted(maps.Keys(pids)))
		return pids
	}

	parent := start()
	serversOf(parent)
	j.write("in.npy", ramp("tensor", 1<<20, 1))
	j.start("push in.npy").succeeds()
	parent.signal(syscall.SIGTERM)
	parent.succeeds()
	assert.FileExists(t, j.path("data/checkpoint-00000001/shard-1-of-2.json"))
	assert.Equal(t, map[string]int64{"tensor": 4 << 20}, checkpointSizes(t, j.path("data/checkpoint-00000001")))

	j.impatient()
	parent = start()
	pids := serversOf(parent)
	require.NoError(t, syscall.Kill(pids["2"], syscall.SIGKILL))
	parent.fails("the server on NUMA node 2 failed")
	_, runs := parentOf(pids["0"])
	assert.False(t, runs, "the other server is stopped")
}

func TestTLS(t *testing.T) {
	j := local.newJob(t, "PINION_TLS=on").up(2, 2)
	j.write("in.npy", ramp("tensor", 1<<20, 1))
	j.round("--provider tcp in.npy -o sum0.npy", "--provider shm in.npy -o sum1.npy")
	j.holds("sum0.npy", ramp("tensor", 1<<20, 2))
	j.start("status --tls=false").fails("only one of the two processes runs with --tls")
	j.down()
}
