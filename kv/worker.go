package kv

import (
	"context"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/kv/internal/async"
	"github.com/pinion-ps/pinion/kv/internal/client"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

// A Worker is a client with a rank, which takes part in rounds, exchanges and barriers.
type Worker struct {
	*Client
}

// Join makes this process a worker. It returns when all of the job's servers and workers are there.
// Once a worker has gone, rounds, exchanges and barriers fail until [Worker.Regroup].
//
// In a job that is at work and has a rank free, it takes that and returns at once. The store
// can then be used, and the first round, exchange or barrier waits for the others to regroup.
func Join(ctx context.Context, cfg Config) (*Worker, error) {
	c, err := connect(ctx, cfg, wire.Worker, false)
	if err != nil {
		return nil, err
	}
	return &Worker{c}, nil
}

// Rank is this worker's number, from 0.
func (w *Worker) Rank() int { return w.client.Placement.GroupRank() }

// Workers is how many workers the job has when all are there.
func (w *Worker) Workers() int { return w.client.Placement.Size.Workers }

// Members gives the ranks of this worker's generation, which are the workers in its rounds, in order.
// It is empty for one that has taken a rank in a running job, until its first round or Regroup.
func (w *Worker) Members() []int { return w.client.Members() }

// Regroup starts a new generation of workers, and gives its ranks. It takes in those that have joined, and
// leaves out those that have gone. Rounds, exchanges and barriers then count anew.
//
// Every worker calls it at the same point: after a round, an exchange or a barrier has failed for want of a
// process, or between steps if workers are to come and go. Its call makes the others' rounds fail with
// [ErrRegrouping] if they wait for it. It waits, for up to the join timeout, until the job has all its
// workers, or [Config.MinWorkers] of them. After an error, call it again.
func (w *Worker) Regroup(ctx context.Context) ([]int, error) { return w.client.Regroup(ctx) }

// A Reduction says what a round computes. Tensors are added in rank order, so the bits of the result
// depend on neither timing, provider, nor the number of servers or of their threads.
// 8- and 16-bit floats are added in float32 and rounded once.
type Reduction uint8

const (
	// Sum wraps around for integers. For bools, it and Mean are true if any is.
	Sum Reduction = iota

	// Mean is rounded toward zero for integers, and never overflows.
	Mean
)

// PushPull is [Worker.StartPushPull] and then Wait.
func (w *Worker) PushPull(ctx context.Context, r Reduction, in, out []Tensor) error {
	h, err := w.StartPushPull(ctx, r, in, out)
	return async.Finish(ctx, h, err)
}

// StartPushPull starts a round for each tensor of in, with the result going to the
// tensor of out at the same index. That may be the same tensor, and its key is not
// used. The memory of both must be left alone until Wait has returned.
//
// A worker's nth round of a key meets every other worker's nth round of that key,
// however they group and order their keys. A round that fails or is cancelled still
// counts, and fails for the workers who have not got their result. If this function
// returns an error, no round has started.
//
// The tensors may share memory. The call acts as if it read all inputs before it wrote any
// output, and refuses outputs that overlap unless their results are the same there.
// A round waits for a server that is lost, for the peer timeout, and goes on when that is back.
func (w *Worker) StartPushPull(ctx context.Context, r Reduction, in, out []Tensor) (Handle, error) {
	if r > Mean || len(in) != len(out) {
		return Handle{}, core.Errorf(core.ErrInvalid, "a push-pull needs Sum or Mean, and as many outputs (%d) as inputs (%d)", len(out), len(in))
	}
	return w.client.StartRound(ctx, wire.Flags(r)*wire.FlagMean, in, out)
}

// An OverwrittenError is the failure of rounds in place that had begun to replace their inputs. Those tensors
// are then filled with NaN, and a round refuses them until their values have been computed again.
type OverwrittenError = client.OverwrittenError

// A Scope changes who takes part in a barrier. Barriers of different scopes are counted apart.
type Scope = wire.Scope

const (
	// BothRoles is the workers and the servers together, which must all be responders.
	BothRoles = wire.BothRoles

	// OwnGroup leaves out the job's other groups; see [Config.Groups].
	OwnGroup = wire.OwnGroup
)

// Barrier returns when every worker has called it as many times. A call that is
// cancelled still counts.
func (w *Worker) Barrier(ctx context.Context, scopes ...Scope) error {
	return w.client.Barrier(ctx, scopes...)
}

// CompareKeys is a barrier at which the workers compare the tensors that they mean
// to give, in any order. If they differ, each gets an error that names the first
// such key and both sides. Without it, a key that one worker lacks keeps the others
// waiting until that worker leaves.
func (w *Worker) CompareKeys(ctx context.Context, infos ...Info) error {
	return w.client.CompareKeys(ctx, infos)
}
