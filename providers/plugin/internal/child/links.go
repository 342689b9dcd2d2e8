package child

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/providers/plugin/internal/protocol"
	"github.com/pinion-ps/pinion/providers/plugin/internal/rings"
)

// links gives each of the provider's links a slot of the rings.
type links struct {
	mu    sync.Mutex
	slots []*pump // nil where free
	free  []uint64
}

func (ls *links) add(p *pump) (slot uint64, err error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if len(ls.free) == 0 {
		if slot = uint64(len(ls.slots)); slot == rings.MaxSlots {
			return 0, core.Errorf(core.ErrLimit, "the plugin has %d links, which is the limit", slot)
		}
		if err = unix.Ftruncate(protocol.FdRings, rings.End(slot)); err != nil {
			return 0, os.NewSyscallError("grow the rings", err)
		}
		ls.slots, ls.free = append(ls.slots, nil), append(ls.free, slot)
	}
	slot = ls.free[len(ls.free)-1]
	if p.shared, p.mem, err = rings.MapLink(protocol.FdRings, slot); err == nil {
		p.out.Stream, p.in.Stream = &p.shared.Out, &p.shared.In
		ls.slots[slot], ls.free = p, ls.free[:len(ls.free)-1]
	}
	return slot, err
}

func (ls *links) find(slot uint64) (*pump, error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if slot >= uint64(len(ls.slots)) || ls.slots[slot] == nil {
		return nil, core.Errorf(core.ErrInvalid, "the plugin has no link %d", slot)
	}
	return ls.slots[slot], nil
}

// remove leaves the slot as zeros, or else never uses it again.
func (ls *links) remove(slot uint64) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	mem := ls.slots[slot].mem
	if ls.slots[slot] = nil; unix.Madvise(mem, unix.MADV_REMOVE) == nil {
		ls.free = append(ls.free, slot)
	}
	_ = unix.Munmap(mem)
}

// adopt starts to pump a link and its rails, or closes them. frames is true if the peer's plugin speaks those of framed.go.
func (s *server) adopt(first core.Link, frames bool) (made protocol.Links, err error) {
	all := []core.Link{first}
	if striped, ok := first.(core.Striped); ok {
		all = append(all, striped.Rails()...)
	}
	if _, maps := first.(core.Mapper); maps && !frames {
		err = core.Errorf(core.ErrUnavailable, "it maps the peer's memory, and only one side runs it as a plugin").
			Fix("give every process of the job the same --plugin-dir")
	}
	for _, link := range all {
		var l protocol.Link
		if err == nil {
			l, err = s.adoptOne(link, frames)
		}
		if err != nil {
			err = errors.Join(err, link.Close())
			continue
		}
		made.List = append(made.List, l)
	}
	if err == nil {
		return made, nil
	}
	for _, l := range made.List {
		_, failure := s.closeLink(context.Background(), protocol.Ref{ID: l.Slot})
		err = errors.Join(err, failure)
	}
	return protocol.Links{}, err
}

func (s *server) adoptOne(link core.Link, frames bool) (l protocol.Link, err error) {
	p := newPump(link, frames, &s.pool.registry)
	if l.Slot, err = s.links.add(p); err != nil {
		return l, err
	}
	if s.loop.do(func() { err = s.loop.add(p) }); err != nil {
		s.links.remove(l.Slot)
		return l, err
	}
	if l.Name = "the plugin"; p.writer != nil {
		l.Device = new(s.pool.describe(p.writer.Registrar()))
	}
	if named, ok := link.(fmt.Stringer); ok {
		l.Name = named.String()
	}
	return l, nil
}

// copyTime is how long a halt waits for a peer that copies from this side's pool. It is less than the host allows for any call.
const copyTime = time.Second

func (s *server) halt(_ context.Context, which protocol.Ref) (none protocol.None, _ error) {
	p, err := s.links.find(which.ID)
	if err != nil {
		return none, err
	}
	deadline := time.Now().Add(copyTime)
	retry := backoff.Backoff{Min: 100 * time.Microsecond, Max: time.Millisecond}
	for ; ; time.Sleep(retry.Next()) {
		var copying bool
		s.loop.do(func() {
			copying = p.framed != nil && p.framed.copying > 0 && len(p.shared.Failure()) == 0 && time.Now().Before(deadline)
			if !copying {
				s.loop.remove(p)
			}
		})
		if !copying {
			break
		}
	}
	if p.writer != nil {
		p.writer.Halt()
	}
	return none, nil
}

func (s *server) closeLink(_ context.Context, which protocol.Ref) (none protocol.None, _ error) {
	p, err := s.links.find(which.ID)
	if err != nil {
		return none, err
	}
	s.loop.do(func() { s.loop.remove(p) })
	s.links.remove(which.ID)
	return none, p.gate.Close()
}
