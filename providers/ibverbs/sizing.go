package ibverbs

import "math/bits"

const (
	// maxReserve covers the round trip of a 400 Gb/s link. More would only take
	// budget from the transfers that need no copy.
	maxReserve = 4 << 20
	minReserve = 8 << 10

	// Every message takes a whole receive slot, however short it is. So slots are
	// made longer only once there are wantSlots of them.
	wantSlots = 64
	minSlot   = 1 << 10
	maxSlot   = 32 << 10

	// Real cards pin about 256 bytes for each entry of each link's send queue.
	minDepth = 16
	maxDepth = 64
)

// limits are the most entries that a device allows in each kind of queue.
type limits struct{ send, receive, completion int }

// A layout is how one device divides its reserve, and how deep its queues are.
type layout struct {
	reserve                 int // bytes, in whole pages
	slotSize                int
	receiveSlots, sendSlots int
	depth                   int // of a link's send queue
	completions             int // the first size of the completion queue
}

// layouts lists what to try under a pin budget, largest first. The first takes a
// quarter of the budget, and each of the others half as much as the one before.
func layouts(budget int64, page int, most limits) []layout {
	least := max(minReserve, page)
	var all []layout
	for size := int(min(budget/4, maxReserve)); ; size /= 2 {
		size = max(least, size-size%page)
		all = append(all, divide(size, most))
		if size == least {
			return all
		}
	}
}

func divide(reserve int, most limits) layout {
	l := layout{reserve: reserve}
	l.slotSize = min(max(1<<bits.Len(uint(reserve/wantSlots))/2, minSlot), maxSlot)
	slots := reserve / l.slotSize
	// Receiving gets more: a sender short of slots just waits, but a receiver short
	// of them makes its peers send again.
	l.sendSlots = slots * 3 / 8
	l.receiveSlots = min(slots-l.sendSlots, most.receive, most.completion/2)
	l.depth = min(max(reserve>>14, minDepth), maxDepth, most.send)
	// Not every card can grow a completion queue, so it starts with room to spare.
	l.completions = min(max(reserve>>10, l.receiveSlots+l.depth), most.completion)
	return l
}

// linkDepth is the depth of the next link's send queue, when the completion queue
// can have room entries more. Late links get less, so that many more of them fit.
// It is 0 if none does.
func (l layout) linkDepth(room int) int {
	return min(l.depth, max(room/64, 4), room)
}
