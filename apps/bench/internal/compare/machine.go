package compare

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
)

// patience is how long a program may take beyond a turn.
const patience = time.Minute

// A machine runs programs on two cores.
type machine struct {
	Options
	cores [2]int
	dir   string
	found map[string]finding // programs that were built or tried
}

type finding struct {
	path string
	err  error
}

func newMachine(opts Options) (m *machine, err error) {
	var allowed unix.CPUSet
	if err = unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, os.NewSyscallError("sched_getaffinity", err)
	}
	if allowed.Count() < 2 || runtime.GOMAXPROCS(0) < 2 {
		return nil, errors.New("the peers spin on two cores, and this process has one: allow it two")
	}
	m = &machine{Options: opts, found: map[string]finding{}}
	for cpu, n := 0, 0; n < len(m.cores); cpu++ {
		if allowed.IsSet(cpu) {
			m.cores[n], n = cpu, n+1
		}
	}
	m.dir, err = os.MkdirTemp("", "bench-compare-")
	return m, err
}

// installed lists each copy of a program, those of the prefixes first.
func (m *machine) installed(name string) (paths []string) {
	var dirs []string
	for _, prefix := range m.Prefixes {
		dirs = append(dirs, filepath.Join(prefix, "bin"))
	}
	var seen []os.FileInfo
	for _, dir := range append(dirs, filepath.SplitList(os.Getenv("PATH"))...) {
		path, err := filepath.Abs(filepath.Join(dir, name))
		if _, notRunnable := exec.LookPath(path); err != nil || notRunnable != nil || dir == "" {
			continue
		}
		if info, err := os.Stat(path); err == nil && !slices.ContainsFunc(seen, func(s os.FileInfo) bool { return os.SameFile(s, info) }) {
			seen, paths = append(seen, info), append(paths, path)
		}
	}
	return paths
}

// once remembers what find says.
func (m *machine) once(name string, find func() (string, error)) (string, error) {
	f, ok := m.found[name]
	if !ok {
		f.path, f.err = find()
		m.found[name] = f
	}
	return f.path, f.err
}

// onCores calls f on a thread that may use only those cores, as may the programs that f starts.
// The thread ends with f.
func onCores(cores []int, f func() error) <-chan error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		var set unix.CPUSet
		for _, cpu := range cores {
			set.Set(cpu)
		}
		err := os.NewSyscallError("sched_setaffinity", unix.SchedSetaffinity(0, &set))
		if err == nil {
			err = f()
		}
		done <- err
	}()
	return done
}

// run returns what a program prints. It and its children are killed when ctx ends.
func (m *machine) run(ctx context.Context, cores []int, env []string, command ...string) (string, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, patience+10*m.Duration, errors.New("it took too long"))
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), &stdout, &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel, cmd.WaitDelay = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }, time.Second
	err := <-onCores(cores, cmd.Run)
	if err != nil {
		words := strings.Join(strings.Fields(stdout.String()+" "+stderr.String()), " ")
		err = fmt.Errorf("%s: %w: %q", filepath.Base(command[0]), errors.Join(context.Cause(ctx), err), words[max(len(words)-400, 0):])
	}
	return stdout.String(), err
}

func (m *machine) pinion(ctx context.Context, w Work, d time.Duration) (r measure.Result, err error) {
	command := slices.Concat(m.Pinion, []string{w.Test, "--provider", w.Provider, "--size", fmt.Sprint(w.Bytes), "--duration", d.String(), "--json"})
	var out string
	switch w.Test {
	case AllReduce: // As for Open MPI, each rank has a core of its own, and ordinary memory in huge pages.
		_, err = m.pairTo(ctx, &out, []string{"PINION_TOKEN=" + rand.Text()}, func(port string) (server, client []string) {
			command = append(command, "--ranks=2", "--memory=heap", "--huge-pages", "--scheduler="+loopback+":"+port)
			return slices.Concat(command, []string{"--rank=0"}), slices.Concat(command, []string{"--rank=1"})
		})
	case PushPull:
		command = append(command, "--workers=2", "--servers=1", "--keys=1")
		fallthrough
	default:
		out, err = m.run(ctx, m.cores[:], nil, command...)
	}
	if err == nil {
		err = json.Unmarshal([]byte(out), &r)
	}
	return r, err
}
