//go:build cgo

package gdr

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/dustin/go-humanize"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/gdr/internal/cuda"
)

// A gpu implements [core.GPU].
type gpu struct {
	device  cuda.Device
	info    core.GPUInfo
	context func() (cuda.Context, error)
	kernels func() ([]uintptr, error)
	probe   func() ([]byte, error) // see Flush
	imports imports
	exports exports

	late     atomic.Int32 // calls that run aside, and have not ended in time
	hasFlags atomic.Bool  // a kernel may be waiting for the host

	mu     sync.Mutex
	fences []*fence // for reuse
}

func newGPU(d cuda.Device, info core.GPUInfo) *gpu {
	g := &gpu{device: d, info: info}
	g.context = sync.OnceValues(func() (cuda.Context, error) {
		c, err := d.Open()
		return c, g.failed("make a context", err)
	})
	g.kernels = sync.OnceValues(g.compile)
	g.probe = sync.OnceValues(func() ([]byte, error) {
		c, err := g.context()
		if err != nil {
			return nil, err
		}
		return g.alloc(c, len(flushByte))
	})
	return g
}

func (g *gpu) Info() core.GPUInfo { return g.info }

// failed returns nil for nil.
func (g *gpu) failed(action string, err error) error {
	if err == nil {
		return nil
	}
	return core.Errorf(core.ErrGPU, "%s on GPU %d: %w", action, g.info.Index, err).
		Fix("keep a tensor until its call has finished; after a kernel has faulted, or dmesg shows an Xid, restart the process")
}

func (g *gpu) Alloc(n int) (core.GPUAllocation, error) {
	c, err := g.context()
	if err != nil {
		return core.GPUAllocation{}, err
	}
	mem, err := g.alloc(c, n)
	if errors.Is(err, cuda.ErrOutOfMemory) {
		return core.GPUAllocation{}, core.Errorf(core.ErrPoolLimit, "allocate %s on GPU %d: it is full", humanize.IBytes(uint64(n)), g.info.Index).
			Fix("keep fewer tensors there, or have the framework's allocator leave some room")
	}
	if err != nil {
		return core.GPUAllocation{}, g.failed("allocate", err)
	}
	a, err := provider{}.Find(mem)
	if a.Memory = mem; err != nil {
		err = errors.Join(err, c.Free(mem))
	}
	return a, err
}

// alloc prefers memory that a card can reach, which it cannot always wait for.
func (g *gpu) alloc(c cuda.Context, n int) ([]byte, error) {
	if !g.hasFlags.Load() {
		return c.Alloc(n)
	}
	if g.late.Load() == 0 {
		var mem []byte
		var err error
		done, inTime := g.aside(func() { mem, err = c.Alloc(n) })
		if inTime {
			return mem, err
		}
		go func() {
			if <-done; err == nil {
				_ = c.Free(mem) // Nobody has used it.
			}
		}()
	}
	return c.AllocNow(n)
}

func (g *gpu) Free(a core.GPUAllocation) error {
	c, err := g.context()
	if err != nil {
		return err
	}
	if _, inTime := g.aside(func() { err = c.Free(a.Memory) }); !inTime {
		return nil
	}
	return g.failed("free memory", err)
}

func (g *gpu) Copy(dst, src []byte) error {
	c, err := g.context()
	if err != nil {
		return err
	}
	return g.failed("copy", c.Copy(dst, src))
}

func (g *gpu) Lock(host []byte) (func() error, error) {
	c, err := g.context()
	if err != nil {
		return nil, err
	}
	done, inTime := g.aside(func() { err = c.Lock(host) })
	if inTime && err != nil {
		return nil, g.failed("lock host memory", err)
	}
	return func() error {
		if <-done; err != nil {
			return nil
		}
		return g.failed("unlock host memory", c.Unlock(host))
	}, nil
}

