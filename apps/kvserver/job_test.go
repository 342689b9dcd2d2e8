package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/providers/all"
)

// A machine is where the tests run: this one, or the far slower Soft-RoCE guest.
type machine struct {
	host     string
	patience time.Duration // how long anything may take before it counts as hung

	// exitTime is allowed on top of the peer timeout, for a process to say goodbye
	// and exit when the machine is busy. The sum stays below the default timeout.
	exitTime time.Duration
}

var (
	local          = machine{"127.0.0.1", 90 * time.Second, 4 * time.Second}
	localProviders = []string{"shm", "tcp"}
)

// environment gives a process its own token and configuration folder, and nothing of the user's.
func environment(dir string) []string {
	return []string{
		"HOME=" + dir, "XDG_CONFIG_HOME=" + filepath.Join(dir, ".config"), "TMPDIR=" + dir,
		"GORACE=atexit_sleep_ms=0 halt_on_error=1",
	}
}

// A job is a folder, and the processes that run in it.
type job struct {
	machine
	t        testing.TB
	dir      string
	env      []string
	under    []string // a command that starts each process, and then is that process
	addr     string
	services []*process // the scheduler, then the servers by rank
}

func (m machine) newJob(t testing.TB, env ...string) *job {
	dir := t.TempDir()
	return &job{machine: m, t: t, dir: dir, env: append(environment(dir), env...)}
}

func (j *job) path(name string) string { return filepath.Join(j.dir, name) }

func (j *job) meetAt(addr string) { j.addr, j.env = addr, append(j.env, "PINION_SCHEDULER="+addr) }

// up starts a job of the given size, in one process if it has one server.
func (j *job) up(workers, servers int) *job {
	command := fmt.Sprintf("serve --listen %s:0 --workers %d", j.host, workers)
	if servers > 1 {
		command = fmt.Sprintf("scheduler --listen %s:0 --workers %d --servers %d", j.host, workers, servers)
	}
	j.services = []*process{j.start("%s", command)}
	j.meetAt(j.services[0].addr())
	for rank := 0; servers > 1 && rank < servers; rank++ {
		j.services = append(j.services, j.start("server --rank %d", rank))
	}
	return j
}

// down checks that every service ends well on SIGTERM.
func (j *job) down() {
	for _, p := range slices.Backward(j.services) {
		p.signal(syscall.SIGTERM)
		p.succeeds()
	}
}

// kill ends every service at once, as a loss of power would.
func (j *job) kill() {
	for _, p := range j.services {
		p.signal(syscall.SIGKILL)
	}
	for _, p := range j.services {
		p.wait()
	}
}

// round runs one worker for each command line, in rank order, and returns their reports.
func (j *job) round(lines ...string) (reports []report) {
	j.t.Helper()
	for rank, p := range j.workers(lines...) {
		reports = append(reports, report{})
		require.NoError(j.t, json.Unmarshal([]byte(p.succeeds()), &reports[rank]))
	}
	return reports
}

func (j *job) workers(lines ...string) (workers []*process) {
	for rank, line := range lines {
		workers = append(workers, j.start("pushpull --json --rank %d %s", rank, line))
	}
	return workers
}

// each fills a command line in for n workers, with the rank in place of #.
func each(n int, line string) (lines []string) {
	for rank := range n {
		lines = append(lines, strings.ReplaceAll(line, "#", fmt.Sprint(rank)))
	}
	return lines
}

// testToken is for jobs that the test's own process visits.
const testToken = "test"

func providersNamed(names []string) []core.Provider {
	return slices.DeleteFunc(all.Providers(), func(p core.Provider) bool { return !slices.Contains(names, p.Name()) })
}

// visit gives a client in this process, which uses shm if the servers allow it. It is closed when the test ends.
func (j *job) visit() *kv.Client {
	j.t.Helper()
	c, err := kv.Visit(j.t.Context(), kv.Config{Scheduler: j.addr, Token: testToken, Providers: providersNamed(localProviders)})
	require.NoError(j.t, err)
	j.t.Cleanup(func() { _ = c.Close() }) // Its servers may have been killed.
	return c
}

type report struct {
	Keys       int      `json:"keys"`
	Bytes      int64    `json:"bytes"`
	Providers  []string `json:"providers"`
	PinnedPeak int64    `json:"pinned_peak_bytes"`
	Rank       int      `json:"rank"`
	GBPerS     float64  `json:"gb_per_s"`
	Version    int      `json:"version"`
	Moved      int64    `json:"moved_bytes"`
}

type status struct {
	Present int   `json:"workers_present"`
	Waiting int   `json:"workers_waiting"`
	Bytes   int64 `json:"bytes"`
	Names   []struct {
		Bytes   int64 `json:"bytes"`
		Readers []struct {
			Behind  int  `json:"behind"`
			Waiting bool `json:"waiting"`
		} `json:"readers"`
	} `json:"versions"`
	Servers []struct {
		Workers    map[string]int `json:"workers"`
		Pinned     int64          `json:"pinned_bytes"`
		PinnedPeak int64          `json:"pinned_peak_bytes"`
		Queues     int64          `json:"queues_bytes"`
	} `json:"servers"`
}

