//go:build !race

package mempool

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pinion-ps/pinion/mempool/internal/machine"
)

// A pool that holds pins asks the kernel about them on every tick, for as long as the job runs.
func TestTickAllocs(t *testing.T) {
	k := &kernel{account: newAccount(1<<40, 4096, machine.Pinned)}
	p, d := k.newPool(t, Config{}), newDevice(1<<40)
	b := alloc(t, p, 5000)
	require.True(t, use(t, p, d, b.Bytes()))
	require.Zero(t, testing.AllocsPerRun(20, p.tick))
	require.NotZero(t, p.Stats().Pinned)
	require.NoError(t, b.Free())
}
