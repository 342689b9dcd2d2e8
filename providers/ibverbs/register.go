//go:build cgo

package ibverbs

import (
	"fmt"
	"os"
	"syscall"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/verbs"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/watch"
)

var _ interface {
	core.Registrar
	core.DMABufRegistrar
	core.Watcher
} = (*device)(nil)

// A real card caches the translation of each page. Where the library hides registered pages
// from a forked child, that child would die of what shares a page with a caller's own memory.
func (d *device) Device() core.Device {
	return core.Device{
		Name: d.name, Node: d.node, MaxRegion: d.verbs.MaxRegion, Least: d.least.Load(), Acks: true,
		HugePages: !d.emulated, PoolOnly: !d.copiesOnFork,
	}
}

func (d *device) Register(mem []byte) (core.Registration, error) {
	region, err := d.verbs.Register(verbs.Address(mem), len(mem))
	if _, pooled := d.allocator.Locate(mem); err == nil && pooled && !d.copiesOnFork {
		// The pool is shared memory, which no fork copies, so a child may have it after all.
		lead := uintptr(verbs.Address(mem)) % uintptr(os.Getpagesize())
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, uintptr(verbs.Address(mem))-lead, uintptr(len(mem))+lead, unix.MADV_DOFORK)
	}
	return d.registered(len(mem), region, err)
}

func (d *device) RegisterDMABuf(fd int, offset uint64, mem []byte) (core.Registration, error) {
	region, err := d.verbs.RegisterDMABuf(fd, offset, mem)
	return d.registered(len(mem), region, err)
}

func (*device) Watch(address uintptr, n int) core.Watch { return watch.New(address, n) }

func (d *device) RegisterWatched(address uintptr, n int) (core.Registration, error) {
	if !watch.Private(address, n) {
		return d.registered(n, verbs.Region{}, syscall.EFAULT)
	}
	region, err := d.verbs.Register(uint64(address), n)
	return d.registered(n, region, err)
}

func (d *device) registered(n int, region verbs.Region, err error) (core.Registration, error) {
	if err != nil {
		return nil, fmt.Errorf("register %s on %s: %w", humanize.IBytes(uint64(n)), d.name, err)
	}
	return &registration{region}, nil
}

type registration struct{ verbs.Region }

func (r *registration) Keys() core.Keys {
	return core.Keys{Local: uint64(r.LocalKey), Remote: uint64(r.RemoteKey)}
}
