package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
)

// A role is started again whenever it ends.
type role struct {
	name, listen, metrics string
	command               []string
	env                   []string

	mu     sync.Mutex
	cmd    *exec.Cmd
	input  io.Closer
	log    output
	logged int         // how much of the log earlier processes wrote
	sent   []os.Signal // to the present process
	ended  chan struct{}
	stores atomic.Int64 // when a call on the store last began and succeeded
	rounds atomic.Int64 // when a round with all workers last did
}

func (r *role) process() *os.Process {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.cmd.Process
}

// signal sends s to the role's process, which may have just ended, and returns that process.
func (r *role) signal(s os.Signal) *os.Process {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sent = append(r.sent, s)
	_ = r.cmd.Process.Signal(s)
	return r.cmd.Process
}

// dying reports whether the role's process was sent a signal that ends it.
func (r *role) dying() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(r.sent, func(s os.Signal) bool { return s != syscall.SIGSTOP })
}

// These are the only errors with which a process may end. Without a log, a server that is told to stop
// cannot save without the other. And a join fails if the scheduler is silent for the whole peer timeout.
var (
	lastCheckpointFailed = regexp.MustCompile(`written after the last checkpoint is lost`)
	joinUnanswered       = regexp.MustCompile(`(join the job at \S+ the scheduler at \S+ has|connect to the scheduler at \S+ it did) not answer`)
)

// checkExit checks that the role's process had a reason to end as it did. The caller holds the role's mutex.
func (f *faultJob) checkExit(r *role) {
	status, log := r.cmd.ProcessState.Sys().(syscall.WaitStatus), r.log.String()[r.logged:]
	terminated := slices.Contains(r.sent, os.Signal(syscall.SIGTERM))
	var expected bool
	switch {
	case status.Signaled():
		expected = slices.Contains(r.sent, os.Signal(status.Signal()))
	case f.ending.Load():
		expected = status.ExitStatus() == 0
	case status.ExitStatus() == 0:
		expected = terminated
	case status.ExitStatus() == 1:
		expected = terminated && f.rollsBack && lastCheckpointFailed.MatchString(log) ||
			now() < f.silentUntil.Load() && joinUnanswered.MatchString(log)
	}
	assert.True(f.job.t, expected, "%s was sent %v, and ended with %v:\n%s", r.name, r.sent, r.cmd.ProcessState, log[max(len(log)-700, 0):])
}

type faultJob struct {
	*job
	history
	providers        []string // of the workers
	rollsBack        bool
	timeout          time.Duration // for peers
	begun            atomic.Uint64 // processes, each of which has its own serial numbers
	network          *switchboard
	services, others []*role // the second are the workers
	ending           atomic.Bool
	silentUntil      atomic.Int64 // when all have noticed the scheduler's last long silence
	running          sync.WaitGroup
	mu               sync.Mutex // for the history's events
}

// begin has the role's mutex held.
func (f *faultJob) begin(r *role) io.Reader {
	r.sent, r.logged = nil, len(r.log.String())
	r.cmd = exec.Command(r.command[0], r.command[1:]...)
	r.cmd.Env, r.cmd.Stderr = slices.Concat(f.env, r.env, []string{fmt.Sprint("SEED=", f.begun.Add(1))}), &r.log
	r.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	r.input, _ = r.cmd.StdinPipe()
	out, _ := r.cmd.StdoutPipe()
	assert.NoError(f.job.t, r.cmd.Start())
	return out
}

func (f *faultJob) supervise(r *role) {
	out := f.begin(r)
	r.ended = make(chan struct{})
	f.running.Go(func() {
		defer close(r.ended)
		for {
			f.listen(r, out)
			_ = r.cmd.Wait() // checkExit judges the state that it leaves.
			time.Sleep(30 * time.Millisecond)
			r.mu.Lock()
			f.checkExit(r)
			if f.ending.Load() {
				r.mu.Unlock()
				return
			}
			out = f.begin(r)
			r.mu.Unlock()
		}
	})
}

