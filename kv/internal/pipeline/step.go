package pipeline

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// shareFrom is the cost from which a step goes to the loop that owns its part. That is
// about 25 µs of work, and a sleeping loop takes about as long to wake.
const shareFrom = 1 << 20

// A Step is one part of a task, or less.
type Step struct {
	Offset int64 // in the tensor
	Size   int

	// Sources has each operand's bytes, if the task has sources.
	Sources [][]byte

	// Mapped has the destinations that are mapped into this process. The task's Work fills them.
	Mapped [][]byte

	// Result is sent to the other destinations. For a round or a pull of rows that has any, it is
	// memory for the Work to fill, and may be Sources[0]. For a pull of a tensor, the Work sets it.
	Result []byte

	task      *Task
	state     stepState
	weight    int // in its lane
	scratch   scratch
	slots     [][]byte // of the scratch memory, one for each operand
	transfers []fabric.Transfer
	pending   int // of those
	held      []fabric.Window
	job       loop.Job
	err       error       // of the job
	done      func(error) // of a transfer
}

type stepState uint8

const (
	fetching  stepState = iota
	computing           // as a job, which another loop may have
	writing
)

// inWindow is where the step's bytes lie in the operands' windows.
func (st *Step) inWindow() int { return int(st.Offset - st.task.Offset) }

// newStep makes a step's functions only once, so that later steps allocate nothing.
func (p *Pipeline) newStep(operands int) *Step {
	st := p.steps.Get()
	if st.done == nil {
		st.done = func(err error) { st.pending--; p.resume(st, err) }
		st.job.Work = func(local *loop.Local) { st.err = st.task.Work.Compute(st, local) }
		st.job.Done = func() { p.computed(st) }
	}
	if len(st.transfers) < operands {
		st.transfers = make([]fabric.Transfer, operands)
		for i := range st.transfers {
			st.transfers[i].Done = st.done
		}
	}
	st.slots = container.Zeroed(st.slots, operands)
	return st
}

// startStep starts the task's next step, and returns how much of the lane's turn that has used. It leaves no step behind if it fails.
func (p *Pipeline) startStep(t *Task) (used int, err error) {
	size := int(min(t.stepSize, t.End-t.next))
	written := slices.ContainsFunc(t.Operands, (*Operand).written)
	// The first slot also takes a result that has to be computed before it can be written.
	needsSlot := func(i int) bool {
		return t.Operands[i].fetched() && t.Land == nil || i == 0 && written && t.Op != wire.Pull
	}
	stride, total := (size+scratchAlign-1)&^(scratchAlign-1), 0
	for i := range t.Operands {
		if needsSlot(i) {
			total += stride
		}
	}
	var memory scratch
	if total > 0 {
		if memory, err = p.takeScratch(t.Lane, total); errors.Is(err, errNoScratch) {
			return 0, err
		} else if err != nil {
			return 0, fmt.Errorf("server %d has no room to work on key %s: %w", p.rank, wire.Quote(t.Key), err)
		}
	}
	st := p.newStep(len(t.Operands))
	st.task, st.state, st.Offset, st.Size, st.scratch, st.weight = t, fetching, t.next, size, memory, size*len(t.Operands)
	if t.Land != nil {
		st.slots[0] = t.Land(st.Offset)
	} else if total == 0 && !written { // It moves nothing, so a lane may have enough such steps to keep every loop busy.
		st.weight = p.pace.laneBytes() / (stepsInLane * p.loops.Len())
	}
	for i, rest := 0, memory.mem; len(rest) > 0; i++ {
		if needsSlot(i) {
			st.slots[i], rest = rest[:size], rest[stride:]
		}
	}
	t.steps, t.next = append(t.steps, st), t.next+int64(size)
	if t.next%t.Layout.Part == 0 {
		t.next += t.Layout.Stride() - t.Layout.Part
	}
	t.Lane.bytes += st.weight
	p.scratch.steps++

	if err = p.fetch(st); err == nil && st.pending == 0 {
		err = p.compute(st)
	}
	switch {
	case err == nil && st.state == computing:
		return 0, nil
	case err != nil || st.pending == 0:
		p.endStep(st)
	case len(p.running) > 1: // Lanes take scratch memory in turn, a step at a time.
		return turnBytes, nil
	}
	return size, err
}

func (p *Pipeline) fetch(st *Step) error {
	for i, o := range st.task.Operands {
		if o.fetched() {
			st.transfers[i].Open = st.task.Land == nil
			if err := o.Src.Fetch(&st.transfers[i], st.slots[i], st.inWindow()); err != nil {
				return err
			}
			st.pending++
		}
	}
	return nil
}

// resume takes a step further after one of its transfers, or its job, has ended.
func (p *Pipeline) resume(st *Step, err error) {
	if err == nil && st.pending == 0 && st.state == fetching {
		err = p.compute(st)
	}
	if t := st.task; err != nil || st.pending == 0 && st.state == writing {
		p.retire(st)
		p.settle(t, err)
	}
}

