package main

import (
	"bufio"
	"errors"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

// TestScripts runs testdata/*.txtar. Beside testscript's own commands, they have:
//
//	serve ARGS...         start kvserver serve on a free port, and set PINION_SCHEDULER
//	exits STATUS ARGS...  run kvserver, and check its exit status
//	numpy FILE            run one of the script's files in Python, after the prelude
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Vars = append(env.Vars, environment(env.WorkDir)...)
			env.Setenv("PATH", binDir)
			env.Values["t"] = env.T()
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"serve": serveCommand, "exits": exitsCommand, "numpy": numpyCommand},
	})
}

func serveCommand(ts *testscript.TestScript, _ bool, args []string) {
	cmd := exec.Command(filepath.Join(binDir, "kvserver"), append([]string{"serve", "--listen", "127.0.0.1:0"}, args...)...)
	cmd.Dir, cmd.SysProcAttr = ts.MkAbs("."), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	var log output
	cmd.Env, cmd.Stderr = environment(cmd.Dir), &log
	stdout, err := cmd.StdoutPipe()
	ts.Check(err)
	ts.Check(cmd.Start())
	t := ts.Value("t").(testscript.T)
	ts.Defer(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM) // Wait tells if it had already gone.
		if err := cmd.Wait(); err != nil {
			t.Fatal("kvserver serve: ", err, "\n", &log)
		}
	})
	addr, err := bufio.NewReader(stdout).ReadString('\n')
	ts.Check(err)
	ts.Setenv("PINION_SCHEDULER", strings.TrimSpace(addr))
}

func exitsCommand(ts *testscript.TestScript, _ bool, args []string) {
	status, err := 0, ts.Exec("kvserver", args[1:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		status = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(status) != args[0] {
		ts.Fatalf("the exit status is %d", status)
	}
}

func numpyCommand(ts *testscript.TestScript, _ bool, args []string) {
	if python() == "" {
		ts.Value("t").(testscript.T).Skip(noNumPy)
	}
	ts.Check(runNumPy(ts.MkAbs("."), ts.ReadFile(args[0])))
}