func (j *job) status() (s status) {
	require.NoError(j.t, json.Unmarshal([]byte(j.start("status --json").succeeds()), &s))
	return s
}

func (j *job) until(what string, done func() bool) {
	j.t.Helper()
	for deadline := time.Now().Add(j.patience); !done(); time.Sleep(10 * time.Millisecond) {
		require.True(j.t, time.Now().Before(deadline), "gave up waiting for %s", what)
	}
}

// vacancies holds the addresses that vacantAddr has returned. The kernel may offer one again while it is unused.
var vacancies sync.Map

// vacantAddr is on a loopback address that the other tests neither listen on nor dial from.
func vacantAddr(t testing.TB) string {
	for {
		l, err := net.Listen("tcp", "127.0.0.2:0")
		require.NoError(t, err)
		require.NoError(t, l.Close())
		if _, taken := vacancies.LoadOrStore(l.Addr().String(), true); !taken {
			return l.Addr().String()
		}
	}
}

type output struct {
	mu   sync.Mutex
	text strings.Builder
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

// A process is one kvserver. It is killed when the test ends.
type process struct {
	job            *job
	cmd            *exec.Cmd
	stdout, stderr output
	exited         chan struct{}
}

// start runs kvserver with arguments that are separated by spaces.
func (j *job) start(format string, args ...any) *process { return j.prepare(format, args...).launch() }

func (j *job) prepare(format string, args ...any) *process {
	p := &process{job: j, exited: make(chan struct{})}
	command := slices.Concat(j.under, []string{filepath.Join(binDir, "kvserver")}, strings.Fields(fmt.Sprintf(format, args...)))
	p.cmd = exec.Command(command[0], command[1:]...)
	p.cmd.Dir, p.cmd.Env, p.cmd.Stdout, p.cmd.Stderr = j.dir, j.env, &p.stdout, &p.stderr
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} // for a test binary that times out
	return p
}

func (p *process) launch() *process {
	t := p.job.t
	require.NoError(t, p.cmd.Start())
	go func() {
		defer close(p.exited)
		_ = p.cmd.Wait() // The state is kept in cmd.
	}()
	t.Cleanup(func() {
		_ = p.cmd.Process.Kill() // It may have exited.
		<-p.exited
		assert.NotRegexp(t, `DATA RACE|goroutine \d+ `, p.stderr.String())
		if t.Failed() {
			t.Logf("%v: %v\n%s%s", p.cmd.Args[1:], p.cmd.ProcessState, &p.stdout, &p.stderr)
		}
	})
	return p
}

func (p *process) signal(s os.Signal) { require.NoError(p.job.t, p.cmd.Process.Signal(s)) }

// watch waits for a condition that can come true only while the process runs.
func (p *process) watch(what string, done func() bool) {
	p.job.t.Helper()
	p.job.until(what, func() bool {
		select {
		case <-p.exited:
			require.True(p.job.t, done(), "%v exited before %s", p.cmd.Args[1:], what)
			return true
		default:
			return done()
		}
	})
}

// addr is what a service prints once it listens.
func (p *process) addr() string {
	p.watch("its address", func() bool { return strings.HasSuffix(p.stdout.String(), "\n") })
	return strings.TrimSpace(p.stdout.String())
}

func (p *process) logs(text string) {
	p.job.t.Helper()
	p.watch("the log line "+text, func() bool { return strings.Contains(p.stderr.String(), text) })
}

// underWay waits until the process has read more of its file than its buffers hold.
func (p *process) underWay() {
	p.watch("the transfer", func() bool { return p.read() > 20<<20 })
}

func (p *process) read() (bytes int64) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/io", p.cmd.Process.Pid))
	_, _ = fmt.Sscanf(string(text), "rchar: %d", &bytes)
	return bytes
}

func (p *process) wait() int {
	p.job.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(p.job.patience):
		p.signal(syscall.SIGQUIT) // It prints its goroutines.
		<-p.exited
		require.Fail(p.job.t, "a process hung", "%v", p.cmd.Args[1:])
	}
	return p.cmd.ProcessState.ExitCode()
}

// succeeds returns stdout.
func (p *process) succeeds() string {
	p.job.t.Helper()
	require.Zero(p.job.t, p.wait(), "%v", p.cmd.Args[1:])
	return p.stdout.String()
}

// fails checks for exit status 1, and an error that matches each pattern.
func (p *process) fails(patterns ...string) {
	t := p.job.t
	t.Helper()
	require.Equal(t, 1, p.wait(), "%v", p.cmd.Args[1:])
	_, text, found := strings.Cut("\n"+p.stderr.String(), "\nkvserver: ")
	require.True(t, found, "no error was printed")
	for _, pattern := range patterns {
		assert.Regexp(t, pattern, text)
	}
}