func (f *faultJob) listen(r *role, out io.Reader) {
	var open *event
	for lines := bufio.NewScanner(out); lines.Scan(); {
		var e event
		switch {
		case json.Unmarshal(lines.Bytes(), &e) != nil:
		case e.Op == "wrong":
			assert.Fail(f.job.t, r.name+": "+e.Err)
		case e.Op == "round":
			if int(e.Value) == len(f.others) {
				r.rounds.Store(e.End)
			}
		case e.End == 0:
			open = &e
		default:
			if open = nil; e.Op == "add" && e.Err == "" {
				r.stores.Store(e.Begin)
			}
			f.record(e)
		}
	}
	if open != nil {
		f.record(*open)
	}
}

func (f *faultJob) record(e event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.events = append(f.events, e)
}

// recovers waits until every worker uses the store again, and all are in one round.
func (f *faultJob) recovers(after string) {
	since := now()
	f.until("the job to recover from "+after, func() bool {
		return !slices.ContainsFunc(f.others, func(r *role) bool { return min(r.stores.Load(), r.rounds.Load()) < since })
	})
}

func (f *faultJob) strike(random *rand.Rand, spareServices bool) (what string) {
	victim := slices.Concat(f.services, f.others)[random.IntN(len(f.services)+len(f.others))]
	p, kind := victim.process(), []string{"kill", "kill", "terminate", "stop", "reset", "darken"}[random.IntN(6)]
	// A few outlast the peer timeout.
	lasts := time.Duration([]int64{50, 100, 200, 400, f.timeout.Milliseconds() + 200}[random.IntN(5)]) * time.Millisecond
	if spareServices && victim.listen != "" && (kind == "kill" || kind == "terminate") {
		kind = "reset"
	}
	if !spareServices && random.IntN(12) == 0 {
		for _, r := range f.services[1:] {
			r.signal(syscall.SIGKILL)
		}
		return "kill all servers"
	}
	if victim == f.services[0] && lasts > f.timeout && (kind == "stop" || kind == "darken") {
		f.silentUntil.Store(now() + int64(lasts+f.timeout))
	}
	switch kind {
	case "kill":
		victim.signal(syscall.SIGKILL)
	case "terminate":
		victim.signal(syscall.SIGTERM)
	case "stop":
		p = victim.signal(syscall.SIGSTOP)
		time.Sleep(lasts)
		_ = p.Signal(syscall.SIGCONT) // It may have ended before it was stopped.
	case "reset":
		f.network.cut(p.Pid, victim.listen, 0)
	case "darken":
		f.network.cut(p.Pid, victim.listen, lasts)
		time.Sleep(lasts)
	}
	return kind + " " + victim.name
}

// checkpoint asks for one, and records it as a read.
func (f *faultJob) checkpoint(ctx context.Context) error {
	c, err := kv.Visit(ctx, kv.Config{Scheduler: f.addr, Token: testToken, PeerTimeout: f.timeout, Providers: providersNamed(localProviders)})
	if err != nil {
		return err
	}
	defer func() { assert.NoError(f.job.t, c.Close()) }()
	version, at := c.Origin()
	e := event{Op: "checkpoint", Version: version, Origin: at.UnixMicro(), Begin: now()}
	saved, err := c.Checkpoint(ctx)
	if err != nil {
		return err
	}
	e.Value, e.End = int64(saved.Version), now()
	// A call on the store tells whether the servers went back meanwhile.
	if _, err = c.List(ctx); err == nil && saved.Bytes > 0 && f.rollsBack {
		f.record(e)
	}
	return err
}

// checkpoints asks for one after another. One may fail only in the ways that a fault can cause.
func (f *faultJob) checkpoints(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(rand.N(f.timeout / 2)) {
		err := f.checkpoint(ctx)
		assert.True(f.job.t, err == nil || fromFault(err, f.rollsBack) || errors.Is(err, kv.ErrCheckpoint) || ctx.Err() != nil, "a checkpoint failed: %v", err)
	}
}

