// Package store measures calls on the store from plain clients, which are all in this process.
package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/apps/bench/internal/measure"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv"
)

// The names of the tests.
const (
	PushSet    = "push-set"
	PushAdd    = "push-add"
	Pull       = "pull"
	PullRows   = "pull-rows"
	StepRows   = "step-rows"
	Checkpoint = "checkpoint"
)

// Calls are the tests that each time one call.
var Calls = []string{PushSet, PushAdd, Pull, PullRows, StepRows}

// MaxClients keeps a mistyped count from exhausting the machine.
const MaxClients = 1024

// ParseTest checks the name of a test.
func ParseTest(name string) (string, error) {
	if name != Checkpoint && !slices.Contains(Calls, name) {
		return "", fmt.Errorf("write any of %s and %s", strings.Join(Calls, ", "), Checkpoint)
	}
	return name, nil
}

// Options say what to measure.
type Options struct {
	Tests    []string
	Sizes    []int64 // of one call, or of the store that a checkpoint holds
	Clients  int
	Memory   measure.Memory
	Duration time.Duration

	// Data is the servers' folder, if they have one that this process can see.
	Data string
}

// Check refuses a size that some test cannot have.
func (o Options) Check() error {
	for _, test := range o.Tests {
		for _, size := range o.Sizes {
			switch {
			case size == 0 || size%4 != 0:
				return fmt.Errorf("--size %d is not one or more float32 values: give a multiple of 4", size)
			case onRows(test) && (size%rowSize != 0 || size > kv.MaxIDs*rowSize):
				return fmt.Errorf("%s moves from 1 to %d rows of %d bytes, and --size %d is not that: give another, or leave it out with --test",
					test, kv.MaxIDs, rowSize, size)
			}
		}
	}
	return nil
}

type bench struct {
	ctx     context.Context
	cfg     kv.Config
	opts    Options
	clients []*kv.Client
}

// Run prints a result for each test and size, and then one for the disk if the servers have a folder.
func Run(ctx context.Context, cfg kv.Config, opts Options, out *measure.Printer) (err error) {
	if cfg.Pool, err = kv.NewPool(cfg); err != nil {
		return err
	}
	b := &bench{ctx: ctx, cfg: cfg, opts: opts}
	defer func() {
		for _, client := range b.clients {
			err = errors.Join(err, client.Close())
		}
		err = errors.Join(err, cfg.Pool.Close())
	}()
	for range opts.Clients {
		client, err := kv.Visit(ctx, cfg)
		if err != nil {
			return err
		}
		b.clients = append(b.clients, client)
	}
	for _, test := range opts.Tests {
		for _, size := range opts.Sizes {
			r, err := b.measure(test, size)
			if err == nil {
				err = out.Print(r)
			}
			if err != nil {
				return err
			}
		}
	}
	if opts.Data == "" {
		return nil
	}
	r, err := disk(ctx, opts.Data, opts.Duration)
	if err != nil {
		return err
	}
	return out.Print(r)
}

// measure gives each client a load, times the test, and then checks and deletes what it stored.
func (b *bench) measure(test string, size int64) (r measure.Result, err error) {
	call, callSize, timeTest := test, size, b.timeCalls
	if test == Checkpoint {
		call, callSize, timeTest = PushAdd, smallWrite, b.timeCheckpoint
	}
	loads := make([]*load, len(b.clients))
	for i, client := range b.clients {
		l := &load{ctx: b.ctx, client: client, test: call, key: newKey()}
		defer func() { err = errors.Join(err, b.delete(l.key), l.buffer.Free()) }()
		if l.buffer, err = b.opts.Memory.Alloc(b.cfg.Pool, nil, int(callSize)); err != nil {
			return r, err
		}
		if err = l.prepare(); err != nil {
			return r, err
		}
		loads[i] = l
	}
	if r, err = timeTest(loads, size); err != nil {
		return r, err
	}
	for _, l := range loads {
		right, err := l.right()
		if err != nil {
			return r, err
		}
		r.Verified = r.Verified && right
	}
	stats := b.clients[0].Stats()
	r.Test, r.Bytes, r.Data = test, size, b.opts.Data != ""
	r.Workers, r.Servers, r.Keys = len(b.clients), b.clients[0].Servers(), 1
	r.Provider, r.PinnedPeakBytes = strings.Join(stats.Providers, ","), stats.Pool.PinnedPeak
	return r, nil
}

func (b *bench) timeCalls(loads []*load, size int64) (r measure.Result, err error) {
	results, err := measure.Run(b.opts.Duration, size, func(count int, clock *measure.Clock) (measure.Batch, error) {
		return b.batch(loads, clock, func(calls int) bool { return calls < count })
	})
	if err != nil {
		return r, err
	}
	r = results[0]
	r.JobGBPerSecond, r.GBPerSecond = r.GBPerSecond, measure.Significant(r.GBPerSecond/float64(len(loads)))
	return r, nil
}

// batch has every client make one call after another, for as long as more says so.
func (b *bench) batch(loads []*load, clock *measure.Clock, more func(calls int) bool) (batch measure.Batch, err error) {
	var mu sync.Mutex // guards the clock and err
	var clients sync.WaitGroup
	registrations := measure.Registrations(b.cfg.Pool.Stats())
	clock.Start()
	for _, l := range loads {
		clients.Go(func() {
			for calls, failed := 0, false; !failed && more(calls); calls++ {
				start := clock.Now()
				failure := l.call()
				l.longest = max(l.longest, clock.Now()-start)
				mu.Lock()
				clock.LapSince(start)
				err = cmp.Or(err, failure)
				failed = err != nil
				mu.Unlock()
			}
		})
	}
	clients.Wait()
	batch = clock.Stop()
	batch.Registrations, batch.Verified = measure.Registrations(b.cfg.Pool.Stats())-registrations, true
	return batch, err
}

// newKey gives a key that no running job uses.
func newKey() string { return fmt.Sprintf("bench store %016x", rand.Uint64()) }

// delete is tried even after an interrupt.
func (b *bench) delete(keys ...string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(b.ctx), cmp.Or(b.cfg.PeerTimeout, fabric.DefaultPeerTimeout))
	defer cancel()
	if err := b.clients[0].Delete(ctx, keys...); err != nil {
		return fmt.Errorf("delete %q from the servers: %w", keys[0], err)
	}
	return nil
}
