//go:build cgo

package gdr

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/gdr/internal/cuda"
	"github.com/pinion-ps/pinion/providers/gdr/internal/topology"
)

// A machine is what the process has of the driver. Like the driver, it starts once.
type machine struct {
	gpus   []core.GPU
	noNVML error
}

var start = sync.OnceValues(func() (*machine, error) {
	if err := cuda.Load(); err != nil {
		return nil, core.Errorf(core.ErrUnavailable, "load the CUDA driver: %w", err).
			Fix("GPU memory needs an NVIDIA driver for CUDA 11.1 or later; in a container, start it with its GPUs")
	}
	devices, err := cuda.Devices()
	if err != nil || len(devices) == 0 {
		cause := core.Errorf(core.ErrUnavailable, "the CUDA driver finds no GPU")
		if err != nil {
			cause = core.Errorf(core.ErrUnavailable, "start the CUDA driver: %w", err)
		}
		return nil, cause.Fix("check nvidia-smi, and CUDA_VISIBLE_DEVICES")
	}
	buses := make([]string, len(devices))
	for i, d := range devices {
		buses[i] = d.Bus
	}
	places, err := topology.Survey(buses)
	m := &machine{noNVML: err}
	for i, d := range devices {
		m.gpus = append(m.gpus, newGPU(d, core.GPUInfo{Index: i, Name: d.Name, Node: places[i].Node, Window: places[i].Window, NICs: places[i].NICs}))
	}
	return m, nil
})

func (provider) GPUs() ([]core.GPU, error) {
	m, err := start()
	if err != nil {
		return nil, err
	}
	return m.gpus, nil
}

// present spares a host with no driver a call into C for each tensor.
var present = sync.OnceValue(func() bool { return cuda.Load() == nil || cuda.Present() })

func (p provider) Find(mem []byte) (core.GPUAllocation, error) {
	if !present() || !cuda.OnDevice(mem) {
		return core.GPUAllocation{}, nil
	}
	gpus, err := p.GPUs()
	if err != nil {
		return core.GPUAllocation{}, fmt.Errorf("the memory at %#x is on a GPU: %w", cuda.Address(mem), err)
	}
	a, err := cuda.Find(mem)
	if err != nil {
		return core.GPUAllocation{}, core.Errorf(core.ErrGPU, "look up the GPU memory at %#x: %w", cuda.Address(mem), err)
	}
	end := cuda.Address(mem) + uintptr(len(mem))
	// Mappings that were made one by one can lie side by side.
	if uint(a.Device) >= uint(len(gpus)) || end > cuda.Address(a.Memory)+uintptr(len(a.Memory)) && (a.Plain || !cuda.OnDevice(mem[len(mem)-1:])) {
		return core.GPUAllocation{}, core.Errorf(core.ErrInvalid, "%d bytes at %#x on GPU %d run past the end of their allocation", len(mem), cuda.Address(mem), a.Device).
			Fix("check the tensor's shape and type")
	}
	return core.GPUAllocation{GPU: gpus[a.Device], Memory: a.Memory, ID: a.ID, Direct: a.Plain}, nil
}

// smallWindow is the BAR1 space of a GPU whose firmware has not resized it.
const smallWindow = 256 << 20

// Inspect implements [core.Inspector].
func (provider) Inspect(context.Context, core.Env) (findings []core.Finding) {
	m, err := start()
	if err != nil {
		return nil // The trial says why.
	}
	driver := core.Finding{Subject: "CUDA", Text: "the driver is for " + cuda.Version()}
	if visible, ok := os.LookupEnv("CUDA_VISIBLE_DEVICES"); ok {
		driver.Text += fmt.Sprintf("; CUDA_VISIBLE_DEVICES is %q", visible)
	}
	findings = append(findings, driver, core.Finding{Subject: "CUDA", Text: "NVIDIA GPU: ran on a model of it"})
	if m.noNVML != nil {
		findings = append(findings, core.Finding{
			Subject: "NVML", Text: m.noNVML.Error(),
			Remedy: "without it BAR1 space is unknown, and processes may pick the same NIC; a container needs the driver capability \"utility\"",
		})
	}
	for _, g := range m.gpus {
		info := g.Info()
		f := core.Finding{Subject: fmt.Sprint("GPU ", info.Index), Text: info.Name + " at " + strings.ToLower(g.(*gpu).device.Bus)}
		if info.Node != core.NoNode {
			f.Text += fmt.Sprint("; NUMA node ", info.Node)
		}
		if info.Window > 0 {
			f.Text += "; " + humanize.IBytes(uint64(info.Window)) + " of BAR1 free"
		}
		if len(info.NICs) > 0 {
			f.Text += "; paired with " + strings.Join(info.NICs, ", ")
			if info.Window > 0 && info.Window <= smallWindow {
				f.Remedy = "tensors beyond the BAR1 space are staged: enable Resizable BAR in the firmware"
			}
		}
		findings = append(findings, f)
	}
	return findings
}
