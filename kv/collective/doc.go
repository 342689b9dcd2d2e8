// Package collective has all-reduce and its kin among the ranks of a job, with no server.
//
//	group, err := collective.Join(ctx, cfg)
//	...
//	gradient := kv.Wrap("", values)
//	err = group.AllReduce(ctx, collective.Mean, gradient, gradient)
//
// All ranks of a [Group] make the same collective calls in the same order. Every rank gets the same bits, and so does
// every run with the same ranks on the same hosts. Tensors may lie in any memory, also on a GPU.
//
// # How a call runs
//
// The ranks first agree: each learns whether all others have made the same call, on tensors of the same type and size.
// Who talks to whom for that depends on the group alone, so ranks that differ cannot miss each other. Nothing is
// written until they have agreed. A small tensor travels with the agreement, and then the call is over.
//
// A larger tensor moves in stages, one for each level of a tree whose subtrees are the hosts. In a stage a rank lends
// parts of its tensor to some peers, and fetches or sums the parts that others lend to it. Sums run in the pipeline
// that a server uses for rounds. Each rank of n sends 2(n−1)/n of the tensor in an all-reduce, and so does each host of n.
//
// # Failures
//
// If the ranks' calls differ, or one is invalid, all get an error, nothing is written, and the group goes on.
// Any other failure of a collective, a cancellation included, breaks the group: that call and all later ones fail on
// every rank, with the cause. The outputs of a call that failed in that way are undefined.
package collective
