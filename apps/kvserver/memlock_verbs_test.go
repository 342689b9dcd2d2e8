//go:build verbs

package main

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// denseRound has each worker give in.npy, and returns the most that any process pinned.
func (j *job) denseRound(workers, servers int, size int64) (peak int64) {
	j.t.Helper()
	j.dense(size)
	j.up(workers, servers)
	for rank, r := range j.round(each(workers, "in.npy -o sum#.npy")...) {
		assert.Equal(j.t, []string{"ibverbs"}, r.Providers)
		j.holdsDense(fmt.Sprintf("sum%d.npy", rank), size, int32(workers))
		peak = max(peak, r.PinnedPeak)
	}
	for _, s := range j.status().Servers {
		peak = max(peak, s.PinnedPeak)
	}
	j.down()
	return peak
}

func underLimit(t *testing.T, env []string, limit, size int64, workers int) {
	assert.LessOrEqual(t, verbsJob(t, env...).memlock(limit).denseRound(workers, 1, size), limit)
}

// Each limit has its full size once. The long run has every combination.
func TestVerbsPushPullUnderAnyMemlock(t *testing.T) {
	for i, c := range cards {
		for k, limit := range []int64{8 << 20, 1 << 20, 64 << 10} {
			size, workers := int64(4<<20), 2
			if i == 0 && k < 2 {
				size, workers = 64<<20, 1
			} else if i == 2 && k == 2 {
				continue // Its floor is higher; see TestVerbsTheLeastThatWorks.
			}
			t.Run(fmt.Sprintf("%s, %d KiB", c.name, limit>>10), func(t *testing.T) { underLimit(t, c.env, limit, size, workers) })
		}
	}
}

func TestVerbsASoftLimitIsRaised(t *testing.T) {
	assert.Greater(t, verbsJob(t, onlyVerbs).memlock(fmt.Sprint("0:", 8<<20)).denseRound(1, 1, 1<<20), int64(1<<20))
}

func TestVerbsTheLeastThatWorks(t *testing.T) {
	for _, c := range cards[:2] {
		j := verbsJob(t, c.env...).up(1, 1)
		j.dense(1 << 20)
		env, least := j.env, int64(0)
		for launcher, line := range map[string]string{
			"INVOCATION_ID=1": `LimitMEMLOCK=(\d+) in the service`, "SLURM_JOB_ID=1": `PropagateResourceLimitsExcept.*LimitMEMLOCK=(\d+)`,
			"KUBERNETES_SERVICE_HOST=k": `Kubernetes.*IPC_LOCK.*LimitMEMLOCK=(\d+)`,
		} {
			j.env = append(slices.Clip(env), launcher)
			p := j.memlock(4096).start("pushpull in.npy -o sum.npy")
			p.fails(`rxe\d: the process needs \S+ KiB pinned, and the memlock limit is 4.0 KiB`, line)
			least, _ = strconv.ParseInt(regexp.MustCompile(line).FindStringSubmatch(p.stderr.String())[1], 10, 64)
		}
		assert.Equal(t, least, j.memlock(8<<20).plan("--workers 1 --servers 1").Least, c.name)
		j.down()
		underLimit(t, c.env, least, 1<<20, 1)
	}

	j := verbsJob(t, cards[2].env...)
	least := j.plan("--workers 1 --servers 1 --page-size 64k").Least
	underLimit(t, cards[2].env, least, 1<<20, 1)

	// A server with no other provider does not start. With another, a worker is told of its limit.
	j.dense(1 << 20)
	j.memlock(least-64<<10).start("serve --listen %s:0", j.host).fails(`the memlock limit is 192 KiB`, "raise it to at least")
	j.env = append(j.env, "PINION_PROVIDER=ibverbs,tcp")
	j.up(1, 1).memlock(8 << 20)
	j.start("pushpull --provider ibverbs in.npy -o sum.npy").fails(`on the peer: .*the memlock limit is 192 KiB`, "raise it to at least")
}

