package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCompareGivesTheMachinesLimitsAndNamesAbsentPeers(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), os.Args[0], "compare", "--size", "8", "--turns", "2", "--duration", "20ms", "--json")
	cmd.Env = []string{asBench + "=1", "GORACE=atexit_sleep_ms=0"}
	var notes strings.Builder
	cmd.Stderr = &notes
	out, err := cmd.Output()
	require.NoError(t, err, notes.String())
	var peers, alone []string
	for _, r := range parse(t, string(out)) {
		if r.Versus != nil {
			peers = append(peers, r.Test+" "+r.Provider+" "+r.Peer)
			assert.True(t, 0 < r.SpeedupLeast && r.SpeedupLeast <= r.Speedup && r.Speedup <= r.SpeedupMost && r.Turns == 2, r.Versus)
		} else {
			alone = append(alone, r.Test+" "+r.Provider)
		}
	}
	assert.Equal(t, []string{"latency shm cache-line", "bandwidth shm memcpy", "latency tcp socket", "bandwidth tcp socket"}, peers)
	assert.Equal(t, []string{"pushpull shm", "allreduce shm", "pushpull tcp", "allreduce tcp"}, alone)
	for _, remedy := range []string{"ucx-utils", "libfabric-bin", "libopenmpi-dev", "pytorch-cpu"} {
		assert.Contains(t, notes.String(), remedy)
	}
}

func TestLatencyBehindALargeTransfer(t *testing.T) {
	for _, provider := range []string{"shm", "tcp"} {
		all := results(t, "latency --size 8 --behind 4m --provider "+provider)
		require.Len(t, all, 1)
		assert.EqualValues(t, 4<<20, all[0].BehindBytes)
	}
}

func TestConformanceOfABuiltInProvider(t *testing.T) {
	out, err := bench(t, "conformance --provider tcp --short")
	require.NoError(t, err, out)
	assert.Contains(t, out, "ok    tcp DeadPeer\n")
	_, err = bench(t, "conformance --provider tcp,shm")
	assert.ErrorContains(t, err, "exit status 2")
}
