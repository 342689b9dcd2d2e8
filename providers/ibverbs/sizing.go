package ibverbs

import (
	"math/bits"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/providers/ibverbs/internal/flow"
)

const (
	// maxReserve covers the round trip of a 400 Gb/s link. More would only take
	// budget from the transfers that need no copy.
	maxReserve = 4 << 20
	minReserve = 8 << 10

	// Large slots are made longer only once there are about wantSlots of them.
	wantSlots = 64
	minSlots  = 6
	minSlot   = 1 << 10
	maxSlot   = 32 << 10

	// maxStanding large slots cover the round trip at the speed of a copy.
	maxStanding = 8

	// A small slot holds a request with its grants, unless the peers are so many that it cannot.
	minSmall, maxSmall = 32, 256
	minMailbox         = flow.MinWindow * minSmall

	// deviceBudget is what each device that shares a transfer needs of the budget.
	// With less, its reserve is too small to keep it busy.
	deviceBudget = 3 << 20

	// What mlx5 pins for each entry of its queues, and for each queue's doorbell. Other cards' completions take
	// no more, and their queue pairs are measured. These only make room: the pool counts what the kernel charges.
	sendEntry, completionEntry, receiveEntry, doorbell = 512, 64, 16, 64
)

// depths are those that a queue pair may have, in each direction. The least fits one page on mlx5.
var depths = [len(core.Cards{}.QueuePairs)]int{flow.MinWindow, 16, flow.MaxWindow}

// limits are the most that a device allows: entries in each kind of queue, and bytes in a region.
type limits struct{ depth, completion, region int }

var noLimits = limits{1 << 30, 1 << 30, 1 << 30}

// A sizing is all that slots and queues are sized by.
type sizing struct {
	core.Budget
	cards core.Cards
	peers int
	most  limits
}

// A shape is what each peer gets.
type shape struct {
	devices int
	members int // queue pairs on each device
	tier    int // of their depth
}

// A layout is how one device divides its reserve.
type layout struct {
	reserve                 int // bytes, in whole pages
	slotSize                int
	receiveSlots, sendSlots int // the rest is for mailboxes
	completions             int // the size of the first completion queue
}

// shape gives up depth, then rails, and then the rest of the depth, until the queues take a quarter of the budget at most.
func (s sizing) shape() shape {
	sh := shape{devices: int(max(min(int64(min(s.cards.Count, core.MaxRails)), s.Bytes/deviceBudget), 1)), tier: len(depths) - 1}
	sh.members = max(min(s.cards.Members, core.MaxRails/sh.devices), 1)
	for sh.tier > 0 && (depths[sh.tier] > s.most.depth || sh.tier > 1 && s.Bytes < maxReserve) {
		sh.tier--
	}
	for s.queues(sh, s.divide(sh, s.quarter(sh))) > s.Bytes/4 || s.links(sh)*minMailbox > s.quarter(sh)/2 && sh.members > 1 {
		switch {
		case sh.tier > 1:
			sh.tier--
		case sh.members > 1:
			sh.members--
		case sh.devices > 1:
			sh.devices--
		case sh.tier > 0:
			sh.tier--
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
		if all = append(all, l); l.reserve == s.leastReserve(sh) {
			return all
		}
	}
}

func (s sizing) leastReserve(sh shape) int {
	return int(s.pages(max(minReserve, min(s.links(sh)*minMailbox+minSlots*minSlot, s.most.region))))
}

func (s sizing) divide(sh shape, size int) layout {
	size = min(size, s.most.region)
	l := layout{reserve: max(size-size%s.PageSize, s.leastReserve(sh))}
	// Some room is left for peers that are not expected.
	window, small := s.mailbox(sh, l.reserve)
	room := max(l.reserve-max(s.links(sh)*window*small+l.reserve/16, l.reserve/8), minSlots*minSlot)
	l.slotSize = min(max(floorPowerOfTwo(room*8/7/wantSlots), minSlot), maxSlot)
	slots := room / l.slotSize
	// Receiving gets more, because some of its slots are on standing loan.
	l.sendSlots = slots * 3 / 8
	l.receiveSlots = slots - l.sendSlots
	// Cards keep one entry of a power of two for themselves.
	l.completions = min(ceilPowerOfTwo(max(l.reserve>>10, s.links(sh)*(depths[sh.tier]+window)+1))-1, s.most.completion)
	return l
}

// mailbox gives a link's receives, and the size of each. Together the links take a quarter of the reserve, if they can.
func (s sizing) mailbox(sh shape, reserve int) (window, small int) {
	size := max(floorPowerOfTwo(reserve/4/s.links(sh)), minMailbox)
	small = min(max(size/(2*flow.MinWindow), minSmall), maxSmall)
	window = min(size/small, depths[sh.tier])
	return window, min(size/window, maxSmall)
}

// standing is how many large slots a link is lent unasked.
func (s sizing) standing(sh shape, l layout, window int) int {
	return min(l.receiveSlots*3/4/s.links(sh), maxStanding, window-2)
}

func (s sizing) links(sh shape) int { return max(s.peers, 1) * sh.members }

// pair is what one queue pair pins. One that has not been measured costs as much more than on mlx5 as a shallower one does.
func (s sizing) pair(tier int) int64 {
	onMLX5 := func(tier int) int64 { return s.pages(depths[tier] * (sendEntry + receiveEntry)) }
	for known := tier; known >= 0; known-- {
		if measured := s.cards.QueuePairs[known]; measured > 0 {
			return s.pages(int(measured + onMLX5(tier) - onMLX5(known)))
		}
	}
	return onMLX5(tier)
}

// queues is what the cards will charge once every peer has connected.
func (s sizing) queues(sh shape, l layout) int64 {
	if !s.cards.Charged {
		return 0
	}
	device := s.completionQueue(l.completions) + s.pages((1+s.links(sh))*doorbell)
	return int64(sh.devices) * (device + int64(s.links(sh))*s.pair(sh.tier))
}

func (s sizing) completionQueue(entries int) int64 {
	return s.pages(ceilPowerOfTwo(entries+1) * completionEntry)
}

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

func floorPowerOfTwo(n int) int { return 1 << bits.Len(uint(n)) / 2 }
func ceilPowerOfTwo(n int) int  { return 1 << bits.Len(uint(n-1)) }

// Footprint implements [core.Planner].
func (provider) Footprint(cards core.Cards, budget core.Budget, peers int) core.Footprint {
	return sizing{budget, cards, peers, noLimits}.footprint()
}
