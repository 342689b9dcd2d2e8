package transfer

import "sync/atomic"

// Stats counts the bytes of grants and transfers that this node has moved, by
// the way they went. Payloads inside messages are not counted.
type Stats struct {
	Borrowed int64 // used where they lay in a peer's memory
	Mapped   int64 // copied once, to or from a peer's memory
	Direct   int64 // written or read by the device, with no copy
	Streamed int64 // sent or received through the link, with one copy on this side
	Shared   int64 // copied from a peer's GPU to one of this process

	Staged   int64 // of Direct and Streamed: copied through a bounce buffer as well
	Recopied int64 // of Streamed: read ahead with their frame's head, and so copied twice
	Striped  int64 // of this node's own transfers: sent on a rail other than the first

	Moves     int64 // failovers: how often a failed link was replaced
	Fallbacks int64 // how often a better provider than the chosen one was passed over
}

type counters struct{ borrowed, mapped, direct, streamed, shared, staged, recopied, striped atomic.Int64 }

// Stats returns the counts of bytes since the node started.
func (n *Node) Stats() Stats {
	c := &n.counters
	return Stats{
		Borrowed: c.borrowed.Load(), Mapped: c.mapped.Load(), Direct: c.direct.Load(), Streamed: c.streamed.Load(),
		Shared: c.shared.Load(), Staged: c.staged.Load(), Recopied: c.recopied.Load(), Striped: c.striped.Load(),
	}
}
