package fabric

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// filler writes ones into each window that it is lent.
type filler struct{}

func (filler) Down(*Peer, error) {}

func (filler) Message(_ *Peer, d *Delivery) {
	for _, w := range d.Windows {
		_ = w.Write(&Transfer{Done: func(error) {}}, bytes.Repeat([]byte{1}, w.Len()), 0) // The grant shows what has come of it.
	}
}

// cutAfter relays one connection. It passes the answers on in odd pieces, and hangs up once so many have come that are ones.
func cutAfter(t *testing.T, addr string, ones int) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var relays sync.WaitGroup
	t.Cleanup(relays.Wait)
	relays.Go(func() {
		near, err := l.Accept()
		if !assert.NoError(t, err) || !assert.NoError(t, l.Close()) {
			return
		}
		far, err := net.Dial("tcp", addr)
		if !assert.NoError(t, err) {
			return
		}
		relays.Go(func() { _, _ = io.Copy(far, near); _, _ = far.Close(), near.Close() })
		for piece, r := make([]byte, 3000), rand.New(rand.NewPCG(1, uint64(ones))); ones > 0 && err == nil; {
			var n int
			n, err = far.Read(piece[:1+r.IntN(min(ones, len(piece)))])
			_, _ = near.Write(piece[:n]) // If that fails, so does the other direction.
			ones -= bytes.Count(piece[:n], []byte{1})
		}
		assert.NoError(t, near.(*net.TCPConn).CloseWrite())
	})
	return l.Addr().String()
}

func TestAPeerThatIsLostLeavesNoElementTorn(t *testing.T) {
	a, b := startNode(t, Config{}), startNode(t, Config{})
	addr, err := b.Listen(t.Context(), "127.0.0.1:0", func(Caller) (Welcome, error) { return Welcome{Handler: filler{}}, nil })
	require.NoError(t, err)
	for cut := 1000; cut < 100_000; cut += 4999 {
		p, err := a.dial(cutAfter(t, addr.String(), cut))
		require.NoError(t, err)
		g := Grant{Memory: make([]byte, 200_000), Writable: true, Landed: new(Spans)}
		require.NoError(t, p.Send(t.Context(), Message{Grants: []*Grant{&g}}))
		require.Error(t, g.Wait(t.Context()))
		written := bytes.IndexByte(g.Memory, 0)
		assert.InDelta(t, cut, written, 100)
		assert.Zero(t, written%16)
		assert.Equal(t, written, bytes.Count(g.Memory, []byte{1}))
		assert.Equal(t, Spans{{From: 0, To: int64(written)}}, *g.Landed)
	}
}
