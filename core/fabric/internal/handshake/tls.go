package handshake

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/internal/oserr"
	"github.com/pinion-ps/pinion/core/socket"
)

// TLS asks for TLS 1.3 at every address, where a node without it encrypts only connections with a public one.
// The zero value needs no files: each node makes a key of its own, and the
// proof of the token covers the TLS session, so nobody without the token can stand in between.
type TLS struct {
	// Off asks for the opposite: no connection is encrypted, whatever its addresses.
	Off bool

	// With both of these, each side must also have a certificate from Authorities.
	// A listener's must be for the host that was dialled.
	Certificate *tls.Certificate
	Authorities *x509.CertPool
}

// flags are those of the greeting.
func (t *TLS) flags() byte {
	switch {
	case t == nil:
		return 0
	case t.Off:
		return flagPlain
	}
	return flagTLS
}

// tunnelBuffer is how much a tunnel moves at a time.
const tunnelBuffer = 64 << 10

// A link is a socket that never blocks, which TLS cannot be. So an encrypted connection
// is a tunnel: two goroutines carry the bytes between it and a pair of local sockets.
type tunnels struct {
	config  *tls.Config
	running sync.WaitGroup

	mu   sync.Mutex
	open map[net.Conn]struct{}
}

func (t *tunnels) configure(given *TLS) error {
	given = cmp.Or(given, new(TLS))
	t.open, t.config = map[net.Conn]struct{}{}, &tls.Config{MinVersion: tls.VersionTLS13, SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true}
	if (given.Certificate == nil) != (given.Authorities == nil) {
		return core.Errorf(core.ErrInvalid, "TLS takes both a certificate and the authorities, or neither")
	}
	if given.Certificate != nil && given.Off {
		return core.Errorf(core.ErrInvalid, "TLS is turned off, and has a certificate")
	}
	if given.Certificate != nil {
		t.config.Certificates = []tls.Certificate{*given.Certificate}
		t.config.RootCAs, t.config.ClientCAs, t.config.ClientAuth = given.Authorities, given.Authorities, tls.RequireAndVerifyClientCert
		return nil
	}
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return err
	}
	own, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	t.config.Certificates, t.config.InsecureSkipVerify = []tls.Certificate{{Certificate: [][]byte{own}, PrivateKey: private}}, true
	return err
}

// encrypt puts a tunnel in place of the bootstrap connection.
// It returns the bytes that tie the proofs of the token to this TLS session.
func (b *bootstrap) encrypt() (binding []byte, err error) {
	near, binding, err := b.tunnel(b.conn)
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	b.conn = near
	b.mu.Unlock()
	return binding, context.Cause(b.ctx) // If it ended a moment ago, it interrupted only the old connection.
}

func (b *bootstrap) Encrypted() bool { return b.encrypted }

// Encrypt has each side prove the handshake's secret over the new TLS session.
func (b *bootstrap) Encrypt(ctx context.Context, conn core.Socket) (core.Socket, error) {
	raw, ok := conn.(net.Conn)
	if !ok {
		return nil, errors.Join(core.Errorf(core.ErrInvalid, "a %T is no connection of package net", conn), conn.Close())
	}
	defer context.AfterFunc(ctx, func() { _ = raw.Close() })()
	near, binding, err := b.tunnel(raw)
	if err != nil {
		_ = raw.Close()
		return nil, err
	}
	proof := func(dialer bool) []byte {
		mac := hmac.New(sha256.New, b.secret)
		_, _ = fmt.Fprintf(mac, "tunnel %t %x", dialer, binding)
		return mac.Sum(nil)
	}
	theirs := make([]byte, sha256.Size)
	if _, err = near.Write(proof(b.dialed)); err == nil {
		_, err = io.ReadFull(near, theirs)
	}
	if err == nil && !hmac.Equal(theirs, proof(!b.dialed)) {
		err = core.Errorf(core.ErrAuth, "another process stands between the two peers")
	}
	if err != nil {
		_ = near.Close()
		return nil, err
	}
	return near.(core.Socket), nil
}

// tunnel makes the TLS handshake, and returns the near end of a tunnel that then owns raw, and bytes that only this TLS session has.
func (s *Session) tunnel(raw net.Conn) (near net.Conn, binding []byte, err error) {
	h := s.host
	conn := tls.Server(raw, h.tunnels.config)
	if s.dialed {
		config := h.tunnels.config.Clone()
		config.ServerName = s.serverName
		conn = tls.Client(raw, config)
	}
	err = conn.Handshake()
	if op := new(net.OpError); oserr.HungUp(err) || errors.As(err, &op) && op.Op != "remote error" {
		return nil, nil, err
	} else if err != nil {
		return nil, nil, core.Errorf(core.ErrAuth, "the TLS handshake failed: %w", err).Fix("check --tls-cert and --tls-ca on both sides")
	}
	state := conn.ConnectionState()
	if binding, err = state.ExportKeyingMaterial("EXPORTER-Pinion-token", nil, 32); err != nil {
		return nil, nil, err
	}
	near, far, err := socketPair()
	if err != nil {
		return nil, nil, core.Errorf(err, "make a socket pair for TLS: %w", err)
	}
	if tcp, ok := raw.(*net.TCPConn); ok {
		if control, err := tcp.SyscallConn(); err == nil {
			_ = control.Control(func(fd uintptr) { socket.SetTrafficClass(int(fd), h.cfg.Env.TrafficClass) })
		}
	}
	h.tunnels.run(conn, far.(*net.UnixConn), 2*h.timeout)
	return near, binding, nil
}

func socketPair() (near, far net.Conn, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, oserr.WithRemedy(err)
	}
	socket.MarkCloseOnFork(fds[0])
	socket.MarkCloseOnFork(fds[1])
	if near, err = socket.Conn(fds[0]); err != nil {
		return nil, nil, errors.Join(err, unix.Close(fds[1]))
	}
	if far, err = socket.Conn(fds[1]); err != nil {
		return nil, nil, errors.Join(err, near.Close())
	}
	return near, far, nil
}

// run starts a tunnel. It ends when either side does, or when the peer has read nothing for the limit.
func (t *tunnels) run(remote *tls.Conn, local *net.UnixConn, limit time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.open[remote.NetConn()] = struct{}{}
	t.running.Go(func() {
		_, _ = io.CopyBuffer(struct{ io.Writer }{local}, remote, make([]byte, tunnelBuffer)) // The fabric hears of it as an end of file.
		_ = local.CloseWrite()
	})
	t.running.Go(func() {
		buffer := make([]byte, tunnelBuffer)
		for err := error(nil); err == nil; {
			var n int
			if n, err = local.Read(buffer); n > 0 {
				_ = remote.SetWriteDeadline(time.Now().Add(limit))
				_, err = remote.Write(buffer[:n])
			}
		}
		_ = local.Close()
		_ = remote.NetConn().Close()
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.open, remote.NetConn())
	})
}

// close is called when every link has been closed. What is left in the tunnels may go until ctx ends.
func (t *tunnels) close(ctx context.Context) {
	defer context.AfterFunc(ctx, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		for conn := range t.open {
			_ = conn.Close()
		}
	})()
	t.running.Wait()
}
