package child

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/plugin/internal/rings"
)

// A gate wraps a link. Once a read finds nothing or a write no room, it skips further ones until the descriptor signals.
type gate struct {
	core.Link
	polled             core.Polled // the same link, or nil
	readable, writable bool
	moved              bool
	closed             bool
	closeErr           error
}

// Close may be called again.
func (g *gate) Close() error {
	if !g.closed {
		g.closed, g.closeErr = true, g.Link.Close()
	}
	return g.closeErr
}

// hungUp looks past the bytes that wait to be read.
func (g *gate) hungUp() bool {
	for {
		fds := [1]unix.PollFd{{Fd: int32(g.Fd()), Events: unix.POLLRDHUP}}
		if n, err := unix.Poll(fds[:], 0); !errors.Is(err, unix.EINTR) {
			return n != 0
		}
	}
}

func (g *gate) Read(p []byte) (int, error) {
	if !g.readable {
		return 0, nil
	}
	n, err := g.Link.Read(p)
	g.readable, g.moved = n > 0 || g.polled != nil, g.moved || n > 0
	return n, err
}

func (g *gate) Write(parts [][]byte) (int, error) {
	if !g.writable {
		return 0, nil
	}
	left := 0
	for _, part := range parts {
		left += len(part)
	}
	n, err := g.Link.Write(parts)
	g.writable, g.moved = n == left || g.polled != nil, g.moved || n > 0
	return n, err
}

type stream interface {
	Read(p []byte) (int, error)
	Write(parts [][]byte) (int, error)
}

// A pump moves bytes between one of the provider's links and its rings. It belongs to the loop.
type pump struct {
	gate     gate
	link     stream            // the gate, or framed
	writer   core.RemoteWriter // the provider's link, framed, or nil
	framed   *framed
	registry *registry

	shared           *rings.Link
	mem              []byte
	out              rings.Consumer
	in               rings.Producer
	started, written uint64 // remote writes
	parts            [1][]byte
	news             bool // the host has something to wake for
}

func newPump(link core.Link, frames bool, r *registry) *pump {
	p := &pump{gate: gate{Link: link, readable: true, writable: true}, registry: r}
	p.gate.polled, _ = link.(core.Polled)
	p.link = &p.gate
	if p.writer, _ = link.(core.RemoteWriter); p.writer == nil && frames {
		p.framed = &framed{gate: &p.gate, registry: r}
		p.framed.mapper, _ = link.(core.Mapper)
		p.link, p.writer = p.framed, p.framed
	}
	return p
}

// step moves a bounded amount each way, and reports whether that was anything.
func (p *pump) step() (worked bool, err error) {
	p.gate.moved = false
	if err = p.send(); err == nil {
		err = p.receive()
	}
	if err == nil && p.framed != nil {
		_, err = p.framed.flush()
	}
	if p.started != p.written && p.writer.Written() != p.written {
		p.written, p.news = p.writer.Written(), true
		p.shared.Written.Store(p.written)
	}
	return p.gate.moved || p.news, err
}

// maxSends bounds one step.
const maxSends = 8

func (p *pump) send() error {
	for range maxSends {
		// Loaded before Posted, so that no write that precedes these bytes is missed.
		waiting, err := p.out.Bytes()
		if err != nil {
			return err
		}
		if p.shared.Posted.Load() != p.started {
			w := &p.shared.Writes[p.started%rings.MaxWrites]
			if w.After == p.out.At {
				if started, err := p.start(w); !started {
					return err
				}
				continue
			}
			waiting = waiting[:min(uint64(len(waiting)), w.After-p.out.At)]
		}
		if len(waiting) == 0 {
			return nil
		}
		p.parts[0] = waiting
		n, err := p.link.Write(p.parts[:])
		if n > 0 && p.out.Consume(n) {
			p.news = true
		}
		if n < len(waiting) || err != nil {
			return err
		}
	}
	return nil
}

func (p *pump) start(w *rings.Write) (started bool, err error) {
	r := p.registry.entries[w.Registration]
	src := r.slice(w.From, w.Len)
	if src == nil || p.writer == nil {
		return false, core.Errorf(core.ErrProtocol, "the host wrote from memory that is not pinned")
	}
	local := w.Registration
	if p.framed == nil {
		local = r.Keys().Local
	}
	if started, err = p.writer.WriteRemote(src, local, w.Addr, w.Key); started {
		p.started, p.gate.moved = p.started+1, true
	}
	return started && err == nil, err
}

func (p *pump) receive() error {
	room, err := p.in.Room()
	if len(room) == 0 {
		return err
	}
	n, err := p.link.Read(room)
	if n > 0 {
		p.in.Produce(n)
		p.news = true
	}
	return err
}
