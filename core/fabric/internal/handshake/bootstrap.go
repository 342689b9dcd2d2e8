package handshake

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/internal/oserr"
	"github.com/pinion-ps/pinion/core/socket"
)

// maxMessage limits one message of the handshake.
const maxMessage = 32 << 10

// A message is one step of the handshake, sent as JSON behind a 32-bit length.
type message struct {
	Step step `json:"step"`

	Job       string   `json:"job,omitempty"`
	Nonce     []byte   `json:"nonce,omitempty"`
	NoAuth    bool     `json:"no_auth,omitempty"`
	Proof     []byte   `json:"proof,omitempty"`
	Identity  string   `json:"identity,omitempty"`
	Providers []string `json:"providers,omitempty"`
	Control   bool     `json:"control,omitempty"`
	Data      []byte   `json:"data,omitempty"`
	Rejoin    []byte   `json:"rejoin,omitempty"`
	Wait      bool     `json:"wait,omitempty"`
	Relay     bool     `json:"relay,omitempty"`

	Error       string `json:"error,omitempty"` // why the step failed on the sender's side
	Unavailable bool   `json:"unavailable,omitempty"`
}

type step string

const (
	stepHello    step = "hello"
	stepProof    step = "proof"
	stepIntro    step = "intro"
	stepAdmit    step = "admit"
	stepOpened   step = "opened"
	stepExchange step = "exchange"
	stepResult   step = "result"
)

func readMessage(r io.Reader) (m message, err error) {
	var size uint32
	if err = binary.Read(r, binary.LittleEndian, &size); err != nil {
		return m, err
	}
	if size > maxMessage {
		return m, core.Errorf(core.ErrProtocol, "it sent a handshake step of %d bytes, and the limit is %d", size, maxMessage)
	}
	text := make([]byte, size)
	if _, err = io.ReadFull(r, text); err != nil {
		return m, err
	}
	if err = json.Unmarshal(text, &m); err != nil {
		return m, core.Errorf(core.ErrProtocol, "it sent a malformed handshake step: %w", err)
	}
	return m, nil
}

func (m message) check(want step) error {
	if m.Step != want {
		return core.Errorf(core.ErrProtocol, "it sent the handshake step %q in place of %q", m.Step, want)
	}
	return nil
}

// A bootstrap is the bootstrap connection during one handshake. Providers see it as a [core.Meeting].
// It reads no byte ahead, because a link may take the socket over.
type bootstrap struct {
	*Session
	mu   sync.Mutex // guards conn, which TLS replaces, against the end of ctx
	conn net.Conn

	ctx      context.Context // ends with the handshake's time
	cancel   context.CancelCauseFunc
	watchdog *time.Timer

	hijacked bool
	early    *message // the peer's result, if it came in place of an exchange
}

func (h *Host) newBootstrap(conn net.Conn, dialed bool) *bootstrap {
	s := &Session{host: h, Local: addrPort(conn.LocalAddr()), Remote: addrPort(conn.RemoteAddr()), dialed: dialed}
	return &bootstrap{Session: s, conn: conn}
}

