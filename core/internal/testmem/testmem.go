// Package testmem is the allocator of core's tests and of the conformance suite.
// It never reuses memory, and it counts what is outstanding, so that leaks show.
package testmem

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/peerpool"
)

// An allocator's memfd has this size. It hands out only what lies past start, so that no offset fits 32 bits.
const start, size = 4 << 30, 5 << 30

// An Allocator implements [core.Allocator].
type Allocator struct {
	fd     int
	mem    []byte
	budget int64

	mu     sync.Mutex
	next   int
	blocks []*block
	refuse bool
	counts Counts
}

// Counts is what an allocator has outstanding.
type Counts struct {
	Buffers, Holds, Leases int
	Pins                   int
	Pinned                 int64 // on devices that are not free
	Registrations          int   // since the start
}

type block struct {
	a          *Allocator
	start, end int
	freed      bool
	foreign    bool
	holds      int
	pins       []*pin
}

type pin struct {
	block     *block
	registrar core.Registrar
	core.Registration
	leases int
	cost   int64
}

// New returns an allocator that pins at most budget bytes.
func New(budget int64) (*Allocator, error) {
	fd, err := peerpool.NewSealed("pinion-test", size)
	if err != nil {
		return nil, err
	}
	a := &Allocator{fd: fd, budget: budget, next: start}
	if a.mem, err = peerpool.MapSealed(fd, 0, size); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return a, nil
}

// Close unmaps everything.
func (a *Allocator) Close() error { return errors.Join(unix.Munmap(a.mem), unix.Close(a.fd)) }

// Counts returns what is outstanding.
func (a *Allocator) Counts() Counts {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.counts
}

// RefusePins makes the budget look spent from now on.
func (a *Allocator) RefusePins() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.refuse = true
}

// Fd implements [core.Allocator].
func (a *Allocator) Fd() int { return a.fd }

// Locate implements [core.Allocator].
func (a *Allocator) Locate(mem []byte) (core.Place, bool) {
	at := a.offset(mem)
	return core.Place{Size: size, Offset: uint64(at)}, at >= 0 && at < size
}

// Budget implements [core.Allocator].
func (a *Allocator) Budget() core.Budget {
	return core.Budget{Bytes: a.budget, PageSize: os.Getpagesize(), Node: core.NoNode}
}

// Charge implements [core.Allocator]. It counts charges as leases, of no bytes.
func (a *Allocator) Charge(_ context.Context, _ core.Registrar, _ int64, create func() error) (core.Charge, error) {
	if err := create(); err != nil {
		return nil, err
	}
	charge{a}.count(1)
	return charge{a}, nil
}

type charge struct{ a *Allocator }

func (charge) Bytes() int64 { return 0 }

func (c charge) Release(destroy func() error) error {
	err := destroy()
	if err == nil {
		c.count(-1)
	}
	return err
}

func (c charge) count(n int) {
	c.a.mu.Lock()
	defer c.a.mu.Unlock()
	c.a.counts.Leases += n
}

// Disown makes the buffer that starts at mem look like a caller's own, registered memory.
func (a *Allocator) Disown(mem []byte) {
	hold, _ := a.Hold(mem)
	hold.(*block).foreign = true
	hold.Release()
}

// Alloc implements [core.Allocator].
func (a *Allocator) Alloc(n int) (core.Buffer, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	b, err := a.alloc(n)
	if err != nil {
		return core.Buffer{}, err
	}
	return core.NewBuffer(b, 0, n), nil
}

func (a *Allocator) alloc(n int) (*block, error) {
	page := os.Getpagesize()
	b := &block{a: a, start: a.next, end: a.next + (max(n, 1)+page-1)/page*page}
	if b.end > size {
		return nil, core.Errorf(core.ErrPoolLimit, "the test allocator has handed out all its %d bytes", size-start)
	}
	a.next, a.blocks = b.end, append(a.blocks, b)
	a.counts.Buffers++
	return b, nil
}

func (a *Allocator) offset(mem []byte) int {
	return int(uintptr(unsafe.Pointer(unsafe.SliceData(mem))) - uintptr(unsafe.Pointer(&a.mem[0])))
}

