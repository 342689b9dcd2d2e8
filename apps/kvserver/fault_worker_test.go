package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/settings"
	"github.com/pinion-ps/pinion/providers/all"
)

// This is the worker of the fault test. It runs until its input ends, and prints an event on each line.

const (
	// hangTime is far above every timeout that the test sets.
	hangTime = 80 * time.Second

	registers = 3

	// wideLength has parts on both servers.
	wideLength = 64 << 10

	// receiptsPerKey is how many writes share a key, or a row, for their receipts.
	receiptsPerKey = 64
)

// A counter is keys, or rows, to all of which each write adds 1. The same commit adds 1 to the write's own receipt,
// so the store tells in the end how often each write was applied, even one whose outcome its caller never learnt.
var (
	counterKeys  = map[string][]string{"wide": {"wide", "beside 0", "beside 1"}, "small": {"small 0", "small 1", "small 2"}}
	counterTable = kv.Table{Key: "rows", Width: receiptsPerKey}
	counterRows  = []uint64{4, 5, 6, 7, 8, 9, 12, 19} // half on each of two servers
)

func counterTensors(counter string, value int32) (tensors []kv.Tensor) {
	for _, key := range counterKeys[counter] {
		tensors = append(tensors, kv.Wrap(key, slices.Repeat([]int32{value}, cmp.Or(map[string]int{"wide": wideLength}[key], 3))))
	}
	return tensors
}

func receiptKey(counter string, serial int64) string {
	return fmt.Sprint("receipts ", counter, " ", serial/receiptsPerKey)
}

// counts gives the least and the most that the tensors hold.
func counts(tensors ...kv.Tensor) (least, most int64) {
	least = math.MaxInt64
	for _, t := range tensors {
		values := kv.Values[int32](t)
		least, most = min(least, int64(slices.Min(values))), max(most, int64(slices.Max(values)))
	}
	return least, most
}

// An event is printed when a call begins, and again with End when it has ended.
type event struct {
	Op         string // on a register set or pull, on a counter add or count; or round, checkpoint or wrong
	Key        string // a transaction's is "wide rows"
	Value      int64  // that was given or read; for add, the write's serial number
	Most       int64  // for count, of which Value is the least
	Origin     int64  // the time at which the servers had last gone back
	Version    uint64
	Begin, End int64
	Err        string
	Partial    bool
	Cancelled  bool
}

func (e event) acknowledged() bool { return e.End != 0 && e.Err == "" }
func (e event) unknown() bool      { return e.End == 0 || e.Partial }

// fromFault reports whether a fault can cause the error.
func fromFault(err error, rollsBack bool) bool {
	if _, rolledBack := errors.AsType[*kv.RollbackError](err); rolledBack {
		return rollsBack
	}
	return errors.Is(err, core.ErrPeerLost) || errors.Is(err, core.ErrPeerLeft) || errors.Is(err, kv.ErrAgain)
}

func now() int64 {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &t)
	return t.Nano()
}

type faultWorker struct {
	*kv.Worker
	random    *rand.Rand    // for the calls on the store
	pace      time.Duration // a pause between calls, which is longer on a machine that needs a longer peer timeout
	took      int64         // by the last of those that succeeded
	rollsBack bool
	mu        sync.Mutex
	out       *json.Encoder
}

func (w *faultWorker) print(e event) {
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = w.out.Encode(e)
}

func (w *faultWorker) wrong(format string, args ...any) {
	w.print(event{Op: "wrong", Err: fmt.Sprintf(format, args...)})
}

func (w *faultWorker) call(what string, f func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), hangTime)
	defer cancel()
	err := f(ctx)
	if ctx.Err() != nil {
		w.wrong("%s hung: %v", what, err)
	} else if err != nil {
		time.Sleep(20 * w.pace)
	}
	return err
}

// record cancels one call in ten, at some point of its way.
func (w *faultWorker) record(e event, f func(context.Context, *event) error) {
	if version, at := w.Origin(); w.rollsBack {
		e.Version, e.Origin = version, at.UnixMicro()
	}
	e.Begin = now()
	w.print(e)
	err := w.call(e.Op, func(ctx context.Context) error {
		if w.random.IntN(10) == 0 {
			var cancel func()
			ctx, cancel = context.WithTimeout(ctx, time.Duration(w.random.Int64N(2*w.took+1)))
			defer cancel()
		}
		err := f(ctx, &e)
		e.End, e.Cancelled = now(), errors.Is(err, context.DeadlineExceeded) && ctx.Err() != nil
		return err
	})
	if err == nil {
		w.took = e.End - e.Begin
	} else {
		e.Err, e.Partial = err.Error(), errors.Is(err, kv.ErrPartial)
	}
	if err != nil && !e.Cancelled && !fromFault(err, w.rollsBack) {
		w.wrong("%s of %s: %v", e.Op, e.Key, err)
	}
	w.print(e)
}

func (w *faultWorker) useRegister(ctx context.Context, e *event) error {
	value := []int64{e.Value}
	if e.Op == "set" {
		return w.Push(ctx, kv.Set, kv.Wrap(e.Key, value))
	}
	err := w.Pull(ctx, kv.Wrap(e.Key, value))
	e.Value = value[0]
	return err
}

