package main

// #include "guard.h"
import "C"

import (
	"context"
	"errors"
	"slices"
	"sync"
	"unsafe"

	"github.com/pinion-ps/pinion/kv"
)

// A call is reused, with its storage.
type call struct {
	waiter  waiter
	in, out []kv.Tensor
	table   kv.Table
	handle  kv.Handle
	request *request // that it answers

	transaction *transaction // in which it writes

	traces   []kv.Trace
	tracesTo *C.pinion_trace

	poller   poller
	source   int
	sourceTo *C.int32_t
}

var (
	calls      = table[*call]{what: "call"}
	spareCalls = sync.Pool{New: func() any { return new(call) }}
)

func newCall(from *C.pinion_context) *call {
	c := spareCalls.Get().(*call)
	c.waiter.begin(from)
	return c
}

func (c *call) recycle() {
	if c.waiter.end(); c.request != nil {
		spareRequests.Put(c.request)
	}
	c.handle, c.request, c.transaction, c.tracesTo, c.sourceTo = kv.Handle{}, nil, nil, nil, nil
	spareCalls.Put(c)
}

// writer is asClient for a call that writes.
func (c *call) writer(n C.pinion_node) (client *kv.Client, err error) {
	client, c.transaction, err = asWriter(n)
	return client, err
}

// run starts the call unless there is an error, and then finishes it or gives it a number.
// A start that fails has done nothing, so it can be made again. In a transaction it would
// fail the commit, so there it is made once, with all the time that the caller allows.
func (c *call) run(err error, later *C.pinion_call, start func(context.Context) (kv.Handle, error)) *C.pinion_error {
	once := err == nil && c.transaction != nil
	if err == nil && !once {
		c.handle, err = start(&c.waiter)
	}
	if once || c.waiter.unfinished(err) {
		err = c.waiter.long(func(ctx context.Context) (err error) {
			c.handle, err = start(ctx)
			return err
		})
	}
	switch {
	case err != nil:
		c.transaction.note(err)
		c.recycle()
		return fail(err)
	case later == nil:
		return fail(c.finish())
	}
	c.waiter.end()
	number, err := calls.add(c)
	if *later = C.pinion_call(number); err != nil {
		c.transaction.note(err)
		_ = c.handle.Wait(ended)
	}
	return fail(err)
}

func (c *call) finish() (err error) {
	if c.waiter.from == nil || c.handle.Await(&c.waiter) {
		err = c.handle.Wait(&c.waiter)
	} else {
		err = c.waiter.long(c.handle.Wait)
	}
	c.report()
	c.recycle()
	return err
}

// report gives the caller what it asked to know of a call that has finished.
func (c *call) report() {
	if c.sourceTo != nil {
		*c.sourceTo = C.int32_t(c.source)
	}
	if c.tracesTo != nil {
		for i, t := range c.traces {
			unsafe.Slice(c.tracesTo, len(c.traces))[i] = C.pinion_trace{
				C.int64_t(t.Started), C.int64_t(t.Sent), C.int64_t(t.Arrived), C.int64_t(t.Landed),
				C.int64_t(t.Responded), C.int64_t(t.Replied), C.int64_t(t.Received), C.int64_t(t.Finished),
			}
		}
	}
}

// ended is a context that has.
var ended = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

//export goWait
func goWait(from *C.pinion_context, number C.pinion_call) *C.pinion_error {
	c, err := calls.remove(uint64(number))
	if err != nil {
		return fail(err)
	}
	c.waiter.begin(from)
	return fail(c.finish())
}

//export goPoll
func goPoll(number C.pinion_call, finished *C.int) *C.pinion_error {
	if finished == nil {
		return fail(errNull)
	}
	c, err := calls.borrow(uint64(number))
	if err == nil {
		*finished = cBool(c.handle.Await(ended))
		calls.giveBack(uint64(number), false)
	}
	return fail(err)
}

func pushMode(set C.int) kv.PushMode {
	if set != 0 {
		return kv.Set
	}
	return kv.Add
}

//export goPush
func goPush(from *C.pinion_context, n C.pinion_node, set C.int, first *C.pinion_tensor, count C.size_t, later *C.pinion_call) *C.pinion_error {
	c, mode := newCall(from), pushMode(set)
	client, err := c.writer(n)
	if err == nil {
		c.in, err = tensors(c.in, first, count)
	}
	return c.run(err, later, func(ctx context.Context) (kv.Handle, error) { return client.StartPush(ctx, mode, c.in...) })
}

//export goPull
func goPull(from *C.pinion_context, n C.pinion_node, first *C.pinion_tensor, count C.size_t, later *C.pinion_call) *C.pinion_error {
	c := newCall(from)
	client, err := asClient(n)
	if err == nil {
		c.out, err = tensors(c.out, first, count)
	}
	return c.run(err, later, func(ctx context.Context) (kv.Handle, error) { return client.StartPull(ctx, c.out...) })
}

// both converts a call's two lists.
func (c *call) both(in *C.pinion_tensor, inCount C.size_t, out *C.pinion_tensor, outCount C.size_t) (err error) {
	if c.in, err = tensors(c.in, in, inCount); err == nil {
		c.out, err = tensors(c.out, out, outCount)
	}
	return err
}

//export goPushPull
func goPushPull(from *C.pinion_context, n C.pinion_node, mean C.int, in, out *C.pinion_tensor, count C.size_t, later *C.pinion_call) *C.pinion_error {
	c, reduction := newCall(from), kv.Sum
	if mean != 0 {
		reduction = kv.Mean
	}
	w, err := asWorker(n)
	if err == nil {
		err = c.both(in, count, out, count)
	}
	return c.run(err, later, func(ctx context.Context) (kv.Handle, error) { return w.StartPushPull(ctx, reduction, c.in, c.out) })
}

//export goExchange
func goExchange(from *C.pinion_context, n C.pinion_node, e *C.pinion_exchange, later *C.pinion_call) *C.pinion_error {
	w, err := asWorker(n)
	if err != nil || e == nil {
		return fail(errors.Join(err, nullIf(e == nil)))
	}
	c, loose := newCall(from), e.loose != 0
	if c.traces, c.tracesTo = c.traces[:0], e.traces; e.traces != nil {
		c.traces = slices.Grow(c.traces, w.Servers())[:w.Servers()]
	}
	return c.run(c.both(e.send, e.send_count, e.receive, e.receive_count), later, func(ctx context.Context) (kv.Handle, error) {
		return w.StartExchange(ctx, kv.Exchange{Send: c.in, Receive: c.out, Loose: loose, Traces: c.traces})
	})
}
