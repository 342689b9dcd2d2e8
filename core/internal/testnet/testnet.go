// Package testnet is a provider for core's tests. Its links behave as a card's do,
// within one process: writes land late, rails overtake each other, each new link
// is on a new device, and a link that is cut loses what was on its way.
package testnet

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/internal/testmem"
)

// A link holds this many operations, and this many bytes of its stream in each.
const depth, slotSize = 16, 8 << 10

// A Network is a provider whose peers all share it.
type Network struct {
	Buffered bool // a remote write counts as written before it lands, as between plugins that emulate it
	Plain    bool // its links are no [core.RemoteQueue], which they are not either if it is Buffered
	Rails    int

	mu      sync.Mutex
	waiting map[string]*link // for their other end
	links   []*link
	made    int
	down    bool
	doomed  uint64 // the address of a write that will cut its link
}

// Name implements [core.Provider].
func (*Network) Name() string { return "testnet" }

// Open implements [core.Provider].
func (n *Network) Open(env core.Env) (core.Endpoint, error) { return endpoint{n, env.Allocator}, nil }

// Cut fails one end of a link, chosen by a number. A silent cut tells neither end.
func (n *Network) Cut(choice int, silent bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.links) > 0 {
		l := n.links[choice%len(n.links)]
		if l.cut, l.peer.cut = true, true; !silent {
			l.err = fmt.Errorf("%s was cut", l)
			l.ring()
		}
	}
}

// CutAtWriteTo makes the next remote write to the start of mem fail its link just before it would land.
func (n *Network) CutAtWriteTo(mem []byte) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.doomed = testmem.Address(mem)
}

// SetDown decides whether new links can be made.
func (n *Network) SetDown(down bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.down = down
}

type endpoint struct {
	*Network
	allocator core.Reserver
}

func (endpoint) Close() error { return nil }

func (e endpoint) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	var links []core.Link
	var err error
	for i := 0; i < max(e.Rails, 1) && err == nil; i++ {
		var l *link
		if l, err = e.newLink(fmt.Sprintf("%x %d", m.Secret(), i), m.Dialed()); err == nil {
			links = append(links, l)
		}
	}
	if err == nil {
		_, err = m.Exchange(ctx, nil)
	}
	for i := 1; i < len(links) && err == nil; i++ {
		err = m.Trial(ctx, links[i])
	}
	if err != nil {
		for _, l := range links {
			err = errors.Join(err, l.Close())
		}
		return nil, err
	}
	first := links[0].(*link)
	for i := 0; i < len(links) && !e.Buffered && !e.Plain; i++ {
		links[i] = queue{links[i].(*link)}
	}
	first.rails = links[1:]
	return links[0], nil
}

func (e endpoint) newLink(name string, dialed bool) (*link, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.down {
		return nil, core.Errorf(core.ErrUnavailable, "the test network is down")
	}
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, err
	}
	e.made++
	l := &link{endpoint: e, fd: fd, number: e.made, regions: map[uint64][]byte{}}
	if other := e.waiting[fmt.Sprint(name, !dialed)]; other != nil && other.peer == nil && !other.cut {
		l.peer, other.peer, e.links = other, l, append(e.links, l, other)
	} else if e.waiting == nil {
		e.waiting = map[string]*link{}
	}
	e.waiting[fmt.Sprint(name, dialed)] = l
	return l, nil
}

// A link is also its own device. It is guarded by the network's mutex.
type link struct {
	endpoint
	fd, number int
	peer       *link
	rails      []core.Link
	regions    map[uint64][]byte
	keys       uint64

	arriving []operation
	written  uint64
	cut      bool
	err      error
}

// An operation is bytes of the stream, or with a key, a remote write.
type operation struct {
	bytes     []byte
	addr, key uint64
	read      bool // the remote operation is a read
	notice    uint8
}

func (l *link) String() string            { return fmt.Sprint("test card ", l.number) }
func (l *link) Rails() []core.Link        { return l.rails }
func (l *link) Fd() int                   { return l.fd }
func (l *link) Registrar() core.Registrar { return l }
func (*link) Poll()                       {}
func (*link) Arm()                        {}
func (l *link) Ack()                      { _, _ = unix.Read(l.fd, make([]byte, 8)) }