func (w *faultWorker) add(ctx context.Context, e *event) error {
	receipt := make([]int32, receiptsPerKey)
	receipt[e.Value%receiptsPerKey] = 1
	tensors := func(counter string) []kv.Tensor {
		return append(counterTensors(counter, 1), kv.Wrap(receiptKey(counter, e.Value), receipt))
	}
	ids := append(slices.Clone(counterRows), uint64(e.Value/receiptsPerKey))
	rows := append(slices.Repeat([]float32{1}, len(counterRows)*receiptsPerKey), make([]float32, receiptsPerKey)...)
	rows[len(counterRows)*receiptsPerKey+int(e.Value%receiptsPerKey)] = 1
	switch e.Key {
	case "wide", "small":
		return w.Push(ctx, kv.Add, tensors(e.Key)...)
	case "rows":
		return w.PushRows(ctx, counterTable, kv.Add, ids, rows)
	}
	tx := w.Begin()
	defer tx.Abort()
	err := tx.PushRows(ctx, counterTable, kv.Add, ids, rows)
	for _, t := range tensors("wide") {
		if err == nil {
			err = tx.Push(ctx, kv.Add, t)
		}
	}
	if err != nil {
		return err
	}
	return tx.Commit(ctx)
}

// count reads keys in one call, or in several through a snapshot. A pull of rows is no snapshot.
func (w *faultWorker) count(ctx context.Context, e *event) (err error) {
	tensors := counterTensors(e.Key, -1)
	switch {
	case e.Key == "rows":
		rows := make([]float32, len(counterRows)*receiptsPerKey)
		err = w.PullRows(ctx, counterTable, counterRows, rows)
		e.Value, e.Most = int64(slices.Min(rows)), int64(slices.Max(rows))
		return err
	case w.random.IntN(3) > 0:
		err = w.Pull(ctx, tensors...)
	default:
		var snapshot *kv.Snapshot
		if snapshot, err = w.Snapshot(ctx); err != nil {
			return err
		}
		defer snapshot.Release()
		for i := 0; i < len(tensors) && err == nil; i++ {
			err = snapshot.Pull(ctx, tensors[i])
		}
	}
	e.Value, e.Most = counts(tensors...)
	return err
}

func (w *faultWorker) useStore(stop context.Context, serial int64) {
	pick := func(names ...string) string { return names[w.random.IntN(len(names))] }
	for ; stop.Err() == nil; serial++ {
		time.Sleep(time.Duration(w.random.IntN(4)) * w.pace)
		w.record(event{Op: pick("set", "pull"), Key: fmt.Sprint("register ", w.random.IntN(registers)), Value: serial}, w.useRegister)
		w.record(event{Op: "add", Key: pick("wide", "small", "rows", "wide rows"), Value: serial}, w.add)
		w.record(event{Op: "count", Key: pick("wide", "small", "rows")}, w.count)
	}
}

// useRounds regroups after a failure, and now and then to take others in.
func (w *faultWorker) useRounds(stop context.Context) {
	values := make([]int32, wideLength)
	tensors := []kv.Tensor{kv.Wrap("round", values)}
	for stop.Err() == nil {
		var members []int
		err := w.call("regroup", func(context.Context) (err error) {
			members, err = w.Regroup(stop)
			return err
		})
		for n := int32(0); n < 10 && err == nil && stop.Err() == nil; n++ {
			var sum int32
			for _, rank := range members {
				sum += 1<<rank + n<<8
			}
			for i := range values {
				values[i] = 1<<w.Rank() + n<<8 + int32(i)
			}
			if err = w.call("round", func(ctx context.Context) error { return w.PushPull(ctx, kv.Sum, tensors, tensors) }); err != nil {
				break
			}
			for i, got := range values {
				if got != sum+int32(i*len(members)) {
					w.wrong("round %d of %v has %d at %d", n, members, got, i)
					break
				}
			}
			if w.print(event{Op: "round", Value: int64(len(members)), End: now()}); n == 5 {
				err = w.call("barrier", func(ctx context.Context) error { return w.Barrier(ctx) })
			}
			time.Sleep(5 * w.pace)
		}
	}
}

// resources counts a process's descriptors, and its mappings of pool memory and rings.
func resources(pid int) (descriptors, mappings int) {
	open, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	return len(open), strings.Count(string(maps), "/memfd:")
}

func runFaultWorker(seed uint64) error {
	cfg, err := settings.Load(settings.Providers{BuiltIn: all.Providers()})
	if err != nil {
		return err
	}
	stop, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		_, _ = io.Copy(io.Discard, os.Stdin)
	}()
	before, _ := resources(os.Getpid()) // Reading it starts Go's poller, which keeps descriptors.
	joined, err := kv.Join(stop, cfg)
	if err != nil {
		return err
	}
	w := &faultWorker{Worker: joined, pace: cfg.PeerTimeout / 2000, random: rand.New(rand.NewPCG(seed, 0)), rollsBack: os.Getenv("PINION_DURABILITY") == "checkpoint", out: json.NewEncoder(os.Stdout)}
	var uses sync.WaitGroup
	uses.Go(func() { w.useStore(stop, int64(seed)<<32) })
	uses.Go(func() { w.useRounds(stop) })
	uses.Wait()
	err = errors.Join(w.Close(), goleak.Find())
	if descriptors, mappings := resources(os.Getpid()); descriptors > before || mappings > 0 {
		w.wrong("%d descriptors and %d mappings are left", descriptors, mappings)
	}
	if err != nil {
		w.wrong("closing: %v", err)
	}
	return nil
}
