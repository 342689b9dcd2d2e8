package ports

import (
	"cmp"
	"slices"

	"github.com/pinion-ps/pinion/core"
)

// A Pair is an address of each peer, by its index in that peer's offer.
type Pair struct{ Ours, Theirs int }

// Order lists the pairs that could talk to each other, best first: those nearest to
// the two processes' memory, then those on one subnet, then those with a route.
// routed tells whether the kernel sends from one of ours to an address of the peer's
// through that port. Pairs with neither subnet nor route come last, however near.
func Order(ours, theirs []Address, routed func(ours int, theirs Address) bool) []Pair {
	type scored struct {
		Pair
		score []int
	}
	var all []scored
	for i, a := range ours {
		for j, b := range theirs {
			if !compatible(a, b) {
				continue
			}
			subnet := a.covers(b) && b.covers(a) || a.GID == b.GID
			all = append(all, scored{Pair{i, j}, []int{
				rank(a.Routable(), subnet || a.Routable() && routed(i, b)),
				-int(a.Distance) - int(b.Distance),
				rank(subnet),
				int(min(a.Rate, b.Rate)),
				a.grade(),
				rank(!a.Spare && !b.Spare, !a.Spare || !b.Spare, a.GID == b.GID, a.Device == b.Device, a.Bootstrap && b.Bootstrap, a.Bootstrap || b.Bootstrap),
			}})
		}
	}
	slices.SortStableFunc(all, func(a, b scored) int { return slices.Compare(b.score, a.score) })
	pairs := make([]Pair, len(all))
	for i := range all {
		pairs[i] = all[i].Pair
	}
	return pairs
}

func compatible(a, b Address) bool {
	if a.Kind != b.Kind {
		return false
	}
	if a.Kind == InfiniBand {
		// A LID means nothing in another subnet, and two limited members of a partition cannot talk.
		return a.covers(b) && (a.Partition^b.Partition)&^fullMember == 0 && (a.Partition|b.Partition)&fullMember != 0
	}
	return a.ip().Is4In6() == b.ip().Is4In6() && a.Routable() == b.Routable()
}

// Adds reports whether next makes a useful rail beside the pairs in use: it is on
// devices of its own, and as fast as the first. A slower one would hold up its share.
func Adds(ours, theirs []Address, used []Pair, next Pair) bool {
	a, b := ours[next.Ours], theirs[next.Theirs]
	firstA, firstB := ours[used[0].Ours], theirs[used[0].Theirs]
	return !a.Spare && !b.Spare && a.Routable() == firstA.Routable() && min(a.Rate, b.Rate) >= min(firstA.Rate, firstB.Rate) &&
		!slices.ContainsFunc(used, func(p Pair) bool { return ours[p.Ours].Device == a.Device || theirs[p.Theirs].Device == b.Device })
}

// Nearest lists, in order of name, the devices that are as good as the best: as
// near to the memory, as fast, and as routable.
func Nearest(all []Port) (devices []string) {
	better := func(a, b Port) int {
		return cmp.Or(rank(b.Routable())-rank(a.Routable()), int(a.Distance)-int(b.Distance), int(b.Rate)-int(a.Rate))
	}
	best := slices.MinFunc(all, better)
	for _, p := range all {
		if better(p, best) == 0 {
			devices = append(devices, p.DeviceName)
		}
	}
	slices.Sort(devices)
	return slices.Compact(devices)
}

// Cards describes the nearest devices, but for whether their queues are charged.
func Cards(all []Port) core.Cards {
	nearest := Nearest(all)
	cards := core.Cards{Count: len(nearest), Members: 1}
	for _, p := range all {
		if slices.Contains(nearest, p.DeviceName) {
			cards.Members = max(cards.Members, p.Members)
		}
	}
	return cards
}