// auditCheckpoints reads all that were written. It comes last, since it needs the whole history.
func (f *faultJob) auditCheckpoints() {
	manifests, err := filepath.Glob(f.path("data/checkpoint-*/manifest.json"))
	require.NoError(f.job.t, err)
	for _, manifest := range manifests {
		folder := filepath.Dir(manifest)
		version, err := strconv.ParseUint(strings.TrimPrefix(filepath.Base(folder), "checkpoint-"), 10, 64)
		require.NoError(f.job.t, err)
		readCheckpoint(f.job.t, folder, func(c *kv.Client) { _, f.saved[version] = f.audit(c) })
	}
}

func (f *faultJob) usage(r *role) [3]int {
	descriptors, _ := resources(r.process().Pid)
	maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", r.process().Pid))
	memfds := map[string]bool{}
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "/memfd:") {
			memfds[strings.Fields(line)[4]] = true
		}
	}
	return [...]int{descriptors, len(memfds), int(scrape(f.job.t, r.metrics)["go_goroutines"])}
}

func startFaultJob(j *job, durability string, timeout time.Duration, providers []string) *faultJob {
	t := j.t
	j.env = append(j.env, "PINION_TOKEN="+testToken, fmt.Sprint("PINION_JOIN_TIMEOUT=", 10*timeout), fmt.Sprint("PINION_PEER_TIMEOUT=", timeout), "PINION_DURABILITY="+durability)
	f := &faultJob{job: j, providers: providers, rollsBack: durability == "checkpoint", timeout: timeout, network: newSwitchboard(t)}
	f.history = history{t: t, saved: map[uint64]map[string]int64{}}
	service := func(name, arguments string) *role {
		r := &role{name: name, listen: vacantAddr(t), metrics: vacantAddr(t)}
		r.command = slices.Concat([]string{filepath.Join(binDir, "kvserver")}, strings.Fields(arguments), []string{"--listen", r.listen, "--metrics", r.metrics})
		f.services = append(f.services, r)
		return r
	}
	f.meetAt(f.network.front(service("the scheduler", "scheduler --workers 3 --min-workers 2 --servers 2").listen))
	for rank := range 2 {
		r := service(fmt.Sprint("server ", rank), fmt.Sprintf("server --rank %d --data %s", rank, f.path("data")))
		if f.rollsBack {
			r.command = append(r.command, "--keep-checkpoints", "100000")
		}
		r.command = append(r.command, "--advertise", f.network.front(r.listen))
	}
	self, err := os.Executable()
	require.NoError(t, err)
	for rank := range 3 {
		provider := providers[rank%len(providers)]
		f.others = append(f.others, &role{name: fmt.Sprint("worker ", rank), command: []string{self, faultWorkerArgument}, env: []string{"PINION_PROVIDER=" + provider}})
	}
	t.Cleanup(func() {
		f.ending.Store(true)
		for _, r := range slices.Concat(f.services, f.others) {
			if r.ended != nil {
				r.signal(syscall.SIGKILL)
			}
			log := r.log.String()
			if assert.NotRegexp(t, `DATA RACE|goroutine \d+ `, log); t.Failed() {
				t.Logf("%s:\n%s", r.name, log[max(len(log)-2000, 0):])
			}
		}
		f.running.Wait()
	})
	return f
}

// TestFaults takes FAULTS, SEED and the workers' PROVIDERS from the environment. The seed fixes the faults, and not the timing.
func TestFaults(t *testing.T) {
	t.Parallel()
	providers := strings.Split(cmp.Or(os.Getenv("PROVIDERS"), "shm,tcp,tcp"), ",")
	for durability, share := range map[string]int{"log": 1, "checkpoint": 3} {
		t.Run(durability, func(t *testing.T) {
			t.Parallel()
			startFaultJob(local.newJob(t), durability, peerTimeout, providers).run(setting(t, "FAULTS", 30) / share)
		})
	}
}