func addrPort(a net.Addr) netip.AddrPort {
	tcp, _ := a.(*net.TCPAddr)
	ap := tcp.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

var errSlowHandshake = errors.New("the handshake took too long")

// watch begins a handshake, whose reads and writes fail when ctx ends or the limit has passed.
// The function that it returns ends the handshake, and closes the connection.
func (b *bootstrap) watch(ctx context.Context, limit time.Duration, late error) (end func()) {
	b.ctx, b.cancel = context.WithCancelCause(ctx)
	b.watchdog = time.AfterFunc(limit, func() { b.cancel(late) })
	stop := context.AfterFunc(b.ctx, b.interrupt)
	return func() {
		stop()
		b.watchdog.Stop()
		b.cancel(nil)
		_ = b.conn.Close()
	}
}

func (b *bootstrap) interrupt() {
	b.mu.Lock()
	defer b.mu.Unlock()
	_ = b.conn.SetDeadline(time.Unix(1, 0))
}

// explain replaces the error of an interrupted read by what interrupted it.
func (b *bootstrap) explain(err error) error {
	var ours *core.Error
	switch {
	case err == nil || errors.As(err, &ours):
		return err
	case b.ctx.Err() != nil:
		return context.Cause(b.ctx)
	case oserr.HungUp(err):
		return core.Errorf(errors.Join(core.ErrPeerLost, io.EOF), "it closed the connection during the handshake").
			Fix("check that a Pinion process listens there, and see its log")
	}
	return err
}

func (b *bootstrap) send(m message) error {
	text, _ := json.Marshal(m) // Its types cannot fail.
	if len(text) > maxMessage {
		return core.Errorf(core.ErrLimit, "a handshake step has %d bytes, and the limit is %d", len(text), maxMessage)
	}
	_, err := b.conn.Write(append(binary.LittleEndian.AppendUint32(nil, uint32(len(text))), text...))
	return err
}

func (b *bootstrap) expect(s step) (message, error) {
	m, err := readMessage(b.conn)
	if err == nil {
		err = m.check(s)
	}
	return m, err
}

// swap sends a message, and reads the peer's for the same step.
func (b *bootstrap) swap(m message) (message, error) {
	if err := b.send(m); err != nil {
		return message{}, err
	}
	return b.expect(m.Step)
}

// agree tells the peer how a step went here, and learns how it went there. The peer's message replaces m.
// The result failure says why the step failed on either side, and err that the bootstrap connection broke.
func (b *bootstrap) agree(m *message, ours error) (failure, err error) {
	if b.hijacked {
		return ours, nil
	}
	if ours != nil {
		m.Error, m.Unavailable = fmt.Sprintf("%.2000s", ours), errors.Is(ours, core.ErrUnavailable)
	}
	s, theirs := m.Step, b.early
	b.early = nil
	err = b.send(*m)
	// One exchange may have been on its way when this side failed.
	for err == nil && (theirs == nil || theirs.Step == stepExchange) {
		theirs = m
		*m, err = readMessage(b.conn)
	}
	if err != nil {
		return ours, err
	}
	*m = *theirs
	switch {
	case m.Step != s || m.Error == "" || ours != nil && !errors.Is(ours, errPeerGaveUp):
		return ours, m.check(s)
	case m.Unavailable:
		return core.Errorf(core.ErrUnavailable, "on the peer: %s", m.Error), nil
	}
	return fmt.Errorf("on the peer: %s", m.Error), nil
}

func (b *bootstrap) Dialed() bool                          { return b.dialed }
func (b *bootstrap) Secret() []byte                        { return b.secret }
func (b *bootstrap) Addrs() (local, remote netip.AddrPort) { return b.Local, b.Remote }

func (b *bootstrap) Trial(ctx context.Context, link core.Link) error { return Trial(ctx, b, link) }

var errPeerGaveUp = errors.New("the peer gave up on this provider")

func (b *bootstrap) Exchange(_ context.Context, ours []byte) ([]byte, error) {
	if len(ours) > core.MaxExchange {
		return nil, core.Errorf(core.ErrLimit, "an exchange has %d bytes, and the limit is %d", len(ours), core.MaxExchange)
	}
	if b.early != nil {
		return nil, errPeerGaveUp
	}
	theirs, err := b.swap(message{Step: stepExchange, Data: ours})
	if theirs.Step == stepResult {
		b.early = &theirs
		return nil, errPeerGaveUp
	}
	return theirs.Data, err
}

func (b *bootstrap) Hijack() (fd int, err error) {
	if fd, err = socket.Duplicate(b.conn.(syscall.Conn)); err != nil {
		return -1, fmt.Errorf("take over the socket: %w", oserr.WithRemedy(err))
	}
	b.hijacked = true
	_ = b.conn.Close() // The copy keeps the socket open.
	return fd, nil
}
