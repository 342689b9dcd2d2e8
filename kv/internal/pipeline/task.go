package pipeline

import (
	"slices"

	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// Work is what a task does with its bytes.
type Work interface {
	// Begin is called before the first step. It checks that the task can be done whole.
	Begin() error

	// Prepare is called when a step's sources are at hand. It returns about how many bytes
	// Compute will read and write, or 0 if there is nothing left for Compute to do.
	Prepare(*Step) (cost int, err error)

	// Compute is called on any loop, and even if the task is stopped after Prepare.
	// Steps of the same task may be computed at the same time.
	Compute(*Step, *loop.Local) error

	// Finish is called when the last step has ended, or one has failed.
	Finish(error)
}

// An Operand is the memory that one request brings to a task. It has a source, a destination, or both.
type Operand struct {
	Src, Dst fabric.Window

	// Progress is further memory that the task's Work may use on any loop, if it is mapped.
	Progress fabric.Window

	// Unconfirmed is set once a write to Dst has finished that may not have landed; see [fabric.Transfer.Confirmed].
	Unconfirmed bool

	// With InlineIn the source is Payload. With InlineOut the result is given to Answer.
	Payload             []byte
	InlineIn, InlineOut bool

	// Answer ends the request. The result is valid only during the call.
	Answer func(result []byte, err error)
}

func (o *Operand) fetched() bool { return o.Src.Len() > 0 && !o.Src.Mapped() }
func (o *Operand) written() bool { return o.Dst.Len() > 0 && !o.Dst.Mapped() }

// A Task is this server's share of one push, pull or round. It keeps its storage from one Init to the next.
type Task struct {
	Op          wire.Op
	Flags       wire.Flags
	Key         string
	Layout      wire.Layout
	Offset, End int64      // the bytes of the tensor that the windows cover
	Operands    []*Operand // nil once answered
	Lane        *Lane
	Work        Work

	// Land, if set, gives the memory into which a step's one source is fetched, in place of scratch memory.
	// Computed, if set, is called on the first loop when a step has been computed. Such a task has no destination.
	Land     func(offset int64) []byte
	Computed func(*Step) error

	// Result is that of a round with InlineOut operands, which its Work answers. It is valid during Finish.
	Result []byte

	stepSize int64 // 0 until the task has begun
	next     int64 // where the next step starts
	steps    []*Step
	node     container.Node[Task]
}

// Init makes t the task for a request, with room for so many operands. The caller sets Key, Operands, Lane and Work.
func (p *Pipeline) Init(t *Task, r *wire.Request, layout wire.Layout, operands int) {
	*t = Task{
		Op: r.Op, Flags: r.Flags, Layout: layout, Offset: r.Offset, End: r.Offset + r.Length,
		next: layout.First(p.rank, r.Offset), Operands: container.Zeroed(t.Operands, operands), steps: t.steps[:0],
	}
}

// Next is where the task's next step starts.
func (t *Task) Next() int64 { return t.next }

// Moves reports whether some step waits for a transfer with an operand.
func (t *Task) Moves(operand int) bool {
	return slices.ContainsFunc(t.steps, func(st *Step) bool { return st.transfers[operand].Active() })
}

// Answer ends the requests that have not had their answer. The task has been stopped.
func (t *Task) Answer(err error) {
	for _, o := range t.Operands {
		if o != nil {
			o.Answer(nil, err)
		}
	}
}
