package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/apps/kvserver/internal/collectivetest"
	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
	"github.com/pinion-ps/pinion/kv/settings"
	"github.com/pinion-ps/pinion/providers/all"
	"github.com/pinion-ps/pinion/providers/plugin"
)

const rankArgument = "be a rank of a group"

// rankWork is what the ranks of a group do, on int32 tensors.
type rankWork struct {
	Rank, Ranks int
	Lengths     []int // for every kind of call, on the heap and in the pool
	Sum         int   // the length of one all-reduce on the heap, which comes last
}

// rank starts a process that checks the results of its calls, and then prints its kv.Stats.
func (j *job) rank(rank int, work rankWork, env ...string) *process {
	work.Rank = rank
	text, err := json.Marshal(work)
	require.NoError(j.t, err)
	p := j.prepare("")
	p.cmd.Args = append(p.cmd.Args[:len(j.under)], testBinary(j.t), rankArgument, string(text))
	if p.cmd.Env = slices.Concat(j.env, env, []string{"PINION_TOKEN=" + testToken}); len(j.under) == 0 {
		p.cmd.Path = p.cmd.Args[0]
	}
	return p.launch()
}

// ranks starts all of a group on this host.
func (j *job) ranks(work rankWork) (ranks []*process) {
	j.meetAt(vacantAddr(j.t))
	for rank := range work.Ranks {
		ranks = append(ranks, j.rank(rank, work))
	}
	return ranks
}

// stats waits for a rank to succeed.
func (p *process) stats() (stats kv.Stats) {
	p.job.t.Helper()
	require.NoError(p.job.t, json.Unmarshal([]byte(p.succeeds()), &stats))
	return stats
}

func runRank(text string) (err error) {
	var work rankWork
	if err = json.Unmarshal([]byte(text), &work); err != nil {
		return err
	}
	cfg, err := settings.Load(settings.Providers{BuiltIn: all.Providers(), Plugins: plugin.Load})
	if err != nil {
		return err
	}
	if cfg.Pool, err = kv.NewPool(cfg); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cfg.Pool.Close()) }()
	cfg.Rank, cfg.Workers = &work.Rank, work.Ranks
	g, err := collective.Join(context.Background(), cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, g.Close()) }()

	for _, length := range work.Lengths {
		for _, c := range collectivetest.Cases(work.Rank, work.Ranks, length) {
			if err = errors.Join(check(g, c, nil), check(g, c, cfg.Pool.Alloc)); err != nil {
				return err
			}
		}
	}
	if work.Sum > 0 {
		err = check(g, collectivetest.AllReduce(work.Rank, work.Ranks, work.Sum), nil)
	}
	if err != nil {
		return err
	}
	stats := g.Stats() // No rank has left yet.
	return errors.Join(g.Barrier(context.Background()), json.NewEncoder(os.Stdout).Encode(stats))
}

// check makes a call on memory from alloc, or with nil on the heap.
func check(g *collective.Group, c collectivetest.Case, alloc func(int) (core.Buffer, error)) (err error) {
	var buffers []core.Buffer
	call := c.Call(func(values []int32) kv.Tensor {
		t := kv.Wrap("", slices.Clone(values))
		if alloc != nil {
			b, failure := alloc(len(t.Data))
			copy(b.Bytes(), t.Data)
			t.Data, buffers, err = b.Bytes(), append(buffers, b), errors.Join(err, failure)
		}
		return t
	})
	if err == nil {
		err = g.Do(context.Background(), call)
	}
	if err == nil && c.Want != nil && !bytes.Equal(kv.Wrap("", c.Want).Data, call.Out[0].Data) {
		err = fmt.Errorf("the %v of %d elements is wrong (in the pool: %t)", c.Kind, len(c.Want), alloc != nil)
	}
	for _, b := range buffers {
		err = errors.Join(err, b.Free())
	}
	return err
}
