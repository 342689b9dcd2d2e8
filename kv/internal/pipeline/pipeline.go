// Package pipeline moves tensors through a server a part at a time: it fetches, computes and writes back.
//
// A [Task] is this server's share of one push, pull or round. Its [Operand]s are the windows that
// clients have lent for it, one for a push or a pull, and one for each worker in a round. The task is
// cut into [Step]s of at most one part. A step does three things:
//
//  1. It fetches into scratch memory the sources that are not mapped into this process.
//  2. It has the task's [Work] compute, on the event loop that owns the part.
//  3. It writes the result to the destinations that are not mapped.
//
// A [Lane] is a queue of tasks that has a few steps under way at once, so that those three overlap, and
// scratch memory stays small whatever the tensor's size. All of this package runs on the first loop, except Work.Compute.
package pipeline

import (
	"cmp"
	"errors"
	"math/bits"

	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/mempool"
)

const (
	// DefaultDepth covers the delay of a 400 Gb/s link, with parts of the largest size.
	DefaultDepth = 8

	// MinStep is the least that a round takes from each worker in one step.
	MinStep = 16 << 10

	// fullStep is what it takes from each of up to fullWorkers, where memory allows. A 400 Gb/s link
	// moves that in 2.6 µs, which is several times the work that a piece costs the server.
	fullStep, fullWorkers = 128 << 10, 256

	// stepsInLane is how many steps fit in scratch memory however many workers there are, down to steps of MinStep.
	stepsInLane = 4

	// turnBytes is how much one lane may compute on the first loop before the links are read again.
	turnBytes = 512 << 10
)

// A Pace is how a server works through its tasks. Its zero fields have defaults.
type Pace struct {
	Part  int64 // the most that a round takes from each worker in one step
	Depth int   // how many such parts a lane has on their way
}

func (p Pace) part() int64    { return cmp.Or(p.Part, wire.MaxPart) }
func (p Pace) laneBytes() int { return cmp.Or(p.Depth, DefaultDepth) * int(p.part()) }

// ScratchSize is the size of the scratch memory, given the pool's limit and how much of it can be pinned.
// It is one lane's worth, or more for full steps of many workers, up to the sixteenth of the pool that is left for rounds.
// It is less if only that can be pinned, but holds a step of every worker. It never takes more than half the pool.
func (p Pace) ScratchSize(poolLimit, pinnable int64, workers int) int64 {
	size := max(p.laneBytes(), wire.MaxPart, min(min(workers, fullWorkers)*fullStep*stepsInLane, int(poolLimit/16)))
	if pinnable >= wire.MaxPart && pinnable < int64(size) {
		size = 1 << (bits.Len64(uint64(pinnable)) - 1)
	}
	return min(int64(max(size, workers*MinStep)), poolLimit/2)
}

// A Lane has an allowance of its own, so a client that has stopped holds up only the tasks that need it. The zero Lane is empty.
type Lane struct {
	tasks container.Queue[Task]
	bytes int // of the steps under way

	scheduled    bool // it is among the pipeline's runnable lanes
	needsScratch bool // it is among those that wait for scratch memory
}

// A Pipeline runs the lanes of one server.
type Pipeline struct {
	// Workers is the most that a generation has had. The scratch memory is sized for it.
	Workers int

	rank  int
	pace  Pace
	loops *loop.Group
	run   func(func()) // has the first loop call a function soon

	runnable, running []*Lane
	turn              func() // p.runLanes, made once
	steps             container.FreeList[Step]
	inline            []byte // for a result that goes back inside messages
	scratch           scratchPool
}

// New returns the pipeline of the server with this rank. The caller closes it.
func New(rank int, pace Pace, pool *mempool.Pool, loops *loop.Group, run func(func())) *Pipeline {
	p := &Pipeline{Workers: 1, rank: rank, pace: pace, loops: loops, run: run, inline: make([]byte, wire.MaxInline)}
	p.turn = p.runLanes
	p.scratch = scratchPool{pool: pool, limit: pool.Stats().Limit, arena: new(arena)}
	check := p.checkStall
	p.scratch.alarm.Ring = func() { run(check) }
	return p
}

// Start puts a task at the end of its lane. A small round with nothing before it may finish within the call.
func (p *Pipeline) Start(t *Task) {
	first := t.Lane.tasks.First() == nil
	t.Lane.tasks.Push(&t.node, t)
	if first && t.Op == wire.Round && t.Layout.Size <= wire.MaxInline {
		p.advance(t.Lane)
	} else {
		p.schedule(t.Lane)
	}
}

// Stop ends a task's steps, and takes it off its lane. Its Work is not told.
func (p *Pipeline) Stop(t *Task) {
	if queued := t.node.Remove(); queued {
		p.schedule(t.Lane)
	}
	for len(t.steps) > 0 {
		p.retire(t.steps[0])
	}
}

func (p *Pipeline) schedule(l *Lane) {
	if l.scheduled || l.tasks.First() == nil {
		return
	}
	l.scheduled, p.runnable = true, append(p.runnable, l)
	if len(p.runnable) == 1 {
		p.run(p.turn)
	}
}

func (p *Pipeline) runLanes() {
	p.running, p.runnable = p.runnable, p.running[:0]
	for _, l := range p.running {
		l.scheduled = false
		p.advance(l)
	}
}

// advance starts steps until the lane is full, or has had its turn.
func (p *Pipeline) advance(l *Lane) {
	for used := 0; l.tasks.First() != nil && l.bytes < p.allowance(l.tasks.First()); {
		if used >= turnBytes {
			p.schedule(l)
			return
		}
		t := l.tasks.First()
		var err error
		if t.stepSize == 0 {
			t.stepSize, err = p.stepSize(t), t.Work.Begin()
		}
		if err == nil && t.next < t.End {
			var cost int
			if cost, err = p.startStep(t); errors.Is(err, errNoScratch) {
				return
			}
			used += cost
		}
		if err != nil || t.next >= t.End {
			t.node.Remove()
			p.settle(t, err)
		}
	}
}

// allowance is how many bytes a lane may have under way when it starts a step of this task.
func (p *Pipeline) allowance(t *Task) int {
	if t.Op == wire.Round {
		return max(p.pace.laneBytes(), p.scratch.arena.buffer.Len())
	}
	return p.pace.laneBytes()
}

// stepSize is a whole part, so that a push is staged a part at a time. A round of
// many workers takes less, to bound its scratch memory.
func (p *Pipeline) stepSize(t *Task) int64 {
	n := t.Layout.Part
	if t.Op == wire.Round && t.Layout.Size > wire.MaxInline {
		n = min(n, p.pace.part())
		for room := int64(p.scratchSize()); n > MinStep && n*int64(len(t.Operands))*stepsInLane > room; {
			n /= 2
		}
	}
	return n
}

// settle finishes a task that has failed, or has nothing left to do.
func (p *Pipeline) settle(t *Task, err error) {
	if err != nil || t.next >= t.End && len(t.steps) == 0 {
		p.Stop(t)
		t.Work.Finish(err)
	}
}
