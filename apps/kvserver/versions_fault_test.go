package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/settings"
	"github.com/pinion-ps/pinion/providers/all"
)

const versionsArgument = "publish or fetch versions"

// weights are those of a step. Every part of them differs from that of any other step, and by little.
func weights(step int) []kv.Tensor {
	tensors := []kv.Tensor{filled("large", 1<<20, 7), filled("small", 400, 7)}
	for _, t := range tensors {
		for values, at := kv.Values[int32](t), 0; at < len(values); at += 25 {
			values[at] = int32(step)
		}
	}
	return tensors
}

// runVersions is a reader, or with a number that rank of two which publish, or else a publisher by itself. It prints the versions, and never succeeds.
func runVersions(role string) error {
	ctx := context.Background()
	cfg, err := settings.Load(settings.Providers{BuiltIn: all.Providers()})
	if err != nil {
		return err
	}
	c, err := kv.Visit(ctx, cfg)
	if err != nil {
		return err
	}
	for held, got := uint64(0), weights(-1); role == "reader"; {
		before := bytes.Clone(got[0].Data)
		v, err := c.Fetch(ctx, "m", kv.Want{After: &held}, got...)
		step, _ := strconv.Atoi(v.Metadata["step"])
		switch {
		case err != nil && !errors.Is(err, kv.ErrTouched) && !bytes.Equal(before, got[0].Data):
			return fmt.Errorf("WRONG: the destination has changed, after: %w", err)
		case err != nil:
		case !slices.EqualFunc(got, weights(step), func(a, b kv.Tensor) bool { return bytes.Equal(a.Data, b.Data) }):
			return fmt.Errorf("WRONG: version %d is a mix", v.Number)
		default:
			held = v.Number
			fmt.Println(v.Number, step)
		}
	}
	for {
		// The ranks share nothing but the clock.
		const period = 100
		step := int(time.Now().UnixMilli()/period%1e8) + 1
		time.Sleep(time.Until(time.Now().Truncate(period * time.Millisecond).Add(period * time.Millisecond)))
		how := kv.Publication{Tag: fmt.Sprint(step), JoinTimeout: period / 2 * time.Millisecond}
		own := weights(step)
		if rank, err := strconv.Atoi(role); err == nil {
			step = -step
			own, how.Rank, how.Ranks = weights(step), rank, 2
			for i, t := range own {
				half := t.Shape[0] / 2
				own[i] = kv.Wrap(t.Key, kv.Values[int32](t)[int64(rank)*half:][:half]).Slice(t.Shape, []int64{int64(rank) * half})
			}
		}
		how.Metadata = map[string]string{"step": fmt.Sprint(step)}
		if v, err := c.Publish(ctx, "m", how, own...); err == nil {
			fmt.Println(v.Number, step)
		}
	}
}

// TestFaultsOfVersions kills publishers, readers and servers. KILLS says how often.
func TestFaultsOfVersions(t *testing.T) {
	t.Parallel()
	kills, err := strconv.Atoi(cmp.Or(os.Getenv("KILLS"), "30"))
	require.NoError(t, err)
	j := local.newJob(t, "PINION_TOKEN="+testToken, "PINION_DATA=data").up(1, 2)
	var started []*process
	client := func(role, provider string) func() *process {
		return func() *process {
			p := j.prepare("")
			p.cmd.Path, p.cmd.Args, p.cmd.Env = testBinary(t), []string{"versions", versionsArgument, role}, append(slices.Clip(j.env), "PINION_PROVIDER="+provider)
			started = append(started, p)
			return p.launch()
		}
	}
	starts := []func() *process{
		func() *process { return j.start("server --rank 0") }, func() *process { return j.start("server --rank 1") },
		client("0", "shm"), client("1", "tcp"), client("alone", "tcp"), client("reader", "shm"), client("reader", "tcp"), client("reader", "tcp"),
	}
	const firstClient, firstReader = 2, 5
	running := slices.Clone(j.services[1:])
	for _, start := range starts[firstClient:] {
		running = append(running, start())
	}
	// progress waits until a process has printed one more version, and starts it again if it has lost a server while joining.
	progress := func(i int) {
		before := running[i].stdout.String()
		j.until("a version", func() bool {
			for i, p := range running {
				select {
				case <-p.exited:
					require.NotContains(t, p.stderr.String(), "WRONG")
					running[i] = starts[i]()
				default:
				}
			}
			return !strings.HasPrefix(before, running[i].stdout.String())
		})
	}
	random := rand.New(rand.NewPCG(1, 0))
	for range kills {
		progress(firstReader + random.IntN(3))
		time.Sleep(time.Duration(random.IntN(100_000)) * time.Microsecond)
		i := random.IntN(len(running))
		_ = running[i].cmd.Process.Signal(syscall.SIGKILL) // It may have exited.
		running[i].wait()
	}
	for i := firstReader; i < len(running); i++ {
		progress(i)
	}
	for _, p := range running[firstClient:] {
		_ = p.cmd.Process.Signal(syscall.SIGKILL) // It may have exited.
		p.wait()
	}

	steps, together := map[int]string{}, 0
	for _, p := range started {
		require.NotContains(t, p.stderr.String(), "WRONG")
		last := 0
		for _, line := range regexp.MustCompile(`(\d+) (-?\d+)\n`).FindAllStringSubmatch(p.stdout.String(), -1) {
			number, _ := strconv.Atoi(line[1])
			require.Greater(t, number, last)
			require.Equal(t, cmp.Or(steps[number], line[2]), line[2], "version %d has changed", number)
			steps[number], last, together = line[2], number, together+strings.Count(line[2], "-")
		}
	}
	t.Logf("%d kills and %d versions", kills, len(steps))
	require.Positive(t, together)
	j.until("the drafts to go", func() bool {
		s := j.status()
		return s.Bytes == 2*(1<<20+400) && s.Names[0].Bytes == s.Bytes
	})
}
