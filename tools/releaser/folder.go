package main

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// A folder is a place to run commands in.
type folder struct {
	path string
	env  []string // on top of this process's
}

func (f folder) in(dir string) folder { return folder{filepath.Join(f.path, dir), f.env} }

func (f folder) with(env ...string) folder { return folder{f.path, slices.Concat(f.env, env)} }

func (f folder) command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir = f.path
	cmd.Env = append(cmd.Environ(), f.env...)
	return cmd
}

// run returns the command's output, trimmed. Its error holds what the command said.
func (f folder) run(ctx context.Context, name string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := f.command(ctx, name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s %s: %w\n%s", name, strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return strings.TrimSpace(string(out)), err
}

// do runs a command whose output is of no use.
func (f folder) do(ctx context.Context, name string, args ...string) error {
	_, err := f.run(ctx, name, args...)
	return err
}
