package providertest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/netip"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric"
	"github.com/pinion-ps/pinion/core/socket"
)

// A bootstrap lets two endpoints connect with no fabric above them.
type bootstrap struct {
	conn     *net.TCPConn
	dialed   bool
	secret   []byte
	peer     *bootstrap
	inbox    chan []byte
	over     chan struct{} // closed when this side's Connect has returned
	hijacked bool

	beforeExchange func()
}

// bootstraps returns the dialer's side and the listener's.
func (r *rig) bootstraps() [2]*bootstrap {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(r, err)
	defer l.Close()
	secret := []byte(rand.Text() + rand.Text())[:32]
	side := func(conn *net.TCPConn, err error) *bootstrap {
		require.NoError(r, err)
		r.later(func() { _ = conn.Close() }) // Hijack may have closed it.
		return &bootstrap{conn: conn, secret: secret, inbox: make(chan []byte, 2), over: make(chan struct{}), beforeExchange: func() {}}
	}
	a := side(net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr)))
	b := side(l.AcceptTCP())
	a.dialed, a.peer, b.peer = true, b, a
	return [2]*bootstrap{a, b}
}

func (m *bootstrap) Dialed() bool   { return m.dialed }
func (m *bootstrap) Secret() []byte { return m.secret }

func (m *bootstrap) Addrs() (local, remote netip.AddrPort) {
	return netip.MustParseAddrPort(m.conn.LocalAddr().String()), netip.MustParseAddrPort(m.conn.RemoteAddr().String())
}

func (m *bootstrap) Exchange(ctx context.Context, ours []byte) ([]byte, error) {
	if m.beforeExchange(); ctx.Err() != nil {
		return nil, ctx.Err()
	}
	if len(ours) > core.MaxExchange {
		return nil, core.Errorf(core.ErrLimit, "an exchange has %d bytes, and the limit is %d", len(ours), core.MaxExchange)
	}
	select {
	case m.peer.inbox <- bytes.Clone(ours):
	default: // Only a peer that has given up falls so far behind.
	}
	select {
	case theirs := <-m.inbox:
		return theirs, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-m.peer.over:
		if len(m.inbox) > 0 {
			return <-m.inbox, nil
		}
		return nil, errors.New("the peer gave up on this provider")
	}
}

func (m *bootstrap) Trial(ctx context.Context, link core.Link) error {
	return fabric.Trial(ctx, m, link)
}

func (m *bootstrap) Hijack() (fd int, err error) {
	m.hijacked = true
	fd, err = socket.Duplicate(m.conn)
	return fd, errors.Join(err, m.conn.Close())
}
