package ibverbs

import (
	"math/bits"
	"time"

	"github.com/pinion-ps/pinion/core"
)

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

	// The least depth fills one small page.
	minDepth = 16
	maxDepth = 64

	// deviceBudget is what each device that shares a transfer needs of the budget.
	// With less, its reserve is too small to keep it busy.
	deviceBudget = 3 << 20

	// What a real card pins for each entry of its queues, and for each queue's doorbell.
	// These are mlx5's. They only make room: the pool counts what the kernel charges.
	sendEntry, completionEntry, receiveEntry, doorbell = 256, 64, 32, 64
)

// limits are the most that a device allows: entries in each kind of queue, and bytes in a region.
type limits struct{ send, receive, completion, region int }

var noLimits = limits{1 << 30, 1 << 30, 1 << 30, 1 << 30}

// A sizing is all that slots and queues are sized by.
type sizing struct {
	core.Budget
	cards core.Cards
	peers int
	most  limits

	// surplus is what a queue pair has turned out to cost beyond its estimate.
	surplus int64
}

// A shape is what each peer gets.
type shape struct {
	devices int
	members int // queue pairs on each device
	depth   int // of each send queue
}

// A layout is how one device divides its reserve.
type layout struct {
	reserve                 int // bytes, in whole pages
	slotSize                int
	receiveSlots, sendSlots int
	completions             int // the first size of the completion queue
}

// shape gives up depth, and then rails, until the queues take a quarter of the budget at most.
func (s sizing) shape() shape {
	sh := shape{devices: int(max(min(int64(min(s.cards.Count, core.MaxRails)), s.Bytes/deviceBudget), 1))}
	sh.members = max(min(s.cards.Members, core.MaxRails/sh.devices), 1)
	sh.depth = min(floorPowerOfTwo(int(min(max(s.Bytes>>16, minDepth), maxDepth))), s.most.send)
	for s.queues(sh, s.divide(sh, s.quarter(sh))) > s.Bytes/4 {
		switch {
		case sh.depth > minDepth:
			sh.depth /= 2
		case sh.members > 1:
			sh.members--
		case sh.devices > 1:
			sh.devices--
		default:
			return sh
		}
	}
	return sh
}

// quarter is one device's part of a quarter of the budget.
func (s sizing) quarter(sh shape) int { return int(min(s.Bytes/4/int64(sh.devices), maxReserve)) }

// layouts lists what to try on a device when others are open already, largest
// first. Each takes half as much as the one before.
func (s sizing) layouts(open int) []layout {
	sh := s.shape()
	size := s.quarter(sh)
	size = int(min(int64(size), max(s.Bytes-s.queues(sh, s.divide(sh, size)), 0)/2))
	// Some peers need devices beyond the shape's. However many, the reserves take half at most.
	size >>= open / sh.devices
	for all := []layout(nil); ; size /= 2 {
		l := s.divide(sh, size)
		if all = append(all, l); l.reserve == s.leastReserve() {
			return all
		}
	}
}

func (s sizing) leastReserve() int { return max(minReserve, s.PageSize) }

func (s sizing) divide(sh shape, size int) layout {
	size = min(size, s.most.region)
	l := layout{reserve: max(size-size%s.PageSize, s.leastReserve())}
	l.slotSize = min(max(floorPowerOfTwo(l.reserve/wantSlots), minSlot), maxSlot)
	slots := l.reserve / l.slotSize
	// Receiving gets more: a sender short of slots just waits, but a receiver short
	// of them makes its peers send again.
	l.sendSlots = slots * 3 / 8
	l.receiveSlots = min(slots-l.sendSlots, s.most.receive, s.most.completion/2)
	// Not every card can grow a completion queue, so it starts with room to spare.
	// Cards keep one entry of a power of two for themselves.
	l.completions = min(ceilPowerOfTwo(max(l.reserve>>10, l.receiveSlots+s.links(sh)*sh.depth+1))-1, s.most.completion)
	return l
}

func (s sizing) links(sh shape) int { return max(s.peers, 1) * sh.members }

// queues is what the cards will charge once every peer has connected.
func (s sizing) queues(sh shape, l layout) int64 {
	if !s.cards.Charged {
		return 0
	}
	device := s.ring(l.completions+1, completionEntry) + s.ring(l.receiveSlots+1, receiveEntry) + s.pages((2+s.links(sh))*doorbell)
	return int64(sh.devices) * (device + int64(s.links(sh))*(s.ring(sh.depth, sendEntry)+s.surplus))
}

// ring is what one queue pins.
func (s sizing) ring(entries, size int) int64 { return s.pages(ceilPowerOfTwo(entries) * size) }

func (s sizing) pages(n int) int64 { return int64((n + s.PageSize - 1) / s.PageSize * s.PageSize) }

func (s sizing) footprint() core.Footprint {
	sh, l := s.shape(), s.layouts(0)[0]
	return core.Footprint{Devices: sh.devices, Reserve: l.reserve, Queues: s.queues(sh, l), Least: s.least()}
}

// least is the smallest budget under which every peer can connect.
func (s sizing) least() int64 {
	s.Bytes = 0
	l := s.layouts(0)[0]
	return int64(l.reserve) + s.queues(s.shape(), l)
}

// linkDepth is the depth of the next link's send queue, when the completion queue
// can have room entries more. Late links get less, so that many more of them fit.
// It is 0 if none does.
func (sh shape) linkDepth(room int) int { return min(sh.depth, max(room/64, 4), room) }

// retryDelay is about the time that it takes to empty a slot of every peer. If they
// tried again sooner, their retries would crowd out the work that frees the slots.
func (s sizing) retryDelay(emulated bool) time.Duration {
	if emulated {
		return time.Duration(s.peers) * 400 * time.Microsecond
	}
	return time.Duration(s.peers) * 2 * time.Microsecond
}

func floorPowerOfTwo(n int) int { return 1 << bits.Len(uint(n)) / 2 }
func ceilPowerOfTwo(n int) int  { return 1 << bits.Len(uint(n-1)) }

// Footprint implements [core.Planner].
func (provider) Footprint(cards core.Cards, budget core.Budget, peers int) core.Footprint {
	return sizing{budget, cards, peers, noLimits, 0}.footprint()
}
