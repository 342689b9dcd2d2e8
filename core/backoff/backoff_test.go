package backoff_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/core/backoff"
)

func TestPausesDoubleUpToMax(t *testing.T) {
	b := backoff.Backoff{Min: 3, Max: 20}
	require.Equal(t, []time.Duration{3, 6, 12, 20, 20}, []time.Duration{b.Next(), b.Next(), b.Next(), b.Next(), b.Next()})
	b.Reset()
	require.Equal(t, time.Duration(3), b.Next())
}

func TestSleepEndsWithItsContext(t *testing.T) {
	require.NoError(t, (&backoff.Backoff{Min: 1, Max: 1}).Sleep(t.Context()))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, (&backoff.Backoff{Min: time.Hour, Max: time.Hour}).Sleep(ctx), context.Canceled)
}
