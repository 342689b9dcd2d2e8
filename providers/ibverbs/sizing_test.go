package ibverbs

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var roomyDevice = limits{send: 1 << 15, receive: 1 << 15, completion: 1<<15 - 1}

func TestFirstLayoutTakesAQuarterOfTheBudget(t *testing.T) {
	for budget, want := range map[int64]layout{
		0:       {reserve: 8 << 10, slotSize: 1 << 10, receiveSlots: 5, sendSlots: 3, depth: 16, completions: 21},
		1 << 20: {reserve: 256 << 10, slotSize: 4 << 10, receiveSlots: 40, sendSlots: 24, depth: 16, completions: 256},
		7 << 20: {reserve: 1792 << 10, slotSize: 16 << 10, receiveSlots: 70, sendSlots: 42, depth: 64, completions: 1792},
		1 << 40: {reserve: 4 << 20, slotSize: 32 << 10, receiveSlots: 80, sendSlots: 48, depth: 64, completions: 4096},
	} {
		assert.Equal(t, want, layouts(budget, 4096, roomyDevice)[0], "under a budget of %d", budget)
	}
}

func TestEveryLayoutFitsItsReserveAndTheDevice(t *testing.T) {
	for _, most := range []limits{roomyDevice, {send: 8, receive: 16, completion: 64}, {send: 1, receive: 1, completion: 2}} {
		for _, page := range []int{4 << 10, 64 << 10} {
			for budget := int64(0); budget < 1<<34; budget += budget/3 + 1000 {
				all := layouts(budget, page, most)
				require.Equal(t, max(minReserve, page), all[len(all)-1].reserve)
				for i, l := range all {
					require.True(t, l.reserve%page == 0 && (i == 0 || l.reserve < all[i-1].reserve) &&
						(l.sendSlots+l.receiveSlots)*l.slotSize <= l.reserve && l.sendSlots > 0 &&
						l.receiveSlots > 0 && l.receiveSlots <= most.receive && l.depth > 0 && l.depth <= most.send &&
						l.completions > l.receiveSlots && l.completions <= most.completion,
						fmt.Sprintf("%+v, for a budget of %d, pages of %d and limits %+v", l, budget, page, most))
				}
			}
		}
	}
}

func TestLateLinksGetShorterQueues(t *testing.T) {
	l := layouts(1<<40, 4096, roomyDevice)[0]
	room, links := roomyDevice.completion-l.receiveSlots, 0
	assert.Equal(t, l.depth, l.linkDepth(room))
	for depth := l.linkDepth(room); depth > 0; depth = l.linkDepth(room) {
		room, links = room-depth, links+1
	}
	assert.Zero(t, room)
	assert.Greater(t, links, roomyDevice.completion/l.depth)
}
