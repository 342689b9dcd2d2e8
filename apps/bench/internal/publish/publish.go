// Package publish measures versions: worker 0 publishes them, and the other workers wait for each and fetch it.
package publish

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/dtype"
)

// Options say what to measure.
type Options struct {
	Sizes    []int64 // of the whole model
	Keys     int
	Changed  float64 // the percentage of its 16-bit values that each step changes
	Memory   measure.Memory
	Duration time.Duration
}

// warmUps fill the servers' pools: with the two versions that they keep, and the next.
const warmUps = 4

type bench struct {
	*kv.Worker
	ctx    context.Context
	opts   Options
	name   string
	memory []byte
	model  []kv.Tensor
	last   uint64
}

// Run is one worker's part. Worker 0 prints a result for each size.
func Run(ctx context.Context, cfg kv.Config, opts Options, out *measure.Printer) (err error) {
	if cfg.Pool, err = kv.NewPool(cfg); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cfg.Pool.Close()) }()
	b := &bench{ctx: ctx, opts: opts}
	if b.Worker, err = kv.Join(ctx, cfg); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.Close()) }()
	if b.Workers() < 2 {
		return errors.New("this needs a job of two workers or more: a publisher, and its readers")
	}
	id, err := b.share(rand.Int64())
	if err != nil {
		return err
	}
	b.name = fmt.Sprintf("bench publish %016x", id[0][0])
	for _, size := range opts.Sizes {
		buffer, err := opts.Memory.Alloc(cfg.Pool, nil, int(size))
		if err != nil {
			return err
		}
		r, err := b.measure(buffer.Bytes)
		if b.Rank() == 0 && b.last > 0 {
			err = errors.Join(err, b.Unpublish(context.WithoutCancel(ctx), b.name))
		}
		if err = errors.Join(err, buffer.Free()); err == nil && b.Rank() == 0 {
			err = out.Print(r)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// share gives each worker's values, by rank.
func (b *bench) share(values ...int64) ([][]int64, error) {
	all := make([]int64, len(values)*b.Workers())
	copy(all[b.Rank()*len(values):], values)
	tensors := []kv.Tensor{kv.Wrap(fmt.Sprint("bench publish ", len(values)), all)}
	return slices.Collect(slices.Chunk(all, len(values))), b.PushPull(b.ctx, kv.Sum, tensors, tensors)
}

// change makes the model of a step from that of the one before.
func (b *bench) change(memory []byte, step int) {
	random := rand.New(rand.NewPCG(uint64(step), 0))
	if step == 0 || b.opts.Changed == 100 {
		block := make([]byte, 65521)
		for i := range block {
			block[i] = byte(random.Uint32())
		}
		measure.Fill(memory, block)
		return
	}
	for at := 0.0; ; {
		if at += random.ExpFloat64() * 100 / b.opts.Changed; at >= float64(len(memory)/2) {
			return
		}
		memory[2*int(at)]++
	}
}

// What a worker says of a step. The times are of the day, so across hosts they are only as good as the clocks.
const (
	began = iota // the publish, or for a reader the read
	ended
	moved
	wrong
	enough
	facts
)

func (b *bench) measure(memory []byte) (r measure.Result, err error) {
	b.memory, b.model = memory, nil
	for i, values := 0, int64(len(memory)/2); i < b.opts.Keys; i++ {
		from, to := values*int64(i)/int64(b.opts.Keys), values*int64(i+1)/int64(b.opts.Keys)
		b.model = append(b.model, kv.Tensor{Info: kv.Info{Key: fmt.Sprint("w", i), DType: dtype.BFloat16, Shape: []int64{to - from}}, Data: memory[2*from : 2*to]})
	}
	var whole, held, wakes, copies []float64
	var elapsed time.Duration
	want := make([]byte, len(memory))
	r.Verified = true
	for step := 0; ; step++ {
		b.change(want, step)
		start := time.Now()
		if b.Rank() == 0 {
			copy(memory, want)
		}
		copying := time.Since(start)
		own, err := b.step(want)
		if len(whole) >= 2 && elapsed >= b.opts.Duration {
			own[enough] = 1
		}
		var all [][]int64
		if err == nil {
			all, err = b.share(own[:]...)
		}
		if err != nil {
			return r, err
		}
		publisher, reader := all[0], slices.Clone(all[1])
		for _, other := range all[1:] {
			for i := range reader {
				reader[i] = max(reader[i], other[i])
			}
		}
		if r.Verified = r.Verified && reader[wrong] == 0; step >= warmUps {
			elapsed, r.MovedBytes = elapsed+time.Duration(reader[ended]-publisher[began]), reader[moved]
			whole, held = append(whole, float64(reader[ended]-publisher[began])), append(held, float64(publisher[ended]-publisher[began]))
			wakes, copies = append(wakes, float64(reader[began]-publisher[ended])), append(copies, float64(copying))
		}
		if publisher[enough] != 0 {
			break
		}
	}
	micros := func(times []float64, percent int) float64 {
		slices.Sort(times)
		return measure.Significant(times[len(times)*percent/100] / 1000)
	}
	stats := b.Stats()
	r.Test, r.Provider, r.Bytes, r.Keys, r.Workers, r.Servers = "publish", strings.Join(stats.Providers, ","), int64(len(memory)), b.opts.Keys, b.Workers(), b.Servers()
	r.P50, r.P99, r.Publish, r.Wake, r.Copy = micros(whole, 50), micros(whole, 99), micros(held, 50), micros(wakes, 50), micros(copies, 50)
	r.Ops, r.GBPerSecond, r.PinnedPeakBytes = int64(len(whole)), measure.Significant(float64(r.Bytes)/r.P50/1000), stats.Pool.PinnedPeak
	return r, nil
}

func (b *bench) step(want []byte) (own [facts]int64, err error) {
	if err = b.Barrier(b.ctx); err != nil {
		return own, err
	}
	var v kv.Version
	if b.Rank() == 0 {
		own[began] = time.Now().UnixNano()
		v, err = b.Publish(b.ctx, b.name, kv.Publication{}, b.model...)
	} else {
		var r *kv.VersionReader
		if r, err = b.OpenVersion(b.ctx, b.name, kv.Want{After: &b.last}); err != nil {
			return own, err
		}
		own[began] = time.Now().UnixNano()
		err = r.Read(b.ctx, b.model...)
		v = r.Version()
		r.Close()
	}
	own[ended], own[moved], b.last = time.Now().UnixNano(), v.Moved, max(b.last, v.Number)
	if err == nil {
		err = b.Barrier(b.ctx) // The check must not take a core from another reader.
	}
	if !bytes.Equal(want, b.memory) {
		own[wrong] = 1
	}
	return own, err
}
