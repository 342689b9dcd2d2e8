package control

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/kv/internal/session"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

const (
	// resolveTimeout is how long the scheduler's name may fail to resolve. A name
	// can appear a moment after its host, and a misspelt one should fail soon.
	resolveTimeout = 5 * time.Second

	// mentionAfter is how long a process waits for the scheduler before it says so.
	mentionAfter = time.Second
)

// direct is the [Transport] to one scheduler.
type direct struct {
	member *Member
	to     *wire.ServerAddr // if the scheduler is an elected server

	events sync.Mutex      // held while the member is told of one, so that none follows supersede
	life   context.Context // ends at supersede, and with the process
	end    context.CancelFunc

	mu   sync.Mutex // also keeps states in order on the connection
	peer *fabric.Peer
}

func newDirect(m *Member, to *wire.ServerAddr) *direct {
	t := &direct{member: m, to: to}
	t.life, t.end = context.WithCancel(m.Life)
	return t
}

// tell passes an event on to the member, unless another scheduler has taken this one's place.
func (t *direct) tell(event func()) {
	t.events.Lock()
	defer t.events.Unlock()
	if t.life.Err() == nil {
		event()
	}
}

// supersede leaves the connection for the scheduler to close. One that has yet to learn
// of its successor would otherwise tell the other members that this one was lost.
func (t *direct) supersede(why error) {
	t.tell(func() {
		t.end()
		if t.member.View().Link.State == session.Up {
			t.member.Disconnected(why)
		}
	})
}

func checkAddr(ctx context.Context, addr string) error {
	_, port, err := net.SplitHostPort(addr)
	if err == nil {
		_, err = net.DefaultResolver.LookupPort(context.WithoutCancel(ctx), "tcp", port)
	}
	if err != nil || port == "" {
		return core.Errorf(core.ErrInvalid, "the scheduler's address %q is not a host and a port", addr).
			Fix("write it as HOST:PORT, such as node0:7070")
	}
	return nil
}

// A directConn is one connection of a direct transport.
type directConn struct {
	*direct
	ready chan struct{} // closed once the member has been told that it is connected
}

// connect makes one attempt.
func (t *direct) connect(ctx context.Context) (err error) {
	m, conn := t.member, directConn{t, make(chan struct{})}
	defer close(conn.ready)
	opts := fabric.DialOptions{Handler: conn, Name: "the scheduler", Info: wire.JSON(wire.Hello{To: wire.Scheduler}), Control: true}
	var peer *fabric.Peer
	if t.to == nil {
		peer, err = m.Node.Dial(ctx, m.Scheduler, opts)
	} else {
		peer, err = m.DialServer(ctx, *t.to, opts)
	}
	if err != nil {
		return err
	}
	t.mu.Lock()
	t.peer = peer
	t.mu.Unlock()
	t.tell(m.Connected)
	return nil
}

func (t *direct) dial(ctx context.Context, deadline time.Time) error {
	m := t.member
	if err := checkAddr(ctx, m.Scheduler); err != nil {
		return err
	}
	start, mention := time.Now(), sync.Once{}
	within, cancel := context.WithDeadlineCause(ctx, deadline, errors.New("it did not answer"))
	defer cancel()
	var err error // the last that was not just the deadline
	for pauses := session.Redial(); ; _ = pauses.Sleep(within) {
		latest := t.connect(within)
		if within.Err() == nil || err == nil {
			err = latest
		}
		dns, unresolved := errors.AsType[*net.DNSError](err)
		switch {
		case latest == nil || ctx.Err() != nil:
			return latest
		case unresolved && (within.Err() != nil || time.Since(start) > resolveTimeout && m.Launch == nil):
			return core.Errorf(dns, "the scheduler's name %q does not resolve: %s", dns.Name, dns.Err).
				Fix("check the spelling of --scheduler, or give an IP address")
		case within.Err() != nil:
			return core.Errorf(wire.ErrJoinTimeout, "gave up on the scheduler after %v: %w", time.Since(start).Round(10*time.Millisecond), err).
				Fix("start it, check --scheduler, or raise --join-timeout")
		case !errors.As(err, new(*net.OpError)) && !errors.Is(err, io.EOF):
			// A hang-up is tried again: a proxy does that while nothing is behind it, and so does a scheduler that is restarting.
			return err
		case time.Since(start) > mentionAfter:
			mention.Do(func() { m.Logger.Info("waiting for the scheduler", "cause", err) })
		}
	}
}

// redial tries until it has connected, or has no more cause to.
func (t *direct) redial() {
	m, start, mention := t.member, time.Now(), sync.Once{}
	for pauses := session.Redial(); t.life.Err() == nil; _ = pauses.Sleep(t.life) {
		err := t.connect(t.life)
		if err == nil {
			return
		}
		t.tell(func() {
			m.Hindered(err, errors.Is(err, core.ErrAuth) || errors.Is(err, core.ErrVersion))
			if time.Since(start) > mentionAfter {
				mention.Do(func() { m.Logger.Info("waiting for the scheduler", "cause", err) })
			}
		})
	}
}

func (t *direct) Push() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.peer == nil {
		return // Connecting sends the state.
	}
	_ = t.peer.Post(fabric.Message{Payload: t.member.View().State.Encode()}) // If the connection has broken, Down follows.
	t.peer.Push()
}

func (t *direct) Route() (local, remote netip.AddrPort, everywhere bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var greeting wire.Greeting
	_ = json.Unmarshal(t.peer.Info(), &greeting) // Without it, a server listens on fewer addresses.
	local, remote = t.peer.Addrs()
	return local, remote, greeting.Everywhere
}

// Close leaves the goodbye to the node.
func (t *direct) Close() {}

func (c directConn) Message(p *fabric.Peer, d *fabric.Delivery) {
	if update, err := wire.ParseUpdate(d.Payload); err != nil {
		p.Abort(err)
	} else {
		c.tell(func() { c.member.Receive(update) })
	}
}

func (c directConn) Down(_ *fabric.Peer, err error) {
	m := c.member
	m.Spawn(func() {
		<-c.ready // A connection can break before Dial has returned it.
		c.tell(func() { m.Disconnected(err) })
		if pauses := session.Redial(); pauses.Sleep(c.life) == nil {
			c.redial()
		}
	})
}