// Hold implements [core.Allocator].
func (a *Allocator) Hold(mem []byte) (core.Hold, error) {
	at := a.offset(mem)
	if len(mem) == 0 || at < 0 || at >= size {
		return nil, nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, b := range a.blocks {
		if !b.freed && at >= b.start && at+len(mem) <= b.end {
			b.holds++
			a.counts.Holds++
			return b, nil
		}
	}
	return nil, core.ErrFreed
}

// Reserve implements [core.Allocator].
func (a *Allocator) Reserve(_ context.Context, r core.Registrar, n int) ([]byte, core.Lease, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	b, err := a.alloc(n)
	if err != nil {
		return nil, nil, err
	}
	p, err := b.pin(r)
	b.free() // The lease alone keeps it.
	if err != nil {
		return nil, nil, err
	}
	return a.mem[b.start : b.start+n], p, nil
}

// Unpin implements [core.Allocator].
func (a *Allocator) Unpin(r core.Registrar) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, b := range a.blocks {
		b.unpin(func(p *pin) bool { return p.registrar == r })
	}
}

func (b *block) Memory(uint32) []byte { return b.a.mem[b.start:b.end] }

func (b *block) Free(uint32) error {
	b.a.mu.Lock()
	defer b.a.mu.Unlock()
	if b.freed {
		return core.ErrFreed
	}
	b.free()
	return nil
}

func (b *block) free() {
	b.freed = true
	b.a.counts.Buffers--
	b.settle()
}

func (b *block) settle() {
	if b.freed && b.holds == 0 {
		b.unpin(func(p *pin) bool { return p.leases == 0 })
	}
}

func (b *block) unpin(match func(*pin) bool) {
	b.pins = slices.DeleteFunc(b.pins, func(p *pin) bool {
		if !match(p) {
			return false
		}
		if p.Close() == nil {
			b.a.counts.Pins--
			b.a.counts.Pinned -= p.cost
		}
		return true
	})
}

func (b *block) Pooled() bool { return !b.foreign }

func (b *block) Place(mem []byte) core.Place {
	at, _ := b.a.Locate(mem)
	return at
}

func (b *block) Release() {
	b.a.mu.Lock()
	defer b.a.mu.Unlock()
	b.holds--
	b.a.counts.Holds--
	b.settle()
}

func (b *block) Pin(r core.Registrar, _ []byte) core.Lease {
	b.a.mu.Lock()
	defer b.a.mu.Unlock()
	if p, err := b.pin(r); err == nil {
		return p
	}
	return nil
}

func (b *block) Lease(r core.Registrar, mem []byte) (core.Lease, bool) { return b.Pinned(r, mem), true }

func (b *block) Pinned(r core.Registrar, _ []byte) core.Lease {
	b.a.mu.Lock()
	defer b.a.mu.Unlock()
	if p := b.lease(r); p != nil {
		return p
	}
	return nil
}

func (b *block) lease(r core.Registrar) *pin {
	for _, p := range b.pins {
		if p.registrar == r {
			p.leases++
			b.a.counts.Leases++
			return p
		}
	}
	return nil
}

func (b *block) pin(r core.Registrar) (*pin, error) {
	if p := b.lease(r); p != nil {
		return p, nil
	}
	a, n := b.a, int64(b.end-b.start)
	if r.Device().Free {
		n = 0
	}
	if a.refuse || a.counts.Pinned+n > a.budget {
		return nil, fmt.Errorf("pin %d bytes on %s: %w", n, r.Device().Name, core.ErrPinLimit)
	}
	registration, err := register(r, a.mem[b.start:b.end])
	if err != nil {
		return nil, errors.Join(core.ErrPinLimit, err)
	}
	a.counts.Pins++
	a.counts.Pinned += n
	a.counts.Registrations++
	b.pins = append(b.pins, &pin{block: b, registrar: r, Registration: registration, cost: n})
	return b.lease(r), nil
}

// register makes an error of a panic, which would end the process if it came on a node's own goroutine.
func register(r core.Registrar, mem []byte) (_ core.Registration, err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("the registrar panicked: %v", value)
		}
	}()
	return r.Register(mem)
}

func (p *pin) Release() {
	a := p.block.a
	a.mu.Lock()
	defer a.mu.Unlock()
	p.leases--
	a.counts.Leases--
	p.block.settle()
}
