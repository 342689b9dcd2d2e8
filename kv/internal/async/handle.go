// Package async has the handle by which a caller waits for a call that it has started.
package async

import (
	"context"

	"github.com/pinion-ps/pinion/core"
)

// A Handle is a call or a response under way. Wait must be called on it, once.
type Handle struct {
	operation Operation
	use       uint64
}

// An Operation is the other side of a Handle. Operations are reused, and use tells one use from the next.
type Operation interface {
	// Wait ends that use, and cancels it if ctx ends first.
	Wait(ctx context.Context, use uint64) error

	// Await returns nil once Wait would return at once.
	Await(ctx context.Context, use uint64) error
}

// New returns the handle for one use of an operation.
func New(operation Operation, use uint64) Handle { return Handle{operation, use} }

var (
	errNotStarted = core.Errorf(core.ErrInvalid, "this handle is not from a call that started")

	// ErrWaitedFor is for an Operation whose use has already ended.
	ErrWaitedFor = core.Errorf(core.ErrInvalid, "this handle has already been waited for")
)

// Wait returns when the call has finished, or ctx has ended and the call has been
// cancelled. Either way the caller's own memory is then out of the peers' reach.
// So is pool memory, unless the error matches [core.ErrQuarantined].
func (h Handle) Wait(ctx context.Context) error {
	if h.operation == nil {
		return errNotStarted
	}
	return h.operation.Wait(ctx, h.use)
}

// Await reports whether Wait would return at once. It waits for that until ctx ends,
// and cancels nothing. It must not overlap another call on the same handle.
func (h Handle) Await(ctx context.Context) bool {
	return h.operation == nil || h.operation.Await(ctx, h.use) == nil || ctx.Err() == nil
}

// Finish waits for a call, unless err says that it did not start.
func Finish(ctx context.Context, h Handle, err error) error {
	if err != nil {
		return err
	}
	return h.Wait(ctx)
}
