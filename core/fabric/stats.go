package fabric

import "sync/atomic"

// Stats counts the bytes of grants and transfers that this node has moved, by
// the way they went. Payloads inside messages are not counted.
type Stats struct {
	Borrowed int64 // used where they lay in a peer's memory
	Mapped   int64 // copied once, to or from a peer's memory
	Direct   int64 // written by the device, with no copy
	Streamed int64 // sent or received through the link
}

type counters struct{ borrowed, mapped, direct, streamed atomic.Int64 }

// Stats returns the counts since the node started.
func (n *Node) Stats() Stats {
	c := &n.counters
	return Stats{Borrowed: c.borrowed.Load(), Mapped: c.mapped.Load(), Direct: c.direct.Load(), Streamed: c.streamed.Load()}
}