func TestVerbsNothingStartsWithoutMemlock(t *testing.T) {
	j := verbsJob(t, onlyVerbs).memlock(0)
	j.refusesToStart("memlock limit")
	j.env = append(j.env, "PINION_PLUGIN_DIR="+verbsPluginDir(t))
	j.start("serve --listen %s:0", j.host).fails("no allowed provider works", "memlock limit")
}

func TestVerbsADeviceThatRunsOutOfRegistrations(t *testing.T) {
	for _, limit := range []string{"CARD_REGISTRATIONS=1", "CARD_REGISTRATIONS=3", "CARD_REGION=1500000"} {
		t.Run(limit, func(t *testing.T) { verbsJob(t, card(limit)...).denseRound(2, 1, 4<<20) })
	}
}

type forecast struct {
	Least int64 `json:"least_memlock_bytes"`
	Roles []struct {
		Pinned int64 `json:"pinned_bytes"`
	} `json:"roles"`
}

func (j *job) plan(flags string) (f forecast) {
	require.NoError(j.t, json.Unmarshal([]byte(j.start("plan --json %s", flags).succeeds()), &f))
	return f
}

func (j *job) checkPlan(flags string) {
	want := j.plan("--workers 2 --servers 2 " + flags).Roles
	j.sparse("in.npy", endless)
	j.up(2, 2)
	processes := append(j.services[:2:2], j.workers(each(2, "in.npy -o /dev/null")...)[0])
	processes[2].underWay()
	// Memory is pinned on a device when it is first sent there.
	j.until("the plan to come true", func() bool {
		time.Sleep(200 * time.Millisecond)
		return 10*processes[1].vmPin() >= 9*want[1].Pinned && 10*processes[2].vmPin() >= 9*want[2].Pinned
	})
	for role, p := range processes {
		j.t.Logf("role %d: planned %d, pinned %d", role, want[role].Pinned, p.vmPin())
		assert.InDelta(j.t, want[role].Pinned, p.vmPin(), float64(want[role].Pinned)/10, "role %d", role)
	}
}

func TestVerbsAsRootPlanIsWithinATenthOfVmPin(t *testing.T) {
	for _, c := range []struct {
		card  int
		limit int64
		flags string
	}{{0, 8 << 20, ""}, {0, 1 << 30, ""}, {2, 64 << 20, "--page-size 64k"}} {
		t.Run(fmt.Sprintf("%s, %d KiB", cards[c.card].name, c.limit>>10), func(t *testing.T) {
			verbsJob(t, cards[c.card].env...).memlock(c.limit).checkPlan(c.flags)
		})
	}
}

func TestVerbsDoctor(t *testing.T) {
	j := verbsJob(t)
	text := j.memlock(fmt.Sprint("65536:", 8<<20)).start("doctor").succeeds()
	for _, pattern := range []string{
		`memlock +soft 64 KiB, hard 8.0 MiB, from .*in effect 8.0 MiB`, `CAP_IPC_LOCK no`, `NUMA +nodes \[0\]`,
		`rxe0 +Soft-RoCE: ran on it`, `own memory is pinned when it is used again`, `rxe1:1 +ACTIVE, .*MTU 4096`, `rxe1:1 +GID 1: RoCE v2 192.0.2.2 on rdma1`, `rxe0 +a trial registration .* worked`,
		`shm +a trial transfer .* worked`, `ibverbs +a trial transfer .* worked`, `tcp +a trial transfer .* worked`,
	} {
		assert.Regexp(t, pattern, text)
	}
	p := j.memlock(0).start("doctor --provider ibverbs,tcp")
	p.fails("the trial transfer failed for ibverbs")
	assert.Regexp(t, `ibverbs +a trial transfer failed: .*the memlock limit is 0 B\n +remedy: raise it to at least`, p.stdout.String())
}
