//go:build peers

package main

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The peers' programs are the real ones, which tools/setup installs.
func TestPeersAreRunAndRead(t *testing.T) {
	var out string
	for _, work := range []string{"--provider shm,tcp --test latency,bandwidth,pushpull", "--provider tcp --test allreduce"} {
		more, err := bench(t, "compare --size 4k --turns 1 --prefix ../../.cache/conda --peer ucx,libfabric,openmpi,gloo --json "+work,
			"PATH="+os.Getenv("PATH"), "HOME="+t.TempDir())
		require.NoError(t, err)
		out += more
	}
	seen := map[string]int{}
	for _, r := range parse(t, out) {
		require.NotNil(t, r.Versus, "no peer for %s on %s", r.Test, r.Provider)
		seen[r.Peer]++
		assert.True(t, r.PeerP50 > 0 && r.PeerGBPerSecond > 0 && r.Speedup > 0, r.Versus)
	}
	assert.Equal(t, map[string]int{"ucx": 4, "libfabric": 4, "openmpi": 3, "gloo": 3}, seen)
}