// compute runs when every source is at hand. It either submits a job, or computes and starts to write.
func (p *Pipeline) compute(st *Step) error {
	t := st.task
	if err := p.borrow(st); err != nil {
		return err
	}
	cost, err := t.Work.Prepare(st)
	switch {
	case err != nil:
		return err
	case cost >= shareFrom && t.Layout.Size > wire.MaxInline && p.loops.Accepts() && st.hold():
		st.state = computing
		p.loops.Submit(&st.job, p.owner(st))
		return nil
	case cost > 0:
		if err = t.Work.Compute(st, &p.loops.Local); err != nil {
			return err
		}
	}
	return p.write(st)
}

// owner deals a key's parts to the loops in turn. While the first loop has a step's transfers to see to, it owns none.
func (p *Pipeline) owner(st *Step) int {
	t, first := st.task, 0
	if len(st.held) == 0 {
		first = 1
	}
	owners := p.loops.Len() - first
	index := t.Layout.Index(st.Offset)*(t.Layout.Part/t.stepSize) + st.Offset%t.Layout.Part/t.stepSize
	return first + (wire.Home(t.Key, owners)+int(index%int64(owners)))%owners
}

// borrow sets Sources, Mapped and Result.
func (p *Pipeline) borrow(st *Step) error {
	st.Sources, st.Mapped, st.Result = st.Sources[:0], st.Mapped[:0], nil
	for i, o := range st.task.Operands {
		switch {
		case o.InlineIn:
			st.Sources = append(st.Sources, o.Payload)
		case o.fetched():
			st.Sources = append(st.Sources, st.slots[i])
		case o.Src.Len() > 0:
			src, err := o.Src.Borrow(st.inWindow(), st.Size)
			if err != nil {
				return err
			}
			st.Sources = append(st.Sources, src)
		}
		switch {
		case o.written():
			st.Result = st.slots[0]
		case o.InlineOut && st.Result == nil:
			st.Result = p.inline[:st.Size]
		case o.Dst.Len() > 0:
			dst, err := o.Dst.Borrow(st.inWindow(), st.Size)
			if err != nil {
				return err
			}
			st.Mapped = append(st.Mapped, dst)
		}
	}
	return nil
}

// hold keeps what the step has borrowed valid for another loop, and reports whether it could.
func (st *Step) hold() bool {
	for _, o := range st.task.Operands {
		for _, w := range [...]fabric.Window{o.Src, o.Dst, o.Progress} {
			if w.Len() == 0 || !w.Mapped() {
				continue
			}
			if err := w.Hold(); err != nil {
				st.unhold()
				return false
			}
			st.held = append(st.held, w)
		}
	}
	return true
}

func (st *Step) unhold() {
	for _, w := range st.held {
		w.Unhold()
	}
	st.held = st.held[:0]
}

// computed follows the step's job.
func (p *Pipeline) computed(st *Step) {
	st.unhold()
	st.state = writing
	err := st.err
	if err == nil {
		err = p.write(st)
	}
	p.resume(st, err)
}

// write sends the result to the destinations that are not mapped. It stays put until the step ends.
func (p *Pipeline) write(st *Step) error {
	st.state = writing
	if computed := st.task.Computed; computed != nil {
		return computed(st)
	}
	for i, o := range st.task.Operands {
		switch {
		case o.InlineOut && st.task.Op == wire.Round:
			st.task.Result = st.Result
		case o.InlineOut:
			// Such a tensor has one step. Answering now spares keeping its result.
			st.task.Operands[i] = nil
			o.Answer(st.Result, nil)
		case o.written():
			if err := o.Dst.Write(&st.transfers[i], st.Result, st.inWindow()); err != nil {
				return err
			}
			st.pending++
		}
	}
	if t := st.task; t.Result != nil && st.slots[0] != nil {
		t.Result = bytes.Clone(t.Result) // It outlasts the step's scratch memory.
	}
	return nil
}

// endStep gives back what a step has. Scratch memory that a device or a peer may still write stays in the pool's quarantine.
func (p *Pipeline) endStep(st *Step) {
	if st.state == computing {
		p.loops.Join(&st.job)
		st.unhold()
	}
	t, quarantined := st.task, false
	for i := range st.slots {
		if st.pending > 0 || st.slots[i] != nil {
			quarantined = st.transfers[i].Cancel() || quarantined
		}
	}
	for i := 0; st.Result != nil && i < len(t.Operands); i++ {
		if o := t.Operands[i]; o != nil && o.written() && !st.transfers[i].Confirmed() {
			o.Unconfirmed = true
		}
	}
	p.scratch.give(st.scratch, quarantined)
	p.scratch.steps--
	i := slices.Index(t.steps, st)
	t.steps = slices.Delete(t.steps, i, i+1)
	t.Lane.bytes -= st.weight
	clear(st.slots)
	clear(st.Sources)
	st.scratch, st.Result, st.pending = scratch{}, nil, 0
	p.steps.Put(st)
}

// retire is endStep for a step that others may have been waiting behind.
func (p *Pipeline) retire(st *Step) {
	l := st.task.Lane
	p.endStep(st)
	p.wakeWaiting()
	p.schedule(l)
}
