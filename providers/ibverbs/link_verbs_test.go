//go:build verbs

package ibverbs

import (
	"fmt"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

func addressOf(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(&mem[0]))) }

func TestVerbsManyLinksPinNoMoreThanOne(t *testing.T) {
	a, b := openSide(t, "rxe0", 1<<20), openSide(t, "rxe1", 1<<20)
	first, firstPeer := connect(t, a, b)
	assert.Equal(t, 2*256<<10, pinned(t))
	entries := first.dev.cqSize

	// This waits in the completion queue while that is made larger.
	n, err := first.Write([][]byte{[]byte("early")})
	require.NoError(t, err)
	var links [][2]*link
	for range 64 {
		from, to := connect(t, a, b)
		links = append(links, [2]*link{from, to})
	}
	assert.Greater(t, first.dev.cqSize, entries)
	got := make([]byte, n)
	until(t, "the early bytes", func() bool { n, _ := firstPeer.Read(got); return n > 0 }, firstPeer)
	assert.Equal(t, "early", string(got))
	for _, l := range links {
		pass(t, l[0], l[1], 10_000)
	}
	assert.Equal(t, 2*256<<10, pinned(t))
}

func TestVerbsSidesWithDifferentBudgets(t *testing.T) {
	small, large := connect(t, openSide(t, "rxe0", 0), openSide(t, "rxe1", 1<<30))
	assert.Equal(t, minReserve+maxReserve, pinned(t))
	pass(t, small, large, 100_000)
	pass(t, large, small, 100_000)
}

// fill writes until the link has taken nothing for a while.
func fill(t *testing.T, l *link) {
	idle, bytes := 0, [][]byte{make([]byte, 64<<10)}
	until(t, "the link to fill", func() bool {
		n, err := l.Write(bytes)
		require.NoError(t, err)
		if idle++; n > 0 {
			idle = 0
		}
		return idle > 20
	}, l)
}

func TestVerbsStalledPeersDoNotStopOthers(t *testing.T) {
	hub, stalled := openSide(t, "rxe0", 256<<10), openSide(t, "rxe1", 0)
	from, to := connect(t, hub, openSide(t, "rxe1", 256<<10))
	var stuck []*link
	for from.dev.sendSlots.Free() > 0 {
		l, _ := connect(t, hub, stalled)
		fill(t, l)
		stuck = append(stuck, l)
	}
	pass(t, from, to, 20_000)

	for _, l := range stuck {
		require.NoError(t, l.Close())
	}
	assert.Equal(t, from.dev.layout.sendSlots, from.dev.sendSlots.Free())
}

// Each link is closed with its sender in full flow, and so often in mid-message.
func TestVerbsClosedLinksGiveTheirSlotsBack(t *testing.T) {
	a, b := openSide(t, "rxe0", 8<<20), openSide(t, "rxe1", 8<<20)
	bytes := [][]byte{make([]byte, 1<<20)}
	for i := range 20 {
		from, to := connect(t, a, b)
		_, err := from.Write(bytes)
		require.NoError(t, err)
		if i%2 == 0 {
			from, to = to, from
		}
		require.NoError(t, from.Close())
		require.NoError(t, to.Close())
	}

	// With nothing read, every receive slot is filled once, and no more.
	from, to := connect(t, a, b)
	sent, slots := 0, to.dev.layout.receiveSlots
	until(t, "a message in each receive slot", func() bool {
		if sent <= slots {
			n, err := from.Write([][]byte{{1}})
			require.NoError(t, err)
			sent += n
		}
		to.dev.mu.Lock()
		defer to.dev.mu.Unlock()
		filled := 0
		for i := to.inbox.head; i != endOfChain && filled <= slots; i = to.dev.receiver.next[i] {
			filled++
		}
		return filled == slots
	}, from, to)
}

func TestVerbsRemoteWriteLandsBeforeLaterBytes(t *testing.T) {
	a, b := openSide(t, "rxe0", 1<<20), openSide(t, "rxe1", 1<<20)
	from, to := connect(t, a, b)
	local, remote := a.Pin(from.Registrar(), a.data).Keys().Local, b.Pin(to.Registrar(), b.data).Keys().Remote
	copy(a.data, pattern(len(a.data)))
	from.maxMessage = 300_000 // as on a port whose longest message is shorter than the write

	started, err := from.WriteRemote(a.data, local, addressOf(b.data), remote)
	require.NoError(t, err)
	require.True(t, started)
	pass(t, from, to, 1)
	assert.Equal(t, a.data, b.data)
	until(t, "the write to finish", func() bool { return from.Written() == 1 }, from)
}

func TestVerbsBadRemoteWrites(t *testing.T) {
	a, b := openSide(t, "rxe0", 1<<20), openSide(t, "rxe1", 1<<20)
	from, to := connect(t, a, b)
	other, otherPeer := connect(t, a, b)
	local, remote := a.Pin(from.Registrar(), a.data).Keys().Local, b.Pin(to.Registrar(), b.data).Keys().Remote

	_, err := from.WriteRemote(nil, local, addressOf(b.data), remote)
	assert.ErrorIs(t, err, core.ErrInvalid)
	_, err = from.WriteRemote(a.data[:8], local, addressOf(b.data), 1<<32|remote)
	assert.ErrorIs(t, err, core.ErrInvalid)
	pass(t, from, to, 100)

	_, err = from.WriteRemote(a.data[:8], local, addressOf(b.data)+uint64(len(b.data)), remote)
	require.NoError(t, err)
	err = brokenBy(t, from)
	assert.ErrorIs(t, err, core.ErrPeerLost)
	assert.ErrorContains(t, err, fmt.Sprintf("RDMA write of 8 bytes from %#x to the peer's %#x on rxe0:1 (RoCE v2 192.0.2.1) to RoCE v2 192.0.2.2",
		addressOf(a.data), addressOf(b.data)+uint64(len(b.data))))
	assert.ErrorContains(t, err, "the address lies outside it")
	assert.Zero(t, from.Written())
	assert.ErrorIs(t, brokenBy(t, to), core.ErrPeerLost)
	pass(t, other, otherPeer, 100_000)
}

func TestVerbsClosingALinkEndsThePeersAccess(t *testing.T) {
	a, b := openSide(t, "rxe0", 1<<20), openSide(t, "rxe1", 1<<20)
	from, to := connect(t, a, b)
	local, remote := a.Pin(from.Registrar(), a.data).Keys().Local, b.Pin(to.Registrar(), b.data).Keys().Remote
	require.NoError(t, to.Close())
	assert.ErrorIs(t, brokenBy(t, to), core.ErrClosed)

	a.data[0] = 1
	_, err := from.WriteRemote(a.data[:8], local, addressOf(b.data), remote)
	require.NoError(t, err)
	// Soft-RoCE retries such a write without end. Later traffic shows that it has had its chance.
	other, otherPeer := connect(t, a, b)
	pass(t, other, otherPeer, 100_000)
	assert.Zero(t, from.Written())
	assert.Zero(t, b.data[0])
}

func TestVerbsMessageWithoutTheTag(t *testing.T) {
	from, to := connect(t, openSide(t, "rxe0", 1<<20), openSide(t, "rxe1", 1<<20))
	from.peerTag++
	_, err := from.Write([][]byte{{1}})
	require.NoError(t, err)
	assert.ErrorIs(t, brokenBy(t, to), core.ErrProtocol)
}