// Register tries a dma-buf first, which needs no module from outside the kernel.
func (g *gpu) Register(r core.Registrar, mem []byte) (core.Registration, string, error) {
	c, err := g.context()
	if err != nil {
		return nil, "", err
	}
	if err = c.SyncMemops(mem); err != nil {
		return nil, "", g.failed("prepare memory for RDMA", err)
	}
	registration, noDMABuf := g.registerDMABuf(c, r, mem)
	if noDMABuf == nil {
		return registration, "dma-buf", nil
	}
	if registration, err = r.Register(mem); err == nil {
		return registration, "peer memory", nil
	}
	return nil, "", core.Errorf(core.ErrUnavailable, "dma-buf: %w; peer memory: %w", noDMABuf, err).
		Fix("for GPU-direct, use NVIDIA's open kernel module on Linux 5.12 or later, or run: modprobe nvidia-peermem")
}

func (g *gpu) registerDMABuf(c cuda.Context, r core.Registrar, mem []byte) (core.Registration, error) {
	registrar, ok := r.(core.DMABufRegistrar)
	if !ok || !g.device.DMABuf {
		return nil, errors.New("the GPU's driver or the provider does not support it")
	}
	page := os.Getpagesize()
	offset := int(cuda.Address(mem) % uintptr(page))
	fd, err := c.DMABuf(cuda.Address(mem)-uintptr(offset), (offset+len(mem)+page-1)/page*page)
	if err != nil {
		return nil, fmt.Errorf("export: %w", err)
	}
	defer func() { _ = syscall.Close(fd) }() // The registration has its own reference.
	return registrar.RegisterDMABuf(fd, uint64(offset), mem)
}

func (g *gpu) Flush() error {
	c, err := g.context()
	switch {
	case err != nil || g.device.Ordered:
		return err
	case g.device.Flushable:
		return g.failed("flush what the card wrote", c.Flush())
	}
	// An older driver orders such writes before any work that it is given afterwards.
	probe, err := g.probe()
	if err != nil {
		return err
	}
	return g.Copy(probe, flushByte)
}

var flushByte = make([]byte, 1)

// A fence implements [core.Fence].
type fence struct {
	gpu        *gpu
	context    cuda.Context
	event, own uintptr
}

func (g *gpu) Fence(r core.Ready) (core.Fence, error) {
	c, err := g.context()
	if err != nil || r.Now {
		return nil, err
	}
	var done bool
	if r.Event != 0 {
		done, err = c.Passed(r.Event)
	} else if done, err = c.Capturing(r.Stream); done {
		return nil, core.Errorf(core.ErrInvalid, "the stream of a tensor on GPU %d is capturing a graph, which cannot hold a call", g.info.Index).
			Fix("make the call outside the capture, and have the graph wait for it with a flag")
	} else if err == nil {
		done, err = c.Idle(r.Stream)
	}
	if err != nil || done {
		return nil, g.failed("ask a stream or event", err)
	}
	f := g.takeFence(c)
	if f.event = r.Event; r.Event != 0 {
		return f, nil
	}
	if f.own == 0 {
		f.own, err = c.NewEvent()
	}
	if f.event = f.own; err == nil {
		err = c.Record(f.own, r.Stream)
	}
	if err != nil {
		f.Release()
		return nil, g.failed("record an event", err)
	}
	return f, nil
}

func (g *gpu) takeFence(c cuda.Context) *fence {
	g.mu.Lock()
	defer g.mu.Unlock()
	last := len(g.fences) - 1
	if last < 0 {
		return &fence{gpu: g, context: c}
	}
	f := g.fences[last]
	g.fences = g.fences[:last]
	return f
}

func (f *fence) Passed() (bool, error) {
	done, err := f.context.Passed(f.event)
	return done, f.gpu.failed("wait for a stream", err)
}

func (f *fence) Release() {
	f.gpu.mu.Lock()
	defer f.gpu.mu.Unlock()
	f.gpu.fences = append(f.gpu.fences, f)
}
