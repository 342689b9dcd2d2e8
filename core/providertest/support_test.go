package providertest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
)

// A sockets is a sound provider within one process. Its links are socket pairs, on which
// bytes arrive before Write returns, and they map the peer's pool.
type sockets struct {
	hijacks bool // it uses the bootstrap connection instead, and maps nothing
	pool    int
}

func (sockets) Name() string { return "sockets" }
func (sockets) Close() error { return nil }

func (s sockets) Open(env core.Env) (core.Endpoint, error) {
	s.pool = env.Allocator.Fd()
	return s, nil
}

// handed has the second socket of each pair, by the handshake's secret, until one side takes it.
var handed sync.Map

func (s sockets) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	if s.hijacks {
		fd, err := m.Hijack()
		return socket.NewLink(fd), err
	}
	text, err := m.Exchange(ctx, fmt.Append(nil, s.pool))
	if err != nil {
		return nil, err
	}
	pool, err := strconv.Atoi(string(text))
	if err != nil {
		return nil, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	fd, key := pair[0], string(m.Secret())
	if other, ok := handed.LoadOrStore(key, pair[1]); ok {
		handed.Delete(key)
		fd, err = other.(int), errors.Join(unix.Close(pair[0]), unix.Close(pair[1]))
	}
	var stat unix.Stat_t
	err = errors.Join(err, unix.Fstat(pool, &stat))
	mem, mapErr := unix.Mmap(pool, 0, int(stat.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	l := &mappingLink{socket.NewLink(fd), mem}
	if err = errors.Join(err, mapErr); err == nil {
		_, err = m.Exchange(ctx, nil)
	}
	if err != nil {
		if other, ok := handed.LoadAndDelete(key); ok {
			err = errors.Join(err, unix.Close(other.(int)))
		}
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

type mappingLink struct {
	core.Link
	pool []byte
}

func (l *mappingLink) Map(at core.Place, n int) ([]byte, error) {
	if at.Segment != 0 || at.Size != uint64(len(l.pool)) || at.Offset > at.Size || uint64(n) > at.Size-at.Offset {
		return nil, core.ErrProtocol
	}
	return l.pool[at.Offset:][:n], nil
}

func (l *mappingLink) Close() error { return errors.Join(unix.Munmap(l.pool), l.Link.Close()) }

func (l *mappingLink) Detach(released func()) error {
	go func() {
		for discard, err := make([]byte, 1<<20), error(nil); err == nil; time.Sleep(time.Millisecond) {
			_, err = l.Read(discard)
		}
		released()
		_ = l.Link.Close()
	}()
	return errors.Join(unix.Munmap(l.pool), unix.Shutdown(l.Fd(), unix.SHUT_WR))
}

// A spoiled is a sound provider whose links are changed as they are made.
type spoiled struct {
	core.Provider
	core.Endpoint
	env   core.Env
	spoil func(*faulty)
}

func (s spoiled) Open(env core.Env) (_ core.Endpoint, err error) {
	s.env = env
	s.Endpoint, err = s.Provider.Open(env)
	return s, err
}

func (s spoiled) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	link, err := s.Endpoint.Connect(ctx, m)
	if err != nil {
		return nil, err
	}
	f := &faulty{env: s.env, dialed: m.Dialed(), sound: link, fd: link.Fd(), read: link.Read, write: link.Write, close: link.Close}
	if polled, ok := link.(core.Polled); ok {
		f.Polled, f.ack = polled, polled.Ack
	}
	if mapper, ok := link.(core.Mapper); ok {
		f.mapAt, f.detach = mapper.Map, mapper.Detach
	}
	if writer, ok := link.(core.RemoteWriter); ok {
		f.RemoteWriter, f.writeRemote, f.written, f.halt = writer, writer.WriteRemote, writer.Written, writer.Halt
	}
	if queue, ok := link.(core.RemoteQueue); ok {
		f.queue = queue.Queue
	}
	if striped, ok := link.(core.Striped); ok {
		f.rails = striped.Rails()
	}
	s.spoil(f)
	return like(link, f), nil
}

// A faulty is a link whose methods can be replaced.
type faulty struct {
	core.Polled
	core.RemoteWriter
	sound  core.Link
	env    core.Env
	dialed bool

	fd          int
	rails       []core.Link
	read        func([]byte) (int, error)
	write       func([][]byte) (int, error)
	close       func() error
	ack, halt   func()
	mapAt       func(core.Place, int) ([]byte, error)
	detach      func(func()) error
	writeRemote func(src []byte, local, addr, remote uint64) (bool, error)
	written     func() uint64
	queue       func(core.Remote) (bool, error)
}

func (f *faulty) Fd() int                                  { return f.fd }
func (f *faulty) Rails() []core.Link                       { return f.rails }
func (f *faulty) Read(p []byte) (int, error)               { return f.read(p) }
func (f *faulty) Write(parts [][]byte) (int, error)        { return f.write(parts) }
func (f *faulty) Close() error                             { return f.close() }
func (f *faulty) Ack()                                     { f.ack() }
func (f *faulty) Halt()                                    { f.halt() }
func (f *faulty) Written() uint64                          { return f.written() }
func (f *faulty) Detach(released func()) error             { return f.detach(released) }
func (f *faulty) Map(at core.Place, n int) ([]byte, error) { return f.mapAt(at, n) }

func (f *faulty) WriteRemote(src []byte, local, addr, remote uint64) (bool, error) {
	return f.writeRemote(src, local, addr, remote)
}

func (f *faulty) Queue(op core.Remote) (bool, error) { return f.queue(op) }
func (f *faulty) Post()                              { f.sound.(core.RemoteQueue).Post() }

// afterRead lets change see and alter the bytes of each Read. It is given how many came before.
func (f *faulty) afterRead(change func(before int, got []byte) []byte) {
	total := 0
	f.read = func(p []byte) (int, error) {
		n, err := f.sound.Read(p)
		if total += n; n > 0 {
			n = copy(p, change(total-n, p[:n]))
		}
		return n, err
	}
}

// whenFull replaces the result of a Write that has bytes and no room.
func (f *faulty) whenFull(instead func(offered int) (int, error)) {
	f.write = func(parts [][]byte) (int, error) {
		n, err := f.sound.Write(parts)
		if offered := length(parts); n == 0 && err == nil && offered > 0 {
			return instead(offered)
		}
		return n, err
	}
}

// watchOnly replaces the descriptor by one that passes on only some events.
func (f *faulty) watchOnly(events uint32) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	err = errors.Join(err, unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, f.fd, &unix.EpollEvent{Events: events}))
	f.fd, f.close = fd, func() error { return errors.Join(err, unix.Close(fd), f.sound.Close()) }
}

// hideEnd makes a link whose peer has gone look idle.
func (f *faulty) hideEnd() {
	hide := func(n int, err error) (int, error) {
		if errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE) {
			err = nil
		}
		return n, err
	}
	f.read = func(p []byte) (int, error) { return hide(f.sound.Read(p)) }
	f.write = func(parts [][]byte) (int, error) { return hide(f.sound.Write(parts)) }
}

func length(parts [][]byte) (n int) {
	for _, part := range parts {
		n += len(part)
	}
	return n
}
