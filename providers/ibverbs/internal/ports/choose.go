package ports

// Choose returns the indexes of the pair of addresses most likely to reach each
// other, or false if no pair can. Both peers get the same answer. Of equal pairs,
// the first is taken.
func Choose(dialer, listener []Address) (d, l int, ok bool) {
	bestFit, bestGrade := -1, -1
	for i, a := range dialer {
		for j, b := range listener {
			if !compatible(a, b) {
				continue
			}
			fit := rank(a.routable(), a.covers(b) && b.covers(a), a.Met && b.Met, a.Met || b.Met, a.GID == b.GID)
			if fit > bestFit || fit == bestFit && a.grade() > bestGrade {
				d, l, ok, bestFit, bestGrade = i, j, true, fit, a.grade()
			}
		}
	}
	return d, l, ok
}

func compatible(a, b Address) bool {
	if a.Kind != b.Kind {
		return false
	}
	if a.Kind == InfiniBand {
		return a.covers(b) // A LID means nothing in another subnet.
	}
	return a.ip().Is4In6() == b.ip().Is4In6() && a.routable() == b.routable()
}
