package providertest

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pinion-ps/pinion/core"
)

// A guard stands between a provider and its callers. It fails the check when a call
// panics, hangs or gives an impossible count, which the fabric would hide or die of.
type guard struct {
	provider core.Provider
	report   *report
	relay    atomic.Bool // an endpoint was a [core.Relay]

	mu      sync.Mutex
	methods []*method
	last    core.Link
}

// A method counts the calls of one method of one value. Shared counters would
// order all calls, and hide the provider's races from the race detector.
type method struct {
	name          string
	waits         bool // it may block
	report        *report
	entered, left atomic.Uint64

	// These belong to the watchdog.
	seen  uint64
	still time.Duration
}

func (g *guard) method(name string, waits bool) *method {
	g.mu.Lock()
	defer g.mu.Unlock()
	m := &method{name: name, waits: waits, report: g.report}
	g.methods = append(g.methods, m)
	return m
}

func (m *method) call(f func() error) (err error) {
	m.entered.Add(1)
	defer func() {
		m.left.Add(1)
		if value := recover(); value != nil {
			m.report.fail(panicked(m.name, value))
			err = core.Errorf(core.ErrProtocol, "%s panicked", m.name)
		}
	}()
	return f()
}

func (m *method) do(f func()) { _ = m.call(func() error { f(); return nil }) }

func (m *method) count(most int, f func() (int, error)) (n int, err error) {
	err = m.call(func() (err error) { n, err = f(); return err })
	if n < 0 || n > most {
		n, err = 0, core.Errorf(core.ErrProtocol, "%s was given %d bytes, and returned the count %d", m.name, most, n)
		m.report.fail(err)
	}
	return n, err
}

// stuckCall is called at each look. It names a call that has taken too long, or if the check is overdue, any that is under way.
func (g *guard) stuckCall(limit time.Duration, overdue bool) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, m := range g.methods {
		left := m.left.Load()
		if m.still += lookEvery; left == m.entered.Load() || left != m.seen {
			m.seen, m.still = left, 0
		} else if overdue || !m.waits && m.still > limit {
			return fmt.Errorf("%s has not returned for %v", m.name, m.still)
		}
	}
	return nil
}

func (g *guard) lastLink() core.Link {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.last
}

func (g *guard) Name() string { return g.provider.Name() }

func (g *guard) Open(env core.Env) (e core.Endpoint, err error) {
	if err = g.method("Provider.Open", true).call(func() (err error) { e, err = g.provider.Open(env); return err }); err != nil {
		return nil, err
	}
	if relay, ok := e.(core.Relay); ok {
		g.relay.Store(true)
		return guardedRelay{guardedEndpoint{g, e}, relay}, nil
	}
	return guardedEndpoint{g, e}, nil
}

type guardedEndpoint struct {
	guard    *guard
	endpoint core.Endpoint
}

func (e guardedEndpoint) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	return e.guard.connect(func() (core.Link, error) { return e.endpoint.Connect(ctx, m) })
}

func (e guardedEndpoint) Close() error {
	return e.guard.method("Endpoint.Close", true).call(func() error { return e.endpoint.Close() })
}

type guardedRelay struct {
	guardedEndpoint
	relay core.Relay
}

func (e guardedRelay) ConnectRelay(ctx context.Context, m core.Meeting) (core.Link, error) {
	return e.guard.connect(func() (core.Link, error) { return e.relay.ConnectRelay(ctx, m) })
}

func (g *guard) connect(connect func() (core.Link, error)) (guarded core.Link, err error) {
	err = g.method("Endpoint.Connect", true).call(func() error {
		link, err := connect()
		if err != nil {
			return err
		}
		var rails []core.Link
		if striped, ok := link.(core.Striped); ok {
			for _, rail := range striped.Rails() {
				rails = append(rails, g.link(rail, nil))
			}
		}
		guarded = g.link(link, rails)
		g.mu.Lock()
		defer g.mu.Unlock()
		g.last = guarded
		return nil
	})
	return guarded, err
}

func (g *guard) link(link core.Link, rails []core.Link) core.Link {
	named := func(name string) *method { return g.method(name, false) }
	l := &guardedLink{
		link: link, rails: rails, fd: link.Fd(),
		read: named("Link.Read"), write: named("Link.Write"), close: named("Link.Close"),
		poll: named("Polled.Poll"), arm: named("Polled.Arm"), ack: named("Polled.Ack"),
		mapAt: named("Mapper.Map"), detach: named("Mapper.Detach"),
		registrar: named("RemoteWriter.Registrar"), writeRemote: named("RemoteWriter.WriteRemote"),
		written: named("RemoteWriter.Written"), halt: named("RemoteWriter.Halt"),
		queue: named("RemoteQueue.Queue"), post: named("RemoteQueue.Post"),
	}
	return like(link, l)
}

type guardedLink struct {
	link  core.Link
	rails []core.Link
	fd    int

	read, write, close, poll, arm, ack, mapAt, detach, registrar, writeRemote, written, halt, queue, post *method
}

func (l *guardedLink) Fd() int            { return l.fd }
func (l *guardedLink) Rails() []core.Link { return l.rails }
func (l *guardedLink) Close() error       { return l.close.call(l.link.Close) }
func (l *guardedLink) Poll()              { l.poll.do(l.link.(core.Polled).Poll) }
func (l *guardedLink) Arm()               { l.arm.do(l.link.(core.Polled).Arm) }
func (l *guardedLink) Ack()               { l.ack.do(l.link.(core.Polled).Ack) }
func (l *guardedLink) Halt()              { l.halt.do(l.link.(core.RemoteWriter).Halt) }

func (l *guardedLink) Read(p []byte) (int, error) {
	return l.read.count(len(p), func() (int, error) { return l.link.Read(p) })
}

func (l *guardedLink) Write(parts [][]byte) (int, error) {
	total := 0
	for _, part := range parts {
		total += len(part)
	}
	return l.write.count(total, func() (int, error) { return l.link.Write(parts) })
}

func (l *guardedLink) Map(at core.Place, n int) (mem []byte, err error) {
	err = l.mapAt.call(func() (err error) { mem, err = l.link.(core.Mapper).Map(at, n); return err })
	return mem, err
}

func (l *guardedLink) Detach(released func()) error {
	return l.detach.call(func() error { return l.link.(core.Mapper).Detach(released) })
}

func (l *guardedLink) Registrar() (r core.Registrar) {
	l.registrar.do(func() { r = l.link.(core.RemoteWriter).Registrar() })
	return r
}

func (l *guardedLink) WriteRemote(src []byte, local, addr, remote uint64) (started bool, err error) {
	err = l.writeRemote.call(func() (err error) {
		started, err = l.link.(core.RemoteWriter).WriteRemote(src, local, addr, remote)
		return err
	})
	return started, err
}

func (l *guardedLink) Queue(op core.Remote) (queued bool, err error) {
	err = l.queue.call(func() (err error) { queued, err = l.link.(core.RemoteQueue).Queue(op); return err })
	return queued, err
}

func (l *guardedLink) Post() { l.post.do(l.link.(core.RemoteQueue).Post) }

func (l *guardedLink) Written() (n uint64) {
	l.written.do(func() { n = l.link.(core.RemoteWriter).Written() })
	return n
}
