package round

import (
	"github.com/pinion-ps/pinion/core/bulk"
	"github.com/pinion-ps/pinion/kv/internal/container"
	"github.com/pinion-ps/pinion/kv/internal/loop"
	"github.com/pinion-ps/pinion/kv/internal/pipeline"
	"github.com/pinion-ps/pinion/kv/internal/wire"
	"github.com/pinion-ps/pinion/kv/reduce"
)

// Begin implements [pipeline.Work].
func (rd *round) Begin() error { return nil }

// Prepare implements [pipeline.Work].
func (rd *round) Prepare(st *pipeline.Step) (cost int, _ error) {
	return st.Size * (len(st.Sources) + len(st.Mapped)), nil
}

// Compute implements [pipeline.Work]. It adds the sources in rank order, element by element,
// so the bits of the result depend neither on how the tensor is cut nor on which loop adds it.
func (rd *round) Compute(st *pipeline.Step, local *loop.Local) error {
	if st.Result == nil {
		return rd.sumMapped(st, local)
	}
	err := rd.combine(st.Result, st.Sources)
	for i := 0; i < len(st.Mapped) && err == nil; i++ {
		copy(st.Mapped[i], st.Result)
	}
	return err
}

func (rd *round) combine(result []byte, sources [][]byte) error {
	if rd.Flags.Has(wire.FlagMean) {
		return reduce.Mean(rd.spec.DType, result, sources)
	}
	return reduce.Sum(rd.spec.DType, result, sources)
}

// sumMapped sums from the workers' buffers into the workers' buffers. It goes through the loop's
// own block, because a sum that was read back from one worker's buffer could be changed by that worker.
func (rd *round) sumMapped(st *pipeline.Step, local *loop.Local) error {
	// Large destinations that summing has not brought into the cache are written around it.
	bypass := rd.Layout.Size*int64(len(st.Sources)) >= bulk.Large && &st.Mapped[0][0] != &st.Sources[0][0]
	if bypass {
		defer bulk.Fence()
	}
	local.Slices = container.Zeroed(local.Slices, len(st.Sources))
	for at := 0; at < st.Size; at += len(local.Block) {
		block := local.Block[:min(len(local.Block), st.Size-at)]
		for i, source := range st.Sources {
			local.Slices[i] = source[at:][:len(block)]
		}
		if err := rd.combine(block, local.Slices); err != nil {
			return err
		}
		for i, dst := range st.Mapped {
			if bypass {
				bulk.Copy(dst[at:], block, st.Sources[i][at+len(block):])
			} else {
				copy(dst[at:], block)
			}
		}
	}
	return nil
}
