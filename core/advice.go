package core

import "context"

// An Inspector is a provider that can say what it finds on this machine. Without
// it, "kvserver doctor" reports only the provider's trial transfer.
type Inspector interface {
	Inspect(ctx context.Context, env Env) []Finding
}

// A Finding is one fact about a machine.
type Finding struct {
	Subject string
	Text    string

	// Remedy is set if something is better changed.
	Remedy string
}

// A Planner is a provider that can say what it will pin. Without it, a provider
// is taken to pin nothing.
type Planner interface {
	// Survey looks at the cards that a job on this machine would use.
	Survey(ctx context.Context, env Env) (Cards, error)

	// Footprint touches no device.
	Footprint(cards Cards, budget Budget, peers int) Footprint
}

// Cards describes the devices that are nearest to a process.
type Cards struct {
	Count   int
	Members int  // how many queue pairs keep each busy, as the ports of a bond do; 0 or 1 if one does
	Charged bool // their queues count against the memlock limit

	// QueuePairs is what one has been seen to pin at each depth that the provider uses, or 0 if it has not been.
	QueuePairs [3]int64
}

// A Footprint is what a provider pins for itself.
type Footprint struct {
	Devices int   // how many it uses, each of which pins data anew
	Reserve int   // on each of them
	Queues  int64 // on all of them
	Least   int64 // the smallest budget under which it works
}
