//go:build verbs

package ibverbs

import (
	"fmt"
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/flow"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/sendq"
)

func addressOf(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(&mem[0]))) }

func TestVerbsMoreLinksThanWereExpected(t *testing.T) {
	a, b := openSide(t, "rxe0", 1<<20), openSide(t, "rxe1", 1<<20)
	first, firstPeer := connect(t, a, b)
	assert.Equal(t, 2*256<<10, pinned(t))

	// This waits in the completion queue while others are added.
	n, err := first.Write([][]byte{[]byte("early")})
	require.NoError(t, err)
	var links [][2]*link
	for range 64 {
		from, to := connect(t, a, b)
		links = append(links, [2]*link{from, to})
	}
	assert.Greater(t, len(first.dev.room), 1)
	got := make([]byte, n)
	until(t, "the early bytes", func() bool { n, _ := firstPeer.Read(got); return n > 0 }, firstPeer)
	assert.Equal(t, "early", string(got))
	for _, l := range links {
		pass(t, l[0], l[1], 10_000)
	}
	assert.Less(t, pinned(t), 2*256<<10*2, "only their mailboxes are added")
}

func TestVerbsSidesWithDifferentBudgets(t *testing.T) {
	small, large := connect(t, openSide(t, "rxe0", 0), openSide(t, "rxe1", 1<<30))
	assert.Equal(t, minReserve+maxReserve, pinned(t))
	pass(t, small, large, 100_000)
	pass(t, large, small, 100_000)
}

// Each stalled peer has asked for large slots, and then sends nothing.
func TestVerbsStalledPeersDoNotStopOthers(t *testing.T) {
	hub, stalled := openSide(t, "rxe0", 256<<10), openSide(t, "rxe1", 256<<10)
	hub.Endpoint.(*endpoint).env.Peers = 64
	to, from := connect(t, hub, openSide(t, "rxe1", 256<<10))
	free := func() int {
		to.dev.mu.Lock()
		defer to.dev.mu.Unlock()
		return to.dev.receiveSlots.Free()
	}
	var stuck []*link
	for left := free(); left > 0; left = free() {
		l, peer := connect(t, hub, stalled)
		_, err := peer.Write([][]byte{make([]byte, 64<<10)})
		require.NoError(t, err)
		until(t, "the loan", func() bool { return free() < left }, l)
		stuck = append(stuck, l)
	}
	pass(t, from, to, 20_000)

	for _, l := range stuck {
		require.NoError(t, l.Close())
	}
	until(t, "every slot to be free", func() bool { return free() == to.dev.layout.receiveSlots }, from, to)
}

// Each link is closed with its sender in full flow, and so often in mid-message.
func TestVerbsClosedLinksGiveTheirSlotsBack(t *testing.T) {
	a, b := openSide(t, "rxe0", 8<<20), openSide(t, "rxe1", 8<<20)
	var devices []*device
	for i := range 20 {
		from, to := connect(t, a, b)
		pass(t, from, to, 1000)
		_, err := from.Write([][]byte{make([]byte, 1<<20)})
		require.NoError(t, err)
		if devices = []*device{from.dev, to.dev}; i%2 == 0 {
			from, to = to, from
		}
		require.NoError(t, from.Close())
		require.NoError(t, to.Close())
	}
	for _, d := range devices {
		assert.Equal(t, [2]int{d.layout.sendSlots, d.layout.receiveSlots}, [2]int{d.sendSlots.Free(), d.receiveSlots.Free()})
		assert.Equal(t, []int{d.layout.completions}, d.room)
		assert.Len(t, d.mailboxes, 1)
	}
}

func TestVerbsRemoteWriteLandsBeforeLaterBytes(t *testing.T) {
	a, b := openSide(t, "rxe0", 1<<20), openSide(t, "rxe1", 1<<20)
	from, to := connect(t, a, b)
	local, remote := a.Pin(from.Registrar(), a.data).Keys().Local, b.Pin(to.Registrar(), b.data).Keys().Remote
	copy(a.data, pattern(len(a.data)))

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

func TestVerbsAMessageThatBreaksTheRules(t *testing.T) {
	from, to := connect(t, openSide(t, "rxe0", 1<<20), openSide(t, "rxe1", 1<<20))
	from.dev.mu.Lock()
	from.addMessage(flow.Message{Header: 127 << 2}, sendq.Entry{Len: 1})
	from.dev.postChain()
	from.dev.mu.Unlock()
	assert.ErrorIs(t, brokenBy(t, to), core.ErrProtocol)
}

// unready is how often the kernel's driver has had no receive for a message.
func unready(t *testing.T, device string) string {
	count, err := os.ReadFile("/sys/class/infiniband/" + device + "/ports/1/hw_counters/send_rnr_err")
	require.NoError(t, err)
	return string(count)
}

// Every peer writes at once, and the receiver is late.
func TestVerbsNoSenderFindsItsReceiverUnready(t *testing.T) {
	for _, c := range []struct{ peers, memlock, size int }{{32, 8 << 20, 32 * 4 << 10}, {256, 8 << 20, 16 << 10}, {256, 64 << 10, 3 << 10}} {
		t.Run(fmt.Sprintf("%d peers, %d KiB", c.peers, c.memlock>>10), func(t *testing.T) {
			hub, others := openSide(t, "rxe0", int64(c.memlock/8*7)), openSide(t, "rxe1", 8<<20)
			hub.Endpoint.(*endpoint).env.Peers, others.Endpoint.(*endpoint).env.Peers = c.peers, c.peers
			before, want := unready(t, "rxe0")+unready(t, "rxe1"), pattern(c.size)
			links, sent, got := make([][2]*link, c.peers), make([]int, c.peers), make([][]byte, c.peers)
			for i := range links {
				links[i][0], links[i][1] = connect(t, others, hub)
			}
			assert.LessOrEqual(t, pinned(t)-others.Endpoint.(*endpoint).devices[0].layout.reserve, c.memlock/8*7)
			turn, buffer := 0, make([]byte, c.size)
			until(t, "all bytes to arrive", func() bool {
				done := true
				for i, l := range links {
					n, err := l[0].Write([][]byte{want[sent[i]:min(sent[i]+100<<(turn%8), c.size)]})
					if sent[i] += n; err == nil && turn%8 == 7 {
						n, err = l[1].Read(buffer)
						got[i] = append(got[i], buffer[:n]...)
					}
					if err != nil {
						t.Fatal(err)
					}
					done = done && len(got[i]) == c.size
				}
				turn++
				return done
			}, links[0][:]...)
			for i := range got {
				require.Equal(t, want, got[i])
			}
			assert.Equal(t, before, unready(t, "rxe0")+unready(t, "rxe1"))
		})
	}
}
