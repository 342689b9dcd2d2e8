package collective

import (
	"context"
	"fmt"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/reduce"
)

// A Kind says what a [Call] does. A list has a part for each rank: either one tensor for each, or a single tensor
// that is cut into equal parts. In and Out are otherwise one tensor each, and what is not named is not read.
type Kind uint8

const (
	// AllReduce gives every rank's Out the combination of all ranks' In.
	AllReduce Kind = iota + 1

	// Reduce does so for the root's Out.
	Reduce

	// ReduceScatter gives each rank's Out the combination of its part of all ranks' list In. The parts may be unequal.
	ReduceScatter

	// AllGather puts each rank's In into its part of every rank's list Out. The parts may be unequal.
	AllGather

	// Gather does so for the root's list Out.
	Gather

	// Scatter gives each rank's Out its part of the root's list In.
	Scatter

	// Broadcast copies the root's Out to every other rank's.
	Broadcast

	// AllToAll puts part j of rank i's list In into part i of rank j's list Out. The parts may be unequal.
	AllToAll

	// Barrier waits for all ranks.
	Barrier

	// Send finishes when the peer has received In. Sends to one rank with one tag are received in order.
	Send

	// Receive fills Out from the peer's next Send with the same tag. If their types or sizes differ, both fail.
	Receive
)

func (k Kind) String() string {
	if k < AllReduce || k > Receive {
		return fmt.Sprintf("kind %d", uint8(k))
	}
	return [...]string{"all-reduce", "reduce", "reduce-scatter", "all-gather", "gather", "scatter", "broadcast", "all-to-all", "barrier", "send", "receive"}[k-1]
}

func (k Kind) reduces() bool    { return k >= AllReduce && k <= ReduceScatter }
func (k Kind) rooted() bool     { return k == Reduce || k >= Gather && k <= Broadcast }
func (k Kind) collective() bool { return k != Send && k != Receive }

// An Op says how tensors are combined, element by element; see package reduce. On one host, ranks are combined in
// order, and floats of 8 and 16 bits are rounded once. Across hosts, each host's ranks are combined first.
type Op = reduce.Op

// The operations.
const (
	Sum     = reduce.OpSum
	Mean    = reduce.OpMean
	Product = reduce.OpProduct
	Min     = reduce.OpMin
	Max     = reduce.OpMax
	And     = reduce.OpAnd
	Or      = reduce.OpOr
	Xor     = reduce.OpXor
)

// AnySource is the peer of a [Receive] that takes a send from any rank.
const AnySource = -1

// A Call is one collective, send or receive. Its tensors have one type, and their keys and shapes do not matter.
// They may share memory: a call acts as if it read all its inputs before it wrote any output.
type Call struct {
	Kind Kind
	Op   Op

	// Peer is the root, the destination or the source.
	Peer int
	Tag  int64

	In, Out []kv.Tensor

	// Source, if not nil, is given the rank that a Receive has taken a send from, when the call has finished.
	Source *int
}

// AllReduce gives out the combination of all ranks' in. The two may be the same.
func (g *Group) AllReduce(ctx context.Context, op Op, out, in kv.Tensor) error {
	return g.Do(ctx, Call{Kind: AllReduce, Op: op, In: []kv.Tensor{in}, Out: []kv.Tensor{out}})
}

// Broadcast copies the root's tensor to every other rank's.
func (g *Group) Broadcast(ctx context.Context, root int, t kv.Tensor) error {
	return g.Do(ctx, Call{Kind: Broadcast, Peer: root, Out: []kv.Tensor{t}})
}

// Barrier waits for all ranks.
func (g *Group) Barrier(ctx context.Context) error { return g.Do(ctx, Call{Kind: Barrier}) }
