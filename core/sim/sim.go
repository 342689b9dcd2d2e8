// Package sim runs state machines under a seeded clock, network and crashes.
//
// A protocol in Pinion is a state machine with no goroutine, socket or clock. A scenario
// creates such machines, puts each in a [Process], joins them with [Pipe]s, and schedules
// faults. All of that runs on one goroutine in simulated time, and every choice comes
// from one seed, so a schedule that fails once fails every time.
//
// [Run] tries thousands of seeds, and names the first that fails. With SIM_SEED set, it runs
// that seed alone and prints every event. SIM_SCHEDULES changes how many seeds are tried.
package sim

import (
	"container/heap"
	"fmt"
	"io"
	"math/rand/v2"
	"time"
)

// A World is the clock, the events to come and the source of every random choice.
type World struct {
	*rand.Rand

	now     time.Duration
	events  eventQueue
	made    uint64
	trace   io.Writer
	failure error
}

// NewWorld returns a world at time zero. If trace is not nil, [World.Logf] writes there.
func NewWorld(seed uint64, trace io.Writer) *World {
	return &World{Rand: rand.New(rand.NewPCG(seed, 0)), trace: trace}
}

// Now is the simulated time.
func (w *World) Now() time.Duration { return w.now }

// After calls f once d has passed. Events that are due together run in the order of these calls.
func (w *World) After(d time.Duration, f func()) {
	w.made++
	heap.Push(&w.events, event{at: w.now + max(d, 0), order: w.made, run: f})
}

// Between picks a duration from least to most.
func (w *World) Between(least, most time.Duration) time.Duration {
	return least + time.Duration(w.Int64N(int64(most-least)+1))
}

// Advance runs the events of the next d. It stops at the first failure.
func (w *World) Advance(d time.Duration) {
	end := w.now + d
	for w.failure == nil && len(w.events) > 0 && w.events[0].at <= end {
		next := heap.Pop(&w.events).(event)
		w.now = next.at
		next.run()
	}
	w.now = end
}

// Logf adds a line to the trace.
func (w *World) Logf(format string, args ...any) {
	if w.trace != nil {
		fmt.Fprintf(w.trace, "%12v  %s\n", w.now, fmt.Sprintf(format, args...))
	}
}

// Require fails the schedule unless ok is true. The first failure is the one that is reported.
func (w *World) Require(ok bool, format string, args ...any) {
	if !ok && w.failure == nil {
		w.failure = fmt.Errorf("at %v: %s", w.now, fmt.Sprintf(format, args...))
	}
}

// Err is the schedule's failure, or nil.
func (w *World) Err() error { return w.failure }

type event struct {
	at    time.Duration
	order uint64
	run   func()
}

type eventQueue []event

func (q eventQueue) Len() int      { return len(q) }
func (q eventQueue) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q *eventQueue) Push(e any)   { *q = append(*q, e.(event)) }

func (q eventQueue) Less(i, j int) bool {
	return q[i].at < q[j].at || q[i].at == q[j].at && q[i].order < q[j].order
}

func (q *eventQueue) Pop() any {
	last := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return last
}
