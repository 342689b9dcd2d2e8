package tcp

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/socket"
)

// Some networks limit each flow. If both peers ask for several streams, the listener opens
// a port for as long as it takes the dialer to make the others.

// streamsTimeout is how long that may take. After it the peers make do with one stream.
const streamsTimeout = 2 * time.Second

// A hello is the first exchange, in JSON.
type hello struct {
	Streams int    `json:"streams"`
	Port    uint16 `json:"port,omitempty"`
}

type striped struct {
	core.Link
	rails []core.Link
}

func (s striped) Unread() int { return s.Link.(core.Counter).Unread() }

func (s striped) Rails() []core.Link { return s.rails }

func closeAll(links []core.Link) {
	for _, l := range links {
		_ = l.Close()
	}
}

// moreStreams returns the links besides the first. Both sides get all of them, or none.
func (e *endpoint) moreStreams(ctx context.Context, m core.Meeting) (rails []core.Link, err error) {
	local, remote := m.Addrs()
	ours, theirs := hello{Streams: e.streams}, hello{}
	var listener net.Listener
	if e.streams > 1 && !m.Dialed() {
		if listener, err = new(net.ListenConfig).Listen(ctx, "tcp", netip.AddrPortFrom(local.Addr(), 0).String()); err != nil {
			e.warn(err)
			ours.Streams = 1
		} else {
			defer func() { _ = listener.Close() }()
			socket.CloseOnFork(listener)
			addr, _ := listener.Addr().(*net.TCPAddr)
			ours.Port = uint16(addr.Port)
		}
	}
	text, _ := json.Marshal(ours) // Its types cannot fail.
	if text, err = m.Exchange(ctx, text); err != nil {
		return nil, err
	}
	if err = json.Unmarshal(text, &theirs); err != nil {
		return nil, core.Errorf(core.ErrProtocol, "the peer began the tcp set-up with a malformed message: %w", err)
	}
	count := min(ours.Streams, theirs.Streams) - 1
	if count < 1 {
		return nil, nil
	}
	within, cancel := context.WithTimeout(ctx, streamsTimeout)
	defer cancel()
	var failure error
	for failure == nil && len(rails) < count {
		var conn net.Conn
		if proof := proof(m, len(rails)); m.Dialed() {
			conn, failure = dial(within, netip.AddrPortFrom(remote.Addr(), theirs.Port), proof)
		} else {
			conn, failure = accept(within, listener.(*net.TCPListener), proof)
		}
		var fd int
		if failure == nil {
			fd, failure = adopt(within, m, conn)
		}
		if failure == nil {
			rails = append(rails, e.link(fd))
		}
	}
	made, err := m.Exchange(ctx, []byte{byte(len(rails))})
	if err == nil && failure == nil && len(made) > 0 && int(made[0]) == count {
		for i := 0; i < count && failure == nil; i++ {
			failure = m.Trial(ctx, rails[i])
		}
		if failure == nil {
			return rails, nil
		}
	}
	closeAll(rails)
	if err == nil {
		e.warn(cmp.Or(failure, errors.New("the peer could not make the others")))
	}
	return nil, err
}

func (e *endpoint) warn(why error) {
	e.warned.Do(func() {
		e.logger.Warn("using one TCP stream: the others need any free port of the listener to be reachable", "cause", why)
	})
}

// proof is what the dialer first sends on a stream.
func proof(m core.Meeting, stream int) []byte {
	mac := hmac.New(sha256.New, m.Secret())
	mac.Write(append([]byte("tcp stream"), byte(stream)))
	return mac.Sum(nil)
}

// adopt takes over a stream, encrypts it if the bootstrap connection is encrypted, and returns the socket for its link.
func adopt(ctx context.Context, m core.Meeting, stream net.Conn) (fd int, err error) {
	conn := stream.(core.Socket)
	socket.CloseOnFork(conn)
	if e, ok := m.(core.Encrypter); ok && e.Encrypted() {
		if conn, err = e.Encrypt(ctx, conn); err != nil {
			return -1, err
		}
	}
	defer func() { _ = conn.Close() }()
	return socket.Duplicate(conn)
}

func dial(ctx context.Context, to netip.AddrPort, proof []byte) (net.Conn, error) {
	conn, err := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, to)
	if err != nil {
		return nil, err
	}
	if _, err = conn.Write(proof); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// accept ignores connections that do not bring the proof.
func accept(ctx context.Context, listener *net.TCPListener, proof []byte) (net.Conn, error) {
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	for {
		conn, err := listener.AcceptTCP()
		if err != nil {
			return nil, cmp.Or(ctx.Err(), err)
		}
		got := make([]byte, len(proof))
		stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
		_, _ = io.ReadFull(conn, got)
		if stop() && hmac.Equal(got, proof) {
			return conn, nil
		}
		_ = conn.Close()
	}
}
