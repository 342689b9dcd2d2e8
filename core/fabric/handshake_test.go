package fabric

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/handshake"
	"github.com/pinion-ps/pinion/core/socket"
)

func TestStrangersAreTurnedAway(t *testing.T) {
	t.Parallel()
	listener := startNode(t, Config{})
	for _, c := range []struct {
		cfg  Config
		kind error
		text string
	}{
		{Config{Token: "other"}, core.ErrAuth, "PINION_TOKEN"},
		{Config{NoAuth: true}, core.ErrAuth, "--auth off"},
		{Config{Job: "other"}, core.ErrRefused, `job "default", and this process to job "other"`},
	} {
		_, err := startNode(t, c.cfg).dial(listener.addr)
		require.ErrorIs(t, err, c.kind)
		require.ErrorContains(t, err, c.text)
		require.ErrorContains(t, err, "the other at "+listener.addr)
	}
	startNode(t, Config{}).connect(listener)
	startNode(t, Config{NoAuth: true}).connect(startNode(t, Config{NoAuth: true, Token: "unused"}))
}

// impostor listens, and hands its one connection to talk.
func impostor(t *testing.T, talk func(*net.TCPConn)) string {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	done := make(chan struct{})
	go func() {
		defer close(done)
		if conn, err := l.AcceptTCP(); err == nil {
			talk(conn)
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
	}()
	t.Cleanup(func() { require.NoError(t, l.Close()); <-done })
	return l.Addr().String()
}

func TestDiallingSomethingElse(t *testing.T) {
	t.Parallel()
	n := startNode(t, Config{PeerTimeout: time.Second})
	says := func(text string) func(*net.TCPConn) {
		return func(conn *net.TCPConn) { _, _ = io.WriteString(conn, text) }
	}
	for _, c := range []struct {
		talk func(*net.TCPConn)
		kind error
		text string
	}{
		{says("PINION\x07\x00"), core.ErrVersion, "version 7 of the protocol, and this process speaks version 5\nrun the same release"},
		{says("PINION\x01\x02"), core.ErrVersion, "version 1 of the protocol, and this process speaks version 5"},
		{says("HTTP/1.1 400 Bad Request\r\n\r\n"), core.ErrProtocol, "does not speak Pinion's protocol"},
		{says("PINION\x05\x00\xff\xff\xff\xff"), core.ErrProtocol, "the limit is"},
		{says(""), core.ErrPeerLost, "did not answer"},
		{func(conn *net.TCPConn) { _ = conn.CloseWrite() }, core.ErrPeerLost, "closed the connection"},
		{func(conn *net.TCPConn) { // A listener without the token hands the dialer's own proof back.
			_, _ = io.Copy(conn, conn)
		}, core.ErrAuth, "token differs"},
	} {
		_, err := n.dial(impostor(t, c.talk))
		require.ErrorIs(t, err, c.kind)
		require.ErrorContains(t, err, c.text)
	}
}

func (n *testNode) say(text string) net.Conn {
	conn, err := new(net.Dialer).DialContext(context.Background(), "tcp", n.addr)
	require.NoError(n.t, err)
	n.t.Cleanup(func() { _ = conn.Close() })
	_, err = io.WriteString(conn, text)
	require.NoError(n.t, err)
	return conn
}

func TestAnotherVersionIsToldOurs(t *testing.T) {
	t.Parallel()
	n := startNode(t, Config{})
	answer, err := io.ReadAll(n.say("PINION\x01\x00"))
	require.NoError(t, err)
	require.Equal(t, "PINION\x05\x00", string(answer))
	require.Contains(t, n.log.String(), "it speaks version 1 of the protocol, and this process speaks version 5")
}

func TestHTTPAndSilenceDisturbNothing(t *testing.T) {
	t.Parallel()
	listener, dialer := startNode(t, Config{}), startNode(t, Config{})
	before := dialer.connect(listener)
	answer, _ := io.ReadAll(listener.say("GET / HTTP/1.1\r\nHost: x\r\n\r\n"))
	require.Empty(t, answer)
	oldest := listener.say("")
	for range handshake.MaxUnauthenticated {
		listener.say("")
	}
	dialer.connect(listener)
	dialer.requireEcho(before)
	_, err := oldest.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
	require.Empty(t, listener.log.String())
}

func TestAPortInUse(t *testing.T) {
	t.Parallel()
	n := startNode(t, Config{})
	_, err := n.Listen(t.Context(), n.addr, func(Caller) (Welcome, error) { return Welcome{}, nil })
	require.ErrorContains(t, err, "listen on "+n.addr+": the port is already in use")
}

// A fake is a provider that works over the bootstrap connection, or fails as it is told.
type fake struct {
	name          string
	open, connect error
}

func (f fake) Name() string                         { return f.name }
func (f fake) Open(core.Env) (core.Endpoint, error) { return f, f.open }
func (f fake) Close() error                         { return nil }

func (f fake) Connect(ctx context.Context, m core.Meeting) (core.Link, error) {
	if f.connect != nil {
		return nil, f.connect
	}
	if _, err := m.Exchange(ctx, nil); err != nil {
		return nil, err
	}
	if f.name == "garbling" {
		return garbling{}, nil
	}
	fd, err := m.Hijack()
	if err != nil {
		return nil, err
	}
	return socket.NewLink(fd), nil
}

// garbling is a link that takes everything and delivers zeros.
type garbling struct{ core.Link }

func (garbling) Read(p []byte) (int, error)        { return len(p), nil }
func (garbling) Write(parts [][]byte) (int, error) { return len(parts[0]), nil }
func (garbling) Close() error                      { return nil }

func TestTheFirstProviderThatPassesItsTrialIsKept(t *testing.T) {
	t.Parallel()
	dialer := startNode(t, Config{Providers: []core.Provider{
		fake{name: "only here"}, fake{name: "absent"}, fake{name: "broken"}, fake{name: "garbling"}, fake{name: "good"}, fake{name: "worse"},
	}})
	listener := startNode(t, Config{Providers: []core.Provider{
		fake{name: "worse"}, fake{name: "good"}, fake{name: "garbling"},
		fake{name: "broken", connect: errors.New("the cable is out")},
		fake{name: "absent", open: core.Errorf(core.ErrUnavailable, "no such card")},
	}})
	for range 3 {
		require.Equal(t, "good", dialer.connect(listener).Provider())
	}
	log := dialer.log.String()
	require.Equal(t, 1, strings.Count(log, "\n"), log)
	for _, cause := range []string{"level=WARN", "absent: on the peer: no such card", "broken: on the peer: the cable is out", "garbling: trial transfer"} {
		require.Contains(t, log, cause)
	}
}

func TestNoProviderWorks(t *testing.T) {
	t.Parallel()
	with := func(p core.Provider) *testNode { return startNode(t, Config{Providers: []core.Provider{p}}) }
	_, err := with(fake{name: "a"}).dial(with(fake{name: "b"}).addr)
	require.ErrorIs(t, err, core.ErrUnavailable)
	require.ErrorContains(t, err, "[a], and the peer [b]")
	_, err = with(fake{name: "a", connect: errors.New("the cable is out")}).dial(with(fake{name: "a"}).addr)
	require.ErrorIs(t, err, core.ErrUnavailable)
	require.ErrorContains(t, err, "a: the cable is out")
}

// An unpinnable provider opens, and could make no link.
type unpinnable struct{ fake }

func (u unpinnable) Open(core.Env) (core.Endpoint, error) { return u, nil }
func (unpinnable) Check(context.Context) error            { return core.Errorf(core.ErrPinLimit, "no memlock") }

func TestCheckNeedsOneProviderThatWorks(t *testing.T) {
	t.Parallel()
	check := func(providers ...core.Provider) error {
		return startNode(t, Config{Providers: providers}).Check(t.Context())
	}
	absent, limited := fake{name: "a", open: errors.New("no such card")}, unpinnable{fake{name: "b"}}
	require.NoError(t, check())
	require.NoError(t, check(absent, fake{name: "good"}, limited))
	err := check(absent, limited)
	require.ErrorIs(t, err, core.ErrUnavailable)
	require.EqualError(t, err, "no allowed provider works:\na: no such card\nb: no memlock")
}

func TestDialKeepsTheAddressThatLeadsToThePeer(t *testing.T) {
	t.Parallel()
	dialer, wanted, stranger := startNode(t, Config{PeerTimeout: time.Hour}), startNode(t, Config{}), startNode(t, Config{})
	const closed = "127.0.0.1:1"
	dial := func(first string, others ...string) (*Peer, error) {
		return dialer.Dial(t.Context(), first, DialOptions{Handler: make(headers, 1), Others: others, Identity: wanted.Identity(), Remedy: "move it"})
	}
	silent, web := impostor(t, func(*net.TCPConn) {}), impostor(t, func(conn *net.TCPConn) { _, _ = io.WriteString(conn, "HTTP/1.1 400") })
	p, err := dial(stranger.addr, silent, closed, web, "no..such.invalid:1", wanted.addr, wanted.addr)
	require.NoError(t, err)
	require.Equal(t, wanted.Identity(), p.Identity())
	dialer.requireEcho(p)

	_, err = dial(stranger.addr, closed)
	require.EqualError(t, err, "connect to the peer: none of its addresses works: "+stranger.addr+": another process listens there; "+
		closed+": connect: connection refused\nmove it")
	require.Empty(t, wanted.log.String()+stranger.log.String())
}
