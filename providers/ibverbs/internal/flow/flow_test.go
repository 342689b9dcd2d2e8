package flow_test

import (
	"flag"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pinion-ps/pinion/providers/ibverbs/internal/flow"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/slots"
)

const small, large = 32, 1000

// TestMain fixes the seed, so that every run is the same. -rapid.seed gives another.
func TestMain(m *testing.M) {
	if flag.Set("rapid.seed", "1") != nil || flag.Set("rapid.checks", "1000") != nil {
		os.Exit(2)
	}
	m.Run()
}

// A host is a pool, and which of its slots have unread bytes.
type host struct {
	pool   *slots.Pool
	filled []bool
}

func newHost(n int) *host { return &host{slots.NewPool(n), make([]bool, n)} }

type packet struct {
	flow.Message
	payload      []byte
	size         int
	small, large uint8
}

// An end is one side of a link, and what a device would hold for it.
type end struct {
	*flow.Flow
	*host
	t                    require.TestingT
	peer                 *end
	terms                flow.Terms
	posted               []uint8
	completed, unread    []packet
	waiting, sent, read  int
	controls             int
	stopped, doesNotRead bool
}

func connect(t require.TestingT, hosts [2]*host, windows, standing [2]int) (ends [2]*end) {
	var holders [2]*slots.Holder
	for i, h := range hosts {
		holders[i] = h.pool.Join(min(standing[i], windows[i]-2), func() {})
		ends[i] = &end{host: h, t: t, terms: flow.Terms{
			Window: uint16(windows[i]), Small: small, Slots: uint8(len(h.filled)), Standing: uint8(holders[i].Standing()), Large: large,
		}}
	}
	for i, e := range ends {
		e.peer, e.Flow = ends[1-i], flow.New(e.terms, ends[1-i].terms, e.pool, holders[i], large)
		for slot := range uint8(windows[i]) {
			e.posted = append(e.posted, slot)
		}
	}
	return ends
}

// post has the message land at once, which is the earliest that it could.
func (e *end) post(p packet) {
	to := e.peer
	e.posted = append(e.posted, p.Repost...)
	require.NotEmpty(e.t, to.posted, "the receiver is not ready")
	p.small, to.posted = to.posted[0], to.posted[1:]
	require.False(e.t, slices.ContainsFunc(slices.Concat(to.completed, to.unread), func(q packet) bool { return q.small == p.small }), "a small slot is overwritten")
	if p.Header.Kind() == flow.Large {
		require.False(e.t, to.filled[p.Slot], "a large slot is overwritten")
		to.filled[p.Slot] = true
	}
	to.completed = append(to.completed, p)
}

func (e *end) write() (worked bool) {
	for e.waiting > 0 {
		kind, size := e.Next(e.waiting)
		if size == 0 {
			break
		}
		e.waiting, e.sent, worked = e.waiting-size, e.sent+size, true
		e.Waiting(e.waiting)
		e.post(packet{Message: e.Send(kind, 0), size: size})
	}
	return worked
}

func (e *end) control() bool {
	due := e.ControlDue()
	if due {
		m, payload := e.Control(3)
		e.controls++
		e.post(packet{Message: m, payload: slices.Clone(payload), size: len(payload)})
	}
	return due
}

func (e *end) poll() bool {
	if len(e.completed) == 0 {
		return false
	}
	p := e.completed[0]
	var err error
	p.large, err = e.Arrive(p.Header, p.small, p.payload, p.size)
	require.NoError(e.t, err)
	require.Equal(e.t, p.Slot, p.large)
	if e.completed = e.completed[1:]; p.Header.Kind() != flow.Control {
		e.unread = append(e.unread, p)
	}
	return true
}

func (e *end) readOne() bool {
	if len(e.unread) == 0 || e.doesNotRead {
		return false
	}
	p := e.unread[0]
	if e.unread, e.read = e.unread[1:], e.read+p.size; p.Header.Kind() == flow.Large {
		e.filled[p.large] = false
	}
	e.Emptied(p.Header.Kind(), p.small, p.large)
	return true
}