// setting reads a number from the environment.
func setting(t testing.TB, name string, usual int) int {
	n, err := strconv.Atoi(cmp.Or(os.Getenv(name), fmt.Sprint(usual)))
	require.NoError(t, err, name)
	return n
}

func (f *faultJob) run(faults int) {
	t := f.job.t
	random := rand.New(rand.NewPCG(uint64(setting(t, "SEED", 1)), 0))
	for _, r := range f.services {
		f.supervise(r)
	}
	c, zeros := f.visit(), slices.Concat(counterTensors("wide", 0), counterTensors("small", 0))
	for i := range registers {
		zeros = append(zeros, kv.Wrap(fmt.Sprint("register ", i), []int64{0}))
	}
	require.NoError(t, c.Push(t.Context(), kv.Set, zeros...))
	require.NoError(t, c.Close())
	for _, provider := range f.providers {
		f.start("list --provider %s", provider).succeeds() // A device is opened on first use.
	}
	var idle [][3]int
	for _, r := range f.services {
		idle = append(idle, f.usage(r))
	}
	for _, r := range f.others {
		f.supervise(r)
	}
	ctx, stop := context.WithCancel(t.Context())
	var saving sync.WaitGroup
	defer saving.Wait()
	defer stop()

	f.recovers("its start")
	require.NoError(t, f.checkpoint(ctx), "before any fault")
	saving.Go(func() { f.checkpoints(ctx) })
	kinds, struck := map[string]int{}, 0
	// The last quarter spares the services, so that what they leak adds up.
	for i := 0; i < faults && !t.Failed(); i++ {
		time.Sleep(time.Duration(random.IntN(100)) * time.Millisecond)
		what := f.strike(random, i >= faults*3/4)
		struck++
		if kinds[strings.TrimRight(what, " 012")]++; random.IntN(4) > 0 || i == faults-1 {
			f.recovers(fmt.Sprintf("fault %d, %s", i, what))
		}
	}
	stop()
	saving.Wait()
	f.until("the workers that were struck to be replaced", func() bool { return !slices.ContainsFunc(f.others, (*role).dying) })
	f.recovers("the last fault")
	f.ending.Store(true)
	for _, r := range f.others {
		r.mu.Lock()
		_ = r.input.Close()
		r.mu.Unlock()
	}
	for i, r := range f.services {
		// A pool's memfd is mapped on first use.
		var got [3]int
		assert.Eventually(t, func() bool {
			got = f.usage(r)
			return got[0] <= idle[i][0]+1 && got[1] <= idle[i][1]+1 && got[2] <= idle[i][2]+1
		}, f.patience, 100*time.Millisecond, "%s has the descriptors, memfds and goroutines %v, and began with %v", r.name, &got, idle[i])
	}
	f.until("the workers to leave", func() bool { return f.status().Present == 0 })
	require.NoError(t, f.checkpoint(t.Context()), "after the last fault")
	for _, r := range f.others {
		<-r.ended
	}
	c = f.visit()
	applied, _ := f.audit(c)
	var origin int64
	if _, at := c.Origin(); f.rollsBack {
		origin = at.UnixMicro()
	}
	require.NoError(t, c.Close())
	for _, r := range slices.Backward(f.services) {
		r.signal(syscall.SIGTERM)
		select {
		case <-r.ended:
		case <-time.After(f.patience):
			require.FailNow(t, r.name+" hung on SIGTERM")
		}
	}
	f.running.Wait()
	f.auditCheckpoints()
	assert.NotEmpty(t, f.saved)
	t.Logf("%d faults: %v", struck, kinds)
	t.Logf("writes to counters: %v", f.checkWrites(applied, origin))
	t.Logf("%d pulls of counters, %d calls on registers, and %d checkpoints", f.checkCounts(applied, f.rollsBack), f.checkLinear(), slices.Max(slices.Collect(maps.Keys(f.saved))))
}
