package main

// #include "guard.h"
import "C"

import (
	"context"
	"time"
)

// askEvery is how often a context's function is asked.
const askEvery = 50 * time.Millisecond

// A waiter blocks as a pinion_context says. The function must run on the caller's thread,
// which a parked goroutine cannot offer, so a long wait moves to a goroutine of its own.
//
// For the stretch before that, the waiter is itself the context. It makes no timer until
// a call parks, because that would cost more than a short call takes.
type waiter struct {
	from     *C.pinion_context // nil unless it has a function
	deadline time.Time         // zero if there is none
	until    time.Time         // the end of the first stretch, likewise

	timer context.Context
	stop  context.CancelFunc
}

func (w *waiter) begin(from *C.pinion_context) {
	if *w = (waiter{}); from == nil || from.timeout_ns == 0 && from.cancelled == nil {
		return
	}
	now := time.Now()
	if from.timeout_ns != 0 {
		w.deadline = now.Add(time.Duration(from.timeout_ns))
	}
	if w.until = w.deadline; from.cancelled != nil && (from.timeout_ns == 0 || time.Duration(from.timeout_ns) > askEvery) {
		w.from, w.until = from, now.Add(askEvery)
	}
}

func (w *waiter) end() {
	if w.stop != nil {
		w.stop()
	}
	*w = waiter{}
}

func (w *waiter) Deadline() (time.Time, bool) { return w.until, !w.until.IsZero() }
func (w *waiter) Value(any) any               { return nil }

func (w *waiter) Done() <-chan struct{} {
	if w.until.IsZero() {
		return nil
	}
	if w.timer == nil {
		w.timer, w.stop = context.WithDeadline(context.Background(), w.until)
	}
	return w.timer.Done()
}

// AfterFunc spares a context that is derived from this one a goroutine, which could outlast the call.
func (w *waiter) AfterFunc(f func()) (stop func() bool) {
	w.Done()
	return context.AfterFunc(w.timer, f)
}

func (w *waiter) Err() error {
	if !w.until.IsZero() && time.Until(w.until) <= 0 {
		return context.DeadlineExceeded
	}
	return nil
}

// unfinished reports whether an error only marks the end of the first stretch.
func (w *waiter) unfinished(err error) bool {
	return err != nil && w.from != nil && w.Err() != nil && kindOf(err) == C.PINION_TIMEOUT
}

// long runs f for all the time that is left.
func (w *waiter) long(f func(context.Context) error) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if !w.deadline.IsZero() {
		var stop context.CancelFunc
		ctx, stop = context.WithDeadline(ctx, w.deadline)
		defer stop()
	}
	if w.from == nil {
		return f(ctx)
	}
	done := make(chan error, 1)
	go func() { done <- f(ctx) }()
	ticker := time.NewTicker(askEvery)
	defer ticker.Stop()
	for {
		select {
		case err := <-done:
			return err
		case <-ticker.C:
			if C.is_cancelled(w.from) != 0 {
				cancel()
				return <-done
			}
		}
	}
}

// block is for a call that is never short.
func block(from *C.pinion_context, f func(context.Context) error) error {
	var w waiter
	w.begin(from)
	return w.long(f)
}

// A poller is the context of a call that invokes Poll on the caller's thread while it waits. Such a call needs no second stretch.
type poller struct {
	waiter
	asked     *C.pinion_context // nil unless it has a function
	cancelled bool
}

func (p *poller) begin(from *C.pinion_context) {
	if *p = (poller{}); from == nil {
		return
	}
	if from.timeout_ns != 0 {
		p.until = time.Now().Add(time.Duration(from.timeout_ns))
	}
	if from.cancelled != nil {
		p.asked = from
	}
}

func (p *poller) Poll() {
	if p.asked != nil && !p.cancelled {
		p.cancelled = C.is_cancelled(p.asked) != 0
	}
}

func (p *poller) Err() error {
	if p.cancelled {
		return context.Canceled
	}
	return p.waiter.Err()
}