func (l *link) Device() core.Device {
	return core.Device{Name: l.String(), Node: core.NoNode, Acks: !l.Buffered}
}

func (l *link) ring() {
	if l.fd >= 0 {
		_, _ = unix.Write(l.fd, []byte{1, 0, 0, 0, 0, 0, 0, 0})
	}
}

func (l *link) Read(p []byte) (n int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.cut && n < len(p) && len(l.arriving) > 0 {
		op := &l.arriving[0]
		if op.key == 0 {
			copied := copy(p[n:], op.bytes)
			if n, op.bytes = n+copied, op.bytes[copied:]; len(op.bytes) > 0 {
				break
			}
		} else if op.addr == l.doomed && !op.read {
			l.doomed, l.cut, l.peer.cut, l.err = 0, true, true, fmt.Errorf("%s was cut", l)
			l.ring()
			break
		} else if err = l.land(*op); err != nil {
			return 0, err
		} else if op.notice != 0 {
			*op = operation{bytes: []byte{op.notice, 7: 0}}
			l.peer.ring()
			continue
		}
		l.arriving = l.arriving[1:]
		l.peer.ring()
	}
	return n, l.err
}

func within(mem []byte, addr uint64, n int) []byte {
	if offset := addr - testmem.Address(mem); offset < uint64(len(mem)) && n <= len(mem[offset:]) {
		return mem[offset:][:n]
	}
	return nil
}

// land reports a stale key as a breach of the protocol, so that no failover hides it.
func (l *link) land(op operation) error {
	dst, src := within(l.regions[op.key], op.addr, len(op.bytes)), op.bytes
	if op.read {
		dst, src = src, dst
	}
	if copy(dst, src) == 0 {
		return core.Errorf(core.ErrProtocol, "an operation on memory that is not pinned on %s", l)
	}
	if !l.Buffered {
		l.peer.written++
	}
	return nil
}

func (l *link) post(op operation) bool {
	if l.cut || len(l.peer.arriving) == depth {
		return false
	}
	l.peer.arriving = append(l.peer.arriving, op)
	l.peer.ring()
	return true
}

func (l *link) Write(parts [][]byte) (n int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, part := range parts {
		for chunk := range slices.Chunk(part, slotSize) {
			if !l.post(operation{bytes: slices.Clone(chunk)}) {
				return n, l.err
			}
			n += len(chunk)
		}
	}
	return n, l.err
}

func (l *link) WriteRemote(src []byte, local, addr, remote uint64) (bool, error) {
	return l.start(core.Remote{Mem: src, Local: local, Addr: addr, Remote: remote})
}

// A queue is a link that is a [core.RemoteQueue].
type queue struct{ *link }

func (q queue) Queue(op core.Remote) (bool, error) { return q.start(op) }
func (queue) Post()                                {}

func (l *link) start(op core.Remote) (bool, error) {
	src, local := op.Mem, op.Local
	l.mu.Lock()
	defer l.mu.Unlock()
	if within(l.regions[local], testmem.Address(src), len(src)) == nil {
		return false, core.Errorf(core.ErrProtocol, "a write from memory that is not pinned on %s", l)
	}
	if l.Buffered {
		src = slices.Clone(src)
	}
	started := l.post(operation{src, op.Addr, op.Remote, op.Read, op.Notice})
	if started && l.Buffered {
		l.written++
		l.ring()
	}
	return started, l.err
}

func (l *link) Written() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.written
}

func (l *link) Halt() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cut, l.err = true, fmt.Errorf("%s was halted", l); l.peer != nil {
		l.peer.cut = true
	}
	l.ring()
}

func (l *link) Close() error {
	l.Halt()
	l.allocator.Unpin(l)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.links = slices.DeleteFunc(l.links, func(other *link) bool { return other == l })
	fd := l.fd
	l.fd = -1
	return unix.Close(fd)
}

func (l *link) Register(mem []byte) (core.Registration, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.keys++
	r := region{l, uint64(l.number)<<32 | l.keys}
	l.regions[r.key] = mem
	return r, nil
}

type region struct {
	device *link
	key    uint64
}

func (r region) Keys() core.Keys { return core.Keys{Local: r.key, Remote: r.key} }

func (r region) Close() error {
	r.device.mu.Lock()
	defer r.device.mu.Unlock()
	delete(r.device.regions, r.key)
	return nil
}
