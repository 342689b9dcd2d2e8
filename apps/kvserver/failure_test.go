package main

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const peerTimeout = 2 * time.Second

func (j *job) impatient() *job {
	j.env = append(j.env, fmt.Sprint("PINION_PEER_TIMEOUT=", peerTimeout))
	return j
}

// endlessRound returns two workers in the middle of a round.
func endlessRound(j *job) []*process {
	j.sparse("endless.npy", endless)
	workers := j.workers(each(2, "endless.npy -o /dev/null")...)
	for _, p := range workers {
		p.underWay()
	}
	return workers
}

// strike signals the victim, and checks that the others fail in time and name it.
func strike(victim *process, s syscall.Signal, name string, others ...*process) {
	victim.signal(s)
	start := time.Now()
	for _, p := range others {
		p.fails(name)
	}
	assert.Less(victim.job.t, time.Since(start), peerTimeout+victim.job.exitTime)
}

func onKillAndStop(t *testing.T, test func(j *job, s syscall.Signal)) {
	for name, s := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "stopped": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			onEachProvider(t, func(j *job, _ string) { test(j.impatient(), s) })
		})
	}
}

func TestLostWorker(t *testing.T) {
	t.Parallel()
	onKillAndStop(t, lostWorker)
}

// lostWorker goes on using the job, with the memory that the lost round had.
func lostWorker(j *job, s syscall.Signal) {
	const n = 1 << 19
	j.write("in.npy", ramp("tensor", n, 1))
	workers := endlessRound(j.up(2, 2))
	strike(workers[1], s, "worker 1", workers[0])

	j.start("push in.npy").succeeds()
	j.until("the scheduler to drop the worker", func() bool { return j.status().Present == 0 })
	// The stopped worker would take its rank back, so its successor must have asked for that first.
	second := j.start("pushpull --rank 1 in.npy -o sum1.npy")
	j.until("the new worker", func() bool { return j.status().Waiting == 1 })
	next := []*process{j.start("pushpull --rank 0 in.npy -o sum0.npy"), second}
	if s == syscall.SIGSTOP {
		workers[1].signal(syscall.SIGCONT)
		workers[1].fails()
	}
	for rank, p := range next {
		p.succeeds()
		j.holds(fmt.Sprintf("sum%d.npy", rank), ramp("tensor", n, 2))
	}
	j.start("pull -o stored.npy").succeeds()
	j.holds("stored.npy", ramp("tensor", n, 1))
	j.down()
}

func TestLostServer(t *testing.T) {
	t.Parallel()
	onKillAndStop(t, func(j *job, s syscall.Signal) {
		workers := endlessRound(j.up(2, 2))
		strike(j.services[2], s, "server 1", workers...)
		j.services[0].logs("a server was lost")
		j.start("pull --join-timeout 1s -o out.safetensors").fails("server 1")
		if s == syscall.SIGSTOP {
			j.services[2].signal(syscall.SIGCONT)
		} else {
			j.services = j.services[:2]
		}
		j.down()
	})
}

// The client has been told of the server, and its handshake runs out before that goes on.
func TestAJoinGoesOnWhenAStoppedServerIsBack(t *testing.T) {
	t.Parallel()
	j := local.newJob(t).impatient().up(2, 2)
	j.start("list").succeeds()
	j.services[2].signal(syscall.SIGSTOP)
	client := j.start("list --join-timeout 30s")
	j.services[0].logs("a server was lost")
	time.Sleep(2 * peerTimeout)
	j.services[2].signal(syscall.SIGCONT)
	client.succeeds()
	j.down()
}

// The scheduler stalls while the client is in its handshake with a server, which is then replaced.
func TestAJoinWaitsForASlowSchedulerToMissAServer(t *testing.T) {
	t.Parallel()
	j := local.newJob(t).up(2, 2)
	j.start("list").succeeds()
	j.services[2].signal(syscall.SIGSTOP)
	client := j.start("list")
	time.Sleep(2 * time.Second)
	j.services[0].signal(syscall.SIGSTOP)
	j.restart(2, syscall.SIGKILL)
	time.Sleep(time.Second)
	j.services[0].signal(syscall.SIGCONT)
	client.succeeds()
	j.down()
}

func TestLostScheduler(t *testing.T) {
	t.Parallel()
	for _, s := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
		j := local.newJob(t).impatient().up(2, 1)
		j.write("in.npy", ramp("tensor", 3, 1))
		worker := j.start("pushpull in.npy -o sum.npy")
		j.until("the worker", func() bool { return j.status().Waiting == 1 })
		strike(j.services[0], s, "the scheduler", worker)
	}
}

