// Package backoff paces the retries of anything in Pinion that tries again.
package backoff

import (
	"context"
	"time"
)

// A Backoff gives pauses that start at Min and double until they reach Max.
// It reads no clock, so a state machine can hold one.
type Backoff struct {
	Min, Max time.Duration

	last time.Duration
}

// Next returns the pause before the next attempt.
func (b *Backoff) Next() time.Duration {
	b.last = min(max(2*b.last, b.Min), b.Max)
	return b.last
}

// Reset makes the next pause Min again.
func (b *Backoff) Reset() { b.last = 0 }

// Sleep waits for the next pause. If ctx ends first, it returns the cause.
func (b *Backoff) Sleep(ctx context.Context) error {
	timer := time.NewTimer(b.Next())
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
	return context.Cause(ctx)
}
