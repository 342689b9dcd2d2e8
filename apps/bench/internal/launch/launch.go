// Package launch runs a benchmark's job on this host, with each role in a process of its own.
package launch

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/pinion-ps/pinion/kv"
)

// roleVariable tells a child its role. It has its parent's arguments.
const roleVariable = "PINION_BENCH_ROLE"

// grace is how long a child has to end by itself.
const grace = 10 * time.Second

// A Body is what each worker or server does. Only worker 0 prints.
type Body func(ctx context.Context, cfg kv.Config) error

// Child reports whether this process was started by [Run].
func Child() bool { return os.Getenv(roleVariable) != "" }

// Serve is what the servers of most benchmarks do.
func Serve(ctx context.Context, cfg kv.Config) error {
	server, err := kv.StartServer(ctx, cfg)
	if err != nil {
		return err
	}
	return errors.Join(server.Wait(ctx), server.Close())
}

// Run calls body as a worker of the job at cfg.Scheduler. If there is none, it
// makes a job of the given size, in which this process is the scheduler and rank 0.
// Its servers call serve.
func Run(ctx context.Context, cfg kv.Config, workers, servers int, body, serve Body) (err error) {
	switch role, own := place(&cfg); {
	case !own || role == "worker":
		return body(ctx, cfg)
	case role != "":
		return serve(ctx, cfg)
	}
	scheduler, err := kv.StartScheduler(ctx, cfg, workers, servers)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, scheduler.Close()) }()
	cfg.Scheduler, cfg.Rank = scheduler.Addr(), new(0)
	return lead(ctx, cfg, workers, servers, body)
}

// place reports whether the job is bench's own, and if so fits cfg to it. Only a child has a role.
func place(cfg *kv.Config) (role string, own bool) {
	var rank int
	_, _ = fmt.Sscan(os.Getenv(roleVariable), &role, &rank, &cfg.Scheduler) // Only a child has it.
	switch {
	case role != "":
		cfg.Rank, cfg.Metrics, cfg.Pprof = &rank, "", false // The parent has the port.
	case cfg.Scheduler != "":
		return "", false
	case cfg.Token == "":
		cfg.Token = rand.Text()
	}
	if !cfg.Logger.Enabled(context.Background(), slog.LevelDebug) {
		cfg.Logger = slog.New(quiet{cfg.Logger.Handler()})
	}
	return role, true
}

// quiet drops the log lines about processes that join and leave, since the user did not start those.
type quiet struct{ slog.Handler }

func (q quiet) Enabled(ctx context.Context, level slog.Level) bool {
	return level > slog.LevelInfo && q.Handler.Enabled(ctx, level)
}

// lead calls body as rank 0, and starts the other processes. They are given cfg.Scheduler, which for a group is the invitation.
func lead(ctx context.Context, cfg kv.Config, workers, servers int, body Body) (err error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	serving, stopServers := context.WithCancel(ctx)
	defer stopServers()
	var working, all sync.WaitGroup
	for rank := range servers {
		all.Go(func() { run(serving, cfg, "server", rank, fail) })
	}
	for rank := 1; rank < workers; rank++ {
		working.Go(func() { run(ctx, cfg, "worker", rank, fail) })
	}
	if err = body(ctx, cfg); err != nil {
		fail(err)
	}
	late := time.AfterFunc(grace, func() { fail(errors.New("a worker did not end with the others")) })
	working.Wait()
	late.Stop()
	stopServers()
	all.Wait()
	if err == nil {
		err = context.Cause(ctx)
	}
	return err
}

// run waits for a child, which is stopped when ctx ends, and dies with this process.
func run(ctx context.Context, cfg kv.Config, role string, rank int, fail func(error)) {
	program, err := os.Executable()
	if err == nil {
		cmd := exec.CommandContext(ctx, program, os.Args[1:]...)
		cmd.Env = slices.Concat(os.Environ(), []string{"PINION_TOKEN=" + cfg.Token, fmt.Sprint(roleVariable, "=", role, " ", rank, " ", cfg.Scheduler)})
		cmd.Stderr = os.Stderr
		// In a group of its own, it is spared the terminal's Ctrl-C, and has no error of its own to print.
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
		if role == "server" {
			cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, grace
		}
		err = cmd.Run()
	}
	if err != nil && ctx.Err() == nil {
		fail(fmt.Errorf("%s %d: %w", role, rank, err))
	}
}
