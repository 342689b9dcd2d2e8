// Package collectivetest gives tests groups of package collective, and calls with their right results, for any memory and provider.
package collectivetest

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/kv"
	"github.com/pinion-ps/pinion/kv/collective"
)

// Start returns the groups of all of cfg.Workers ranks, in this process.
func Start(t testing.TB, cfg kv.Config) []*collective.Group {
	cfg.Listen = "127.0.0.1:0"
	first, invitation, err := collective.Invite(t.Context(), cfg)
	require.NoError(t, err)
	groups := make([]*collective.Group, cfg.Workers)
	groups[0] = first
	var joining errgroup.Group
	for rank := 1; rank < cfg.Workers; rank++ {
		joining.Go(func() (err error) {
			own := cfg
			own.Rank = &rank
			groups[rank], err = collective.Accept(t.Context(), own, invitation)
			return err
		})
	}
	require.NoError(t, errors.Join(first.AwaitStart(t.Context()), joining.Wait()))
	for _, g := range groups {
		t.Cleanup(func() { require.NoError(t, g.Close()) })
	}
	return groups
}

// A Case is one rank's side of a call on int32 values.
type Case struct {
	Kind     collective.Kind
	Op       collective.Op
	Peer     int
	In, Want []int32
	InPlace  bool
}

// ramp is a multiple of a vector in which no two elements are alike.
func ramp(length, scale int) []int32 {
	values := make([]int32, length)
	for i := range values {
		values[i] = int32((i + 1) * scale)
	}
	return values
}

// AllReduce is a sum in place.
func AllReduce(rank, ranks, length int) Case {
	return Case{Kind: collective.AllReduce, In: ramp(length, rank+1), Want: ramp(length, ranks*(ranks+1)/2), InPlace: true}
}

// Cases has every kind of call, with length elements in each tensor or each part of a list. Each rank makes them in turn.
func Cases(rank, ranks, length int) []Case {
	root, total := ranks-1, ranks*(ranks+1)/2
	own, long := ramp(length, rank+1), ramp(ranks*length, rank+1)
	part := func(scale int) []int32 { return ramp(ranks*length, scale)[rank*length:][:length] }
	atRoot := func(values []int32) []int32 {
		if rank != root {
			return nil
		}
		return values
	}
	var gathered, dealt []int32
	for other := range ranks {
		gathered, dealt = append(gathered, ramp(length, other+1)...), append(dealt, part(other+1)...)
	}
	previous := (rank + ranks - 1) % ranks
	ring := []Case{{Kind: collective.Receive, Peer: previous, Want: ramp(length, previous+1)}, {Kind: collective.Send, Peer: (rank + 1) % ranks, In: own}}
	if rank == 0 {
		slices.Reverse(ring)
	}
	return append(ring,
		AllReduce(rank, ranks, length),
		Case{Kind: collective.AllReduce, Op: collective.Max, In: own, Want: ramp(length, ranks)},
		Case{Kind: collective.Reduce, Peer: root, In: own, Want: atRoot(ramp(length, total))},
		Case{Kind: collective.ReduceScatter, In: long, Want: part(total)},
		Case{Kind: collective.AllGather, In: own, Want: gathered},
		Case{Kind: collective.Gather, Peer: root, In: own, Want: atRoot(gathered)},
		Case{Kind: collective.Scatter, Peer: root, In: atRoot(long), Want: part(root + 1)},
		Case{Kind: collective.Broadcast, Peer: root, In: own, Want: ramp(length, root+1), InPlace: true},
		Case{Kind: collective.AllToAll, In: long, Want: dealt},
		Case{Kind: collective.Barrier},
	)
}

// Call has place put the values in tensors. The output is none, or one that must end as Want.
func (c Case) Call(place func(values []int32) kv.Tensor) collective.Call {
	call := collective.Call{Kind: c.Kind, Op: c.Op, Peer: c.Peer}
	if c.In != nil {
		call.In = []kv.Tensor{place(c.In)}
	}
	if c.InPlace {
		call.Out = call.In
	} else if c.Want != nil {
		call.Out = []kv.Tensor{place(make([]int32, len(c.Want)))}
	}
	return call
}
