package fabric

import (
	"context"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/fabric/internal/channel"
	"github.com/pinion-ps/pinion/core/fabric/internal/handshake"
)

// A script is a link that gives its bytes a few at a time, and then ends.
type script struct {
	fd    int
	bytes []byte
	step  int
	quiet bool // it gives nothing, and never ends
}

func (s *script) Read(p []byte) (int, error) {
	if s.quiet {
		return 0, nil
	}
	if len(s.bytes) == 0 {
		return 0, io.EOF
	}
	n := copy(p, s.bytes[:min(s.step, len(s.bytes))])
	s.bytes = s.bytes[n:]
	return n, nil
}

func (s *script) Write(parts [][]byte) (int, error) { return len(slices.Concat(parts...)), nil }
func (s *script) Fd() int                           { return s.fd }
func (s *script) Close() error                      { return unix.Close(s.fd) }

// user fetches from or writes to every window that it is given.
type user struct {
	transfers int
	down      chan error
}

func (u *user) Down(_ *Peer, err error) { u.down <- err }

func (u *user) Message(_ *Peer, d *Delivery) {
	for _, w := range d.Windows {
		t, mem := &Transfer{Done: func(error) { u.transfers--; w.Release() }}, make([]byte, min(w.Len(), 16))
		start := w.Fetch
		if w.Writable() {
			start = w.Write
		}
		if start(t, mem, 0) == nil {
			u.transfers++
		}
	}
}

func frame(kind channel.Kind, body string, fields ...uint64) []byte {
	if kind == channel.Data || kind == channel.Put {
		fields = append(fields, make([]uint64, 7-len(fields))...)
	}
	b := le.AppendUint32([]byte{byte(kind), 0, byte(8 * len(fields)), 0}, uint32(len(body)))
	for _, field := range fields {
		b = le.AppendUint64(b, field)
	}
	return append(b, body...)
}

// play connects a peer whose link gives the bytes, and sends it the message first.
// With a second rail, which stays quiet, the peers acknowledge each other's writes.
func (n *testNode) play(t *testing.T, h Handler, m Message, b []byte, step, rails int) {
	route := handshake.Route{Provider: "script", Bootstrap: -1}
	for rail := range rails {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		require.NoError(t, err)
		route.Links = append(route.Links, &script{fd, b, step, rail > 0})
	}
	p, party, err := n.newPeer(Welcome{Handler: h})
	require.NoError(t, err)
	session, posted := new(handshake.Session), make(chan error)
	session.SetName(party.Name)
	n.Run(func() { // The driver reads no link meanwhile.
		party.Connected(session, route)
		posted <- p.Post(m)
	})
	require.NoError(t, <-posted)
}

func TestFramesThatAreNotExactEndTheConnection(t *testing.T) {
	t.Parallel()
	n := startNode(t, Config{})
	for name, b := range map[string][]byte{
		"an unknown kind":  frame(0x80, ""),
		"a field too many": frame(channel.Ping, "", 1),
		"a field too few":  frame(channel.Release, ""),
		"a needless body":  frame(channel.Ping, "body"),
	} {
		u := &user{down: make(chan error, 1)}
		n.play(t, u, Message{}, b, 5, 1)
		require.ErrorIs(t, <-u.down, core.ErrProtocol, name)
	}
}

// FuzzFrames plays any bytes to a peer that has lent a source and a destination.
// It must end, finish all that it started, and write only inside the destination.
func FuzzFrames(f *testing.F) {
	const writable, pinnable = 1, 2
	lend := func(flags byte) []byte {
		grant := [channel.GrantSize]byte{4: flags, 8: 4}
		return append([]byte{byte(channel.Message), 1, 0, 0, 0, 0, 0, 0}, grant[:]...)
	}
	f.Add(slices.Concat(frame(channel.Fetch, "", 0, 0, 16, 0, 0), frame(channel.Release, "", 0)), uint8(255))
	f.Add(slices.Concat(frame(channel.Put, "data", 1, 12), frame(channel.KeyRequest, "", 1, 0, 8), frame(channel.KeyReturn, "")), uint8(3))
	f.Add(frame(channel.Put, "too long", 1, 12), uint8(0))
	f.Add(slices.Concat(lend(0), frame(channel.Ping, ""), frame(channel.Data, "data"), frame(channel.Goodbye, "")), uint8(7))
	f.Add(slices.Concat(lend(writable|pinnable), frame(channel.Revoke, "", 0), frame(channel.Key, "", 1, 2)), uint8(47))

	f.Add(slices.Concat(lend(writable), frame(channel.PutAck, ""), frame(channel.Ack, "", 88), frame(channel.PutAck, "")), uint8(1))
	f.Add(slices.Concat(frame(channel.Put, "data", 1, 12), frame(channel.CopyPool, "", 1, 0, 4, 0, 4096, 0)), uint8(200))
	f.Add(frame(channel.FetchPool, "", 0, 0, 4, 0, 4096, 0), uint8(200))

	n := startNode(f, Config{})
	f.Fuzz(func(t *testing.T, b []byte, step uint8) {
		u := &user{down: make(chan error, 1)}
		memory := make([]byte, 48)
		grants := []*Grant{{Memory: memory[:16]}, {Memory: memory[16:32], Writable: true}}
		n.play(t, u, Message{Grants: grants}, b, 1+int(step), 1+int(step%2))

		var err error
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		select {
		case err = <-u.down:
		case <-ctx.Done():
			require.Fail(t, "the peer never ended")
		}
		require.Contains(t, []error{core.ErrPeerLost, core.ErrPeerLeft}, errorKind(t, err))
		for _, g := range grants {
			require.NotErrorIs(t, g.Wait(ctx), context.DeadlineExceeded)
		}
		require.Zero(t, u.transfers)
		require.Equal(t, make([]byte, 32), slices.Concat(memory[:16], memory[32:]))
	})
}

func errorKind(t *testing.T, err error) error {
	var e *core.Error
	require.ErrorAs(t, err, &e)
	return e.Kind
}
