package delta

// compareGroups is compareUnits for whole groups.
//
//go:noescape
func compareGroups(masks []uint64, old, now []byte)

func compare(masks []uint64, old, now []byte) {
	whole := len(now) / group
	compareGroups(masks[:whole], old, now)
	compareUnits(masks[whole:], old[whole*group:], now[whole*group:])
}
