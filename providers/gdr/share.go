//go:build cgo

package gdr

import (
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/gdr/internal/cuda"
)

// Memory must not be freed while another process has it open, and only that process knows when it has closed it. So no
// tensor is ever exported. Each piece is copied to a slot of one allocation, which lasts as long as the process.

const (
	// exportSlots is enough for four peers to have all their pieces under way.
	exportSlots = 32

	// importLife is how long an unused mapping stays, at least and at most twice. Its owner may have exited.
	importLife = time.Minute
)

// self tells this process's shares from others'.
var self = core.NewID()

// A share is an allocation, and where in it a piece starts:
//
//	process, id, offset uint64; the handle
type share struct {
	origin
	offset uint64
	handle cuda.IPCHandle
}

type origin struct{ process, id uint64 }

const shareSize = 3*8 + len(cuda.IPCHandle{})

func (s *share) append(b []byte) []byte {
	for _, n := range [...]uint64{s.process, s.id, s.offset} {
		b = binary.LittleEndian.AppendUint64(b, n)
	}
	return append(b, s.handle[:]...)
}

func parseShare(b []byte) (s share, ok bool) {
	if len(b) != shareSize {
		return s, false
	}
	field := func(i int) uint64 { return binary.LittleEndian.Uint64(b[8*i:]) }
	return share{origin{field(0), field(1)}, field(2), cuda.IPCHandle(b[3*8:])}, true
}

// exports are the slots of one GPU.
type exports struct {
	start sync.Once
	mu    sync.Mutex
	free  []*slot
	err   error
}

// A slot implements [core.Shared].
type slot struct {
	exports     *exports
	mem, handle []byte
}

func (s *slot) Handle() []byte { return s.handle }

func (s *slot) Release() {
	s.exports.mu.Lock()
	defer s.exports.mu.Unlock()
	s.exports.free = append(s.exports.free, s)
}

func (g *gpu) Share(mem []byte) (core.Shared, error) {
	c, err := g.context()
	if err != nil {
		return nil, err
	}
	g.exports.start.Do(func() { g.aside(func() { g.export(c) }) })
	s, err := g.exports.take()
	if s == nil {
		return nil, err
	}
	if err = g.Copy(s.mem[:len(mem)], mem); err != nil {
		s.Release()
		return nil, err
	}
	return s, nil
}

func (e *exports) take() (s *slot, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if last := len(e.free) - 1; last >= 0 {
		s, e.free = e.free[last], e.free[:last]
	}
	return s, e.err
}

func (g *gpu) export(c cuda.Context) {
	e, s := &g.exports, share{origin: origin{self, uint64(g.info.Index)}}
	mem, err := c.Alloc(exportSlots * core.MaxPin)
	if err == nil {
		if s.handle, err = c.Export(mem); err != nil {
			err = errors.Join(err, c.Free(mem))
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if err != nil {
		e.err = core.Errorf(core.ErrUnavailable, "export %d MiB of GPU %d for CUDA IPC: %w", exportSlots*core.MaxPin>>20, g.info.Index, err)
		return
	}
	for part := range slices.Chunk(mem, core.MaxPin) {
		e.free = append(e.free, &slot{e, part, s.append(nil)})
		s.offset += core.MaxPin
	}
}

// imports are other processes' allocations that one GPU has mapped.
type imports struct {
	mu      sync.Mutex
	mapped  map[origin]*mapping
	sweeper *time.Timer // runs while there are any
}

type mapping struct {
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
	mem, err := c.Import(s.handle)
	if err != nil {
		return nil, core.Errorf(core.ErrUnavailable, "open the peer's memory on GPU %d by CUDA IPC: %w", g.info.Index, err).
			Fix("let both processes see both GPUs, and in containers share the host's IPC namespace")
	}
	if in.sweeper == nil {
		in.mapped, in.sweeper = map[origin]*mapping{}, time.AfterFunc(importLife, func() { in.sweep(c) })
	}
	in.mapped[s.origin] = &mapping{mem: mem}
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
