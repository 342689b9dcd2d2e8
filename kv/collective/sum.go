package collective

import (
	"slices"

	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/reduce"
)

// A sum is a job as a round in the pipeline, whose workers are the lenders. The job implements [pipeline.Work].
type sum struct {
	term, result []byte // this rank's, in the present row
	weights      []int  // how many ranks each term stands for

	task     pipeline.Task
	lane     pipeline.Lane
	operands []pipeline.Operand
}

// sum has the stage combine the next loans of some ranks with own, in the order of from, which lists this rank too.
// Those who lend a destination are given the result as well.
func (c *call) sum(from, weights []int, own, out []byte) {
	if len(out) > 0 {
		c.newJob(from, own, out).weights = weights
	}
}

// stepSize lets a step's bytes be summed and sent back while they are in the cache.
const stepSize = 256 << 10

// startSums is called by the driver.
func (c *call) startSums() {
	p := c.node.pipeline
	for _, j := range c.jobs[:c.used] {
		size := int64(len(j.result))
		if j.own == nil || size == 0 {
			continue
		}
		p.Workers = max(p.Workers, len(j.loans))
		p.Init(&j.task, &wire.Request{Op: wire.Round, Length: size}, wire.Layout{Size: size, Part: stepSize, Servers: 1}, len(j.loans))
		j.operands = container.Zeroed(j.operands, len(j.loans))
		for i, m := range j.loans {
			j.operands[i].Src, j.operands[i].Dst, j.task.Operands[i] = m.windows[0], m.windows[1], &j.operands[i]
		}
		j.task.Lane, j.task.Work = &j.lane, j
		p.Start(&j.task)
	}
	c.oneLess()
}

// Begin implements [pipeline.Work].
func (*job) Begin() error { return nil }

// Prepare implements [pipeline.Work].
func (*job) Prepare(st *pipeline.Step) (cost int, err error) { return st.Size, nil }

// Compute implements [pipeline.Work]. It goes a block at a time, so that the result is copied from the first-level cache.
func (j *job) Compute(st *pipeline.Step, _ *loop.Local) error {
	c, n := j.call, j.call.node
	term, result := j.term[st.Offset:][:st.Size], j.result[st.Offset:][:st.Size]
	out := result
	if c.onGPU {
		n.fromGPU = slices.Grow(n.fromGPU[:0], st.Size)[:st.Size]
		if err := c.copy(n.fromGPU, term); err != nil {
			return err
		}
		term, out = n.fromGPU, n.fromGPU
	}
	place, block := slices.Index(j.from, c.group.rank), st.Size
	if len(st.Mapped) > 0 {
		block = wire.Block
	}
	for at := 0; at < st.Size; at += block {
		end := min(at+block, st.Size)
		n.terms = n.terms[:0]
		for _, source := range st.Sources {
			n.terms = append(n.terms, source[at:end])
		}
		n.terms = slices.Insert(n.terms, place, term[at:end])
		if err := c.combine(out[at:end], n.terms, j.weights); err != nil {
			return err
		}
		for _, dst := range st.Mapped {
			copy(dst[at:], out[at:end])
		}
	}
	if c.onGPU {
		copy(st.Result, out)
		return c.copy(result, out)
	}
	if st.Result != nil {
		st.Result = result
	}
	return nil
}

func (c *call) combine(out []byte, terms [][]byte, weights []int) error {
	if c.op == Mean && slices.ContainsFunc(weights, func(w int) bool { return w != weights[0] }) {
		return reduce.WeightedMean(c.dtype, out, terms, weights)
	}
	return c.op.Apply(c.dtype, out, terms)
}
