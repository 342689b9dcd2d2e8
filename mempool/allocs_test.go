//go:build !race

package mempool

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// A pool that holds pins asks the kernel about them on every tick, for as long as the job runs.
func TestTickAllocs(t *testing.T) {
	p, d := newPool(t, Config{}), newDevice(1<<40)
	b := alloc(t, p, 5000)
	require.True(t, use(t, p, d, b.Bytes()))
	require.Zero(t, testing.AllocsPerRun(20, p.tick))
	require.NotZero(t, p.Stats().Pinned)
	require.NoError(t, b.Free())
}