// The client is stopped while it holds the key, and with parts on their way. It connects again, and finishes.
func TestResumedClientCorruptsNothing(t *testing.T) {
	t.Parallel()
	onEachProvider(t, func(j *job, _ string) {
		j.impatient().up(1, 1)
		j.sparse("large.npy", 512<<20)
		j.write("in.npy", ramp("tensor", 1<<20, 1))
		client := j.start("push --key large large.npy")
		client.underWay()
		client.signal(syscall.SIGSTOP)
		j.start("push in.npy").succeeds()
		j.services[0].logs("a client was lost")
		j.start("push in.npy").succeeds()
		client.signal(syscall.SIGCONT)
		client.succeeds()
		j.start("pull --key tensor -o stored.npy").succeeds()
		j.holds("stored.npy", ramp("tensor", 1<<20, 2))
		j.down()
	})
}

// The stopped clients hold all of the server's scratch memory, and are not given up on in time.
func TestStoppedClientsHoldUpNobody(t *testing.T) {
	j := local.newJob(t, "PINION_PROVIDER=tcp", "PINION_PEER_TIMEOUT=1h").up(1, 1)
	j.sparse("large.npy", 2<<30)
	for i := range 4 {
		client := j.start("push --key large%d large.npy", i)
		client.underWay()
		client.signal(syscall.SIGSTOP)
	}
	j.dense(8 << 20)
	j.round("in.npy -o sum.npy")
	j.holdsDense("sum.npy", 8<<20, 1)
}

func TestStatusNamesAServerThatDoesNotAnswer(t *testing.T) {
	t.Parallel()
	j := local.newJob(t).up(1, 2)
	j.services[1].addr()
	j.services[2].addr()
	j.services[2].signal(syscall.SIGSTOP)
	p := j.start("status --peer-timeout %v", peerTimeout)
	p.fails("server 1 did not report")
	assert.Regexp(t, `\n0 +serving .*\n1 +unreachable `, p.stdout.String())
}

func TestOutputIsWholeOrUntouched(t *testing.T) {
	for _, s := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGKILL} {
		t.Run(s.String(), func(t *testing.T) {
			j := local.newJob(t).up(2, 1)
			j.sparse("in.npy", 2<<30)
			j.write("old.npy", ramp("tensor", 3, 1))
			workers := j.workers("in.npy -o old.npy", "in.npy -o new.npy")
			workers[0].underWay()
			workers[0].signal(s)
			if s != syscall.SIGKILL {
				workers[0].fails(s.String())
			}
			workers[1].fails("worker 0")
			j.holds("old.npy", ramp("tensor", 3, 1))
			assert.Equal(t, []string{"in.npy", "old.npy"}, j.names())
			j.down()
		})
	}
}

func TestPushThatIsCutShortStoresNothing(t *testing.T) {
	j := local.newJob(t).up(1, 1)
	j.sparse("in.npy", 2<<30)
	push := j.start("push in.npy")
	push.underWay()
	require.NoError(t, os.Truncate(j.path("in.npy"), 0))
	push.fails("in.npy", "has shrunk")
	j.start("pull --key tensor -o out.npy").fails(`unknown key "tensor"`)
	assert.NoFileExists(t, j.path("out.npy"))
}

// Other programs may use /dev/shm meanwhile, so this looks at what the job's own processes hold.
func TestNothingIsLeftInDevShm(t *testing.T) {
	j := local.newJob(t, "PINION_PROVIDER=shm").impatient()
	before, err := os.ReadDir("/dev/shm")
	require.NoError(t, err)
	workers := endlessRound(j.up(2, 1))
	for _, p := range append(workers, j.services...) {
		maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", p.cmd.Process.Pid))
		require.NoError(t, err)
		assert.Contains(t, string(maps), "memfd:pinion")
		assert.NotContains(t, string(maps), "/dev/shm")
	}
	j.services[0].signal(syscall.SIGKILL)
	for _, p := range workers {
		p.fails()
	}
	after, err := os.ReadDir("/dev/shm")
	require.NoError(t, err)
	assert.Equal(t, strings.Count(fmt.Sprint(before), "pinion"), strings.Count(fmt.Sprint(after), "pinion"))
	assert.Equal(t, []string{"endless.npy"}, j.names(), "the job's folder is also its TMPDIR")
}
