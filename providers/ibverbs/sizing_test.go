package ibverbs

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/flow"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/slots"
)

var roomyDevice = limits{depth: 1 << 15, completion: 1<<15 - 1, region: 1 << 30}

func sized(budget int64, page int, cards core.Cards, peers int) sizing {
	return sizing{core.Budget{Bytes: budget, PageSize: page}, cards, peers, roomyDevice}
}

func TestFirstLayoutTakesAQuarterOfTheBudget(t *testing.T) {
	for budget, want := range map[int64]layout{
		0:       {reserve: 8 << 10, slotSize: 1 << 10, receiveSlots: 4, sendSlots: 2, completions: 31},
		1 << 20: {reserve: 256 << 10, slotSize: 4 << 10, receiveSlots: 35, sendSlots: 21, completions: 255},
		7 << 20: {reserve: 1792 << 10, slotSize: 16 << 10, receiveSlots: 62, sendSlots: 36, completions: 2047},
		1 << 40: {reserve: 4 << 20, slotSize: 32 << 10, receiveSlots: 70, sendSlots: 42, completions: 4095},
	} {
		assert.Equal(t, want, sized(budget, 4096, core.Cards{Count: 1}, 1).layouts(0)[0], "under a budget of %d", budget)
	}
}

func eachSizing(check func(sizing)) {
	for _, page := range []int{4 << 10, 64 << 10} {
		for _, cards := range []core.Cards{{Count: 1}, {Count: 1, Charged: true}, {Count: 8, Charged: true}, {Count: 2, Members: 2, Charged: true}} {
			for _, peers := range []int{1, 2, 16, 256} {
				for budget := int64(0); budget < 1<<34; budget += budget/3 + 1000 {
					check(sized(budget, page, cards, peers))
				}
			}
		}
	}
}

func TestEveryLayoutFitsItsReserveAndTheDevice(t *testing.T) {
	eachSizing(func(s sizing) {
		for _, s.most = range []limits{roomyDevice, {16, 64, 128 << 10}, {4, 8, 1 << 30}} {
			all, sh := s.layouts(0), s.shape()
			require.Equal(t, s.leastReserve(sh), all[len(all)-1].reserve)
			for _, l := range all {
				window, small := s.mailbox(sh, l.reserve)
				terms := flow.Terms{Window: uint16(window), Small: uint16(small), Slots: uint8(l.receiveSlots), Large: uint32(l.slotSize)}
				if l.reserve%s.PageSize != 0 || l.reserve > s.most.region || (l.sendSlots+l.receiveSlots)*l.slotSize+s.links(sh)*window*small > l.reserve && s.most.region > 128<<10 ||
					l.sendSlots < 1 || l.receiveSlots > slots.Most || !terms.Valid() || window > depths[sh.tier] || depths[sh.tier] > s.most.depth ||
					l.completions < depths[sh.tier]+window || l.completions > s.most.completion || sh.devices*sh.members > core.MaxRails {
					require.Failf(t, "a layout does not fit", "%+v and %+v, for %+v", l, sh, s)
				}
			}
		}
	})
}

// Otherwise the first peers would take what the last ones need.
func TestEveryPeerFitsAnyBudgetFromTheLeastOn(t *testing.T) {
	eachSizing(func(s sizing) {
		if f := s.footprint(); int64(f.Devices*f.Reserve)+f.Queues > max(s.Bytes, f.Least) {
			require.Failf(t, "a footprint is over the budget", "%+v, for %+v", f, s)
		}
	})
}

func TestReservesGrowOnlyByTheLeastMailboxOfEachPeer(t *testing.T) {
	eachSizing(func(s sizing) {
		few := s
		few.peers = 2
		if a, b := few.footprint(), s.footprint(); b.Devices*b.Reserve > 2*a.Devices*a.Reserve+b.Devices*s.peers*minMailbox {
			require.Failf(t, "the reserves grew", "from %+v to %+v, for %+v", a, b, s)
		}
	})
}

// docs/memory.md gives these.
func TestFloors(t *testing.T) {
	for _, c := range []struct {
		page    int
		charged bool
		want    [3]int64 // in KiB, for 1, 8 and 256 peers
	}{
		{4 << 10, false, [3]int64{8, 8, 40}},
		{4 << 10, true, [3]int64{20, 52, 1340}},
		{64 << 10, true, [3]int64{256, 704, 16768}},
	} {
		var got [3]int64
		for i, peers := range []int{1, 8, 256} {
			got[i] = sized(0, c.page, core.Cards{Count: 1, Charged: c.charged}, peers).least() >> 10
		}
		assert.Equal(t, c.want, got)
	}
}

func TestRailsGiveWayToPeers(t *testing.T) {
	cards := core.Cards{Count: 2, Members: 2, Charged: true}
	assert.Equal(t, shape{2, 2, 2}, sized(7<<20, 4096, cards, 4).shape())
	assert.Equal(t, shape{1, 1, 0}, sized(7<<20, 4096, cards, 256).shape())
	assert.Equal(t, shape{2, 2, 2}, sized(1<<30, 4096, cards, 256).shape())
}

func TestDevicesBeyondTheShapeTakeLessAndLess(t *testing.T) {
	s, total := sized(7<<20, 4096, core.Cards{Count: 8}, 8), 0
	for open := range 8 {
		total += s.layouts(open)[0].reserve
	}
	assert.LessOrEqual(t, int64(total), s.Bytes/2)
}

func TestMailboxesJoinAgain(t *testing.T) {
	var free mailboxes
	free.put(mailbox{make([]byte, 1024), 1})
	free.put(mailbox{make([]byte, 256), 2})
	var taken []mailbox
	for b, ok := free.take(256); ok; b, ok = free.take(256) {
		taken = append(taken, b)
	}
	require.Len(t, taken, 5)
	for _, i := range []int{0, 4, 2, 3, 1} {
		free.put(taken[i])
	}
	whole, ok := free.take(1024)
	require.True(t, ok)
	assert.Same(t, &taken[0].mem[0], &whole.mem[0])
	assert.Len(t, free, 1)
}

func TestACardThatCostsMoreGetsFewerRails(t *testing.T) {
	s := sizing{core.Budget{Bytes: 40 << 20, PageSize: 4 << 10}, core.Cards{Count: 2, Members: 1, Charged: true}, 256, roomyDevice}
	assert.Equal(t, 2, s.shape().devices)
	s.cards.QueuePairs[0] = 56 << 10
	assert.Equal(t, 1, s.shape().devices, "the first peers' second rails would leave no room for the last peers")
}
