package tensorfile

import (
	"slices"
	"sort"
)

// A coverage is a set of bytes, as sorted spans that do not touch. A count would
// take a piece that was written twice for one that is missing.
type coverage []span

type span struct{ begin, end int64 }

func (c *coverage) add(begin, end int64) {
	if begin == end {
		return
	}
	spans := *c
	first := sort.Search(len(spans), func(i int) bool { return spans[i].end >= begin })
	next := first
	for ; next < len(spans) && spans[next].begin <= end; next++ {
		begin, end = min(begin, spans[next].begin), max(end, spans[next].end)
	}
	*c = slices.Replace(spans, first, next, span{begin, end})
}

// firstGap is the lowest byte that is not in the set.
func (c coverage) firstGap() int64 {
	if len(c) == 0 || c[0].begin > 0 {
		return 0
	}
	return c[0].end
}
