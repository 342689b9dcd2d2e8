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

// A Leader takes all servers through the steps of one checkpoint:
//
//	lock    one leader at a time; server 0 goes first
//	arm     from now on, hold the writes of a client that has marked this snapshot
//	mark    ask each client to mark it, which it does on all servers at once, between its calls;
//	        answer when all have, and their earlier writes have ended
//	close   hold every write; but if a client has connected since, and is not past its mark, begin again
//	write   save the store as it is now, and meanwhile let the held writes go on
//	commit  write the manifest
//	end     prune, and unlock
//
// So each push is wholly before the snapshot or wholly after it. A server whose leader is lost lets go.
type Leader struct {
	Servers int
	Ask     func(ctx context.Context, rank int, order wire.Order) (wire.Outcome, error)

	// Always writes even if nothing has changed. Final leaves writes held until the servers are whole again.
	Always, Final bool

	// Patience is how long to go on trying while clients are slow to mark.
	Patience time.Duration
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

// Run gives the checkpoint that the store is now in, and the bytes that were written for it.
func (l *Leader) Run(ctx context.Context) (wire.Outcome, error) {
	start := time.Now()
	for pauses := (backoff.Backoff{Min: 10 * time.Millisecond, Max: l.Patience / 8}); ; {
		result, err := l.try(ctx)
		if err != nil || result.Busy == "" {
			return result, err
		}
		if time.Since(start) > l.Patience {
			return result, core.Errorf(wire.ErrCheckpoint, "no moment between pushes was found in %v: %s", l.Patience, result.Busy)
		}
		if err = pauses.Sleep(ctx); err != nil {
			return result, err
		}
	}
}

func (l *Leader) try(ctx context.Context) (result wire.Outcome, err error) {
	locked, err := l.all(ctx, wire.Order{Step: wire.StepLock})
	if err != nil {
		return result, err
	}
	end := wire.Order{Step: wire.StepEnd}
	defer func() { _, _ = l.all(ctx, end) }() // A server that does not hear this lets go when the leader has gone.

	order := wire.Order{Time: time.Now(), Checkpoint: locked[0].Checkpoint, Final: l.Final}
	changed := l.Always
	for rank, o := range locked {
		if o.Origin != locked[0].Origin {
			return result, core.Errorf(wire.ErrCheckpoint, "server %d has yet to go back to a checkpoint with the others", rank)
		}
		if changed = changed || o.Checkpoint != order.Checkpoint; o.Checkpoint.Version > order.Checkpoint.Version {
			order.Checkpoint = o.Checkpoint
		}
		order.Snapshot = max(order.Snapshot, o.Snapshot+1)
	}
	result.Checkpoint = order.Checkpoint
	if slices.ContainsFunc(locked, func(o wire.Outcome) bool { return o.Sealed }) ||
		!changed && !l.Final && !slices.ContainsFunc(locked, func(o wire.Outcome) bool { return o.Changed }) {
		return result, nil
	}
	for _, order.Step = range []wire.Step{wire.StepArm, wire.StepMark, wire.StepClose} {
		outcomes, err := l.all(ctx, order)
		for _, o := range outcomes {
			changed, result.Busy = changed || o.Changed, max(result.Busy, o.Busy)
		}
		if err != nil || result.Busy != "" {
			return result, err
		}
	}
	if changed {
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
