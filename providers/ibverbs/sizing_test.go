package ibverbs

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core"
)

var roomyDevice = limits{send: 1 << 15, receive: 1 << 15, completion: 1<<15 - 1, region: 1 << 30}

func sized(budget int64, page int, cards core.Cards, peers int) sizing {
	return sizing{core.Budget{Bytes: budget, PageSize: page}, cards, peers, roomyDevice, 0}
}

func TestFirstLayoutTakesAQuarterOfTheBudget(t *testing.T) {
	for budget, want := range map[int64]layout{
		0:       {reserve: 8 << 10, slotSize: 1 << 10, receiveSlots: 5, sendSlots: 3, completions: 31},
		1 << 20: {reserve: 256 << 10, slotSize: 4 << 10, receiveSlots: 40, sendSlots: 24, completions: 255},
		7 << 20: {reserve: 1792 << 10, slotSize: 16 << 10, receiveSlots: 70, sendSlots: 42, completions: 2047},
		1 << 40: {reserve: 4 << 20, slotSize: 32 << 10, receiveSlots: 80, sendSlots: 48, completions: 4095},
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
		for _, s.most = range []limits{roomyDevice, {8, 16, 64, 128 << 10}, {1, 1, 2, 1 << 30}} {
			all, sh := s.layouts(0), s.shape()
			require.Equal(t, max(minReserve, s.PageSize), all[len(all)-1].reserve)
			for _, l := range all {
				if l.reserve%s.PageSize != 0 || l.reserve > s.most.region || (l.sendSlots+l.receiveSlots)*l.slotSize > l.reserve ||
					l.sendSlots < 1 || l.receiveSlots < 1 || l.receiveSlots > s.most.receive || sh.depth < 1 || sh.depth > s.most.send ||
					l.completions <= l.receiveSlots || l.completions > s.most.completion || sh.devices*sh.members > core.MaxRails {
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

func TestReservesDoNotGrowWithPeers(t *testing.T) {
	eachSizing(func(s sizing) {
		few := s
		few.peers = 2
		if a, b := few.footprint(), s.footprint(); b.Devices*b.Reserve > 2*a.Devices*a.Reserve {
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
		{4 << 10, false, [3]int64{8, 8, 8}},
		{4 << 10, true, [3]int64{24, 64, 1568}},
		{64 << 10, true, [3]int64{320, 768, 17088}},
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
	assert.Equal(t, shape{2, 2, 64}, sized(7<<20, 4096, cards, 4).shape())
	assert.Equal(t, shape{1, 1, 16}, sized(7<<20, 4096, cards, 256).shape())
	assert.Equal(t, shape{2, 2, 64}, sized(1<<30, 4096, cards, 256).shape())
}

func TestDevicesBeyondTheShapeTakeLessAndLess(t *testing.T) {
	s, total := sized(7<<20, 4096, core.Cards{Count: 8}, 8), 0
	for open := range 8 {
		total += s.layouts(open)[0].reserve
	}
	assert.LessOrEqual(t, int64(total), s.Bytes/2)
}

func TestLateLinksGetShorterQueues(t *testing.T) {
	sh := sized(1<<40, 4096, core.Cards{Count: 1}, 1).shape()
	room, links := roomyDevice.completion, 0
	assert.Equal(t, sh.depth, sh.linkDepth(room))
	for depth := sh.linkDepth(room); depth > 0; depth = sh.linkDepth(room) {
		room, links = room-depth, links+1
	}
	assert.Zero(t, room)
	assert.Greater(t, links, roomyDevice.completion/sh.depth)
}

func TestACardThatCostsMoreGetsFewerRails(t *testing.T) {
	s := sizing{core.Budget{Bytes: 28 << 20, PageSize: 4 << 10}, core.Cards{Count: 2, Members: 1, Charged: true}, 256, roomyDevice, 0}
	assert.Equal(t, 2, s.shape().devices)
	s.surplus = 56 << 10
	assert.Equal(t, 1, s.shape().devices, "the first peers' second rails would leave no room for the last peers")
}
