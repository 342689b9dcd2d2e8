package collective

import (
	"sync"

	"github.com/pinion-ps/pinion/kv/collective/internal/mesh"
	"github.com/pinion-ps/pinion/kv/collective/internal/tree"
)

const (
	// A tensor up to these sizes is sent whole to every rank, which saves two steps and costs more copying.
	// On shared memory a step is cheap. Otherwise the limit is near that of a message.
	smallShared = 8 << 10
	smallSent   = 48 << 10

	// A chunk is the most that a rank stages for one peer at a time; see [call.move]. A smaller one costs more messages,
	// and a larger one leaves the cache. All of a rank's chunks together have up to stagedBytes.
	maxChunk, minChunk = 256 << 10, 16 << 10
	stagedBytes        = 1 << 20
)

// A layout is what follows from a group's ranks and hosts. All ranks come to the same choices.
type layout struct {
	tree   *tree.Tree
	levels []tree.Level

	// flat gives the one level in which each rank deals with all others.
	flat func() []tree.Level

	// In a small group, each rank votes to all others, and these are its children. Otherwise it votes to its parent, unless that is -1.
	direct   bool
	parent   int
	children []int

	shares       bool // all ranks may use shared memory
	small, chunk int
}

func newLayout(cards []mesh.Card, members []int, rank int) *layout {
	size := len(members)
	l := &layout{direct: size <= tree.Fan, parent: -1, shares: true, chunk: min(max(stagedBytes/size&^63, minChunk), maxChunk)}
	hosts := make([]string, size)
	for i, member := range members {
		hosts[i], l.shares = cards[member].Host, l.shares && cards[member].Shares
	}
	l.tree = tree.New(hosts, false)
	l.levels = l.tree.Levels(rank)
	l.flat = sync.OnceValue(func() []tree.Level { return tree.New(hosts, true).Levels(rank) })
	switch {
	case !l.direct:
		l.small = smallSent/size - entryHead
		l.parent, l.children = l.tree.Family(rank)
		return l
	case l.mapped():
		l.small = smallShared
	default:
		l.small = smallSent / max(size-1, 1)
	}
	for other := range size {
		if other != rank {
			l.children = append(l.children, other)
		}
	}
	return l
}

// mapped reports whether all ranks can be expected to map each other's pools.
func (l *layout) mapped() bool { return l.shares && l.tree.Hosts() == 1 }
