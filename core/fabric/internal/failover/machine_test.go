package failover

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/sim"
)

func TestAnImpossiblePositionEndsTheConnection(t *testing.T) {
	a := newPair(sim.NewWorld(1, nil), []string{"card"}, 1, 0).sides[0]
	a.send(100)
	require.True(t, a.Receive(Message{Kind: Announce, Received: 101}).CloseLinks)
	require.NotEmpty(t, a.LinksClosed(0).Connect)
	require.True(t, a.Connected(a.link.route()).Close)
	require.ErrorIs(t, a.Err(), core.ErrProtocol)
}

func TestASideThatLeavesStartsNoFailover(t *testing.T) {
	a := newPair(sim.NewWorld(1, nil), []string{"card"}, 1, 0).sides[0]
	a.Leave()
	require.Equal(t, Actions{Close: true}, a.LinkFailed(errCard))
	require.ErrorIs(t, a.Err(), core.ErrClosed)
}

func FuzzParse(f *testing.F) {
	for _, m := range []Message{{Kind: Ping}, {Kind: 'x'}, {Announce, 1 << 40, 7, true, 1, strings.Repeat("long", maxCause)}} {
		f.Add(append(m.Append(nil), "the handshake"...))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, size, err := Parse(b)
		if err != nil || size == 0 {
			require.True(t, err != nil || len(b) < MaxMessage, "a full buffer must hold a whole message")
			return
		}
		require.Equal(t, b[:size], m.Append(nil))
		_, size, err = Parse(b[:size-1])
		require.NoError(t, err)
		require.Zero(t, size)
	})
}