// settle runs until nothing happens, although time passes.
func settle(t require.TestingT, ends []*end) {
	for steps, idle := 0, 0; idle < 3; steps++ {
		require.Less(t, steps, 100_000, "the ends answer each other for ever")
		idle++
		for _, e := range ends {
			if !e.stopped && (e.poll() || e.readOne() || e.write() || e.control()) {
				idle = 0
			}
		}
		for i := 0; i < len(ends) && idle > 0; i++ {
			ends[i].pool.Tick()
		}
	}
}

func TestNoScheduleFindsAReceiverUnreadyOrStalls(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		draw := func(least, most int) int { return rapid.IntRange(least, most).Draw(t, "") }
		hub := newHost(draw(1, 20))
		var ends []*end
		for range draw(1, 5) {
			pair := connect(t, [2]*host{hub, newHost(draw(1, 20))}, [2]int{4 << draw(0, 4), 4 << draw(0, 2)}, [2]int{draw(0, 8), draw(0, 8)})
			ends = append(ends, pair[:]...)
		}
		for range draw(0, 300) {
			switch e := ends[draw(0, len(ends)-1)]; draw(0, 6) {
			case 0:
				e.waiting += draw(1, []int{small, 8 * small, 10 * large}[draw(0, 2)])
				e.write()
			case 1:
				e.write()
			case 2:
				e.control()
			case 3:
				e.poll()
			case 4:
				e.readOne()
			case 5:
				e.pool.Tick()
			default:
				if e.CanSend() {
					e.post(packet{Message: e.Send(flow.Notice, 1)})
				}
			}
		}

		// Whatever the others hold, bytes get through wherever the receiver reads.
		for _, e := range ends {
			e.stopped, e.doesNotRead = e.host != hub && draw(0, 3) == 0, draw(0, 3) == 0
		}
		for range 2 {
			settle(t, ends)
			for _, e := range ends {
				if !e.stopped && !e.peer.stopped && !e.peer.doesNotRead {
					require.Zero(t, e.waiting)
					require.Equal(t, e.sent, e.peer.read)
				}
			}
			for _, e := range ends {
				e.stopped, e.doesNotRead = false, false
			}
		}
		standing := 0
		for i := 0; i < len(ends); i += 2 {
			standing += int(ends[i].terms.Standing)
		}
		require.GreaterOrEqual(t, hub.pool.Free(), len(hub.filled)-standing, "an idle link keeps no more than its standing slots")
		for i := 0; i < len(ends); i += 2 {
			ends[i].Close()
		}
		require.Equal(t, len(hub.filled), hub.pool.Free())
	})
}

func TestRequestsAndRepliesNeedNoControlMessage(t *testing.T) {
	for _, size := range []int{1, small, large} {
		ends := connect(t, [2]*host{newHost(20), newHost(20)}, [2]int{16, 16}, [2]int{4, 4})
		settle(t, ends[:])
		before := ends[0].controls + ends[1].controls
		for i := range 1000 {
			ends[i%2].waiting = size
			settle(t, ends[:])
		}
		assert.Equal(t, before, ends[0].controls+ends[1].controls, "%d bytes", size)
		assert.Equal(t, 500*size, ends[0].read)
	}
}

func FuzzArrive(f *testing.F) {
	f.Add([]byte{0, 0, 0, 0, 8, 1, 0, 1, 0, 200, 3, 4, 3, 1, 2})
	f.Fuzz(func(t *testing.T, b []byte) {
		e := connect(t, [2]*host{newHost(8), newHost(8)}, [2]int{8, 8}, [2]int{2, 2})[0]
		for ; len(b) >= 5; b = b[5:] {
			h := flow.Header(b[0]) | flow.Header(b[1])<<8 | flow.Header(b[2])<<16 | flow.Header(b[3])<<24
			slot, err := e.Arrive(h, 0, slices.Repeat(b[4:5], small), int(b[4]))
			if err != nil {
				break
			}
			if h.Kind() != flow.Control {
				e.Emptied(h.Kind(), 0, slot)
			}
			if kind, size := e.Next(5 * large); size > 0 {
				require.Less(t, e.Send(kind, 0).Slot, uint8(8))
			}
			for e.ControlDue() {
				e.Control(small)
			}
		}
		e.Close()
		require.Equal(t, 8, e.pool.Free())
	})
}
