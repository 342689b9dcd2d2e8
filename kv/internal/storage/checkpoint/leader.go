package checkpoint

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pinion-ps/pinion/core"
	"github.com/pinion-ps/pinion/core/backoff"
	"github.com/pinion-ps/pinion/kv/internal/wire"
)

const (
	// firstPause is the longest that writes wait for a snapshot whose leader has stalled. It doubles with each attempt, up to lastPause.
	firstPause = 20 * time.Millisecond
	lastPause  = 5 * time.Second
)

// A Leader takes all servers through the steps of a snapshot:
//
//	pause    grant no lock to a write, and give the least stamp that the snapshot can have
//	cut      go on with the highest of those; answer when the writes that were locked before have ended
//
// A checkpoint is a snapshot that the servers read themselves:
//
//	lock     one leader at a time; server 0 goes first
//	pause, cut
//	write    save what has changed, while the writes go on
//	commit   write the manifest
//	end      prune, and unlock
//
// A server whose leader is lost lets go.
type Leader struct {
	Servers int
	Ask     func(ctx context.Context, rank int, order wire.Order) (wire.Outcome, error)

	// Always writes even if nothing has changed. Final has writes refused until the servers are whole again.
	Always, Final bool

	// Unless, if set, writes nothing if every server already has this version, which another leader has then written.
	Unless uint64
}

func (l *Leader) all(ctx context.Context, order wire.Order) ([]wire.Outcome, error) {
	outcomes := make([]wire.Outcome, l.Servers)
	var asking errgroup.Group
	for rank := range outcomes {
		asking.Go(func() (err error) {
			outcomes[rank], err = l.Ask(ctx, rank, order)
			return err
		})
		if rank == 0 && order.Step == wire.StepLock && asking.Wait() != nil {
			break
		}
	}
	return outcomes, asking.Wait()
}

// Snapshot takes one under a name, or with 0 that of a checkpoint. It gives its stamp, and whether
// the store had changed by then since the last checkpoint. The caller releases it, even after an error.
func (l *Leader) Snapshot(ctx context.Context, hold uint64) (stamp wire.Stamp, changed bool, _ error) {
	for pauses := (backoff.Backoff{Min: firstPause, Max: lastPause}); ; {
		order := wire.Order{Step: wire.StepPause, Hold: hold, Patience: pauses.Next(), Final: l.Final}
		outcomes, err := l.all(ctx, order)
		for _, o := range outcomes {
			order.Stamp = max(order.Stamp, o.Stamp)
		}
		if order.Step = wire.StepCut; err == nil {
			outcomes, err = l.all(ctx, order)
		}
		switch {
		case err != nil:
			return 0, false, err
		case !slices.ContainsFunc(outcomes, func(o wire.Outcome) bool { return o.Late }):
			return order.Stamp, slices.ContainsFunc(outcomes, func(o wire.Outcome) bool { return o.Changed }), nil
		case order.Patience == lastPause:
			return 0, false, core.Errorf(core.ErrPeerLost, "the servers did not all answer within %v, which a snapshot needs", lastPause).
				Fix("look for a stopped or overloaded server with \"kvserver status\"")
		}
	}
}

// Run gives the checkpoint that the store is now in, and the bytes that were written for it.
func (l *Leader) Run(ctx context.Context) (result wire.Outcome, err error) {
	locked, err := l.all(ctx, wire.Order{Step: wire.StepLock})
	if err != nil {
		return result, err
	}
	end := wire.Order{Step: wire.StepEnd}
	defer func() { _, _ = l.all(ctx, end) }() // A server that does not hear this lets go when the leader has gone.

	order := wire.Order{Time: time.Now(), Checkpoint: locked[0].Checkpoint, Final: l.Final}
	due := l.Always && (l.Unless == 0 || order.Checkpoint.Version < l.Unless)
	for rank, o := range locked {
		if o.Origin != locked[0].Origin {
			return result, core.Errorf(wire.ErrCheckpoint, "server %d has yet to go back to a checkpoint with the others", rank)
		}
		if due = due || o.Checkpoint != order.Checkpoint; o.Checkpoint.Version > order.Checkpoint.Version {
			order.Checkpoint = o.Checkpoint
		}
	}
	result.Checkpoint = order.Checkpoint
	if slices.ContainsFunc(locked, func(o wire.Outcome) bool { return o.Sealed }) ||
		!due && !l.Final && (l.Unless != 0 || !slices.ContainsFunc(locked, func(o wire.Outcome) bool { return o.Changed })) {
		return result, nil
	}
	_, changed, err := l.Snapshot(ctx, 0)
	if err != nil {
		return result, err
	}
	if due || changed {
		order.Step, order.Checkpoint = wire.StepWrite, wire.CheckpointID{Version: order.Checkpoint.Version + 1, ID: rand.Text()}
		written, err := l.all(ctx, order)
		if err != nil {
			_, _ = l.all(ctx, wire.Order{Step: wire.StepDrop, Checkpoint: order.Checkpoint}) // What stays is pruned later.
			return result, err
		}
		for _, o := range written {
			order.Digests, result.Bytes = append(order.Digests, o.Digest), result.Bytes+o.Bytes
		}
	}
	order.Step = wire.StepCommit
	if _, err = l.all(ctx, order); err != nil {
		return result, errors.Join(err, fmt.Errorf("version %d may be whole all the same", order.Checkpoint.Version))
	}
	result.Checkpoint, end.Checkpoint = order.Checkpoint, order.Checkpoint
	return result, nil
}
