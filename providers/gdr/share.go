//go:build cgo

package gdr

import (
	"encoding/binary"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/gdr/internal/cuda"
)

const (
	// importLife is how long an unused mapping stays, at least and at most twice. It keeps
	// memory that its owner has freed from being used again, and opening it anew takes
	// a good part of a millisecond. A pool frees its memory later than this.
	importLife = 2 * time.Second

	maxImports = 1024
)

// self tells this process's shares from others'.
var self = core.NewID()

// A share is an allocation, and where in it a piece starts:
//
//	process, id, start, size, offset uint64; the handle
type share struct {
	origin
	start, size, offset uint64 // start is in the owner's address space
	handle              cuda.IPCHandle
}

type origin struct{ process, id uint64 }

const shareSize = 5*8 + len(cuda.IPCHandle{})

func (s *share) append(b []byte) []byte {
	for _, n := range [...]uint64{s.process, s.id, s.start, s.size, s.offset} {
		b = binary.LittleEndian.AppendUint64(b, n)
	}
	return append(b, s.handle[:]...)
}

func parseShare(b []byte) (s share, ok bool) {
	if len(b) != shareSize {
		return s, false
	}
	field := func(i int) uint64 { return binary.LittleEndian.Uint64(b[8*i:]) }
	return share{origin{field(0), field(1)}, field(2), field(3), field(4), cuda.IPCHandle(b[5*8:])}, true
}

func (g *gpu) Share(b, mem []byte) ([]byte, error) {
	c, err := g.context()
	if err != nil {
		return b, err
	}
	a, err := provider{}.Find(mem)
	if err != nil {
		return b, err
	}
	if !a.Direct {
		return b, core.Errorf(core.ErrUnavailable, "CUDA IPC takes only memory from cudaMalloc").
			Fix("in PyTorch, leave expandable_segments and the cudaMallocAsync back end off")
	}
	start := cuda.Address(a.Memory)
	s := share{origin: origin{self, a.ID}, start: uint64(start), size: uint64(len(a.Memory)), offset: uint64(cuda.Address(mem) - start)}
	if s.handle, err = c.Export(a.Memory); err != nil {
		return b, core.Errorf(core.ErrUnavailable, "export memory of GPU %d for CUDA IPC: %w", g.info.Index, err)
	}
	return s.append(b), nil
}

// imports are other processes' allocations that one GPU has mapped.
type imports struct {
	mu      sync.Mutex
	mapped  map[origin]*mapping
	sweeper *time.Timer // runs while there are any
}

type mapping struct {
	share
	mem   []byte
	fresh bool // used since the last sweep
}

func (g *gpu) CopyShared(dst, encoded []byte) error {
	c, err := g.context()
	if err != nil {
		return err
	}
	s, ok := parseShare(encoded)
	if !ok {
		return core.Errorf(core.ErrUnavailable, "the peer's GPU memory is of another kind")
	}
	g.imports.mu.Lock()
	defer g.imports.mu.Unlock()
	m := g.imports.mapped[s.origin]
	if m == nil {
		if m, err = g.open(c, s); err != nil {
			return err
		}
	}
	if m.fresh = true; s.offset > uint64(len(m.mem)) || uint64(len(dst)) > uint64(len(m.mem))-s.offset {
		return core.Errorf(core.ErrProtocol, "it shared %d bytes at %d of an allocation of %d", len(dst), s.offset, len(m.mem))
	}
	return g.Copy(dst, m.mem[s.offset:][:len(dst)])
}

// open is called with the mutex held.
func (g *gpu) open(c cuda.Context, s share) (*mapping, error) {
	in := &g.imports
	if s.process == self {
		return nil, core.Errorf(core.ErrUnavailable, "both sides are in one process, where CUDA IPC does not work")
	}
	// The driver refuses a handle while an earlier allocation at its address is mapped.
	for key, old := range in.mapped {
		if old.process == s.process && old.start < s.start+s.size && s.start < old.start+old.size || len(in.mapped) >= maxImports {
			delete(in.mapped, key)
			_ = c.Unimport(old.mem) // Whatever is wrong shows in the import.
		}
	}
	mem, err := c.Import(s.handle)
	if err != nil {
		return nil, core.Errorf(core.ErrUnavailable, "open the peer's memory on GPU %d by CUDA IPC: %w", g.info.Index, err).
			Fix("let both processes see both GPUs, and in containers share the host's IPC namespace")
	}
	if in.sweeper == nil {
		in.mapped, in.sweeper = map[origin]*mapping{}, time.AfterFunc(importLife, func() { in.sweep(c) })
	}
	in.mapped[s.origin] = &mapping{share: s, mem: mem}
	return in.mapped[s.origin], nil
}

func (in *imports) sweep(c cuda.Context) {
	var unused [][]byte
	in.mu.Lock()
	for key, m := range in.mapped {
		if !m.fresh {
			delete(in.mapped, key)
			unused = append(unused, m.mem)
		}
		m.fresh = false
	}
	if len(in.mapped) > 0 {
		in.sweeper.Reset(importLife)
	} else {
		in.sweeper = nil
	}
	in.mu.Unlock()
	// Closing may wait for running kernels, and one of them for a copy that needs the mutex.
	for _, mem := range unused {
		_ = c.Unimport(mem) // A context that has failed has freed it.
	}
}
