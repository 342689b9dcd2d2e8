//go:build cgo

package gdr

import (
	_ "embed" // for the kernels' source

	"github.com/pinion-ps/pinion/core"
)

// A FlagOp is a step by which a stream signals the host or waits for it. It works on
// two int64, a flag and a count, which it reads when it runs. So a graph can hold it.
type FlagOp int

// The steps.
const (
	WriteFlag    FlagOp = iota // sets the flag to the count
	WaitFlag                   // holds the stream until the flag has reached the count
	AdvanceCount               // adds 1 to the count
)

//go:embed flags.ptx
var flagSource string

func (g *gpu) compile() ([]uintptr, error) {
	c, err := g.context()
	if err != nil {
		return nil, err
	}
	kernels, err := c.Compile(flagSource, "write_flag", "wait_flag", "advance_count")
	return kernels, g.failed("load the kernels for flags", err)
}

func own(on core.GPU) (*gpu, []uintptr, error) {
	g, ok := on.(*gpu)
	if !ok {
		return nil, nil, core.Errorf(core.ErrInvalid, "the GPU is not one of gdr's")
	}
	g.hasFlags.Store(true)
	kernels, err := g.kernels()
	return g, kernels, err
}

// MapFlag gives the address by which a GPU reaches a flag in page-locked host memory.
// Call it before capturing a graph, because it also loads the kernels.
func MapFlag(on core.GPU, host uintptr) (uintptr, error) {
	g, _, err := own(on)
	if err != nil {
		return 0, err
	}
	c, _ := g.context() // The kernels were loaded in it.
	address, err := c.MapHost(host)
	if err != nil {
		return 0, core.Errorf(core.ErrInvalid, "map the host memory at %#x for GPU %d: %w", host, g.info.Index, err).
			Fix("give page-locked memory: in PyTorch, pin_memory=True")
	}
	return address, nil
}

// QueueFlag adds a step to a stream. Both addresses are the GPU's.
func QueueFlag(on core.GPU, stream uintptr, op FlagOp, flag, count uintptr) error {
	g, kernels, err := own(on)
	if err != nil {
		return err
	}
	if op < WriteFlag || op > AdvanceCount {
		return core.Errorf(core.ErrInvalid, "%d is not a step on a flag", op)
	}
	c, _ := g.context() // The kernels were loaded in it.
	return g.failed("launch a kernel", c.Launch(kernels[op], stream, flag, count))
}
