// Package loop spreads a server's work over several event loops, each on a thread of its own.
//
// The first loop is the fabric's driver. It reads the links, and owns all that the protocols know:
// connections, sessions, keys and rounds. The parts of the tensors are dealt out among all loops, and the
// loop that owns a part does the arithmetic and the copying for it, so a part tends to stay in one core's cache.
//
// The first loop hands a [Job] to its owner through a ring, and later finds it finished. Both are
// single atomic words, so no loop takes a lock that another takes. The other loops own no connection
// and no pinned memory. They start with their first job, and sleep when they have none.
//
// The kernel may not run a loop for milliseconds, when processes outnumber cores. So the first
// loop never waits for a job to start: when it has nothing else to do, it takes the job back.
package loop

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/kv/internal/wire"
)

const (
	// MaxLoops limits a server's loops.
	MaxLoops = 64

	// defaultLoops is the most that a server runs unless it is told to. Its work is bound by memory
	// bandwidth, of which further cores add little, and the workers on its host need cores too.
	defaultLoops = 8

	// depth is how many jobs may be under way for each loop. It keeps a loop busy while the first does a job of its own.
	depth = 8

	// idleSpin is how long a loop polls its ring before it sleeps. It covers the time from one round
	// to the next, even if a worker has to be woken. After yieldAfter, it offers its core to others.
	idleSpin   = 300 * time.Microsecond
	yieldAfter = 5 * time.Microsecond

	// A job that keeps the first loop waiting for lateAfter has lost its core to another process.
	// Unless the number of loops was chosen, the first then works alone for soloTime.
	lateAfter = time.Millisecond
	soloTime  = 4 * time.Millisecond
)

// Local is one loop's own memory for its jobs.
type Local struct {
	// Block stays in the first-level cache. It is an allocation of its own so that it starts on a
	// cache line, which makes a round of 1 MiB about 6% faster.
	Block  []byte
	Slices [][]byte
	Loop   int // its number, from 0
}

func newLocal(loop int) Local { return Local{Block: make([]byte, wire.Block), Loop: loop} }

// A Job is work for any loop. It can be submitted again once Done has been called, or Join has returned.
type Job struct {
	Work func(*Local) // touches only memory that nothing else uses until then
	Done func()       // is called on the first loop

	state atomic.Uint32
	owner int
}

// The states of a job.
const (
	idle = iota
	queued
	running
	finished
)

// try runs the job unless another loop has taken it. A ring may still point to a job that was
// taken back and has been submitted again. That does no harm, since any loop can run any job.
func (j *Job) try(local *Local) bool {
	taken := j.state.CompareAndSwap(queued, running)
	if taken {
		j.Work(local)
		j.state.Store(finished)
	}
	return taken
}

// A Group is a server's loops. Its methods are for the first loop.
type Group struct {
	// Local is the first loop's.
	Local Local

	run     func(func()) // has the first loop call a function soon
	turn    func()       // g.takeTurn, made once
	due     bool         // a turn has been asked for
	adapts  bool
	others  []*loop // nil for one that has not started
	pending []*Job  // in order of submission
	waiting time.Time
	solo    time.Time

	life    context.Context
	end     context.CancelFunc
	running sync.WaitGroup
	fork    fork
}

type loop struct {
	ring   [4 * depth]atomic.Pointer[Job]
	tail   int // belongs to the first loop
	asleep atomic.Bool
	wake   chan struct{}
}

// New returns a group of n loops, or with 0 of as many as the cores call for.
// run has the first loop call a function soon. The caller closes the group.
func New(n int, run func(func())) *Group {
	g := &Group{Local: newLocal(0), run: run, adapts: n == 0, others: make([]*loop, cmp.Or(n, min(runtime.GOMAXPROCS(0), defaultLoops))-1)}
	g.turn = g.takeTurn
	g.life, g.end = context.WithCancel(context.Background())
	return g
}

// Len is the number of loops.
func (g *Group) Len() int { return len(g.others) + 1 }

// Close finishes the jobs that are under way, and ends the other loops. Later work stays on the first.
func (g *Group) Close() {
	g.end()
	g.running.Wait()
	g.others = nil
	for len(g.pending) > 0 {
		job := g.pending[0]
		g.Join(job)
		job.Done()
	}
}

// Accepts reports whether a job may be submitted now. If not, the caller does the work itself.
func (g *Group) Accepts() bool {
	if !g.solo.IsZero() && time.Now().After(g.solo) {
		g.solo = time.Time{}
	}
	return len(g.others) > 0 && len(g.pending) < depth*g.Len() && g.solo.IsZero()
}

