package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/settings"
	"github.com/pinion-ps/pinion/providers/all"
)

const clientArgument = "be a client of the store"

// client starts a process that adds 1 to the key "count", or pulls it, so many times or with -1 for ever. Or it only waits.
// It prints "done" after each call, and exits without closing its connections.
func (j *job) client(op string, size, times int) *process {
	p := j.prepare("")
	self, err := os.Executable()
	require.NoError(j.t, err)
	p.cmd.Path, p.cmd.Args = self, []string{self, clientArgument, op, fmt.Sprint(size), fmt.Sprint(times)}
	return p.launch()
}

func runClient(op, sizeText, timesText string) error {
	size, _ := strconv.Atoi(sizeText)
	times, _ := strconv.Atoi(timesText)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	cfg, err := settings.Load(settings.Providers{BuiltIn: all.Providers()})
	if err != nil {
		return err
	}
	c, err := kv.Visit(ctx, cfg)
	for t := filled("count", size, 1); err == nil && times != 0; times-- {
		switch op {
		case "add":
			err = c.Push(ctx, kv.Add, t)
		case "pull":
			err = c.Pull(ctx, t)
		default:
			<-ctx.Done()
		}
		if err == nil {
			fmt.Println("done")
		}
	}
	if errors.Is(err, kv.ErrPartial) {
		fmt.Println("unknown")
	}
	return err
}

func (p *process) calls() int32 { return int32(strings.Count(p.stdout.String(), "done\n")) }

func filled(key string, size int, value int32) kv.Tensor {
	return kv.Wrap(key, slices.Repeat([]int32{value}, size/4))
}

// count pulls a key whose elements must all be the same, and returns that value.
func (j *job) count(c *kv.Client, key string, size int) int32 {
	j.t.Helper()
	t := filled(key, size, -1)
	require.NoError(j.t, c.Pull(j.deadline(), t))
	require.True(j.t, bytes.Equal(t.Data[4:], t.Data[:size-4]), "%s holds a mix of values", key)
	return kv.Values[int32](t)[0]
}

// deadline ends a call that hangs.
func (j *job) deadline() context.Context {
	ctx, cancel := context.WithTimeout(j.t.Context(), j.patience)
	j.t.Cleanup(cancel)
	return ctx
}