// Submit queues a job on the loop with this index.
func (g *Group) Submit(job *Job, owner int) {
	g.hand(job, owner)
	g.pending = append(g.pending, job)
	g.askForTurn()
}

func (g *Group) hand(job *Job, owner int) {
	job.owner = owner
	job.state.Store(queued)
	if owner == 0 {
		return
	}
	l := g.others[owner-1]
	if l == nil {
		l = &loop{wake: make(chan struct{}, 1)}
		g.others[owner-1] = l
		g.running.Go(func() { l.serve(owner, g.life.Done()) })
	}
	// If the ring is full, the job waits to be taken back.
	if placed := l.ring[l.tail].CompareAndSwap(nil, job); placed {
		l.tail = (l.tail + 1) % len(l.ring)
	}
	if l.asleep.Load() {
		select {
		case l.wake <- struct{}{}:
		default:
		}
	}
}

func (g *Group) askForTurn() {
	if !g.due && len(g.pending) > 0 {
		g.due = true
		g.run(g.turn)
	}
}

// takeTurn runs at most one job, so that the links are read in between, and reports those that have finished.
func (g *Group) takeTurn() {
	g.due = false
	progressed := g.runOne()
	for i := 0; i < len(g.pending); i++ {
		if job := g.pending[i]; job.state.Load() == finished {
			g.pending = slices.Delete(g.pending, i, i+1)
			job.Done()
			i, progressed = -1, true // Done may have joined or submitted others.
		}
	}
	if progressed || len(g.pending) == 0 {
		g.waiting = time.Time{}
	} else {
		g.wait()
	}
	g.askForTurn()
}

// runOne takes the first loop's oldest job, or else the newest of another's, which that would reach last.
func (g *Group) runOne() bool {
	for _, job := range g.pending {
		if job.owner == 0 && job.try(&g.Local) {
			return true
		}
	}
	for _, job := range slices.Backward(g.pending) {
		if job.try(&g.Local) {
			return true
		}
	}
	return false
}

// wait is called again and again while the first loop has nothing to do but wait for another's job.
func (g *Group) wait() {
	now := time.Now()
	if g.waiting.IsZero() {
		g.waiting = now
	}
	waited := now.Sub(g.waiting)
	if waited > lateAfter && g.adapts {
		g.solo = now.Add(soloTime)
	}
	if waited > 10*yieldAfter {
		yield() // That loop may be waiting for this very core.
	}
}

// Join returns when a job has run, and does not call its Done.
func (g *Group) Join(job *Job) {
	for job.try(&g.Local); job.state.Load() != finished; {
		g.wait()
	}
	g.waiting = time.Time{}
	if i := slices.Index(g.pending, job); i >= 0 {
		g.pending = slices.Delete(g.pending, i, i+1)
	}
}

func yield() {
	runtime.Gosched()
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
}

func (l *loop) serve(number int, end <-chan struct{}) {
	local := new(newLocal(number))
	for head, idleSince := 0, time.Now(); ; {
		if job := l.ring[head].Load(); job != nil {
			l.ring[head].Store(nil)
			job.try(local)
			head, idleSince = (head+1)%len(l.ring), time.Now()
			continue
		}
		if idle := time.Since(idleSince); idle < yieldAfter {
			continue
		} else if idle < idleSpin {
			yield()
			continue
		}
		// Pairs with hand: either that sees asleep, or this sees the job.
		l.asleep.Store(true)
		if l.ring[head].Load() == nil {
			select {
			case <-l.wake:
			case <-end:
				return
			}
		}
		l.asleep.Store(false)
		idleSince = time.Now()
	}
}

// A fork is one call of Each.
type fork struct {
	work  func(i int)
	count int64
	next  atomic.Int64
	jobs  []*Job
}

func (f *fork) drain(*Local) {
	for i := f.next.Add(1) - 1; i < f.count; i = f.next.Add(1) - 1 {
		f.work(int(i))
	}
}

// Each calls work for every i below count, on the first loop and up to so many others, and returns when all calls have.
func (g *Group) Each(count, others int, work func(i int)) {
	f := &g.fork
	f.work, f.count = work, int64(count)
	f.next.Store(0)
	others = min(others, len(g.others))
	if others > 0 && !g.Accepts() {
		others = 0
	}
	for len(f.jobs) < others {
		f.jobs = append(f.jobs, &Job{Work: f.drain})
	}
	for i, job := range f.jobs[:others] {
		g.hand(job, i+1)
	}
	f.drain(nil)
	for _, job := range f.jobs[:others] {
		g.Join(job)
	}
}
